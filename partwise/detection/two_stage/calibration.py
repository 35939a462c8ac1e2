"""The mapping from a sum of votes to the probability that a detection is a true positive."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

PRIOR_WEIGHTS = (3.0, 0.0, 3.0)  # They map a score of 0.37 to a probability of one half.
PRIOR_STRENGTH = 0.3  # It matters only when there are few detections to fit.


def _compute_terms(scores: Tensor) -> Tensor:
    return torch.stack([scores.clamp_min(1e-3).log(), scores, torch.ones_like(scores)], dim=1)


class Calibration(nn.Module):
    """Logistic regression on the score and its logarithm. It is monotonic, so it keeps the detections' order."""

    weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.tensor(PRIOR_WEIGHTS))

    def forward(self, scores: Tensor) -> Tensor:
        return (_compute_terms(scores) * self.weights).sum(dim=1).sigmoid()

    def fit(self, scores: NDArray[np.float64], is_true_positive: NDArray[np.bool_]) -> None:
        from scipy.optimize import minimize  # The import is slow, and prediction does not need it.

        terms = _compute_terms(torch.from_numpy(scores)).numpy()

        def compute_objective(weights: NDArray[np.float64]) -> float:
            logits = terms @ weights
            cross_entropy = (np.logaddexp(0, logits) - is_true_positive * logits).sum()
            return float(cross_entropy + PRIOR_STRENGTH * np.square(weights - PRIOR_WEIGHTS).sum())

        solution = minimize(compute_objective, PRIOR_WEIGHTS, bounds=[(0.01, None), (0, None), (None, None)])
        self.weights.copy_(torch.from_numpy(solution.x).float())  # MPS has no float64.
