"""Conversion of margins to probabilities. All categories share one increasing function, so no prediction changes."""

from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import root
from scipy.special import expit, softmax
from torch import Tensor

from boosting.targets import Targets, Task

Array = NDArray[Any]

MIN_SLOPE = 0.01
# Standard deviations of Gaussian priors, which keep the parameters finite when the margins separate the classes.
SLOPE_PRIOR_STD = 10.0
INTERCEPT_PRIOR_STD = 2.0


def compute_mean_absolute_margins(margins: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of the absolute values of (..., N) `margins` over the last axis."""
    return (margins.abs() * weights).sum(dim=-1) / weights.sum(dim=-1)


class Calibration(NamedTuple):
    """Maps a margin to the logit `slope * asinh(margin / scale) + intercept`.

    Margins grow at different rates in easy and hard categories, and asinh limits the influence of the largest. A
    multiclass task applies a softmax to the logits. Only a multi-label task has a nonzero intercept. The field names
    are keys in saved files.
    """

    scale: float
    slope: float
    intercept: float = 0.0

    def _compute_category_probabilities(self, margins: Array, task: Task) -> Array:
        """Return the (C, N) probabilities of (C, N) `margins`."""
        logits = self.slope * np.arcsinh(margins / self.scale) + self.intercept
        probabilities: Array = softmax(logits, axis=0) if task == "multiclass" else expit(logits)
        return probabilities

    def compute_probabilities(self, margins: Array, task: Task) -> Array:
        """Return the (N, classes) probabilities of (C, N) `margins`."""
        if task == "binary":
            margins = np.concatenate([-margins, margins])
        return self._compute_category_probabilities(margins, task).T

    @classmethod
    def fit(cls, margins: Array, signed_labels: Array, weights: Array, task: Task, margin_scales: Tensor) -> Self:
        """Return the maximum a posteriori calibration.

        Args:
            margins: (C, N) margins.
            signed_labels: (C, N) +1, -1, or 0 to ignore a sample.
            weights: (N,) or (C, N) sample weights.
            task: The type of the labels.
            margin_scales: (C,) mean absolute margins, whose median becomes `scale`.
        """
        scale = float(margin_scales.median()) or 1.0
        is_positive = signed_labels > 0
        weights = weights * (signed_labels != 0)
        if task == "multiclass":  # A sample has the weight that it has in its own class.
            weights = (weights * is_positive).sum(axis=0)
        compressed_margins = np.arcsinh(margins / scale)
        has_intercept = task == "multilabel"

        def compute_gradient(parameters: Array) -> Array:
            """Return the gradient of the negative log posterior, divided by the total weight."""
            slope, intercept = parameters
            probabilities = cls(scale, slope, intercept)._compute_category_probabilities(margins, task)
            residuals = weights * (probabilities - is_positive)
            slope_gradient = (residuals * compressed_margins).sum() + slope / SLOPE_PRIOR_STD**2
            intercept_gradient = intercept / INTERCEPT_PRIOR_STD**2
            if has_intercept:
                intercept_gradient += residuals.sum()
            return np.divide([slope_gradient, intercept_gradient], weights.sum())

        slope, intercept = root(compute_gradient, [0.0, 0.0], method="lm", tol=1e-12).x.tolist()
        return cls(scale, max(slope, MIN_SLOPE), intercept if has_intercept else 0.0)


def fit_calibration(margins: Tensor, targets: Targets) -> Calibration:
    """Fit a calibration to the (C, N) `margins` of all samples of `targets`."""
    weights = torch.from_numpy(targets.initial_weights * np.abs(targets.signed_labels))
    margin_scales = compute_mean_absolute_margins(margins, weights)
    return Calibration.fit(margins.numpy(), targets.signed_labels, targets.initial_weights, targets.task, margin_scales)
