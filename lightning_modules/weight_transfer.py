"""Copying a trained model's weights into a new model, which may have other parts."""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from partwise import saving
from partwise.backbones import Backbone
from partwise.errors import InputError

logger = logging.getLogger("partwise")


def _iterate_backbones(model: nn.Module) -> Iterator[tuple[str, Backbone]]:
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Backbone):
            yield path, module


def _check_backbone(source: Backbone, target: Backbone) -> None:
    if source.architecture != target.architecture or source.layer != target.layer:
        raise InputError(
            f"its backbone is {source.name} at layer {source.layer}, and this model's is {target.name} at layer "
            f"{target.layer}; use the same model.backbone and model.layer"
        )
    if not target.fine_tune and source.digest != target.digest:
        raise InputError(
            f"its backbone {source.name} has other weights than this model's frozen {target.name}; use the same "
            "model.backbone, model.backbone_weights and model.fine_tune"
        )


def _check_architecture(source: Any, target: Any, excluded_prefixes: tuple[str, ...]) -> None:
    source_spec = saving.get_model_spec(source)
    target_spec = saving.get_model_spec(target)
    if source_spec["kind"] != target_spec["kind"]:
        raise InputError(f"its model is a {type(source).__name__}, and this one is a {type(target).__name__}")

    # Faster R-CNN names its backbone in its config.
    source_name = source_spec.get("config", {}).get("backbone")
    target_name = target_spec.get("config", {}).get("backbone")
    if source_name != target_name:
        raise InputError(f"its backbone is {source_name}, and this model's is {target_name}; set model.backbone")

    source_backbones = dict(_iterate_backbones(source))
    for path, backbone in _iterate_backbones(target):
        if path in source_backbones and not f"{path}.".startswith(excluded_prefixes):
            _check_backbone(source_backbones[path], backbone)


def find_part_dependent_keys(model: Any) -> set[str]:
    """Return the state keys that depend on the parts, found by comparison with a model that has one more part."""
    spec = saving.get_model_spec(model)
    extra_part = {"name": "\0extra", "id": "\0extra"}
    with torch.random.fork_rng(devices=[]):
        larger_state = saving.build_model(spec | {"parts": [*spec["parts"], extra_part]}).state_dict()
    state = model.state_dict()

    # A list with one entry per part gains the key "list.N" or "list.N.weight", where N is the number of parts.
    index_segment = f".{len(spec['parts'])}."
    added_keys = larger_state.keys() - state.keys()
    list_prefixes = tuple(f"{key}.".rpartition(index_segment)[0] + "." for key in added_keys)
    return {
        key
        for key, tensor in state.items()
        if key.startswith(list_prefixes) or key not in larger_state or tensor.shape != larger_state[key].shape
    }


def transfer_weights(source: Any, target: Any, excluded_prefixes: tuple[str, ...] = ()) -> bool:
    """Copy the tensors of the model `source` into the model `target`, and return whether both have the same parts.

    With other parts, the tensors that depend on the parts keep their initial values. So do those that `source` lacks
    and those whose keys start with one of `excluded_prefixes`.
    """
    _check_architecture(source, target, excluded_prefixes)
    has_same_parts = list(getattr(source, "parts", ())) == list(getattr(target, "parts", ()))
    part_dependent_keys = set() if has_same_parts else find_part_dependent_keys(target)
    frozen_prefixes = tuple(f"{path}." for path, backbone in _iterate_backbones(target) if not backbone.fine_tune)

    source_state = source.state_dict()
    target_state = {
        key: tensor
        for key, tensor in target.state_dict().items()
        if not key.startswith(frozen_prefixes + excluded_prefixes)
    }
    copied_state = {}
    for key, tensor in target_state.items():
        if key in part_dependent_keys or key not in source_state:
            continue
        if source_state[key].shape != tensor.shape:
            raise InputError(
                f"its tensor '{key}' has the shape {tuple(source_state[key].shape)}, and this model's has "
                f"{tuple(tensor.shape)}; use the model settings of that run"
            )
        copied_state[key] = source_state[key]
    target.load_state_dict(copied_state, strict=False)
    logger.info("Initialized %d of %d tensors from the trained model", len(copied_state), len(target_state))
    return has_same_parts
