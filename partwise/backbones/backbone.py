"""A timm model truncated at one layer, as a dense feature extractor."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.backbones.extractor_selection import EXTRACTOR_VERSION, ExtractorSelector
from partwise.backbones.extractors import Activations
from partwise.backbones.layers import resolve_layer
from partwise.backbones.pretrained import create_timm_model, get_fixed_input_size
from partwise.backbones.pruning import remove_unused_parameters, restore_as_frozen
from partwise.backbones.sources import SourceConfig, get_pretrained_weights_path, is_local_name, read_source_config
from partwise.errors import InputError, summarize_error
from partwise.runtime.attention import use_fastest_attention
from partwise.runtime.memory import trim_heap_periodically

DEFAULT_PATCH_SIZE = 16
PATCH_EMBEDDING_NAMES = ("patch_embed", "stem", "embeds")
# Height and width of the input that measures the output. It is not square, so that a fixed-size model rejects it.
EXAMPLE_INPUT_SHAPE = (224, 256)


def _get_patch_size(model: nn.Module) -> int:
    """Return the side of a patch in pixels, or `DEFAULT_PATCH_SIZE` for a model without a patch embedding."""
    encoder = getattr(model, "encoder", model)
    embedding = next((getattr(encoder, name) for name in PATCH_EMBEDDING_NAMES if hasattr(encoder, name)), None)
    patch_size = getattr(embedding, "patch_size", DEFAULT_PATCH_SIZE)
    return patch_size if isinstance(patch_size, int) else patch_size[0]


class Backbone(nn.Module):
    """Maps (B, 3, H, W) pixels in [0, 255] to (B, H / stride, W / stride, channels) L2-normalized features.

    Frozen features are rounded to float16, the dtype of the feature cache, so that caching changes no result.

    Args:
        name: A timm model, also as `hf-hub:REPOSITORY` or `local-dir:PATH`, or `googlenet` for torchvision's.
        layer: The layer whose output is returned; see `resolve_layer`.
        weights: Path of a local weights file, used instead of the hub's weights.
        fine_tune: Whether the parameters require gradients. Batch normalization statistics are always frozen.
        pretrained: False leaves the parameters uninitialized, for a caller that loads a state dict next.
        is_fixed_size: Whether every input has the `input_size` of the model's pretrained configuration. This permits
            models that accept no other size. None sets it for exactly those models.
        source_config: A saved model's copy of the config.json of an `hf-hub:` or `local-dir:` name.
        extractor_version: The version that a saved model was trained with; see `ExtractorSelector`.

    Attributes:
        architecture: The name of the model in timm's registry, without a tag.
        stride: Input pixels per feature map cell.
        channels: Feature dimension.
        patch_size: Patch size in pixels. The sides of a transformer's input must be multiples of it.
        has_class_token: Whether `compute_activations` returns a class token.
        has_hub_weights: Whether the weights equal the hub's, so that a saved model needs only their `digest`.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        name: str,
        layer: str | None = None,
        weights: str | None = None,
        fine_tune: bool = False,
        pretrained: bool = True,
        is_fixed_size: bool | None = False,
        source_config: SourceConfig | None = None,
        extractor_version: int = EXTRACTOR_VERSION,
    ) -> None:
        super().__init__()
        self.name = name
        self.fine_tune = fine_tune
        self.source_config = source_config or read_source_config(name)
        self.architecture = self.source_config["architecture"] if self.source_config else name.partition(".")[0]
        self.extractor_version = extractor_version
        self.has_hub_weights = pretrained and weights is None and not fine_tune and not is_local_name(name)

        if not pretrained:
            weights_path = None
        elif weights is None:
            weights_path = get_pretrained_weights_path(name)
        else:
            weights_path = Path(weights).expanduser()
        self.model: Any = create_timm_model(name, weights_path, self.source_config)
        self.model.eval()
        self.is_fixed_size = get_fixed_input_size(self.model) is not None if is_fixed_size is None else is_fixed_size
        self.layer = resolve_layer(self.model, layer)
        self.patch_size = _get_patch_size(self.model)

        for statistic in ("mean", "std"):
            values = 255 * torch.tensor(self.model.pretrained_cfg[statistic])
            if values.shape != (3,):
                raise InputError(f"backbone '{name}' takes {values.numel()} input channels; choose one for RGB images")
            self.register_buffer(statistic, values.view(3, 1, 1), persistent=False)

        self._truncate_model()
        if not fine_tune:
            self.model.requires_grad_(False)
        self.model.to(memory_format=torch.channels_last)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _truncate_model(self) -> None:
        """Run an example input to `self.layer`, record the output's geometry, and remove the unused parameters."""
        input_shape = self.model.pretrained_cfg["input_size"][1:] if self.is_fixed_size else EXAMPLE_INPUT_SHAPE
        height, width = (side // self.patch_size * self.patch_size for side in input_shape)
        example_input = torch.zeros(1, 3, height, width)
        selector = ExtractorSelector(self.model, self.layer, self.patch_size, example_input, self.is_fixed_size)
        try:
            selection = selector.select_extractor(self.extractor_version)
        except InputError as error:
            raise InputError(self._describe_failure(error)) from error

        self._extractor = selection.extractor
        self._is_standard = selection.is_standard
        self._differs_from_version_1 = selection.differs_from_version_1
        self.stride = selection.stride
        self.channels = selection.activations.feature_map.shape[3]
        self.has_class_token = selection.activations.class_token is not None

        removed_parameters = remove_unused_parameters(self.model, selection.activations.feature_map)
        if not self._is_standard:
            try:
                with torch.no_grad():
                    self._extractor(self.model, example_input)
            except Exception:  # The forward pass runs a layer that does not contribute to the feature map.
                restore_as_frozen(removed_parameters)

    def _describe_failure(self, error: InputError) -> str:
        fixed_side = get_fixed_input_size(self.model)
        if fixed_side is not None and not self.is_fixed_size:
            return (
                f"backbone '{self.name}' accepts only inputs of {fixed_side} x {fixed_side} pixels, and this model "
                "needs any size; choose another backbone, such as a ResNet, a ConvNeXt or a plain ViT"
            )
        return (
            f"backbone '{self.name}' has no feature map at layer '{self.layer}': {error}; "
            "choose another layer or backbone"
        )

    def compute_activations(self, pixels: Tensor) -> Activations:
        """Return the layer's output, before L2 normalization, for (B, 3, H, W) `pixels` in [0, 255]."""
        trim_heap_periodically(pixels)
        inputs = (pixels - self.mean) / self.std
        inputs = inputs.contiguous(memory_format=torch.channels_last)
        with use_fastest_attention(pixels.device):
            if self._is_standard or torch.compiler.is_compiling():
                return self._extractor(self.model, inputs)
            return self._extract_or_reject(inputs)

    def _extract_or_reject(self, inputs: Tensor) -> Activations:
        """Run a model that may accept only some input sizes, such as multiples of its attention window."""
        try:
            return self._extractor(self.model, inputs)
        except torch.OutOfMemoryError:
            raise
        except (AssertionError, RuntimeError, ValueError) as error:
            height, width = inputs.shape[2:]
            raise InputError(
                f"backbone '{self.name}' fails on an input of {width} x {height} pixels ({summarize_error(error)}); "
                "choose one that accepts any size, such as a ResNet, a ConvNeXt or a plain ViT"
            ) from error

    def forward(self, pixels: Tensor) -> Tensor:
        feature_map = self.compute_activations(pixels).feature_map
        features = F.normalize(feature_map.float(), dim=-1)
        return features if self.fine_tune else features.half()

    @property
    def device(self) -> torch.device:
        return self.mean.device

    def train(self, mode: bool = True) -> Self:
        """Keep the timm model in evaluation mode, which freezes its batch normalization statistics."""
        super().train(mode)
        self.model.eval()
        return self

    @cached_property
    def digest(self) -> str:
        """SHA-256 of the architecture, layer and weights. Saved models store it as `hub_hash`, so it is stable."""
        hasher = hashlib.sha256(f"{self.architecture} {self.layer}".encode())
        for tensor in (self.mean, self.std, *self.model.state_dict().values()):
            hasher.update(tensor.detach().cpu().contiguous().numpy().tobytes())
        return hasher.hexdigest()

    @property
    def cache_key(self) -> str:
        """Identifies the features. Checkpoints store a hash of it, so it is `digest` where the versions agree."""
        return f"{self.digest} v{self.extractor_version}" if self._differs_from_version_1 else self.digest
