"""Rankings: all that average precision depends on, in a form that can be stored and resampled by image.

A ranking is an (N, 3) integer array of sample id, label and outcome. Its rows are sorted by label, then by descending
score. Each ground-truth box or positive label has a further row with the outcome `GROUND_TRUTH`.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from partwise.metrics.voc_ap import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE, FloatArray, IntArray

GROUND_TRUTH = 2


class ClassAps(NamedTuple):
    """The (C, R) AP of each class in each resample. It is NaN where a class has no ground truth."""

    all_point: FloatArray
    eleven_point: FloatArray


def create_ranking(sample_ids: IntArray, labels: IntArray, scores: FloatArray, outcomes: IntArray) -> IntArray:
    """Return the ranking of N predictions and ground-truth rows. Equal scores keep their given order.

    Ignored predictions are dropped, and so are the false positives after a class's last true positive.
    """
    indices = np.flatnonzero(outcomes != IGNORED)
    indices = indices[np.lexsort((-scores[indices], labels[indices]))]
    sorted_labels = labels[indices]
    true_positive_rows = np.flatnonzero(outcomes[indices] == TRUE_POSITIVE)
    last_true_positive_rows = np.full(labels.max(initial=0) + 1, -1)
    np.maximum.at(last_true_positive_rows, sorted_labels[true_positive_rows], true_positive_rows)
    is_trailing = np.arange(len(indices)) > last_true_positive_rows[sorted_labels]
    indices = indices[~is_trailing | (outcomes[indices] != FALSE_POSITIVE)]
    return np.column_stack([sample_ids[indices], labels[indices], outcomes[indices]])


def _compute_class_aps(sample_indices: IntArray, outcomes: IntArray, counts: FloatArray) -> tuple[FloatArray, ...]:
    """Return the (R,) all-point and 11-point APs of one class's rows."""
    is_prediction = outcomes != GROUND_TRUTH
    positive_counts = counts[sample_indices[~is_prediction]].sum(axis=0)
    sample_indices = sample_indices[is_prediction]
    is_true_positive = outcomes[is_prediction] == TRUE_POSITIVE

    # Precision is needed only at the T true positives. Each one ends a segment of the ranking.
    segment_ends = np.flatnonzero(is_true_positive) + 1
    segments = csr_array(
        (np.ones(len(sample_indices)), sample_indices, np.append(0, segment_ends)), (len(segment_ends), len(counts))
    )
    ranks = (segments @ counts).cumsum(axis=0)
    repeat_counts = counts[sample_indices[is_true_positive]]
    true_positive_counts = repeat_counts.cumsum(axis=0)
    precisions = true_positive_counts / ranks.clip(min=1)
    interpolated_precisions = np.maximum.accumulate(precisions[::-1], axis=0)[::-1]

    divisors = np.where(positive_counts > 0, positive_counts, np.nan)
    all_point_aps = (repeat_counts * interpolated_precisions).sum(axis=0) / divisors
    # How many of the recalls 0, 0.1, ..., 1 have been reached. Floor division is exact on these integer values.
    reached_counts = 10 * true_positive_counts // positive_counts.clip(min=1) + 1
    newly_reached_counts = np.diff(reached_counts, axis=0, prepend=0)
    eleven_point_aps = (newly_reached_counts * interpolated_precisions).sum(axis=0) / 11
    return all_point_aps, np.where(positive_counts > 0, eleven_point_aps, np.nan)


def compute_resampled_aps(ranking: IntArray, sample_ids: IntArray, counts: FloatArray, num_classes: int) -> ClassAps:
    """Return the APs of `ranking` on R resamples of its samples.

    Args:
        ranking: The result of `create_ranking`.
        sample_ids: (S,) all sample ids, sorted.
        counts: (S, R) how often each resample contains each sample.
        num_classes: Labels are in [0, num_classes).
    """
    class_starts = np.searchsorted(ranking[:, 1], np.arange(1, num_classes))
    aps = np.full((2, num_classes, counts.shape[1]), np.nan)
    for label, rows in enumerate(np.split(ranking, class_starts)):
        if len(rows):
            aps[:, label] = _compute_class_aps(np.searchsorted(sample_ids, rows[:, 0]), rows[:, 2], counts)
    return ClassAps(*aps)


def compute_group_aps(groups: IntArray, outcomes: IntArray, num_groups: int) -> FloatArray:
    """Return the (num_groups,) all-point AP of each of many small groups, which is NaN without ground truth.

    Args:
        groups: (N,) the group of each row of a ranking. Within a group, the rows are in order of descending score.
        outcomes: (N,) their outcomes.
        num_groups: Groups are in [0, num_groups).
    """
    positive_counts = np.bincount(groups[outcomes == GROUND_TRUTH], minlength=num_groups)
    indices = np.flatnonzero(outcomes != GROUND_TRUTH)
    indices = indices[np.argsort(groups[indices], kind="stable")]
    sorted_groups = groups[indices]
    true_positive_rows = np.flatnonzero(outcomes[indices] == TRUE_POSITIVE)
    true_positive_groups = sorted_groups[true_positive_rows]

    ranks = true_positive_rows - np.searchsorted(sorted_groups, true_positive_groups) + 1
    first_indices = np.searchsorted(true_positive_groups, true_positive_groups)
    precisions = (np.arange(len(ranks)) - first_indices + 1) / ranks
    # Precisions are at most 1, so subtracting the group restarts the running maximum in each group.
    interpolated_precisions = np.maximum.accumulate((precisions - true_positive_groups)[::-1])[::-1]
    sums = np.bincount(true_positive_groups, interpolated_precisions + true_positive_groups, num_groups)
    return np.asarray(sums / np.where(positive_counts > 0, positive_counts, np.nan))
