"""The network of the `detect` recipe: it locates objects, and lets concepts vote in a crop of each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_area, box_iou

from partwise.backbones import Backbone
from partwise.detection.base import DetectionOutput, VotingViews, to_uint8_images
from partwise.detection.two_stage.calibration import Calibration
from partwise.detection.two_stage.geometry import CropGeometry
from partwise.detection.two_stage.head import GatedHead, apply_gates
from partwise.detection.two_stage.locator import Locator
from partwise.detection.two_stage.mahalanobis_gate import MahalanobisGate
from partwise.detection.two_stage.object_decoding import (
    ScoredBoxes,
    Voters,
    decode_objects,
    select_voters,
    suppress_duplicates,
)
from partwise.detection.voting_detector import PartCandidates, VotingConfig, VotingDetector, to_index_tensor
from partwise.errors import check_argument
from partwise.features.extraction import batch_by_size
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.box_coder import cells_to_pixels, clip_to_boxes, pixels_to_cells
from partwise.ops.cells import compute_cell_coverage
from partwise.ops.peaks import nms_by_group
from partwise.ops.resampling import crop_and_resize, get_image_boxes
from partwise.runtime.precision import autocast_to, get_compute_dtype
from partwise.scenes import ObjectInstance
from partwise.transforms.crop import FILL_COLOR

MIN_RELIABLE_SIZE_CELLS = 8  # An object that spans fewer cells of the full view is located again in its crop.
CONVERGENCE_IOU = 0.8  # It is cropped again if the two boxes overlap less.
MIN_OBJECT_SCORE = 0.4  # Of every object but an image's first
VISIBLE_GATE = 0.5
MAX_CROP_MAGNIFICATION = 4  # Of a crop over the full view, for the smallest object that the locator resolves


@dataclass(frozen=True)
class TwoStageConfig(VotingConfig):
    """`lightning_modules.Detect` documents the fields."""

    occlusion: float = 0.6
    max_objects: int = 12
    max_reframings: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_argument(0 <= self.occlusion <= 1, "occlusion", self.occlusion, "in [0, 1]")
        check_argument(self.max_objects > 0, "max_objects", self.max_objects, "positive")
        check_argument(self.max_reframings >= 0, "max_reframings", self.max_reframings, "zero or more")

    @property
    def edge_quantile_offset(self) -> float:
        """A locator that was trained without occlusion underestimates the box of an occluded object."""
        return 0.0 if self.occlusion else 0.15


class ObjectProposals(NamedTuple):
    """K objects in the order of their images: (K, 4) boxes, (K,) scores, and each one's image."""

    boxes: Tensor
    scores: Tensor
    image_indices: list[int]

    def select(self, indices: list[int]) -> Self:
        return type(self)(self.boxes[indices], self.scores[indices], [self.image_indices[index] for index in indices])


def compute_visibility(boxes: Tensor, object_boxes: Tensor, windows: Tensor, gates: Tensor) -> Tensor:
    """Return whether the mean gate exceeds one half where each of (N, 4) `boxes` overlaps its object.

    `object_boxes` (N, 4), `windows` (N, 4) and `gates` (N, H, W) describe the crop of each box.
    """
    _, row_count, column_count = gates.shape
    cell_boxes = pixels_to_cells(clip_to_boxes(boxes, object_boxes), windows, row_count, column_count)
    coverage = compute_cell_coverage(cell_boxes, row_count, column_count)
    return (coverage * (gates.flatten(1) - VISIBLE_GATE)).sum(dim=1) > 0


class TwoStageDetector(VotingDetector):
    """Detects the parts of every object in an image, with their confidences and visibility.

    Every object is stretched to fill a crop of one size, so the offsets between its parts do not depend on its size.
    """

    head: GatedHead
    config: TwoStageConfig

    def __init__(
        self, backbone: Backbone, parts: Mapping[str, int | str], config: TwoStageConfig, geometry: CropGeometry
    ) -> None:
        super().__init__(backbone, parts, config)
        self.geometry = geometry
        self.outlier_gate = MahalanobisGate(backbone.channels)
        self.locator = Locator(backbone.channels)
        self.head = GatedHead(backbone.channels, len(parts), config)
        self.calibration = Calibration()

    @property
    def crop_size(self) -> Size:
        return self.geometry.get_crop_size(self.backbone.stride)

    @property
    def max_input_pixels(self) -> int:
        return self.geometry.full_view_cells * (MAX_CROP_MAGNIFICATION * self.backbone.stride) ** 2

    def get_scale_factors(self, instance: ObjectInstance) -> np.ndarray:
        return np.array(self.crop_size) / box_ops.box_size(self.geometry.get_crop_window(instance.box))

    def compute_gates(self, features: Tensor, gate_logits: Tensor) -> Tensor:
        """Return (B, H, W) gates: a cell is no outlier and, if training had occluders, does not resemble one."""
        inlier_gates: Tensor = self.outlier_gate(features)
        return inlier_gates * gate_logits.detach().sigmoid() if self.config.occlusion else inlier_gates

    def _extract_features(self, images: Sequence[Tensor], size: Size, windows: Tensor) -> Tensor:
        """Return the float16 (N, H, W, D) features of one window of each image."""
        feature_batches = []
        for indices in batch_by_size([size] * len(images), self.device):
            batch = slice(indices[0], indices[-1] + 1)
            pixels = crop_and_resize(images[batch], size, windows[batch], fill_color=FILL_COLOR)
            with autocast_to(get_compute_dtype(self.device), self.device):
                feature_batches.append(self.backbone(pixels))
        return torch.cat(feature_batches)

    def _extract_crop_features(self, images: Sequence[Tensor], objects: ObjectProposals) -> Tensor:
        object_images = [images[image_index] for image_index in objects.image_indices]
        return self._extract_features(object_images, self.crop_size, self.geometry.get_crop_windows(objects.boxes))

    def _predict_voters(self, features: Tensor, windows: Tensor) -> Voters:
        standardized = self.outlier_gate.standardize(features)
        logits, cell_boxes, log_errors = self.locator(standardized)
        probabilities = logits.sigmoid() * self.outlier_gate(standardized).flatten(1)
        boxes = cells_to_pixels(cell_boxes, windows[:, None], features.shape[1], features.shape[2])
        return select_voters(probabilities, boxes, log_errors)

    def _decode_objects(self, voters: Voters, image_boxes: Tensor) -> ScoredBoxes:
        objects = decode_objects(voters, self.config.max_objects, self.config.edge_quantile_offset)
        return objects._replace(boxes=clip_to_boxes(objects.boxes, image_boxes[:, None]))

    def locate_objects(self, images: Sequence[Tensor], image_boxes: Tensor) -> ObjectProposals:
        """Return the objects in a full view of each image. Every image has at least one."""
        stride = self.backbone.stride
        sizes = [self.geometry.get_full_view_size(image.shape[2], image.shape[1], stride) for image in images]
        voter_batches = []
        batch_order = []
        for indices in batch_by_size(sizes, self.device):
            windows = image_boxes[to_index_tensor(indices, self.device)]
            features = self._extract_features([images[index] for index in indices], sizes[indices[0]], windows)
            voter_batches.append(self._predict_voters(features, windows))
            batch_order += indices
        voters = Voters.concatenate(voter_batches, to_index_tensor(np.argsort(batch_order).tolist(), self.device))

        boxes, scores, is_valid = self._decode_objects(voters, image_boxes)
        if is_valid.shape[1] == 1:
            return ObjectProposals(boxes[:, 0], scores[:, 0], list(range(len(images))))
        image_indices, cluster_indices = is_valid.nonzero().unbind(dim=1)
        return ObjectProposals(
            boxes[image_indices, cluster_indices], scores[image_indices, cluster_indices], image_indices.tolist()
        )

    def _refine_small_objects(
        self, images: Sequence[Tensor], image_boxes: Tensor, objects: ObjectProposals, features: Tensor
    ) -> None:
        """Locate each small object again in its crop, and update `objects` and `features` in place if it has moved."""
        object_image_boxes = image_boxes[objects.image_indices]
        min_reliable_areas = box_area(object_image_boxes) * MIN_RELIABLE_SIZE_CELLS**2 / self.geometry.full_view_cells
        pending = torch.arange(len(objects.boxes), device=self.device)
        for _ in range(self.config.max_reframings):
            pending = pending[box_area(objects.boxes[pending]) < min_reliable_areas[pending]]
            if len(pending) == 0:
                return
            boxes = objects.boxes[pending]
            voters = self._predict_voters(features[pending], self.geometry.get_crop_windows(boxes))
            candidates = self._decode_objects(voters, object_image_boxes[pending])
            ious = box_iou(boxes[:, None], candidates.boxes)[:, 0].nan_to_num()
            best_indices = (candidates.scores * ious).masked_fill(~candidates.is_valid, -1).argmax(dim=1)
            best = (torch.arange(len(pending), device=self.device), best_indices)
            objects.scores[pending] = candidates.scores[best]

            has_moved = (candidates.scores[best] >= MIN_OBJECT_SCORE) & (ious[best] < CONVERGENCE_IOU)
            pending = pending[has_moved]
            if len(pending) == 0:
                return
            objects.boxes[pending] = candidates.boxes[best][has_moved]
            features[pending] = self._extract_crop_features(images, objects.select(pending.tolist()))

    def _find_distinct_objects(self, objects: ObjectProposals) -> list[int]:
        """Return the indices of the objects that are confident, and that refinement has not merged with another."""
        object_counts = list(Counter(objects.image_indices).values())
        boxes = pad_sequence(list(objects.boxes.split(object_counts)), batch_first=True)
        scores = pad_sequence(list(objects.scores.split(object_counts)), batch_first=True, padding_value=-1)
        keep_mask = suppress_duplicates(ScoredBoxes(boxes, scores, scores >= 0), MIN_OBJECT_SCORE)
        return keep_mask[scores >= 0].nonzero()[:, 0].tolist()

    def _detect_in_crops(
        self, features: Tensor, windows: Tensor, object_scores: Tensor, image_boxes: Tensor
    ) -> tuple[PartCandidates, Tensor, Tensor]:
        """Return the detections in K crops, their (K, H, W, V) gated float16 activations, and their (K, H, W) gates."""
        candidate_batches = []
        activation_batches = []
        gate_batches = []
        for indices in batch_by_size([self.crop_size] * len(features), self.device):
            batch = slice(indices[0], indices[-1] + 1)
            standardized = self.outlier_gate.standardize(features[batch])
            activations, gate_logits = self.head(standardized)
            gates = self.compute_gates(standardized, gate_logits)
            gated_activations = apply_gates(activations, gates)
            predict_deltas = partial(self.head.predict_deltas, activations, gated_activations, gates)
            activation_batches.append(gated_activations.half())
            gate_batches.append(gates)
            candidates = self.decode_votes(
                activation_batches[-1], predict_deltas, windows[batch], object_scores[batch], image_boxes[batch]
            )
            candidate_batches.append(candidates._replace(view_indices=candidates.view_indices + batch.start))
        return PartCandidates.concatenate(candidate_batches), torch.cat(activation_batches), torch.cat(gate_batches)

    def _merge_objects(self, candidates: PartCandidates, object_image_indices: Tensor) -> PartCandidates:
        """Run NMS for each part across the objects of each image that has several."""
        image_indices = object_image_indices[candidates.view_indices]
        has_several_objects = (object_image_indices.bincount() > 1)[image_indices]
        shared_groups = image_indices * len(self.parts) + candidates.labels
        singleton_groups = -1 - torch.arange(len(image_indices), device=self.device)
        group_indices = shared_groups.where(has_several_objects, singleton_groups)
        return candidates.select(nms_by_group(candidates.boxes, candidates.scores, group_indices, self.config.nms_iou))

    def _prepare_objects(
        self, images: Sequence[Tensor], image_boxes: Tensor, object_boxes: Sequence[Tensor] | None
    ) -> tuple[ObjectProposals, Tensor]:
        """Return the given or located objects, and the features of their crops."""
        if object_boxes is not None:
            boxes = torch.cat(list(object_boxes))
            image_indices = [
                index for index, image_objects in enumerate(object_boxes) for _ in range(len(image_objects))
            ]
            objects = ObjectProposals(boxes, torch.ones_like(boxes[:, 0]), image_indices)
            return objects, self._extract_crop_features(images, objects)

        objects = self.locate_objects(images, image_boxes)
        features = self._extract_crop_features(images, objects)
        if self.config.max_reframings > 0:
            self._refine_small_objects(images, image_boxes, objects, features)
        if len(objects.image_indices) == len(images):
            return objects, features
        distinct_indices = self._find_distinct_objects(objects)
        return objects.select(distinct_indices), features[distinct_indices]

    def forward(self, images: Sequence[Tensor], object_boxes: Sequence[Tensor] | None = None) -> DetectionOutput:
        """Detect parts in (3, H, W) `images`.

        `object_boxes` replaces the locator: one (K, 4) tensor for each image, with K of at least 1.
        """
        images = to_uint8_images(images)
        image_boxes = get_image_boxes(images)
        with autocast_to(torch.float32, self.device):  # Half-precision votes would tie.
            objects, features = self._prepare_objects(images, image_boxes, object_boxes)
            object_image_indices = to_index_tensor(objects.image_indices, self.device)
            windows = self.geometry.get_crop_windows(objects.boxes)
            candidates, activations, gates = self._detect_in_crops(
                features, windows, objects.scores, image_boxes[object_image_indices]
            )
            if len(objects.image_indices) > len(images):
                candidates = self._merge_objects(candidates, object_image_indices)

        object_indices = candidates.view_indices
        visible = compute_visibility(
            candidates.boxes, objects.boxes[object_indices], windows[object_indices], gates[object_indices]
        )
        main_object_indices = [objects.image_indices.index(image_index) for image_index in range(len(images))]
        main_boxes = objects.boxes[to_index_tensor(main_object_indices, self.device)]
        peaks = torch.stack([object_indices, candidates.cell_indices], dim=1)
        return DetectionOutput(
            candidates.boxes,
            candidates.scores,
            candidates.labels,
            object_image_indices[object_indices],
            confidences=self.calibration(candidates.scores),
            visible=visible,
            object_sizes=(main_boxes[:, 2:] - main_boxes[:, :2]).amin(dim=1),
            object_boxes=objects.boxes,
            views=VotingViews(list(activations.unbind()), windows, objects.scores, objects.image_indices, peaks),
        )
