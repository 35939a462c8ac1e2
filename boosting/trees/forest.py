"""Trained trees as tensors, with their margins, feature contributions and feature importances."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from boosting.trees.layout import (
    NO_FEATURE,
    compute_split_gains,
    compute_subtree_sums,
    get_ancestor_positions,
    get_level_slice,
    route_to_leaves,
)

MAX_CHUNK_PAIRS = 2**19  # Maximum number of (tree, sample) pairs that are routed at once.


def _compare_with_thresholds(columns: Tensor, row_indices: Tensor, thresholds: Tensor, node_index: int) -> Tensor:
    """Return the (T, C, N) mask of the samples that go right at one node, given (T, C, M) nodes."""
    feature_values = torch.embedding(columns, row_indices[:, :, node_index])
    return feature_values >= thresholds[:, :, node_index, None]


class Forest(NamedTuple):
    """One tree for each of T rounds and C categories, in the layout of `boosting.trees.layout`.

    The `columns` argument of the methods is (S, N): one row of values for each of the S features that the trees use,
    in ascending order of feature index. The field names are keys in saved files.

    Attributes:
        feature: (T, C, M) index of the column that each node tests, or `NO_FEATURE`.
        threshold: (T, C, M) minimum value that goes right.
        balance: (T, C, L) sum of the signed boosting weights in each leaf. A leaf votes +1 if it is positive, else -1.
        cover: (T, C, L) fraction of the training samples in each leaf.
        alpha: (T, C) weight of each tree.
    """

    feature: Tensor
    threshold: Tensor
    balance: Tensor
    cover: Tensor
    alpha: Tensor

    def select_rounds(self, round_slice: slice) -> Forest:
        """Return the trees of the rounds in `round_slice`."""
        return Forest(*(field[round_slice] for field in self))

    def select_categories(self, category_slice: slice) -> Forest:
        """Return the trees of the categories in `category_slice`."""
        return Forest(*(field[:, category_slice] for field in self))

    def get_used_features(self) -> Tensor:
        """Return the (S,) distinct column indices that the trees use, sorted ascending."""
        return self.feature[self.feature > NO_FEATURE].unique().long()

    def compute_leaf_values(self) -> Tensor:
        """Return the (T, C, L) output of each leaf: its vote times its tree's weight."""
        tree_weights = self.alpha[..., None]
        return torch.where(self.balance > 0, tree_weights, -tree_weights)

    def compute_node_values(self) -> list[Tensor]:
        """Return the mean output of each node's training samples, as (T, C, 2^level) from the root to the leaves."""
        cover = self.cover.double()
        leaf_values = self.compute_leaf_values()
        output_sums = compute_subtree_sums(leaf_values * cover)[:-1]
        cover_sums = compute_subtree_sums(cover)[:-1]
        internal_values = [
            (output_sum / cover_sum).nan_to_num() for output_sum, cover_sum in zip(output_sums, cover_sums, strict=True)
        ]
        return [*internal_values, leaf_values]

    def _get_row_indices(self) -> Tensor:
        """Return the (T, C, M) row of `columns` that each node reads. It is 0 for a node without a split."""
        return torch.searchsorted(self.get_used_features(), self.feature.long().contiguous())

    def _iterate_leaf_indices(self, columns: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield consecutive ranges of rounds, each with the (rounds, C, N) leaves that the samples reach."""
        num_rounds, num_categories, num_nodes = self.feature.shape
        num_samples = columns.shape[1]
        if len(columns) == 0:  # No tree has a split, but every node reads row 0.
            columns = columns.new_zeros(1, num_samples)

        row_indices = self._get_row_indices()
        rounds_per_chunk = max(1, MAX_CHUNK_PAIRS // (num_categories * num_samples))
        for first_round in range(0, num_rounds, rounds_per_chunk):
            rounds = slice(first_round, first_round + rounds_per_chunk)
            goes_right = partial(_compare_with_thresholds, columns, row_indices[rounds], self.threshold[rounds])
            yield rounds, route_to_leaves(goes_right, num_nodes)

    def iterate_weighted_votes(self, columns: Tensor) -> Iterator[Tensor]:
        """Yield the (C, N) weighted votes of each round."""
        leaf_values = self.compute_leaf_values()
        for rounds, leaf_indices in self._iterate_leaf_indices(columns):
            yield from leaf_values[rounds].gather(2, leaf_indices)

    def compute_margins(self, columns: Tensor) -> Tensor:
        """Return the (C, N) sums of the weighted votes of all rounds (No Spare Parts, Equation 2)."""
        num_categories = self.alpha.shape[1]
        margins = self.alpha.new_zeros(num_categories, columns.shape[1])
        for weighted_votes in self.iterate_weighted_votes(columns):
            margins += weighted_votes
        return margins

    def compute_contributions(self, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Return (C, S, N) feature contributions and (C,) biases, which sum to the margins.

        Each split on a sample's path contributes the change in the tree's mean output to the split's feature.
        """
        num_categories = self.alpha.shape[1]
        num_features, num_samples = columns.shape
        node_values = self.compute_node_values()
        row_indices = self._get_row_indices()
        contributions = self.alpha.new_zeros(num_categories, max(1, num_features), num_samples)
        for rounds, leaf_indices in self._iterate_leaf_indices(columns):
            for level in range(len(node_values) - 1):
                parent_values = node_values[level][rounds].repeat(1, 1, 2)
                value_changes = node_values[level + 1][rounds] - parent_values
                level_rows = row_indices[rounds, :, get_level_slice(level)]
                sample_rows = level_rows.gather(2, get_ancestor_positions(leaf_indices, level))
                sample_changes = value_changes.gather(2, get_ancestor_positions(leaf_indices, level + 1))
                contributions.scatter_add_(1, sample_rows.transpose(0, 1), sample_changes.transpose(0, 1))
        biases = node_values[0].sum(dim=(0, 2))
        return contributions[:, :num_features], biases

    def compute_importances(self) -> Tensor:
        """Return (C, S) importances: each feature's fraction of a tree's gain, summed over a category's trees."""
        gains = compute_split_gains(self.balance.double())
        gain_fractions = (gains / gains.sum(dim=2, keepdim=True)).nan_to_num()
        fractions_by_category = gain_fractions.transpose(0, 1).flatten(1)
        rows_by_category = self._get_row_indices().transpose(0, 1).flatten(1)

        num_features = len(self.get_used_features())
        importances = gains.new_zeros(len(fractions_by_category), max(1, num_features))
        importances.scatter_add_(1, rows_by_category, fractions_by_category)
        return importances[:, :num_features]
