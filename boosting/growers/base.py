"""The interface of a tree grower."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from boosting.binning.matrix import BinnedMatrix
from boosting.trees.splits import Splits

CACHE_SIZE = 2  # One entry for all candidates and one for the selected columns.


class Grower(ABC):
    """Grows trees on the columns of `matrix`."""

    def __init__(self, matrix: BinnedMatrix) -> None:
        self.matrix = matrix
        self._cache: list[tuple[Tensor, Any]] = []

    @abstractmethod
    def grow_trees(self, signed_weights: Tensor, column_indices: Tensor, depth: int) -> Splits:
        """Return one tree per category, on `matrix.device`.

        Args:
            signed_weights: (C, N) integer-valued sample weights, multiplied by the labels' signs.
            column_indices: The columns that the trees may use, sorted ascending, on the CPU.
            depth: Depth of each tree.
        """

    @abstractmethod
    def prepare_columns(self, column_indices: Tensor) -> Any:
        """Convert the given columns to the data structure that this grower reads."""

    @property
    def supports_cuda_graph(self) -> bool:
        """Whether growing trees on prepared columns is free of host synchronization."""
        return False

    def get_prepared_columns(self, column_indices: Tensor) -> Any:
        """Return `prepare_columns(column_indices)` through an LRU cache of `CACHE_SIZE` entries."""
        for cache_index, (cached_indices, prepared_columns) in enumerate(self._cache):
            if torch.equal(cached_indices, column_indices):
                self._cache.append(self._cache.pop(cache_index))
                return prepared_columns

        if len(self._cache) == CACHE_SIZE:
            del self._cache[0]  # Evict before allocating, to limit peak memory.
        prepared_columns = self.prepare_columns(column_indices)
        self._cache.append((column_indices, prepared_columns))
        return prepared_columns
