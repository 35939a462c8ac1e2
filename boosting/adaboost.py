"""One-vs-rest AdaBoost under a shared budget, with bootstrap fusion (No Spare Parts, sections 3.2 and 3.3)."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from boosting.budget import Budget
from boosting.growers import Grower
from boosting.rounds import RoundResult, RoundRunner, compute_votes
from boosting.samplers import Offer, Progress, Sampler, max_exploit
from boosting.trees.forest import Forest
from boosting.trees.layout import compute_split_gains
from boosting.trees.splits import Splits
from boosting.weights import SampleWeights

MIN_TREE_ERROR = 1e-10  # Gives a perfect tree a finite weight.
PERFECT_TREE_ALPHA = -math.log(1.01 * MIN_TREE_ERROR) / 2  # Slightly less than that weight.
ERROR_DECIMALS = 12  # Rounding makes equal error counts compare equal, whatever the summation order.


@dataclass(frozen=True)
class BoosterConfig:
    """The hyperparameters of a `Booster`.

    Attributes:
        budget: Maximum number of distinct non-global columns, or None for no limit.
        max_depth: Depth of each tree.
        sampler: Chooses the non-global columns that each round may use.
        num_global: Number of leading columns that are global features.
        global_rounds: Number of initial rounds on the global features.
        fusion_power: Exponent applied to the sample weights after the global rounds. 0 gives late fusion.
        seed: Seed of the sampler.
    """

    budget: int | None = 500
    max_depth: int = 2
    sampler: Sampler = max_exploit
    num_global: int = 0
    global_rounds: int = 0
    fusion_power: float = 0.5
    seed: int = 0


class RoundStats(NamedTuple):
    """A summary of one round.

    Attributes:
        tree_error: Weighted error of the round's trees, averaged over the categories.
        num_selected: Number of columns selected so far in the round's stage.
        explored: Whether the round was offered an unselected column.
    """

    tree_error: float
    num_selected: int
    explored: bool


class Booster:
    """Adds one tree per category at each `step`. Its length is the number of completed rounds.

    With fusion there are two stages. The first `config.global_rounds` rounds use the first `config.num_global` columns
    and are exempt from the budget. The later rounds use the other columns.

    Args:
        grower: Holds the features and grows the trees.
        signed_labels: (C, N) +1, -1, or 0 to ignore a sample. Each category needs a labeled sample of positive weight.
        initial_weights: (N,) or (C, N) sample weights.
        config: The hyperparameters.

    Attributes:
        margins: (C, N) margins of the training samples, including the ignored ones.
        budget: The columns selected in the current stage.
    """

    def __init__(self, grower: Grower, signed_labels: Tensor, initial_weights: Tensor, config: BoosterConfig) -> None:
        self.grower = grower
        self.matrix = grower.matrix
        self.config = config
        self.weights = SampleWeights(signed_labels.to(self.matrix.device), initial_weights.to(self.matrix.device))
        self.margins = torch.zeros_like(self.weights.initial_weights)
        self._rounds: list[Forest] = []
        self._explored_flags: list[bool] = []
        self._start_stage()

    def __len__(self) -> int:
        return len(self._rounds)

    def _start_stage(self) -> None:
        self._sampler: Sampler
        if len(self) < self.config.global_rounds:
            self._candidates = torch.arange(self.config.num_global)
            self._sampler = max_exploit
            self.budget = Budget(math.inf)
        else:
            self._candidates = torch.arange(self.config.num_global, self.matrix.num_columns)
            self._sampler = self.config.sampler
            self.budget = Budget(math.inf if self.config.budget is None else self.config.budget)

        is_active = torch.ones(len(self.margins), dtype=torch.bool)
        self._round_runner = RoundRunner(self.grower, self.weights, is_active)
        # The combined vote of the rounds since the last exploring round, and its error after each of them.
        self._exploit_margins: Tensor | None = None
        self._exploit_errors: list[float] = []

    def _normalize_offered_columns(self, offered_columns: Tensor) -> Tensor:
        """Return a sampler's columns as sorted, unique CPU indices. An empty offer means all candidates."""
        if offered_columns is self._candidates:  # Skips sorting the whole pool.
            return offered_columns
        column_indices = torch.as_tensor(offered_columns).long().unique().cpu()
        if len(column_indices) == 0:
            return self._candidates
        if column_indices[0] < self._candidates[0] or column_indices[-1] > self._candidates[-1]:
            raise ValueError(
                f"the sampler offered columns {column_indices[0]} to {column_indices[-1]}, which is outside the "
                f"candidates, {self._candidates[0]} to {self._candidates[-1]}; offer a subset of progress.candidates"
            )
        return column_indices

    def _sample_columns(self) -> tuple[Offer, bool]:
        """Return the next round's candidate set, and whether it contains an unselected column."""
        if self.config.budget is None:
            return Offer(self._candidates), True
        selected_columns = self.budget.get_selected_features()
        if self.budget.remaining_capacity == 0:
            return Offer(selected_columns), False

        rng = np.random.default_rng([self.config.seed, len(self)])
        progress = Progress(len(self), self._candidates, selected_columns, tuple(self._exploit_errors), rng)
        offer = self._sampler(progress)
        column_indices = self._normalize_offered_columns(offer.columns)
        # Comparing the lengths first avoids building a set of the whole pool.
        is_exploring = len(column_indices) > len(selected_columns) or bool(
            self.budget.get_unselected_features(column_indices)
        )
        return Offer(column_indices, offer.one_each), is_exploring

    def _compute_round_within_budget(self, offer: Offer) -> RoundResult:
        """Grow trees on `offer`. If they exceed the budget, grow them again on the columns that fit in it."""
        depth = 1 if offer.one_each else self.config.max_depth
        result = self._round_runner.compute_round(offer.columns, depth)
        new_features = self.budget.get_unselected_features(result.splits.feature)
        if not offer.one_each and len(new_features) <= self.budget.remaining_capacity:
            return result

        gains = compute_split_gains(result.leaf_signed_weights.cpu())
        admitted_features = self.budget.select_within_budget(result.splits.feature, gains)
        column_indices = self.budget.get_selected_features(admitted_features)
        return self._round_runner.compute_round(column_indices, self.config.max_depth)

    def step(self) -> RoundStats:
        """Run one boosting round."""
        offer, is_exploring = self._sample_columns()
        result = self._compute_round_within_budget(offer)
        alpha = torch.logit(result.error.clamp(MIN_TREE_ERROR, 0.5)).abs() / 2
        trees = Forest(
            feature=result.splits.feature.int()[None],
            threshold=result.splits.get_value_thresholds(self.matrix)[None],
            balance=result.balance.float()[None],
            cover=result.cover.float()[None],
            alpha=torch.where(self._round_runner.is_active, alpha, 0)[None],
        )
        num_selected = self._add_round(trees, result.votes, is_exploring)
        return RoundStats(float(result.error.mean()), num_selected, is_exploring)

    def _add_round(self, trees: Forest, votes: Tensor, is_exploring: bool) -> int:
        """Apply one round's `trees` and their (C, N) `votes`. Return the number of columns selected in its stage."""
        self._rounds.append(trees)
        self._explored_flags.append(is_exploring)
        self.budget.add_features(trees.feature)
        weighted_votes = votes * trees.alpha.T.to(votes.device)
        self.weights.update(weighted_votes)
        self.margins += weighted_votes
        self._deactivate_solved_categories(trees.alpha[0])
        self._update_exploit_errors(weighted_votes, is_exploring)

        num_selected = len(self.budget)
        if len(self) == self.config.global_rounds:
            self.weights.apply_power_normalization(self.config.fusion_power)
            self._start_stage()
        return num_selected

    def _deactivate_solved_categories(self, alpha: Tensor) -> None:
        """Stop growing trees for the categories that have a perfect tree, by their (C,) `alpha`, and no error.

        A perfect tree does not change the normalized weights, so every later round would find it again.
        """
        has_perfect_tree = alpha >= PERFECT_TREE_ALPHA
        if has_perfect_tree.any():
            has_no_error = (self.weights.compute_error_rates(self.margins) == 0).cpu()
            is_active = self._round_runner.is_active & ~(has_perfect_tree & has_no_error)
            self._round_runner = RoundRunner(self.grower, self.weights, is_active)

    def _update_exploit_errors(self, weighted_votes: Tensor, is_exploring: bool) -> None:
        """Maintain the errors that the sampler receives as `Progress.errors`."""
        if is_exploring or self.budget.remaining_capacity == 0:
            self._exploit_margins = None
            self._exploit_errors = []
            return
        if self._exploit_margins is None:
            self._exploit_margins = weighted_votes
        else:
            self._exploit_margins += weighted_votes
        mean_error = float(self.weights.compute_error_rates(self._exploit_margins).mean())
        self._exploit_errors.append(round(mean_error, ERROR_DECIMALS))

    def compute_training_error(self) -> float:
        """Return the weighted training error of all rounds together, averaged over the categories."""
        return float(self.weights.compute_error_rates(self.margins).mean())

    def get_forest(self) -> Forest:
        """Return the trees of all rounds, on the CPU. At least one round must have run."""
        return Forest(*(torch.cat(round_fields) for round_fields in zip(*self._rounds, strict=True)))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the trees and which rounds explored. All other state follows from these and the training data."""
        if not self._rounds:
            return {}
        return {**self.get_forest()._asdict(), "explored": torch.tensor(self._explored_flags)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        """Replay the rounds in `state`. This booster must have the same training data and must have run no round."""
        if not state:
            return
        forest = Forest(*(state[field_name].cpu() for field_name in Forest._fields))
        for round_index, is_exploring in enumerate(state["explored"].tolist()):
            trees = forest.select_rounds(slice(round_index, round_index + 1))
            splits = Splits.from_value_thresholds(trees.feature[0], trees.threshold[0], self.matrix)
            leaf_indices = splits.compute_leaf_indices(self.matrix)
            votes = compute_votes(trees.balance[0].to(leaf_indices.device), leaf_indices)
            self._add_round(trees, votes, is_exploring)
