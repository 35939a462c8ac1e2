"""Out-of-sample margins for calibration, obtained without withholding any sample from the model.

AdaBoost separates its training margins, so probabilities fitted to them are overconfident. An auxiliary fit therefore
repeats the training for a few categories with some samples held out, and its margins on those calibrate the model.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boosting.binning.matrix import BinnedMatrix
from boosting.calibration import Calibration, compute_mean_absolute_margins
from boosting.targets import Task

MAX_TREES_PER_ROUND = 8  # Of the auxiliary fit: its folds times its categories.
MAX_SMALL_TASK_SAMPLES = 20_000  # Up to this size, every category is repeated if MAX_TREES_PER_ROUND allows it.
LARGE_TASK_CATEGORY_COUNT = 4  # The number of categories that are repeated otherwise.
MIN_HOLDOUT_SAMPLES = 8
SUFFICIENT_HOLDOUT_SAMPLES = 1000  # No folds are added beyond this number of held-out samples.
MIN_SAMPLES_PER_COLUMN = 4  # Below this ratio, folds that share a budget leak labels through the selected columns.
MAX_HASHED_COLUMNS = 256


class CalibrationHoldout(NamedTuple):
    """The plan of the auxiliary fit: F folds with disjoint held-out samples, which repeat the same K categories.

    Attributes:
        category_indices: (K,) the repeated categories.
        holdout_masks: (F, 1, N) the held-out samples of each fold.
    """

    category_indices: Tensor
    holdout_masks: Tensor

    def create_fold_targets(self, signed_labels: Tensor, initial_weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the auxiliary fit's (F K, N) signed labels and initial weights, from the model's (C, N) ones."""
        num_folds = len(self.holdout_masks)
        fold_labels = signed_labels[self.category_indices].masked_fill(self.holdout_masks, 0).flatten(0, 1)
        fold_weights = initial_weights[self.category_indices].repeat(num_folds, 1)
        return fold_labels, fold_weights

    def fit_calibration(
        self, fold_margins: Tensor, model_margins: Tensor, signed_labels: Tensor, initial_weights: Tensor, task: Task
    ) -> Calibration:
        """Fit the model's calibration to the margins of the held-out samples.

        Args:
            fold_margins: (F K, N) margins of the auxiliary fit.
            model_margins: (C, N) training margins of the model.
            signed_labels: (C, N) labels of the model.
            initial_weights: (C, N) sample weights of the model.
            task: The type of the labels.
        """
        if task == "multiclass" and len(self.category_indices) < len(signed_labels):
            task = "multilabel"  # A softmax over a subset of the classes would be biased, so calibrate one-vs-rest.
        labels = signed_labels[self.category_indices]
        weights = initial_weights[self.category_indices] * labels.abs()
        fold_margins = fold_margins.view(len(self.holdout_masks), *weights.shape)

        # Fewer samples are easier to separate, so the folds' margins must be rescaled to match the model's.
        model_scales = compute_mean_absolute_margins(model_margins[self.category_indices], weights)
        fold_scales = compute_mean_absolute_margins(fold_margins, weights * ~self.holdout_masks)
        scale_factors = (model_scales / fold_scales).nan_to_num(posinf=0)
        holdout_margins = (fold_margins * scale_factors[..., None] * self.holdout_masks).sum(dim=0)

        is_held_out = self.holdout_masks.any(dim=0)[0]
        return Calibration.fit(
            holdout_margins[:, is_held_out].numpy(),
            labels[:, is_held_out].numpy(),
            weights[:, is_held_out].numpy(),
            task,
            model_scales,
        )


def _hash_samples(matrix: BinnedMatrix, rng: np.random.Generator) -> NDArray[np.float64]:
    """Hash each sample's bins to a number in [0, 1], which duplicates share and which is independent of the order."""
    column_positions = torch.linspace(0, matrix.num_columns - 1, MAX_HASHED_COLUMNS, dtype=torch.float64)
    column_indices = column_positions.round().long().unique()
    hashes = np.zeros(matrix.num_samples, np.uint64)
    for column_bins in matrix.get_bins(column_indices).cpu().numpy():
        bin_hashes = rng.integers(2**64, size=matrix.num_bins, dtype=np.uint64)
        hashes ^= bin_hashes[column_bins]
    return hashes / 2.0**64


def _find_usable_categories(signed_labels: Tensor, holdout_masks: Tensor) -> Tensor:
    """Return the categories that have both labels among the held-out samples and in every fold's training samples."""
    subset_masks = torch.cat([holdout_masks.any(dim=0, keepdim=True), ~holdout_masks])
    has_positive = (subset_masks & (signed_labels > 0)).any(dim=2)
    has_negative = (subset_masks & (signed_labels < 0)).any(dim=2)
    return (has_positive & has_negative).all(dim=0).nonzero()[:, 0]


def plan_calibration_holdout(
    matrix: BinnedMatrix, signed_labels: Tensor, holdout_fraction: float, has_budget: bool, seed: int
) -> CalibrationHoldout | None:
    """Choose the folds and categories of the auxiliary fit. Return None if there are too few samples for one.

    Args:
        matrix: The training features.
        signed_labels: (C, N) +1, -1, or 0 to ignore a sample.
        holdout_fraction: Fraction of the samples that each fold holds out.
        has_budget: Whether the folds share a feature budget.
        seed: Seed of both choices.
    """
    rng = np.random.default_rng(seed)
    num_categories = len(signed_labels)
    sample_hashes = _hash_samples(matrix, rng)
    is_labeled = signed_labels.any(dim=0).numpy()
    num_distinct_samples = len(np.unique(sample_hashes[is_labeled]))
    samples_per_fold = num_distinct_samples * holdout_fraction
    if samples_per_fold < MIN_HOLDOUT_SAMPLES:
        return None

    if has_budget and num_distinct_samples < MIN_SAMPLES_PER_COLUMN * matrix.num_columns:
        num_folds = 1
    else:
        max_folds = min(
            1 / holdout_fraction, MAX_TREES_PER_ROUND / num_categories, SUFFICIENT_HOLDOUT_SAMPLES / samples_per_fold
        )
        num_folds = max(1, int(max_folds))
    sample_folds = sample_hashes // holdout_fraction
    holdout_masks = torch.from_numpy(sample_folds == np.arange(num_folds)[:, None, None])

    usable_categories = _find_usable_categories(signed_labels, holdout_masks)
    if len(usable_categories) < min(2, num_categories):
        return None
    category_indices = usable_categories[rng.permutation(len(usable_categories)).tolist()]
    if num_categories > MAX_TREES_PER_ROUND or num_distinct_samples > MAX_SMALL_TASK_SAMPLES:
        category_indices = category_indices[:LARGE_TASK_CATEGORY_COUNT]
    return CalibrationHoldout(category_indices, holdout_masks)
