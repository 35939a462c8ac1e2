"""What the voting detectors share: their configuration, anchors, and the decoding of vote maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from partwise.backbones import Backbone
from partwise.detection.base import PartDetector
from partwise.detection.regression import DeltaPredictor
from partwise.detection.voting import Voting
from partwise.errors import check_argument
from partwise.ops import boxes as box_ops
from partwise.ops.box_coder import cells_to_pixels, clip_to_boxes, decode_boxes
from partwise.ops.peaks import find_peaks, get_cell_centers, nms_by_group
from partwise.scenes import OBJECT_SIZE, ObjectInstance, get_part_boxes


@dataclass(frozen=True)
class VotingConfig:
    """The head's shape and the decoding settings. `lightning_modules.DeepVoting` documents the fields."""

    num_concepts: int = 256
    kernel_size: int = 15
    box_kernel_size: int = 15
    dropout: float = 0.5
    object_size: int = OBJECT_SIZE
    nms_iou: float = 0.3
    max_per_part: int = 20

    def __post_init__(self) -> None:
        for name in ("num_concepts", "object_size", "max_per_part"):
            value = getattr(self, name)
            check_argument(value > 0, name, value, "positive")
        for name in ("kernel_size", "box_kernel_size"):
            value = getattr(self, name)
            check_argument(value > 0 and value % 2 == 1, name, value, "odd and positive")
        check_argument(0 <= self.dropout < 1, "dropout", self.dropout, "in [0, 1)")
        check_argument(0 <= self.nms_iou <= 1, "nms_iou", self.nms_iou, "in [0, 1]")


class PartCandidates(NamedTuple):
    """N detections: (N, 4) boxes in image pixels, scores, labels, and each one's view and flat cell index in it."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    view_indices: Tensor
    cell_indices: Tensor

    def select(self, indices: Tensor) -> Self:
        return type(self)(*(values.index_select(0, indices) for values in self))

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*(torch.cat(field_values) for field_values in zip(*batches, strict=True)))


class VotingDetector(PartDetector):
    """Matches visual concepts against a backbone's features, and sums their votes. A subclass chooses the views.

    Attributes:
        anchors: (S, 2) width and height of each part's anchor, in cells.
    """

    head: Any
    anchors: Tensor

    def __init__(self, backbone: Backbone, parts: Mapping[str, int | str], config: VotingConfig) -> None:
        super().__init__(parts)
        self.backbone = backbone
        self.config = config
        self.register_buffer("anchors", torch.ones(len(parts), 2))

    @property
    def can_explain(self) -> bool:
        """False if a user has replaced the voting layer by a module without the `Voting` interface."""
        return isinstance(self.head.voting, Voting)

    def get_scale_factors(self, instance: ObjectInstance) -> np.ndarray | float:
        """Return the factors by which an object's width and height are rescaled for the backbone."""
        raise NotImplementedError

    def fit_anchors(self, instances: Sequence[ObjectInstance], anchor: Literal["mean"] | float = "mean") -> None:
        """Set each part's anchor to its mean size at the trained scale, or to a square of `anchor` pixels."""
        if anchor != "mean":
            self.anchors.fill_(anchor / self.backbone.stride)
            return
        sizes_by_part: dict[str, list[np.ndarray]] = {name: [] for name in self.parts}
        for instance in instances:
            sizes = box_ops.box_size(get_part_boxes(instance.parts)) * self.get_scale_factors(instance)
            for part, size in zip(instance.parts, sizes, strict=True):
                if not part.difficult:
                    sizes_by_part[part.name].append(size)
        mean_sizes = np.array([np.mean(sizes, axis=0) for sizes in sizes_by_part.values()])
        self.anchors.copy_(torch.from_numpy(mean_sizes / self.backbone.stride))

    def decode_votes(
        self, activations: Tensor, predict_deltas: DeltaPredictor, windows: Tensor, weights: Tensor, image_boxes: Tensor
    ) -> PartCandidates:
        """Return the detections at the positive peaks of the vote maps of K views, after NMS for each view and part.

        Args:
            activations: (K, H, W, V) concept activations, in the float16 that explanations keep.
            predict_deltas: The box regression on these views.
            windows: (K, 4) region of its image that each view spans.
            weights: (K,) factor of each view's scores.
            image_boxes: (K, 4) bounds of each view's image.
        """
        view_count, row_count, column_count, _ = activations.shape
        scores, cell_indices = find_peaks(self.head.voting(activations.float()), self.config.max_per_part)
        view_indices = torch.arange(view_count, device=scores.device)[:, None, None].expand_as(scores)
        labels = torch.arange(len(self.parts), device=scores.device)[:, None].expand_as(scores)

        batch_cell_indices = view_indices * (row_count * column_count) + cell_indices
        deltas_by_part = predict_deltas(batch_cell_indices.transpose(0, 1).flatten(1))
        deltas = deltas_by_part.unflatten(1, (view_count, -1)).transpose(0, 1)
        cell_boxes = decode_boxes(deltas, get_cell_centers(cell_indices, column_count), self.anchors[:, None])
        boxes = cells_to_pixels(cell_boxes, windows[:, None, None], row_count, column_count)

        fields = (boxes, scores * weights[:, None, None], labels, view_indices, cell_indices)
        candidates = PartCandidates(*(values.flatten(0, 2) for values in fields))
        candidates = candidates.select((scores.flatten() > 0).nonzero()[:, 0])
        group_indices = candidates.view_indices * len(self.parts) + candidates.labels
        candidates = candidates.select(
            nms_by_group(candidates.boxes, candidates.scores, group_indices, self.config.nms_iou)
        )

        clipped_boxes = clip_to_boxes(candidates.boxes, image_boxes[candidates.view_indices])
        has_area = (clipped_boxes[:, 2] > clipped_boxes[:, 0]) & (clipped_boxes[:, 3] > clipped_boxes[:, 1])
        return candidates._replace(boxes=clipped_boxes).select(has_area.nonzero()[:, 0])


def to_index_tensor(indices: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor(indices, dtype=torch.int64).to(device, non_blocking=True)
