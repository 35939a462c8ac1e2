"""Small random problems, and shortcuts for fitting boosters to them. All run on the CPU by default."""

from typing import NamedTuple

import numpy as np
import torch
from sklearn.datasets import make_classification

from boosting import Offer, PartBudgetClassifier
from boosting.adaboost import Booster, BoosterConfig
from boosting.binning.matrix import BinnedMatrix
from boosting.growers import GROWERS

ENGINES = list(GROWERS)

FEATURES, CLASS_INDICES = make_classification(240, 30, n_informative=8, n_classes=4, random_state=0)
LABELS_BY_TASK = {
    "binary": CLASS_INDICES % 2,
    "multiclass": np.array(["=a", "bé", "c", "d"])[CLASS_INDICES],
    "multilabel": np.column_stack([CLASS_INDICES % 2, CLASS_INDICES > 0, CLASS_INDICES == 3]),
}


class Problem(NamedTuple):
    features: np.ndarray  # (N, P)
    signed_labels: torch.Tensor  # (C, N)
    initial_weights: torch.Tensor  # (N,)


def make_problem(seed, num_samples=120, num_columns=25, num_categories=4):
    """Return continuous, discrete, constant and duplicate columns, with noisy, partly ignored labels and weights."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(num_samples, num_columns)).astype(np.float32)
    features[:, 1::4] = features[:, 1::4].round()
    features[:, 2] = 7
    features[:, -1] = features[:, 0]

    coefficients = rng.normal(size=(num_columns, num_categories))
    scores = features @ coefficients + 2 * rng.normal(size=(num_samples, num_categories))
    signed_labels = np.where(scores > np.quantile(scores, 0.6, axis=0), 1, -1)
    signed_labels[rng.random(scores.shape) <= 0.1] = 0
    initial_weights = rng.uniform(0.2, 2, num_samples)
    return Problem(features, torch.from_numpy(signed_labels.T.copy()), torch.from_numpy(initial_weights))


def make_booster(problem, engine="native", num_bins=8, max_bytes=2e9, device="cpu", **config_arguments):
    matrix = BinnedMatrix.from_array(problem.features, num_bins=num_bins, max_bytes=max_bytes, device=device)
    config = BoosterConfig(**config_arguments)
    return Booster(GROWERS[engine](matrix), problem.signed_labels, problem.initial_weights, config)


def run_rounds(booster, num_rounds):
    for _ in range(num_rounds):
        booster.step()
    return booster


def get_all_bins(matrix):
    """Return the (P, N) bins of `matrix` as an array."""
    return matrix.get_bins(torch.arange(matrix.num_columns)).cpu().numpy()


def fit_classifier(X=FEATURES, y=CLASS_INDICES, sample_weight=None, **parameters):
    parameters = {"budget": 12, "n_rounds": 15, "device": "cpu"} | parameters
    return PartBudgetClassifier(**parameters).fit(X, y, sample_weight)


def offer_odd_columns(progress):
    """A custom sampler that the tests also pass by import path."""
    return Offer(progress.candidates[1::2])
