"""Construction of torchvision's Faster R-CNN on VGG-16, or on a feature pyramid over a timm backbone."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor
from torchvision.ops import FeaturePyramidNetwork, MultiScaleRoIAlign

from partwise.backbones.pretrained import create_timm_model, get_fixed_input_size
from partwise.errors import InputError, check_argument
from partwise.runtime.precision import autocast_to, get_compute_dtype

REFERENCE_IMAGE_SIZE = 600
ANCHOR_SIZES = (32, 64, 128, 256, 512)  # At the reference image size
ANCHOR_RATIOS = (0.5, 1.0, 2.0)
MIN_SCORE = 0.001  # torchvision's 0.05 would drop the occluded parts, and so lower the AP.


@dataclass(frozen=True)
class FasterRCNNConfig:
    """`lightning_modules.FasterRCNN` documents the fields."""

    backbone: str = "vgg16.tv_in1k"
    image_size: int = 600
    pyramid_channels: int = 256
    num_proposals: int = 300
    num_regions: int = 128
    half_precision: bool = True

    def __post_init__(self) -> None:
        for name in ("image_size", "pyramid_channels", "num_proposals", "num_regions"):
            value = getattr(self, name)
            check_argument(value > 0, name, value, "positive")


class _AutocastWrapper(nn.Module):
    """Runs `layers` in half precision and returns float32, since torchvision would otherwise round its boxes too."""

    def __init__(self, layers: nn.Module, half_precision: bool) -> None:
        super().__init__()
        self.layers = layers
        self.half_precision = half_precision

    def forward(self, inputs: Any) -> Any:
        device = next(self.parameters()).device
        with autocast_to(get_compute_dtype(device) if self.half_precision else torch.float32, device):
            return tree_map_only(Tensor, Tensor.float, self.layers(inputs))


class PyramidBackbone(nn.Module):
    """A feature pyramid over the last four stages of a timm model."""

    def __init__(self, model: Any, channels: int) -> None:
        super().__init__()
        self.model = model
        self.pyramid = FeaturePyramidNetwork([stage["num_chs"] for stage in model.feature_info[-4:]], channels)

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        stages = self.model.forward_intermediates(pixels, indices=4, intermediates_only=True)
        return dict(self.pyramid({str(level): stage for level, stage in enumerate(stages)}))


def _get_vgg_components(model: Any, anchor_sizes: Sequence[int]) -> tuple[nn.Module, dict[str, Any]]:
    """Use conv5 at a stride of 16, and the pretrained fc6 and fc7 on each region."""
    model.features[:10].requires_grad_(False)
    head_layers: list[nn.Module] = [nn.Flatten()]
    for convolution in (model.pre_logits.fc1, model.pre_logits.fc2):
        linear = nn.Linear(convolution.weight[0].numel(), len(convolution.weight), device="meta")
        linear.weight = nn.Parameter(convolution.weight.flatten(1))
        linear.bias = convolution.bias
        head_layers += [linear, nn.ReLU(), nn.Dropout()]
    components = {
        "rpn_anchor_generator": AnchorGenerator((tuple(anchor_sizes),), (ANCHOR_RATIOS,)),
        "box_roi_pool": MultiScaleRoIAlign(["0"], 7, 2),
        "box_head": nn.Sequential(*head_layers),
    }
    return model.features[:-1], components


def _get_pyramid_components(model: Any, anchor_sizes: Sequence[int], channels: int) -> tuple[nn.Module, dict[str, Any]]:
    can_prune = hasattr(model, "prune_intermediate_layers")
    strides = [stage["reduction"] for stage in model.feature_info] if can_prune else []
    if len(strides) < 4 or strides[-2:] != [16, 32]:
        raise InputError("Faster R-CNN needs a VGG, or a backbone with stages of stride 4 to 32 such as a ResNet")
    if get_fixed_input_size(model) is not None:
        raise InputError("Faster R-CNN needs a backbone that accepts any input size, such as a ResNet")
    model.prune_intermediate_layers(4)
    sizes_by_level = [(size, round(1.41 * size)) for size in anchor_sizes[:3]] + [tuple(anchor_sizes[3:])]
    components = {
        "rpn_anchor_generator": AnchorGenerator(sizes_by_level, (ANCHOR_RATIOS,) * 4),
        "box_roi_pool": MultiScaleRoIAlign(["0", "1", "2", "3"], 7, 2, canonical_scale=anchor_sizes[3]),
    }
    return PyramidBackbone(model, channels), components


def build_network(num_parts: int, config: FasterRCNNConfig, weights_path: Path | None) -> FasterRCNN:
    """Return a network with one class for each part. Without `weights_path`, the caller must load all its weights."""
    model = create_timm_model(config.backbone, weights_path)
    anchor_sizes = [round(size * config.image_size / REFERENCE_IMAGE_SIZE) for size in ANCHOR_SIZES]
    is_vgg = type(model).__name__ == "VGG"
    if is_vgg:
        body, components = _get_vgg_components(model, anchor_sizes)
    else:
        body, components = _get_pyramid_components(model, anchor_sizes, config.pyramid_channels)
    backbone: Any = _AutocastWrapper(body.to(memory_format=torch.channels_last), config.half_precision)
    backbone.out_channels = model.num_features if is_vgg else config.pyramid_channels
    pre_nms_count = 6000 if is_vgg else 1000
    network = FasterRCNN(
        backbone,
        **components,
        box_predictor=FastRCNNPredictor(4096 if is_vgg else 1024, num_parts + 1),
        image_mean=model.pretrained_cfg["mean"],
        image_std=model.pretrained_cfg["std"],
        rpn_pre_nms_top_n_train=pre_nms_count,
        rpn_pre_nms_top_n_test=pre_nms_count,
        rpn_post_nms_top_n_train=1000,
        rpn_post_nms_top_n_test=config.num_proposals,
        box_batch_size_per_image=config.num_regions,
        box_score_thresh=MIN_SCORE,
        box_nms_thresh=0.3,
    )
    network.rpn.head = _AutocastWrapper(network.rpn.head, config.half_precision)
    network.roi_heads.box_head = _AutocastWrapper(network.roi_heads.box_head, config.half_precision)
    return network
