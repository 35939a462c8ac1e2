"""Validation of the boosting hyperparameters, and construction of the objects that depend on them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from boosting.adaboost import Booster, BoosterConfig
from boosting.binning.matrix import DEFAULT_MAX_BYTES, MAX_BINS, BinnedMatrix, ColumnReader
from boosting.growers import GROWERS, Grower
from boosting.samplers import Sampler, resolve_sampler
from boosting.trees.splits import MAX_DEPTH
from boosting.validation import check_choice, check_integer, check_number

FUSION_MODES = ("bootstrap", "late")


class BoosterFactory:
    """Validates hyperparameters before any data is read, and creates boosters with them.

    Args:
        budget: Maximum number of distinct non-global columns, or None for no limit.
        max_depth: Depth of each tree.
        num_bins: Maximum number of quantile bins of a column.
        sampler: A sampler, its name or its import path. See `resolve_sampler`.
        engine: A key of `GROWERS`.
        fusion: One of `FUSION_MODES`.
        fusion_power: Exponent that bootstrap fusion applies to the sample weights after the global rounds.

    Raises:
        ValueError: If an argument is invalid.
    """

    def __init__(
        self,
        *,
        budget: int | None,
        max_depth: int,
        num_bins: int,
        sampler: str | Sampler,
        engine: str,
        fusion: str,
        fusion_power: float,
    ) -> None:
        if budget is not None:
            check_integer("budget", budget, 1)
        check_integer("max_depth", max_depth, 1, MAX_DEPTH)
        check_integer("num_bins", num_bins, 2, MAX_BINS)
        check_choice("engine", engine, GROWERS)
        check_choice("fusion", fusion, FUSION_MODES)
        check_number("fusion_power", fusion_power, 0, 1)

        self.budget = budget
        self.max_depth = int(max_depth)
        self.num_bins = int(num_bins)
        self.sampler = resolve_sampler(sampler)
        self.engine = engine
        # A power of 0 resets the sample weights, which makes the two stages independent.
        self.fusion_power = fusion_power if fusion == "bootstrap" else 0.0

    def create_config(self, num_global: int, global_rounds: int, seed: int) -> BoosterConfig:
        """Return the config of a booster whose first `global_rounds` rounds use the first `num_global` columns."""
        return BoosterConfig(
            budget=self.budget,
            max_depth=self.max_depth,
            sampler=self.sampler,
            num_global=num_global,
            global_rounds=global_rounds,
            fusion_power=self.fusion_power,
            seed=seed,
        )

    def create_grower(
        self,
        read_columns: ColumnReader,
        shape: tuple[int, int],
        device: torch.device | str,
        quantile_weights: NDArray[np.float64] | None = None,
        max_bytes: float = DEFAULT_MAX_BYTES,
        signed_labels: NDArray[np.int8] | None = None,
    ) -> Grower:
        """Bin the features and return the engine's grower for them. `BinnedMatrix` describes the arguments."""
        matrix = BinnedMatrix(read_columns, shape, self.num_bins, quantile_weights, device, max_bytes, signed_labels)
        return GROWERS[self.engine](matrix)

    def create_booster(
        self,
        read_columns: ColumnReader,
        num_columns: int,
        signed_labels: Tensor,
        initial_weights: Tensor,
        *,
        num_global: int = 0,
        global_rounds: int = 0,
        seed: int = 0,
        device: torch.device | str = "cpu",
    ) -> Booster:
        """Bin the features with unweighted quantiles, and return a booster that has run no round.

        Args:
            read_columns: Maps (start, stop) to those columns' (stop - start, N) values. Several threads call it.
            num_columns: Number of columns, including the global ones.
            signed_labels: (C, N) +1, -1, or 0 to ignore a sample.
            initial_weights: (N,) or (C, N) sample weights.
            num_global: Number of leading columns that are global features.
            global_rounds: Number of initial rounds on the global features.
            seed: Seed of the sampler.
            device: The CPU or a CUDA device.
        """
        num_samples = signed_labels.shape[1]
        grower = self.create_grower(read_columns, (num_samples, num_columns), device)
        return Booster(grower, signed_labels, initial_weights, self.create_config(num_global, global_rounds, seed))
