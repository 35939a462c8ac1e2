"""The native engine: divides a round into batches of trees and blocks of columns that fit the caches and the memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from boosting.binning.matrix import BinnedMatrix
from boosting.growers.base import Grower
from boosting.growers.histograms import HistogramBlock, SortedHistogramBlock
from boosting.growers.split_search import TreeBatchBuilder
from boosting.hardware import supports_triton
from boosting.trees.splits import Splits

MIN_BLOCK_COLUMNS = 16
STREAMED_BLOCK_DIVISOR = 4  # Sorting a small block reuses memory, whereas a large one causes new page faults.
MAX_TABLES_PER_LEVEL = 8  # For one batch of trees.
MAX_TRITON_SAMPLES = 2**21  # The quantized weights of this many samples sum within int32.
INDEX_BYTES_PER_VALUE = 4


class WorkLimits(NamedTuple):
    """The sizes into which a round's work is divided. They do not affect the trees."""

    max_table_nodes: int
    max_block_values: int  # Columns times samples.
    max_block_bins: int  # Columns times bins.


WORK_LIMITS = {
    "cpu": WorkLimits(max_table_nodes=48, max_block_values=2**23, max_block_bins=2**15),
    "cuda": WorkLimits(max_table_nodes=512, max_block_values=2**27, max_block_bins=2**19),
}


class NativeGrower(Grower):
    """Grows the trees of all categories together, minimizing the weighted misclassification at each split."""

    def __init__(self, matrix: BinnedMatrix) -> None:
        super().__init__(matrix)
        self._limits = WORK_LIMITS[matrix.device.type]
        self._block_class: type[HistogramBlock] = SortedHistogramBlock
        self._uses_triton = supports_triton(matrix.device) and matrix.num_samples <= MAX_TRITON_SAMPLES
        if self._uses_triton:
            from boosting.growers.tensor_cores import TritonHistogramBlock  # Triton is absent from CPU installations.

            self._block_class = TritonHistogramBlock

    @property
    def supports_cuda_graph(self) -> bool:
        return self.matrix.is_on_gpu and self._uses_triton

    def _iterate_blocks(self, column_indices: Tensor, size_divisor: int = 1) -> Iterator[HistogramBlock]:
        max_columns = min(
            self._limits.max_block_values // self.matrix.num_samples,
            self._limits.max_block_bins // self.matrix.num_bins,
        )
        block_size = max(MIN_BLOCK_COLUMNS, max_columns // size_divisor)
        for block_columns in column_indices.to(self.matrix.device).split(block_size):
            yield self._block_class(self.matrix, block_columns)

    def prepare_columns(self, column_indices: Tensor) -> list[HistogramBlock]:
        return list(self._iterate_blocks(column_indices))

    def _can_cache_blocks(self, num_columns: int) -> bool:
        if self.supports_cuda_graph:  # The blocks are then views of the matrix.
            return True
        index_bytes = INDEX_BYTES_PER_VALUE * num_columns * (self.matrix.num_samples + self.matrix.num_bins)
        return index_bytes <= self.matrix.max_bytes

    def _grow_batches(
        self,
        weight_batches: Sequence[Tensor],
        column_indices: Tensor,
        depth: int,
        is_cached: bool,
        use_subtraction: bool,
    ) -> list[Splits]:
        """Grow the trees of all `weight_batches` with one pass over the blocks per level."""
        builders = [
            TreeBatchBuilder(
                self.matrix, weights, depth, self._block_class, self._limits.max_table_nodes, use_subtraction
            )
            for weights in weight_batches
        ]
        for _ in range(depth):
            blocks: Iterable[HistogramBlock]
            if is_cached:
                blocks = self.get_prepared_columns(column_indices)
            else:
                blocks = self._iterate_blocks(column_indices, STREAMED_BLOCK_DIVISOR)
            for block_index, block in enumerate(blocks):
                for builder in builders:
                    builder.search_block(block_index, block)
            for builder in builders:
                builder.finish_level()
        return [builder.splits for builder in builders]

    def grow_trees(self, signed_weights: Tensor, column_indices: Tensor, depth: int) -> Splits:
        max_table_nodes = self._limits.max_table_nodes
        last_level_size = 2 ** (depth - 1)
        batch_size = max(1, min(max_table_nodes, MAX_TABLES_PER_LEVEL * max_table_nodes // last_level_size))
        weight_batches = signed_weights.float().split(batch_size)

        if self._can_cache_blocks(len(column_indices)):
            statistics_bytes = len(column_indices) * self.matrix.num_bins * len(weight_batches[0]) * 2**depth
            use_subtraction = statistics_bytes <= self.matrix.max_bytes
            batch_splits = []
            for weights in weight_batches:  # One batch at a time needs the least memory.
                batch_splits += self._grow_batches(
                    [weights], column_indices, depth, is_cached=True, use_subtraction=use_subtraction
                )
        else:  # Every pass rebuilds the blocks, so all batches share it.
            batch_splits = self._grow_batches(
                weight_batches, column_indices, depth, is_cached=False, use_subtraction=False
            )

        feature = torch.cat([splits.feature for splits in batch_splits])
        bin_threshold = torch.cat([splits.bin_threshold for splits in batch_splits])
        return Splits(feature, bin_threshold)
