"""The booster and the baseline libraries, each through its public interface, with equal depth, bins and threads.

Each library is imported on first use, so that its memory is not counted for the others.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.timing import DEVICE

Array = NDArray[Any]
# Maps (N, P) features and a list of round counts to the (N, C) scores after each of those numbers of rounds.
StagedPredictor = Callable[[Array, list[int]], list[Array]]
# Maps features, labels and a number of rounds to the trained model's predictor.
Learner = Callable[[Array, Array, int], StagedPredictor]

MAX_DEPTH = 3
NUM_BINS = 32
LEARNING_RATE = 0.3
PROJECTION_RATIO = 0.1
NUM_PROJECTED_DIMENSIONS = 2  # With many categories, this learns about as much per round as that ratio, in less time.


def fit_partwise(X: Array, y: Array, num_rounds: int, engine: Any) -> StagedPredictor:
    from boosting import PartBudgetClassifier

    model = PartBudgetClassifier(budget=None, n_rounds=num_rounds, max_depth=MAX_DEPTH, n_bins=NUM_BINS, engine=engine)
    model.fit(X, y)

    def predict_stages(X_test: Array, round_counts: list[int]) -> list[Array]:
        stages = enumerate(model.staged_decision_function(X_test), start=1)
        return [margins for round_count, margins in stages if round_count in round_counts]

    return predict_stages


def fit_xgboost(X: Array, y: Array, num_rounds: int, **tree_parameters: Any) -> StagedPredictor:
    import xgboost

    parameters = {
        "objective": "multi:softprob",
        "num_class": y.max() + 1,
        "eta": LEARNING_RATE,
        "max_depth": MAX_DEPTH,
        "max_bin": NUM_BINS,
        "device": DEVICE.type,
        "nthread": torch.get_num_threads(),
        **tree_parameters,
    }
    training_data = xgboost.QuantileDMatrix(X, y, max_bin=NUM_BINS, nthread=torch.get_num_threads())
    model = xgboost.train(parameters, training_data, num_rounds)

    def predict_stages(X_test: Array, round_counts: list[int]) -> list[Array]:
        return [model.inplace_predict(X_test, iteration_range=(0, round_count)) for round_count in round_counts]

    return predict_stages


def fit_projected_xgboost(X: Array, y: Array, num_rounds: int, ratio: float, min_dimensions: int) -> StagedPredictor:
    """Fit multi-output trees whose splits are searched on a random projection of the categories' gradients.

    The projection has `ratio` dimensions per category, and at least `min_dimensions`.
    """
    projection_ratio = max(ratio, min_dimensions / (y.max() + 1))
    return fit_xgboost(X, y, num_rounds, multi_strategy="multi_output_tree", multi_projection_ratio=projection_ratio)


def fit_lightgbm(X: Array, y: Array, num_rounds: int) -> StagedPredictor:
    import lightgbm

    parameters = {
        "objective": "multiclass",
        "num_class": y.max() + 1,
        "eta": LEARNING_RATE,
        "min_child_weight": 1,  # XGBoost's default. With its own default, LightGBM diverges on many classes.
        "max_depth": MAX_DEPTH,
        "num_leaves": 2**MAX_DEPTH,
        "max_bin": NUM_BINS,
        "lambda_l2": 1,
        "verbose": -1,
        "num_threads": torch.get_num_threads(),
    }
    model = lightgbm.train(parameters, lightgbm.Dataset(X, y), num_rounds)

    def predict_stages(X_test: Array, round_counts: list[int]) -> list[Array]:
        return [np.asarray(model.predict(X_test, num_iteration=round_count)) for round_count in round_counts]

    return predict_stages


def fit_catboost(X: Array, y: Array, num_rounds: int) -> StagedPredictor:
    import catboost

    model = catboost.CatBoostClassifier(
        iterations=num_rounds,
        loss_function="MultiClass",
        depth=MAX_DEPTH,
        border_count=NUM_BINS - 1,
        eta=LEARNING_RATE,
        thread_count=torch.get_num_threads(),
        verbose=False,
        allow_writing_files=False,
    )
    model.fit(X, y)

    def predict_stages(X_test: Array, round_counts: list[int]) -> list[Array]:
        return [model.predict(X_test, "RawFormulaVal", ntree_end=round_count) for round_count in round_counts]

    return predict_stages


LEARNERS: dict[str, Learner] = {
    "Partwise": partial(fit_partwise, engine="native"),
    "XGBoost": partial(fit_xgboost, multi_strategy="one_output_per_tree"),
    "XGBoost, multi-output trees": partial(fit_xgboost, multi_strategy="multi_output_tree"),
    "XGBoost, projected to 10 %": partial(fit_projected_xgboost, ratio=PROJECTION_RATIO, min_dimensions=1),
    "XGBoost, projected to 2": partial(fit_projected_xgboost, ratio=0, min_dimensions=NUM_PROJECTED_DIMENSIONS),
    "LightGBM": fit_lightgbm,
    "CatBoost": fit_catboost,
    "Partwise, xgboost engine": partial(fit_partwise, engine="xgboost"),
}
