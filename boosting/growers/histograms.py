"""Weight histograms of many tree nodes over the same columns, computed in one pass.

The misclassification criterion needs only sums of signed weights. With the samples sorted by bin, summing the rows of
an (N, K) weight table into each bin of each column is an `embedding_bag`, and 32 nodes cost about as much as one.
"""

import math
from abc import ABC, abstractmethod
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from boosting.binning.matrix import BinnedMatrix

FLOATS_PER_CACHE_LINE = 16
CPU_TILE_SAMPLES = 8192  # The weight table's rows for this many samples fit in one core's cache.
MIN_TILE_SAMPLES_PER_BIN = 128  # Amortizes the cost of adding up the tiles' histograms.


class HistogramBlock(ABC):
    """The columns of `matrix` with the given `column_indices`, prepared for computing histograms."""

    def __init__(self, matrix: BinnedMatrix, column_indices: Tensor) -> None:
        self.column_indices = column_indices
        self.num_thresholds = matrix.num_bins - 1

    @staticmethod
    @abstractmethod
    def create_weight_table(node_weights: Tensor) -> Tensor:
        """Convert the (K, N) integer-valued float32 weights of K nodes to the layout that this class reads."""

    @abstractmethod
    def compute_cumulative_histograms(self, weight_table: Tensor, initial_sums: Tensor) -> Tensor:
        """Return (thresholds, columns, K) sums: (K,) `initial_sums` plus the weight in the bins above each threshold.

        The thresholds are in descending order.
        """


class SortedBinIndex(NamedTuple):
    """The input of `embedding_bag`: one bag per (bin, column), with the bins descending and the lowest bin omitted."""

    sample_indices: Tensor
    offsets: Tensor


def _build_sorted_bin_index(bins: Tensor, num_bins: int) -> SortedBinIndex:
    """Index contiguous (columns, N) `bins`."""
    num_columns, num_samples = bins.shape
    column_indices = torch.arange(num_columns, dtype=torch.int32, device=bins.device)
    sample_indices = torch.arange(num_samples, dtype=torch.int32, device=bins.device)

    reversed_bins = num_bins - 1 - bins
    bag_indices = reversed_bins.int().mul_(num_columns).add_(column_indices[:, None])
    bag_sizes = bag_indices.view(-1).bincount(minlength=num_bins * num_columns)
    del bag_indices  # Lowers the peak memory of the sort.
    offsets = F.pad(bag_sizes[:-num_columns].cumsum(dim=0), (1, 0)).int()

    # A stable sort by bin leaves the columns of each bin in order.
    sort_indices = reversed_bins.view(-1).argsort(stable=True)[: int(offsets[-1])]
    return SortedBinIndex(sample_indices.repeat(num_columns).index_select(0, sort_indices), offsets)


class SortedHistogramBlock(HistogramBlock):
    """Computes histograms with `embedding_bag`, on any device. Its index takes 4 bytes per value."""

    def __init__(self, matrix: BinnedMatrix, column_indices: Tensor) -> None:
        super().__init__(matrix, column_indices)
        bins = matrix.get_bins(column_indices)
        if bins.is_cuda:
            self._tile_samples = matrix.num_samples
        else:
            self._tile_samples = max(CPU_TILE_SAMPLES, MIN_TILE_SAMPLES_PER_BIN * matrix.num_bins)
        self._tile_indexes = [
            _build_sorted_bin_index(tile.contiguous(), matrix.num_bins)
            for tile in bins.split(self._tile_samples, dim=1)
        ]

    @staticmethod
    def create_weight_table(node_weights: Tensor) -> Tensor:
        """Transpose (K, N) `node_weights`, and pad rows longer than half a cache line to whole cache lines."""
        num_nodes, num_samples = node_weights.shape
        row_length = num_nodes
        if 2 * num_nodes > FLOATS_PER_CACHE_LINE:
            row_length = math.ceil(num_nodes / FLOATS_PER_CACHE_LINE) * FLOATS_PER_CACHE_LINE
        weight_table = node_weights.new_zeros(num_samples, row_length)
        weight_table[:, :num_nodes] = node_weights.T
        return weight_table

    def _compute_histograms(self, weight_table: Tensor) -> Tensor:
        tile_histograms = (
            F.embedding_bag(index.sample_indices, tile_weights, index.offsets, mode="sum", include_last_offset=True)
            for index, tile_weights in zip(self._tile_indexes, weight_table.split(self._tile_samples), strict=True)
        )
        histograms = next(tile_histograms)
        for tile_histogram in tile_histograms:
            histograms += tile_histogram
        return histograms.view(self.num_thresholds, len(self.column_indices), -1)

    def compute_cumulative_histograms(self, weight_table: Tensor, initial_sums: Tensor) -> Tensor:
        num_nodes = len(initial_sums)
        sums = self._compute_histograms(weight_table)[..., :num_nodes].contiguous()
        sums[0] += initial_sums
        if sums.is_cuda:
            return sums.cumsum_(dim=0)
        for previous_sums, current_sums in pairwise(sums):  # On a CPU, cumsum does not vectorize.
            current_sums += previous_sums
        return sums
