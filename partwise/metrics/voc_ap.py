"""PASCAL VOC average precision in NumPy, vectorized over images and classes.

A group is an integer that identifies one class in one image. A detection can match only ground truth of its group.
"""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

# The outcomes of matching a detection.
TRUE_POSITIVE = 1
FALSE_POSITIVE = 0
IGNORED = -1

Interpolation = Literal["all-point", "11-point"]
IntArray = NDArray[np.int64]
FloatArray = NDArray[np.float64]


class GroundTruth(NamedTuple):
    """(M, 4) `xyxy` boxes, their (M,) groups, and an (M,) mask of the boxes that evaluation ignores."""

    boxes: Boxes
    groups: IntArray
    difficult: NDArray[np.bool_]


def find_best_ground_truth(boxes: Boxes, groups: IntArray, ground_truth: GroundTruth) -> tuple[IntArray, FloatArray]:
    """Find the ground-truth box of the same group with the highest IoU for each detection, the first one on a tie.

    Args:
        boxes: (N, 4) detected boxes.
        groups: (N,) group of each detection.
        ground_truth: The boxes to match.

    Returns:
        (N,) indices into `ground_truth` and (N,) IoUs. They are 0 and -1 where the group has no ground truth.
    """
    sort_order = np.argsort(ground_truth.groups, kind="stable")
    sorted_groups = ground_truth.groups[sort_order]
    cursors = np.searchsorted(sorted_groups, groups, side="left")
    group_ends = np.searchsorted(sorted_groups, groups, side="right")
    best_indices = np.zeros(len(boxes), np.int64)
    best_ious = np.full(len(boxes), -1.0)

    # Each iteration compares every detection with the next box of its group, which keeps the memory linear in N.
    active_indices = np.flatnonzero(cursors < group_ends)
    while len(active_indices) > 0:
        candidate_indices = sort_order[cursors[active_indices]]
        ious = box_ops.box_iou(boxes[active_indices], ground_truth.boxes[candidate_indices])
        is_better = ious > best_ious[active_indices]
        improved_indices = active_indices[is_better]
        best_indices[improved_indices] = candidate_indices[is_better]
        best_ious[improved_indices] = ious[is_better]
        cursors[active_indices] += 1
        active_indices = active_indices[cursors[active_indices] < group_ends[active_indices]]
    return best_indices, best_ious


def match_detections(
    boxes: Boxes, scores: FloatArray, groups: IntArray, ground_truth: GroundTruth, iou_threshold: float = 0.5
) -> IntArray:
    """Return the (N,) outcome of each detection: `TRUE_POSITIVE`, `FALSE_POSITIVE` or `IGNORED`.

    A detection matches only the ground-truth box with the highest IoU, if that is at least `iou_threshold`. Of the
    matches of one box, that with the highest score is a true positive. All matches of a difficult box are ignored.
    """
    best_indices, best_ious = find_best_ground_truth(boxes, groups, ground_truth)
    matched_indices = np.flatnonzero(best_ious >= iou_threshold)
    matched_indices = matched_indices[np.argsort(-scores[matched_indices], kind="stable")]
    target_indices = best_indices[matched_indices]
    _, first_occurrences = np.unique(target_indices, return_index=True)

    outcomes = np.full(len(boxes), FALSE_POSITIVE)
    outcomes[matched_indices[first_occurrences]] = TRUE_POSITIVE
    outcomes[matched_indices[ground_truth.difficult[target_indices]]] = IGNORED
    return outcomes


def _compute_class_ap(is_true_positive: NDArray[np.bool_], positive_count: int, interpolation: Interpolation) -> float:
    """Return the AP of one class from its detections in order of descending score, or NaN without positives."""
    if positive_count == 0:
        return np.nan
    true_positive_ranks = np.flatnonzero(is_true_positive) + 1
    true_positive_count = len(true_positive_ranks)
    precisions = np.arange(1, true_positive_count + 1) / true_positive_ranks
    interpolated_precisions = np.maximum.accumulate(precisions[::-1])[::-1]
    if interpolation == "all-point":
        return float(interpolated_precisions.sum() / positive_count)

    # The true positives that reach a recall of 0, 0.1, ..., 1. Integer ceiling division avoids rounding errors.
    required_counts = np.maximum((np.arange(11) * positive_count + 9) // 10, 1)
    reached_counts = required_counts[required_counts <= true_positive_count]
    return float(interpolated_precisions[reached_counts - 1].sum() / 11)


def compute_average_precisions(
    scores: FloatArray,
    labels: IntArray,
    outcomes: IntArray,
    positive_counts: IntArray,
    interpolation: Interpolation = "all-point",
) -> FloatArray:
    """Return the (C,) AP of each class, which is NaN for a class without ground truth.

    Args:
        scores: (N,) detection scores. Detections with equal scores are ranked in their given order.
        labels: (N,) class indices.
        outcomes: (N,) results of `match_detections`.
        positive_counts: (C,) number of ground-truth boxes per class, without the difficult ones.
        interpolation: `all-point` as in VOC 2010, or `11-point` as in VOC 2007.
    """
    indices = np.flatnonzero(outcomes != IGNORED)
    indices = indices[np.lexsort((-scores[indices], labels[indices]))]
    class_starts = np.searchsorted(labels[indices], np.arange(1, len(positive_counts)))
    class_masks = np.split(outcomes[indices] == TRUE_POSITIVE, class_starts)
    return np.array(
        [
            _compute_class_ap(class_masks[label], positive_count, interpolation)
            for label, positive_count in enumerate(positive_counts)
        ]
    )
