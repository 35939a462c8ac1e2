"""Level-by-level search for the splits of least weighted misclassification (No Spare Parts, section 3.2).

Let a node's weights sum to W, its signed weights to T, and the signed weights above a threshold to R. Majority votes on
the two sides misclassify a weight of (W - |R| - |T - R|) / 2, and |R| + |T - R| = max(|T|, 2 |R - T / 2|). The best
split therefore maximizes the absolute value of the split statistic R - T / 2. The statistic is linear in the weights,
so that of a right child is its parent's minus its sibling's.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from boosting.binning.matrix import BinnedMatrix
from boosting.growers.histograms import HistogramBlock
from boosting.trees.layout import get_level_slice
from boosting.trees.splits import Splits


class BestSplit(NamedTuple):
    """The best column found so far for each of K nodes.

    Attributes:
        score: (K,) maximum absolute split statistic.
        column_index: (K,) the column that attains `score`.
        statistics: (thresholds, K) split statistics of that column, with the thresholds in descending order.
    """

    score: Tensor
    column_index: Tensor
    statistics: Tensor

    @classmethod
    def from_statistics(cls, statistics: Tensor, column_indices: Tensor) -> BestSplit:
        """Find each node's best column, given the (thresholds, columns, K) `statistics` of `column_indices`."""
        # Two reductions avoid the copy that abs() would allocate.
        column_scores = torch.maximum(statistics.amax(dim=0), statistics.amin(dim=0).neg_())
        score, best_positions = column_scores.max(dim=0)
        best_statistics = statistics.gather(1, best_positions.expand(len(statistics), 1, -1))[:, 0]
        return cls(score, column_indices[best_positions], best_statistics)

    @classmethod
    def concatenate(cls, best_splits: list[BestSplit]) -> BestSplit:
        """Join the results for disjoint sets of nodes."""
        return cls(*(torch.cat(fields, dim=-1) for fields in zip(*best_splits, strict=True)))

    def select_better_split(self, other: BestSplit) -> BestSplit:
        """Return the better of `self` and `other` for each node. `self` wins a tie."""
        is_other_better = other.score > self.score
        field_pairs = zip(other, self, strict=True)
        return BestSplit(*(torch.where(is_other_better, new, current) for new, current in field_pairs))

    def compute_bin_thresholds(self) -> Tensor:
        """Return each node's (K,) uint8 bin threshold: the median of those that attain `score`.

        If the score is 0, as at the root of an XOR, the result is the lowest threshold, which does divide the samples.
        """
        cumulative_tie_counts = (self.statistics.abs() == self.score).cumsum(dim=0)
        median_positions = (2 * cumulative_tie_counts < cumulative_tie_counts[-1]).sum(dim=0)
        bin_thresholds = len(self.statistics) - 1 - median_positions
        return bin_thresholds.masked_fill_(self.score == 0, 0).to(torch.uint8)


class TreeBatchBuilder:
    """Grows a batch of G trees. For each level, call `search_block` with every block, and then `finish_level`.

    The nodes of a level are ordered by position, and then by tree.

    Args:
        matrix: The binned features.
        signed_weights: (G, N) float32 signed sample weights.
        depth: Number of levels to grow.
        block_class: The class of the blocks that will be searched.
        max_table_nodes: Maximum number of nodes in one weight table. It must be at least G.
        use_subtraction: Keep each level's statistics, so that the next level computes histograms only for its left
            children.

    Attributes:
        splits: The trees, which are complete after `depth` levels.
    """

    def __init__(
        self,
        matrix: BinnedMatrix,
        signed_weights: Tensor,
        depth: int,
        block_class: type[HistogramBlock],
        max_table_nodes: int,
        use_subtraction: bool,
    ) -> None:
        num_trees = len(signed_weights)
        self.splits = Splits.create_empty(num_trees, depth, matrix.device)
        self._matrix = matrix
        self._signed_weights = signed_weights
        self._depth = depth
        self._block_class = block_class
        self._use_subtraction = use_subtraction
        # A power of two divides every level evenly, so the tables of a level line up with those of its parents.
        self._positions_per_table = 2 ** int(math.log2(max_table_nodes // num_trees))

        self._level = 0
        self._node_masks = torch.ones_like(signed_weights, dtype=torch.bool)[None]  # (positions, G, N)
        self._parent_statistics: dict[int, list[Tensor]] = {}  # By block index, with one tensor per table.
        self._start_level()

    def _start_level(self) -> None:
        node_masks = self._node_masks
        if self._parent_statistics:
            node_masks = node_masks[: len(node_masks) // 2]  # The left children.

        self._best_split: BestSplit | None = None
        self._weight_tables: list[tuple[Tensor, Tensor]] = []
        for table_masks in node_masks.split(self._positions_per_table):
            node_weights = (self._signed_weights * table_masks.view(torch.uint8)).flatten(0, 1)
            initial_sums = node_weights.sum(dim=1) / -2
            self._weight_tables.append((self._block_class.create_weight_table(node_weights), initial_sums))

    def _compute_statistics(self, block_index: int, block: HistogramBlock) -> list[Tensor]:
        """Return the (thresholds, columns, nodes) split statistics of the current level, in chunks of nodes."""
        statistics = [
            block.compute_cumulative_histograms(weight_table, initial_sums)
            for weight_table, initial_sums in self._weight_tables
        ]
        parent_statistics = self._parent_statistics.pop(block_index, None)
        if parent_statistics is None:
            return statistics

        if len(parent_statistics) != len(statistics):  # The parents are two halves of what is now one table.
            parent_statistics = [torch.cat(parent_statistics, dim=2)]
        right_statistics = [parent.sub_(left) for parent, left in zip(parent_statistics, statistics, strict=True)]
        return statistics + right_statistics

    def search_block(self, block_index: int, block: HistogramBlock) -> None:
        """Update each node's best split with the columns of `block`, which must have the same index at every level."""
        statistics = self._compute_statistics(block_index, block)
        if self._use_subtraction and self._level + 1 < self._depth:
            self._parent_statistics[block_index] = statistics

        best_split = BestSplit.concatenate(
            [BestSplit.from_statistics(chunk, block.column_indices) for chunk in statistics]
        )
        if self._best_split is not None:
            best_split = self._best_split.select_better_split(best_split)
        self._best_split = best_split

    def finish_level(self) -> None:
        """Record the best splits of the current level, and partition the samples for the next one."""
        assert self._best_split is not None, "search_block must be called before finish_level"
        num_trees = len(self._signed_weights)
        column_indices = self._best_split.column_index.view(-1, num_trees)
        bin_thresholds = self._best_split.compute_bin_thresholds().view(-1, num_trees)
        level_nodes = get_level_slice(self._level)
        self.splits.feature[:, level_nodes] = column_indices.T
        self.splits.bin_threshold[:, level_nodes] = bin_thresholds.T

        self._level += 1
        if self._level < self._depth:
            right_masks = (self._matrix.get_bins(column_indices) > bin_thresholds[..., None]) & self._node_masks
            left_masks = self._node_masks ^ right_masks
            self._node_masks = torch.cat([left_masks, right_masks])
            self._start_level()
