"""Creation of timm models and GoogLeNet from a name and a weights file."""

import inspect
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from partwise.backbones import googlenet
from partwise.backbones.sources import CONFIG_FILE_NAME, LOCAL_SOURCE, SourceConfig, read_source_config
from partwise.errors import InputError, summarize_error, wrap_read_errors
from partwise.io.files import write_json

# Constructor arguments that make a transformer accept inputs of any size.
DYNAMIC_SIZE_OPTIONS = {"dynamic_img_size": True, "strict_img_size": False}


class _SkipWeightInit(TorchFunctionMode):
    """Skips the random initialization of parameters that are about to be loaded, which takes seconds for VGG."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        is_random_fill = getattr(func, "__name__", "").endswith(("uniform_", "normal_"))
        if is_random_fill and isinstance(tensor, nn.Parameter):
            return tensor
        return func(*args, **kwargs)


@contextmanager
def _provide_timm_name(name: str, source_config: SourceConfig | None) -> Iterator[str]:
    """Yield a name for `timm.create_model` that needs no network request. timm reads a config only from a file."""
    if source_config is None:
        yield name
        return
    with tempfile.TemporaryDirectory() as directory:
        write_json(Path(directory, CONFIG_FILE_NAME), source_config)
        yield f"{LOCAL_SOURCE}:{directory}"


def _create_meta_model(name: str, source_config: SourceConfig | None) -> Any:
    """Create a model without storage, whose class and configuration can be inspected."""
    try:
        with _provide_timm_name(name, source_config) as timm_name, torch.device("meta"):
            return timm.create_model(timm_name)
    except Exception as error:  # A constructor can raise any exception for the arguments in `source_config`.
        raise InputError(f"timm cannot create the backbone '{name}': {summarize_error(error)}") from error


def _get_dynamic_size_options(model: nn.Module) -> dict[str, Any]:
    """Return the `DYNAMIC_SIZE_OPTIONS` that the constructor of `model` accepts."""
    base_classes = [base_class for base_class in type(model).__mro__ if base_class is not object]
    accepted_names = {argument for base_class in base_classes for argument in inspect.signature(base_class).parameters}
    return {option: value for option, value in DYNAMIC_SIZE_OPTIONS.items() if option in accepted_names}


def get_fixed_input_size(model: Any) -> int | None:
    """Return the side in pixels of the only input that a timm model accepts, or None if it accepts any size."""
    if not model.pretrained_cfg.get("fixed_input_size") or _get_dynamic_size_options(model):
        return None
    return model.pretrained_cfg["input_size"][-1]


def create_timm_model(name: str, weights_path: Path | None, source_config: SourceConfig | None = None) -> Any:
    """Create a model that accepts any input size where the architecture permits. The global RNG is not advanced.

    Args:
        name: A name of a form that `partwise.backbones.sources` lists.
        weights_path: File to load. With None the parameters are uninitialized, and the caller must load them.
        source_config: The result of `read_source_config(name)`, which is called if this is None.
    """
    source_config = source_config or read_source_config(name)
    if name == googlenet.NAME:
        return googlenet.create_model(weights_path)
    options = _get_dynamic_size_options(_create_meta_model(name, source_config))
    with _provide_timm_name(name, source_config) as timm_name, torch.random.fork_rng(devices=[]), _SkipWeightInit():
        if weights_path is None:
            return timm.create_model(timm_name, **options)
        config_overlay: dict[str, Any] = {"file": str(weights_path), "source": None}
        if weights_path.suffix != ".npz":
            # Weights that were ported from JAX are configured for its format, but the hub has them as a state dict.
            config_overlay["custom_load"] = False
        with wrap_read_errors(weights_path, f"weights file for '{name}'"):
            return timm.create_model(timm_name, pretrained=True, pretrained_cfg_overlay=config_overlay, **options)
