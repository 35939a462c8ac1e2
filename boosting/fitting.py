"""A complete fit: the model's rounds, the auxiliary fit on held-out folds, and the calibration."""

from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import trange

from boosting.adaboost import Booster, BoosterConfig
from boosting.calibration import Calibration, fit_calibration
from boosting.growers import Grower
from boosting.holdout import plan_calibration_holdout
from boosting.targets import Targets
from boosting.trees.forest import Forest

BoosterState = dict[str, Tensor]


class FitResult(NamedTuple):
    """The output of `fit_forest`.

    Attributes:
        forest: The model's trees.
        calibration: Maps their margins to probabilities.
        booster_states: The `state_dict` of each booster. The model's categories come first in the first one.
    """

    forest: Forest
    calibration: Calibration
    booster_states: list[BoosterState]


def extract_model_forest(booster_states: list[BoosterState], num_categories: int) -> Forest:
    """Return the trees of the model's `num_categories` categories, without those of the auxiliary fit."""
    forest = Forest(*(booster_states[0][field_name] for field_name in Forest._fields))
    return forest.select_categories(slice(num_categories))


def _run_rounds(booster: Booster, num_rounds: int, description: str, verbose: bool) -> None:
    """Step `booster` until it has `num_rounds` rounds."""
    progress_bar = trange(len(booster), num_rounds, desc=description, disable=not verbose)
    for _ in progress_bar:
        stats = booster.step()
        progress_bar.set_postfix_str(f"tree error {stats.tree_error:.3f}, {stats.num_selected} selected", refresh=False)


def fit_forest(
    grower: Grower,
    targets: Targets,
    config: BoosterConfig,
    num_rounds: int,
    holdout_fraction: float,
    initial_states: list[BoosterState],
    verbose: bool,
) -> FitResult:
    """Boost and calibrate a model.

    Args:
        grower: Holds the features and grows the trees.
        targets: The labels and sample weights.
        config: The booster's hyperparameters.
        num_rounds: Total number of rounds, including the global rounds and those in `initial_states`.
        holdout_fraction: Fraction of the samples that each calibration fold holds out.
        initial_states: The `booster_states` of a fit to resume, or an empty list.
        verbose: Whether to show progress bars.
    """
    signed_labels = torch.from_numpy(targets.signed_labels)
    initial_weights = torch.from_numpy(targets.initial_weights).expand_as(signed_labels)
    has_budget = config.budget is not None
    holdout = plan_calibration_holdout(grower.matrix, signed_labels, holdout_fraction, has_budget, config.seed)

    booster_targets = [(signed_labels, initial_weights)]
    if holdout is not None:
        fold_labels, fold_weights = holdout.create_fold_targets(signed_labels, initial_weights)
        if has_budget:
            booster_targets.append((fold_labels, fold_weights))
        else:  # The categories are independent, so the folds can share the model's passes over the features.
            booster_targets = [(torch.cat([signed_labels, fold_labels]), torch.cat([initial_weights, fold_weights]))]

    booster_states = []
    booster_margins = []
    for booster_index, (labels, weights) in enumerate(booster_targets):
        booster = Booster(grower, labels, weights, config)
        if initial_states:
            booster.load_state_dict(initial_states[booster_index])
        _run_rounds(booster, num_rounds, "Boosting" if booster_index == 0 else "Calibrating", verbose)
        booster_states.append(booster.state_dict())
        booster_margins.append(booster.margins.cpu())

    num_categories = len(signed_labels)
    model_margins, fold_margins = torch.cat(booster_margins).tensor_split([num_categories])
    if holdout is None:
        calibration = fit_calibration(model_margins, targets)
    else:
        calibration = holdout.fit_calibration(fold_margins, model_margins, signed_labels, initial_weights, targets.task)
    return FitResult(extract_model_forest(booster_states, num_categories), calibration, booster_states)
