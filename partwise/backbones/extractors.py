"""Ways to run a timm model up to one layer. Extractors hold no tensors, so threads can share them."""

import threading
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from partwise.errors import InputError


class Activations(NamedTuple):
    """The output of a backbone's layer.

    Attributes:
        feature_map: (B, H, W, D) features.
        class_token: (B, D) features, or None if the model has no class token.
    """

    feature_map: Tensor
    class_token: Tensor | None


class Extractor(Protocol):
    def __call__(self, model: Any, inputs: Tensor) -> Activations:
        """Run `model` on normalized (B, 3, H, W) `inputs`."""


def _concatenate_channels(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the last dimension, without copying a single tensor."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim=-1)


@dataclass
class StageExtractor:
    """Returns one stage of a network through timm's feature API."""

    stage_index: int

    def __call__(self, model: Any, inputs: Tensor) -> Activations:
        [output] = model.forward_intermediates(
            inputs, indices=[self.stage_index], stop_early=True, intermediates_only=True
        )
        return Activations(output.permute(0, 2, 3, 1), None)


@dataclass
class BlockExtractor:
    """Returns the concatenated outputs of blocks of a plain transformer through timm's feature API."""

    block_indices: list[int]
    patch_size: int
    has_class_token: bool

    def __call__(self, model: Any, inputs: Tensor) -> Activations:
        has_prefix_tokens = model.num_prefix_tokens > 0
        outputs = model.forward_intermediates(
            inputs,
            self.block_indices,
            return_prefix_tokens=has_prefix_tokens,
            stop_early=True,
            output_fmt="NLC",  # NCHW would copy the tokens into a layout that is not needed.
            intermediates_only=True,
        )
        class_token = None
        if has_prefix_tokens and self.has_class_token:
            class_token = _concatenate_channels([prefix_tokens[:, 0] for _, prefix_tokens in outputs])
        if has_prefix_tokens:
            outputs = [patch_tokens for patch_tokens, _ in outputs]
        grid_shape = (inputs.shape[2] // self.patch_size, inputs.shape[3] // self.patch_size)
        return Activations(_concatenate_channels(outputs).unflatten(1, grid_shape), class_token)


@dataclass
class VggExtractor:
    """Runs the first `layer_count` layers of VGG. timm's feature API omits the pooling layers but the last."""

    layer_count: int

    def __call__(self, model: Any, inputs: Tensor) -> Activations:
        output = inputs
        for layer_index in range(self.layer_count):
            output = model.features[layer_index](output)
        return Activations(output.permute(0, 2, 3, 1), None)


class _StopForward(Exception):
    """Raised by `FeatureHook` to skip the remaining layers, whose parameters have been removed."""


class _HookState(threading.local):
    """The outputs that `FeatureHook` has recorded in the current thread's forward pass."""

    def __init__(self) -> None:
        self.outputs: list[Tensor] = []


_hook_state = _HookState()


@dataclass
class FeatureHook:
    """A forward hook that records outputs, and stops the forward pass once it has `module_count` of them."""

    module_count: int

    def __call__(self, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
        _hook_state.outputs.append(output)
        if len(_hook_state.outputs) == self.module_count:
            raise _StopForward


@dataclass
class GenericExtractor:
    """Returns the output of `forward_features`, or of the modules that have a `FeatureHook`, for any model.

    Attributes:
        uses_hooks: Whether the output is that of the hooked modules.
        patch_size: Pixels per token, for an output of tokens.
        is_channels_last: The layout of a 4-dimensional output.
        has_class_token: Whether the first token before the patches, if there is one, is a class token.
    """

    uses_hooks: bool
    patch_size: int
    is_channels_last: bool
    has_class_token: bool

    def compute_output(self, model: Any, inputs: Tensor) -> Tensor:
        """Return the output in the model's own layout."""
        if not self.uses_hooks:
            return model.forward_features(inputs)
        try:
            model(inputs)
        except _StopForward:
            outputs = _hook_state.outputs
        else:
            raise InputError("the forward pass does not run that layer")
        finally:
            _hook_state.outputs = []
        if len(outputs) > 1 and any(output.ndim != 3 for output in outputs):
            raise InputError("only the blocks of a plain transformer can be concatenated; set a single layer")
        return _concatenate_channels(outputs)

    def __call__(self, model: Any, inputs: Tensor) -> Activations:
        return self.convert_output(self.compute_output(model, inputs), inputs)

    def convert_output(self, output: Any, inputs: Tensor) -> Activations:
        """Convert the result of `compute_output` for `inputs`."""
        if not isinstance(output, Tensor):
            raise InputError(f"its output is a {type(output).__name__}, expected one tensor")
        if output.ndim == 4:
            return Activations(output if self.is_channels_last else output.permute(0, 2, 3, 1), None)
        if output.ndim != 3:
            raise InputError(f"its output has the shape {tuple(output.shape)}, expected 3 or 4 dimensions")

        grid_shape = (inputs.shape[2] // self.patch_size, inputs.shape[3] // self.patch_size)
        prefix_token_count = output.shape[1] - grid_shape[0] * grid_shape[1]  # Class and register tokens
        if prefix_token_count < 0:
            raise InputError(f"its {output.shape[1]} tokens do not fill a grid of {grid_shape} patches")
        feature_map = output[:, prefix_token_count:].unflatten(1, grid_shape)
        return Activations(feature_map, output[:, 0] if self.has_class_token and prefix_token_count > 0 else None)
