"""Faster R-CNN as a part detector."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torchvision.models.detection.image_list import ImageList

from partwise.detection.base import DetectionOutput, PartDetector, to_uint8_images
from partwise.detection.faster_rcnn.network import FasterRCNNConfig, PyramidBackbone, build_network
from partwise.detection.faster_rcnn.postprocessing import classify_regions, propose_regions
from partwise.features.extraction import batch_by_size
from partwise.io.images import Size
from partwise.ops.box_coder import cells_to_pixels, clip_to_boxes, pixels_to_cells
from partwise.ops.resampling import crop_and_resize, get_image_boxes
from partwise.runtime.precision import autocast_to
from partwise.transforms.crop import compute_scaled_size

MAX_LONG_EDGE_FACTOR = 1000 / 600

ImageDetections = tuple[Tensor, Tensor, Tensor]  # Boxes, scores and labels


class ProposalAnalysis(NamedTuple):
    """For DeepVoting's Table 2: the detections, each image's (P, 4) proposals, and the detections with extra ones."""

    detections: DetectionOutput
    proposals: list[Tensor]
    oracle_detections: DetectionOutput | None


def get_input_size(image_size: Size, short_edge: int) -> Size:
    scale = min(short_edge / min(image_size), short_edge * MAX_LONG_EDGE_FACTOR / max(image_size))
    return compute_scaled_size(*image_size, scale, stride=1)


def _join_detections(detections_by_image: Mapping[int, ImageDetections]) -> DetectionOutput:
    boxes, scores, labels = (torch.cat(field) for field in zip(*detections_by_image.values(), strict=True))
    image_indices = [
        torch.full_like(image_labels, index) for index, (_, _, image_labels) in detections_by_image.items()
    ]
    return DetectionOutput(boxes, scores, labels, torch.cat(image_indices), confidences=scores)


class FasterRCNNDetector(PartDetector):
    """Each part is a class. Batch statistics stay fixed, as is usual with batches this small.

    Args:
        parts: Each part's category id by its name.
        config: The architecture.
        weights_path: The backbone's pretrained weights. Without them, the caller must load all weights.
    """

    def __init__(
        self, parts: Mapping[str, int | str], config: FasterRCNNConfig, weights_path: Path | None = None
    ) -> None:
        super().__init__(parts)
        self.config = config
        self.network = build_network(len(parts), config, weights_path)

    @property
    def max_input_pixels(self) -> int:
        return int(MAX_LONG_EDGE_FACTOR * (3 * self.config.image_size) ** 2)

    def split_pretrained_layers(self) -> tuple[nn.Module, nn.Module]:
        """Return the pretrained layers and the new ones."""
        body = self.network.backbone.layers
        roi_heads = self.network.roi_heads
        if isinstance(body, PyramidBackbone):
            return body.model, nn.ModuleList([body.pyramid, self.network.rpn, roi_heads])
        return nn.ModuleList([body, roi_heads.box_head]), nn.ModuleList([self.network.rpn, roi_heads.box_predictor])

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.backbone.eval()
        return self

    def _extract_features(self, pixels: Tensor) -> tuple[ImageList, dict[str, Tensor]]:
        """Run the backbone on (B, 3, H, W) uint8 `pixels`."""
        transform = self.network.transform
        batch = transform.batch_images(list(transform.normalize(pixels / 255).unbind()))
        features = self.network.backbone(batch.contiguous(memory_format=torch.channels_last))
        images = ImageList(batch, [tuple(pixels.shape[2:])] * len(pixels))
        return images, features if isinstance(features, dict) else {"0": features}

    def compute_losses(self, pixels: Tensor, targets: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        """Return torchvision's four losses on (B, 3, H, W) uint8 `pixels` and targets with 1-based labels."""
        with autocast_to(torch.float32, self.device):
            images, features = self._extract_features(pixels)
            proposals, rpn_losses = self.network.rpn(images, features, targets)
            _, roi_losses = self.network.roi_heads(features, proposals, images.image_sizes, targets)
        return {**rpn_losses, **roi_losses}

    def analyze_proposals(self, images: Sequence[Tensor], extra_proposals: Sequence[Tensor] | None) -> ProposalAnalysis:
        """Detect parts; and again with each image's (N, 4) `extra_proposals` added to the RPN's, if they are given."""
        images = to_uint8_images(images)
        image_boxes = get_image_boxes(images)
        sizes = [get_input_size((image.shape[2], image.shape[1]), self.config.image_size) for image in images]

        def to_image_pixels(boxes: Tensor, index: int) -> Tensor:
            width, height = sizes[index]
            return clip_to_boxes(cells_to_pixels(boxes, image_boxes[index], height, width), image_boxes[index])

        def key_by_image(indices: list[int], results: list[ImageDetections]) -> dict[int, ImageDetections]:
            return {
                index: (to_image_pixels(boxes, index), scores, labels)
                for index, (boxes, scores, labels) in zip(indices, results, strict=True)
            }

        detections: dict[int, ImageDetections] = {}
        oracle_detections: dict[int, ImageDetections] = {}
        proposals: dict[int, Tensor] = {}
        with autocast_to(torch.float32, self.device):
            for indices in batch_by_size(sizes, self.device):
                width, height = sizes[indices[0]]
                pixels = crop_and_resize([images[index] for index in indices], (width, height))
                inputs, features = self._extract_features(pixels)
                batch_proposals = dict(zip(indices, propose_regions(self.network.rpn, inputs, features), strict=True))
                proposals |= {index: to_image_pixels(boxes, index) for index, boxes in batch_proposals.items()}
                classify = partial(classify_regions, self.network.roi_heads, inputs, features)
                detections |= key_by_image(indices, classify(list(batch_proposals.values())))
                if extra_proposals is not None:
                    extended_proposals = [
                        torch.cat([boxes, pixels_to_cells(extra_proposals[index], image_boxes[index], height, width)])
                        for index, boxes in batch_proposals.items()
                    ]
                    oracle_detections |= key_by_image(indices, classify(extended_proposals))

        return ProposalAnalysis(
            _join_detections(detections),
            [proposals[index] for index in range(len(images))],
            _join_detections(oracle_detections) if oracle_detections else None,
        )

    def forward(self, images: Sequence[Tensor]) -> DetectionOutput:
        return self.analyze_proposals(images, extra_proposals=None).detections
