"""Writing and reading a model directory."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from partwise.backbones import Backbone
from partwise.categorization.categorizer import Categorizer
from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.errors import InputError, wrap_read_errors
from partwise.inference.category_predictor import CategoryPredictor
from partwise.inference.detection_predictor import DetectionPredictor, ScalePredictor
from partwise.inference.predictor import Predictor
from partwise.io.files import compute_file_hash, read_json, write_atomically, write_json
from partwise.io.outputs import check_replaceable, identify_output_directory
from partwise.saving.specs import Model, build_model, get_model_spec, migrate_state_dict

RUN_SUBDIRECTORY_NAME = "model"
SPEC_FILE_NAME = "model.json"
WEIGHTS_FILE_NAME = "model.safetensors"


def get_saved_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state without backbones that the hub has, and with a shared backbone only once."""
    visited_modules = set()
    omitted_prefixes = []
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Backbone) and (module.has_hub_weights or module in visited_modules):
            omitted_prefixes.append(f"{name}.")
        visited_modules.add(module)
    return {key: value for key, value in model.state_dict().items() if not key.startswith(tuple(omitted_prefixes))}


def _is_model_spec(path: Path) -> bool:
    with suppress(InputError):
        spec = read_json(path)
        return isinstance(spec, dict) and {"format", "weights_hash"} <= spec.keys()
    return False


def _check_model_directory(directory: Path) -> None:
    """Raise `InputError` if a file that is not from a model of Partwise has the name of a model file."""
    if directory.name == RUN_SUBDIRECTORY_NAME and identify_output_directory(directory.parent) == "train":
        return  # An interrupted run can have weights without a description.
    has_spec = _is_model_spec(directory / SPEC_FILE_NAME)
    for file_name in (SPEC_FILE_NAME, WEIGHTS_FILE_NAME):
        check_replaceable(directory / file_name, "train", lambda _: has_spec, option="directory")


def save(model: Model | Predictor[Any, Any], directory: str | Path) -> None:
    """Write `model` into `directory`, replacing a model of Partwise there but no other library's files."""
    network = model.model if isinstance(model, Predictor) else model
    directory = Path(directory).expanduser()
    _check_model_directory(directory)

    weights_path = directory / WEIGHTS_FILE_NAME
    state_dict = {key: value.cpu().contiguous().clone() for key, value in get_saved_state_dict(network).items()}
    with write_atomically(weights_path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(state_dict))
    spec = get_model_spec(network) | {"weights_hash": compute_file_hash(weights_path)}
    write_json(directory / SPEC_FILE_NAME, spec)


def find_model_directory(path: Path) -> Path:
    """Return `path` if it is a model directory, and otherwise the model directory of the run at `path`."""
    return path if (path / SPEC_FILE_NAME).exists() else path / RUN_SUBDIRECTORY_NAME


def load_model(path: str | Path) -> Model:
    """Return the network of a run directory or a model directory, on the CPU and in evaluation mode."""
    path = Path(path).expanduser()
    model_directory = find_model_directory(path)
    spec_path = model_directory / SPEC_FILE_NAME
    weights_path = model_directory / WEIGHTS_FILE_NAME
    if not spec_path.exists():
        raise InputError(f"{path}: holds no trained model. If its training was interrupted, run that command again.")

    spec = read_json(spec_path)
    with wrap_read_errors(spec_path, "model description"), torch.random.fork_rng(devices=[]):
        model = build_model(spec)
        weights_hash = spec["weights_hash"]
    with wrap_read_errors(weights_path, "weights file"):
        if compute_file_hash(weights_path) != weights_hash:
            raise ValueError("it is damaged, or belongs to another model")
        state_dict = migrate_state_dict(safetensors.torch.load_file(weights_path), spec)
        mismatched_keys = state_dict.keys() ^ get_saved_state_dict(model).keys()
        if mismatched_keys:
            raise ValueError(f"it does not fit {SPEC_FILE_NAME} at '{min(mismatched_keys)}'")
        model.load_state_dict(state_dict, strict=False)
    return model.eval()


def load(path: str | Path, device: str | torch.device | None = None) -> Predictor[Any, Any]:
    """Return a predictor for a run directory or a model directory. By default it uses a GPU if there is one."""
    model = load_model(path).requires_grad_(False)
    try:
        model.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"cannot use the device '{device}': {error}") from error
    if isinstance(model, Categorizer):
        return CategoryPredictor(model)
    if isinstance(model, ScaleModel):
        return ScalePredictor(model)
    return DetectionPredictor(model)


def load_scale_model(path: str | Path) -> ScaleModel:
    """Return the frozen scale model of a ScaleNet run or of a DeepVoting run."""
    model = load_model(path).requires_grad_(False)
    if isinstance(model, DeepVotingDetector):
        return model.scale
    if not isinstance(model, ScaleModel):
        raise InputError(f"{path}: its model has no ScaleNet")
    return model
