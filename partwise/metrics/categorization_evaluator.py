"""The metrics of one validation or test pass of a categorizer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partwise.metrics import voc_ap
from partwise.metrics.outcomes import Outcomes, compute_metrics
from partwise.metrics.rankings import GROUND_TRUTH, compute_group_aps, create_ranking
from partwise.metrics.torch_metrics import RowAccumulator
from partwise.metrics.voc_ap import FloatArray, IntArray

NUM_DISPLAYED_CATEGORIES = 5


def _rank_labels(sample_ids: IntArray, scores: FloatArray, signed_labels: FloatArray, by_sample: bool) -> IntArray:
    """Return the ranking of the samples for each category, or with `by_sample`, of the categories for each sample."""
    row_indices = []
    row_outcomes = []
    # Among equal scores false positives rank first, so that the AP does not depend on the order of the images.
    for sign, outcome in ((-1, voc_ap.FALSE_POSITIVE), (1, voc_ap.TRUE_POSITIVE), (1, GROUND_TRUTH)):
        row_indices.append(np.argwhere(np.sign(signed_labels) == sign))
        row_outcomes.append(np.full(len(row_indices[-1]), outcome))
    sample_indices, category_indices = np.concatenate(row_indices).T
    labels = sample_indices if by_sample else category_indices
    row_scores = scores[sample_indices, category_indices]
    return create_ranking(sample_ids[sample_indices], labels, row_scores, np.concatenate(row_outcomes))


def _select_top_categories(sample_ids: IntArray, scores: FloatArray) -> FloatArray:
    """Return rows of sample id, category index and score."""
    category_indices = np.argsort(-scores, axis=1, kind="stable")[:, :NUM_DISPLAYED_CATEGORIES]
    top_scores = np.take_along_axis(scores, category_indices, axis=1)
    return np.stack(np.broadcast_arrays(sample_ids[:, None], category_indices, top_scores), axis=2).reshape(-1, 3)


def create_categorization_outcomes(
    categories: Sequence[str], multi_label: bool, sample_ids: IntArray, scores: FloatArray, signed_labels: FloatArray
) -> Outcomes:
    """Return the outcomes of (S, C) `scores`. A sample's score is the AP of its own ranking of the categories.

    Args:
        categories: The C names.
        multi_label: If False, the outcomes include the top-1 accuracy.
        sample_ids: (S,) sorted.
        scores: In any range.
        signed_labels: (S, C) +1, -1, or 0 to ignore.
    """
    tables = {}
    if not multi_label:
        is_correct = signed_labels[np.arange(len(scores)), scores.argmax(axis=1)] > 0
        tables["accuracy"] = np.column_stack([sample_ids, is_correct]).astype(float)
    rankings = {"mAP": _rank_labels(sample_ids, scores, signed_labels, by_sample=False)}
    _, sample_indices, label_outcomes = _rank_labels(sample_ids, scores, signed_labels, by_sample=True).T
    sample_scores = compute_group_aps(sample_indices, label_outcomes, len(sample_ids))
    predictions = _select_top_categories(sample_ids, scores)
    return Outcomes(list(categories), sample_ids, sample_scores, rankings, tables, predictions)


class CategorizationEvaluator:
    """Accumulates scores, each sample once. Every rank must call `compute`, and all get the same values.

    Attributes:
        outcomes: After `compute`, those of the samples of all ranks.
    """

    def __init__(self, categories: Sequence[str], multi_label: bool, device: torch.device) -> None:
        self.categories = categories
        self.multi_label = multi_label
        self.rows = RowAccumulator(2 * len(categories)).to(device)
        self.outcomes: Outcomes | None = None

    def update(self, sample_ids: Tensor, scores: Tensor, signed_labels: Tensor) -> None:
        """Add a batch: (B,) ids, (B, C) scores, and (B, C) labels that are +1, -1, or 0 to ignore."""
        rows = torch.cat([scores.detach().cpu().double(), signed_labels.cpu().double()], dim=1).numpy()
        for sample_id, row in zip(sample_ids.tolist(), rows, strict=True):
            self.rows.update(sample_id, row)

    def compute(self, stage: str) -> dict[str, float]:
        """Return fractions under keys such as `test/mAP`."""
        table = self.rows.gather_table()
        sample_ids = table[:, 0].astype(np.int64)
        scores, signed_labels = np.hsplit(table[:, 1:], 2)
        self.outcomes = create_categorization_outcomes(
            self.categories, self.multi_label, sample_ids, scores, signed_labels
        )
        return compute_metrics(self.outcomes, stage)
