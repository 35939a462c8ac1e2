"""ScaleNet: the size of the object in an image (DeepVoting, section 3.4)."""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.backbones import Backbone
from partwise.detection.base import to_uint8_images
from partwise.detection.deepvoting.scale_heads import DenseHead, FullyConnectedHead
from partwise.features.extraction import batch_by_size
from partwise.ops.resampling import crop_and_resize, get_image_boxes
from partwise.runtime.precision import autocast_to
from partwise.transforms.crop import compute_letterboxed_size

INPUT_SIDE_PIXELS = 224
SIZE_FRACTION_RANGE = (0.02, 1.0)  # Of the image's long edge

ScaleHead = Literal["dense", "fc"]


class ScaleModel(nn.Module):
    """Predicts the short edge of an image's object from a copy of the image that is letterboxed to 224 pixels."""

    def __init__(self, backbone: Backbone, head: ScaleHead = "dense") -> None:
        super().__init__()
        self.backbone = backbone
        self.head_type = head
        self.head = {"dense": DenseHead, "fc": FullyConnectedHead}[head](backbone.channels)
        self.head.to(memory_format=torch.channels_last)  # The layout of the features
        self.input_side = round(INPUT_SIDE_PIXELS / backbone.stride) * backbone.stride

    @property
    def device(self) -> torch.device:
        return self.backbone.device

    @property
    def max_input_pixels(self) -> int:
        return (4 * self.input_side) ** 2

    def _letterbox(self, image: Tensor) -> Tensor:
        """Return a (1, 3, side, side) input, padded with the image's mean color as `CropTransform` pads it."""
        width, height = compute_letterboxed_size(image.shape[2], image.shape[1], self.input_side)
        pixels = crop_and_resize([image], (width, height)).float()
        left = (self.input_side - width) // 2
        top = (self.input_side - height) // 2
        padding = (left, self.input_side - width - left, top, self.input_side - height - top)
        mean_color = pixels.mean(dim=(2, 3), keepdim=True).round()
        return (F.pad(pixels - mean_color, padding) + mean_color).to(torch.uint8)

    def forward(self, images: Sequence[Tensor]) -> Tensor:
        """Return the (B,) short edges, in pixels, of the objects in (3, H, W) `images`."""
        inputs = [self._letterbox(image) for image in to_uint8_images(images)]
        batches = batch_by_size([(self.input_side, self.input_side)] * len(inputs), self.device)
        feature_batches = [self.backbone(torch.cat([inputs[index] for index in indices])) for indices in batches]
        with autocast_to(torch.float32, self.device):  # A CPU's bfloat16 autocast cannot concatenate float16.
            features = torch.cat(feature_batches).float().permute(0, 3, 1, 2)
            size_fractions: Tensor = self.head(features).exp().clamp(*SIZE_FRACTION_RANGE)
        return size_fractions * get_image_boxes(images).amax(dim=1)

    def compute_loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        """Return the mean loss on a batch of `ScaleViews`. Views without an object do not count."""
        losses = self.head.compute_losses(batch["features"].float().permute(0, 3, 1, 2), batch["object_boxes"])
        return (losses * batch["has_object"]).sum() / batch["has_object"].sum().clamp_min(1)
