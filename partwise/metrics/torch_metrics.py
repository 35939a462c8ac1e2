"""torchmetrics metrics that count each sample once, even if a distributed sampler repeats it as padding."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torchmetrics import Metric

from partwise.metrics import voc_ap
from partwise.metrics.rankings import GROUND_TRUTH, create_ranking
from partwise.metrics.voc_ap import FloatArray, IntArray, Interpolation
from partwise.ops import boxes as box_ops

SAMPLE_ID_COLUMN = 0
ROW_NUMBER_COLUMN = 1
INDEX_COLUMN_COUNT = 2


def _to_numpy(values: ArrayLike | Tensor, dtype: type) -> Any:
    if isinstance(values, Tensor):
        values = values.detach().cpu().double()  # NumPy has no bfloat16.
    return np.asarray(values, dtype)


class _DeduplicatingMetric(Metric):
    """Stores rows of `column_count` float64 values per sample, and keeps only the first update of each sample id.

    Each stored row is prefixed with the sample id and the row's number within its update. Row number 0 is a header
    that marks the start of an update. The values are stored as their int64 bit patterns, which every device supports.
    The state stays on the CPU, and is copied to `self.device` in one transfer only to be gathered across ranks.
    """

    full_state_update = False
    rows: list[Tensor] | Tensor  # A tensor while synchronized

    def __init__(self, column_count: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.column_count = column_count
        self.add_state("rows", default=[], dist_reduce_fx="cat")

    def _append_rows(self, sample_id: int, rows: FloatArray) -> None:
        table = np.zeros((1 + len(rows), INDEX_COLUMN_COUNT + self.column_count))
        table[:, SAMPLE_ID_COLUMN] = int(sample_id)
        table[:, ROW_NUMBER_COLUMN] = np.arange(len(table))
        table[1:, INDEX_COLUMN_COUNT:] = rows
        assert isinstance(self.rows, list), "update() cannot be called while the metric is synchronized"
        self.rows.append(torch.from_numpy(table.view(np.int64)))

    def _concatenate_state(self) -> Tensor:
        """Return the state as one CPU tensor. Without samples, it still has the width and dtype of other ranks'."""
        if isinstance(self.rows, Tensor):
            return self.rows.cpu()
        empty_table = torch.zeros(0, INDEX_COLUMN_COUNT + self.column_count, dtype=torch.int64, device="cpu")
        return torch.cat([empty_table, *(table.cpu() for table in self.rows)])

    def _sync_dist(self, *args: Any, **kwargs: Any) -> None:
        # `sync` has saved the local state at this point, and `unsync` restores it.
        self.rows = [self._concatenate_state().to(self.device)]
        super()._sync_dist(*args, **kwargs)

    def _get_unique_table(self) -> FloatArray:
        """Return the rows of the first update of each sample, sorted by the sample id, which is prepended to them."""
        table = self._concatenate_state().numpy().view(np.float64)
        is_header = table[:, ROW_NUMBER_COLUMN] == 0
        update_indices = is_header.cumsum() - 1
        _, first_update_indices = np.unique(table[is_header, SAMPLE_ID_COLUMN], return_index=True)
        table = table[np.isin(update_indices, first_update_indices) & ~is_header]
        sort_order = np.argsort(table[:, SAMPLE_ID_COLUMN], kind="stable")
        return np.delete(table[sort_order], ROW_NUMBER_COLUMN, axis=1)

    def gather_table(self) -> FloatArray:
        """Return the (N, 1 + column_count) sample ids and rows of all ranks. Every rank must call this."""
        with self.sync_context():
            return self._get_unique_table()


class AveragePrecision(_DeduplicatingMetric):
    """The PASCAL VOC average precision of each class, which is NaN for a class without ground truth.

    Args:
        num_classes: Labels are in [0, num_classes).
        iou: Minimum IoU of a true positive.
        interpolation: `all-point` as in VOC 2010, or `11-point` as in VOC 2007.
    """

    higher_is_better = True
    is_differentiable = False

    def __init__(
        self, num_classes: int, iou: float = 0.5, interpolation: Interpolation = "all-point", **kwargs: Any
    ) -> None:
        super().__init__(column_count=3, **kwargs)
        self.num_classes = num_classes
        self.iou = iou
        self.interpolation = interpolation

    def update(
        self,
        sample_id: int,
        boxes: ArrayLike | Tensor,
        scores: ArrayLike | Tensor,
        labels: ArrayLike | Tensor,
        true_boxes: ArrayLike | Tensor,
        true_labels: ArrayLike | Tensor,
        difficult: ArrayLike | Tensor = False,
    ) -> None:
        """Add the detections and the ground truth of one image.

        Args:
            sample_id: Identifies the image across ranks. Later updates with the same id are discarded.
            boxes: (N, 4) detected `xyxy` boxes.
            scores: (N,) detection scores, in any range.
            labels: (N,) class indices of the detections.
            true_boxes: (M, 4) ground-truth `xyxy` boxes.
            true_labels: (M,) class indices of the ground truth.
            difficult: (M,) mask of the ground-truth boxes to ignore, or one value for all.
        """
        detected_boxes = box_ops.as_boxes(_to_numpy(boxes, np.float64))
        detected_scores = _to_numpy(scores, np.float64)
        detected_labels = _to_numpy(labels, np.int64)
        target_boxes = box_ops.as_boxes(_to_numpy(true_boxes, np.float64))
        target_labels = _to_numpy(true_labels, np.int64)
        is_difficult = np.broadcast_to(_to_numpy(difficult, bool), target_labels.shape)

        ground_truth = voc_ap.GroundTruth(target_boxes, target_labels, is_difficult)
        outcomes = voc_ap.match_detections(detected_boxes, detected_scores, detected_labels, ground_truth, self.iou)
        detection_rows = np.column_stack([detected_labels, detected_scores, outcomes])
        ground_truth_rows = np.reshape([(label, 0, GROUND_TRUTH) for label in target_labels[~is_difficult]], (-1, 3))
        self._append_rows(sample_id, np.vstack([detection_rows, ground_truth_rows]))

    def compute_class_aps(self, interpolation: Interpolation) -> FloatArray:
        """Return the (num_classes,) APs of this rank's samples, or of all ranks' inside `sync_context`."""
        _, labels, scores, outcomes = self._get_unique_table().T
        labels = labels.astype(np.int64)
        outcomes = outcomes.astype(np.int64)
        is_detection = outcomes != GROUND_TRUTH
        positive_counts = np.bincount(labels[~is_detection], minlength=self.num_classes)
        return voc_ap.compute_average_precisions(
            scores[is_detection], labels[is_detection], outcomes[is_detection], positive_counts, interpolation
        )

    def gather_ranking(self) -> IntArray:
        """Return the ranking of the samples of all ranks. Every rank must call this."""
        table = self.gather_table()
        sample_ids, labels, outcomes = table[:, [0, 1, 3]].T.astype(np.int64)
        return create_ranking(sample_ids, labels, table[:, 2], outcomes)

    def compute(self) -> Tensor:
        return torch.from_numpy(self.compute_class_aps(self.interpolation))


class RowAccumulator(_DeduplicatingMetric):
    """Collects any number of rows of `column_count` values per sample."""

    def update(self, sample_id: int, rows: ArrayLike) -> None:
        self._append_rows(sample_id, np.asarray(rows, np.float64).reshape(-1, self.column_count))

    def compute(self) -> Tensor:
        return torch.from_numpy(self._get_unique_table()[:, 1:])
