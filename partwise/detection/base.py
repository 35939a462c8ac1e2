"""The interface of all part detectors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn


class VotingViews(NamedTuple):
    """What a voting detector's scores were computed from. K is the number of views: crops or whole images.

    Attributes:
        activations: The (H, W, V) float16 concept activations of each view.
        windows: (K, 4) region of its image that each view spans.
        weights: (K,) factor of all votes in each view.
        image_indices: The image of each view.
        peaks: (N, 2) view and flat cell index of each detection.
    """

    activations: list[Tensor]
    windows: Tensor
    weights: Tensor
    image_indices: list[int]
    peaks: Tensor


class DetectionOutput(NamedTuple):
    """The N part detections in B images. Those of one image are in order of descending score.

    Attributes:
        boxes: (N, 4) `xyxy` in pixels.
        scores: (N,) ranking scores.
        labels: (N,) indices into the detector's `parts`.
        image_indices: (N,) the image of each detection.
        confidences: (N,) probabilities of being a true positive, if the detector estimates them.
        visible: (N,) whether each part is visible rather than inferred, if the detector estimates that.
        object_sizes: (B,) short edge of each image's main object, if the detector estimates it.
        object_boxes: (K, 4) the object in each of `views`, if the detector locates objects.
        views: The evidence of a voting detector.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    image_indices: Tensor
    confidences: Tensor | None = None
    visible: Tensor | None = None
    object_sizes: Tensor | None = None
    object_boxes: Tensor | None = None
    views: VotingViews | None = None


def to_uint8_images(images: Sequence[Tensor]) -> list[Tensor]:
    """Accept (3, H, W) images as bytes, or as floats in [0, 1] like torchvision's detectors."""
    return [(255 * image).round().to(torch.uint8) if image.is_floating_point() else image for image in images]


class PartDetector(nn.Module):
    """`forward` maps a sequence of (3, H, W) RGB images of any sizes to a `DetectionOutput`.

    Args:
        parts: Each part's category id by its name, in the order of the model's channels.
    """

    def __init__(self, parts: Mapping[str, int | str]) -> None:
        super().__init__()
        self.parts = dict(parts)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def max_input_pixels(self) -> int:
        """The image area beyond which more resolution is not used, so that a caller may downscale to it."""
        raise NotImplementedError
