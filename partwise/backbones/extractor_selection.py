"""Selection of the extractor for a layer of a timm model, by running an example input."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models import ConvNeXt, EfficientNet, Eva, Hiera, MobileNetV3, RegNet, ResNet, VisionTransformer
from timm.models.vgg import VGG
from torch import Tensor

from partwise.backbones.extractors import (
    Activations,
    BlockExtractor,
    Extractor,
    FeatureHook,
    GenericExtractor,
    StageExtractor,
    VggExtractor,
)
from partwise.backbones.layers import LAST_LAYER
from partwise.errors import InputError, summarize_error

EXTRACTOR_VERSION = 2
# The classes whose `forward_intermediates` is tested to return exactly the outputs of the modules in `feature_info`.
# Subclasses are excluded, because they may override `forward_features` alone.
CONVOLUTIONAL_CLASSES = (ConvNeXt, EfficientNet, MobileNetV3, RegNet, ResNet)
TRANSFORMER_CLASSES = (Eva, VisionTransformer)
LAYOUT_TEST_PADDING_PIXELS = 64
DEFAULT_MAX_PREFIX_TOKENS = 2  # A class token and a distillation token
MAX_STRIDE_RATIO = 1.4  # Convolutions without padding give fewer cells, and so a larger apparent stride.


class Selection(NamedTuple):
    """An extractor, and what it gives for the example input.

    Attributes:
        extractor: The selected extractor.
        activations: Its output.
        stride: Input pixels per feature map cell.
        is_standard: Whether the model is known to accept any input size, and to run no layer that it does not need.
        differs_from_version_1: Whether version 1 gives other activations, or none.
    """

    extractor: Extractor
    activations: Activations
    stride: int
    is_standard: bool = False
    differs_from_version_1: bool = False


def _has_only_register_tokens(model: Any) -> bool:
    parameter_names = {name.rpartition(".")[2] for name, _ in model.named_parameters()}
    return "reg_token" in parameter_names and "cls_token" not in parameter_names


@dataclass
class ExtractorSelector:
    """Finds an extractor for a layer. If timm's feature API does not offer it, this registers hooks on `model`.

    A saved model needs the features that it was trained on, so it selects by its own version. Version 1 takes any
    first token for a class token, does not check that tokens form the image's grid, and always measures the stride.

    Args:
        model: A timm model.
        layer: The result of `resolve_layer`.
        patch_size: Pixels per token, for a model that outputs tokens.
        example_input: (1, 3, H, W) input that `model` should accept.
        is_fixed_size: Whether `model` may reject inputs of other sizes.
    """

    model: Any
    layer: str
    patch_size: int
    example_input: Tensor
    is_fixed_size: bool

    def __post_init__(self) -> None:
        self._stages = list(getattr(self.model, "feature_info", []))
        self._stage_names = [stage["module"] for stage in self._stages]
        self._module_names = set(self.layer.split(","))

    def select_extractor(self, version: int) -> Selection:
        """Return the first extractor that gives a feature map, or raise `InputError` with the first one's failure."""
        has_class_token = version == 1 or not _has_only_register_tokens(self.model)
        candidates: list[Callable[[], Selection]]
        if (extractor := self._create_standard_extractor(has_class_token)) is not None:
            candidates = [lambda: self._run_extractor(extractor)._replace(is_standard=True)]
        else:
            candidates = [lambda: self._select_generic_extractor(has_class_token, is_checked=version > 1)]
            if self.layer in self._stage_names and hasattr(self.model, "forward_intermediates"):
                candidates.append(self._select_stage_extractor)

        errors = []
        for select in candidates:
            try:
                selection = select()
            except Exception as error:  # Models reject an input or a layer with arbitrary exception types.
                errors.append(error)
                continue
            if version == 1:
                return selection
            stride = self._get_declared_stride(selection.stride)
            is_changed = selection.differs_from_version_1 or not has_class_token or stride != selection.stride
            return selection._replace(stride=stride, differs_from_version_1=is_changed)
        raise InputError(summarize_error(errors[0]).rstrip(".")) from errors[0]

    def _run_extractor(self, extractor: Extractor) -> Selection:
        activations = extractor(self.model, self.example_input)
        return Selection(extractor, activations, self._measure_stride(activations))

    def _measure_stride(self, activations: Activations) -> int:
        return round(self.example_input.shape[3] / activations.feature_map.shape[2])

    def _get_stage(self) -> dict[str, Any] | None:
        """Return the entry of `feature_info` that describes the layer, if there is one."""
        if self.layer == LAST_LAYER and self._stages:
            return self._stages[-1]
        return next((stage for stage in self._stages if stage["module"] == self.layer), None)

    def _get_declared_stride(self, measured_stride: int) -> int:
        """Return the stride of a network without padding, such as Inception, whose measured stride is too large."""
        stage = self._get_stage()
        if stage is not None and 1 < measured_stride / stage["reduction"] < MAX_STRIDE_RATIO:
            return stage["reduction"]
        return measured_stride

    def _create_standard_extractor(self, has_class_token: bool) -> Extractor | None:
        model_class = type(self.model)
        if model_class is VGG:
            layer_names = [f"features.{layer_index}" for layer_index in range(len(self.model.features))]
            if self.layer in layer_names:
                return VggExtractor(layer_count=layer_names.index(self.layer) + 1)
        if model_class in CONVOLUTIONAL_CLASSES and self.layer in self._stage_names:
            return StageExtractor(self._stage_names.index(self.layer))
        if model_class in TRANSFORMER_CLASSES and self._module_names <= set(self._stage_names):
            block_indices = sorted(self._stage_names.index(name) for name in self._module_names)
            # In a hybrid model, a patch consists of the cells of a convolutional stem, and not of pixels.
            return BlockExtractor(block_indices, self._stages[0]["reduction"], has_class_token)
        return None

    def _select_stage_extractor(self) -> Selection:
        """Use timm's feature API, for a stage whose module is not called or does not return one feature map."""
        stage_index = self._stage_names.index(self.layer)
        stage = self._stages[stage_index]
        selection = self._run_extractor(StageExtractor(stage_index))
        stride = self._get_declared_stride(selection.stride)
        if (stride, selection.activations.feature_map.shape[3]) != (stage["reduction"], stage["num_chs"]):
            raise InputError("timm's feature API returns another layer")
        return selection._replace(differs_from_version_1=True)

    def _select_generic_extractor(self, has_class_token: bool, is_checked: bool) -> Selection:
        uses_hooks = self.layer != LAST_LAYER
        declares_channels_last = getattr(self.model, "output_fmt", "NCHW") == "NHWC"
        extractor = GenericExtractor(uses_hooks, self.patch_size, declares_channels_last, has_class_token)
        hooked_modules = [self.model.get_submodule(name) for name in self._module_names] if uses_hooks else []
        hook = FeatureHook(len(hooked_modules))
        hook_handles = [module.register_forward_hook(hook) for module in hooked_modules]
        try:
            output = extractor.compute_output(self.model, self.example_input)
            is_image_shaped = isinstance(output, Tensor) and output.ndim == 4
            if is_image_shaped and uses_hooks and not self.is_fixed_size:
                extractor.is_channels_last = self._measure_is_channels_last(extractor, output)
            selected_extractor = self._fit_extractor(extractor, output) if is_checked else extractor
            activations = selected_extractor.convert_output(output, self.example_input)
        except Exception:
            for handle in hook_handles:
                handle.remove()
            raise
        stride = self._measure_stride(activations)
        is_standard = not uses_hooks and type(self.model) in (*CONVOLUTIONAL_CLASSES, *TRANSFORMER_CLASSES)
        return Selection(selected_extractor, activations, stride, is_standard, selected_extractor != extractor)

    @torch.no_grad()
    def _measure_is_channels_last(self, extractor: GenericExtractor, output: Tensor) -> bool:
        """Return whether the last dimension of the example's `output` is independent of the input's width.

        timm declares no layout for inner modules, and some models use both layouts.
        """
        padding = LAYOUT_TEST_PADDING_PIXELS // self.patch_size * self.patch_size
        wider_input = F.pad(self.example_input, (0, padding))
        return output.shape[-1] == extractor.compute_output(self.model, wider_input).shape[-1]

    def _fit_extractor(self, extractor: GenericExtractor, output: Any) -> GenericExtractor:
        """Return `extractor` with the layout or patch size under which `output` is a grid over the example input."""
        if not isinstance(output, Tensor) or output.ndim not in (3, 4):
            return extractor  # It rejects the output itself.
        if len(output) == 1 and output.ndim == 4:
            for is_channels_last in (extractor.is_channels_last, not extractor.is_channels_last):
                if self._is_image_grid(*(output.shape[1:3] if is_channels_last else output.shape[2:])):
                    return replace(extractor, is_channels_last=is_channels_last)
        elif len(output) == 1:
            if isinstance(self.model, Hiera) and extractor.uses_hooks:
                raise InputError("its tokens are not in the order of the image's rows")
            stage = self._get_stage()
            for patch_size in [self.patch_size] if stage is None else [self.patch_size, stage["reduction"]]:
                if self._is_token_grid(output.shape[1], patch_size):
                    return replace(extractor, patch_size=patch_size)
        raise InputError(f"its output of shape {tuple(output.shape)} is not a grid over the image")

    def _is_image_grid(self, row_count: int, column_count: int) -> bool:
        height, width = self.example_input.shape[2:]
        if height == width:
            return row_count == column_count
        return 1 / MAX_STRIDE_RATIO < (height / row_count) / (width / column_count) < MAX_STRIDE_RATIO

    def _is_token_grid(self, token_count: int, patch_size: int) -> bool:
        height, width = self.example_input.shape[2:]
        prefix_token_count = token_count - (height // patch_size) * (width // patch_size)
        return 0 <= prefix_token_count <= max(getattr(self.model, "num_prefix_tokens", 0), DEFAULT_MAX_PREFIX_TOKENS)
