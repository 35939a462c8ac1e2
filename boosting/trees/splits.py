"""The splits of one round's trees, expressed in the bins of the training matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from boosting.binning.matrix import MAX_BINS, BinnedMatrix
from boosting.trees.layout import NO_FEATURE, route_to_leaves

MAX_DEPTH = 8  # A leaf index must fit in one byte.
NO_SPLIT_BIN = MAX_BINS - 1  # No bin is above this threshold.


class Splits(NamedTuple):
    """One tree per category, in the layout of `boosting.trees.layout`.

    Attributes:
        feature: (C, M) index of the column that each node tests, or `NO_FEATURE`.
        bin_threshold: (C, M) uint8. A sample goes right if its bin is greater than this.
    """

    feature: Tensor
    bin_threshold: Tensor

    @classmethod
    def create_empty(cls, num_trees: int, depth: int, device: torch.device) -> Splits:
        """Return trees in which no node splits."""
        shape = (num_trees, 2**depth - 1)
        feature = torch.full(shape, NO_FEATURE, device=device)
        bin_threshold = torch.full(shape, NO_SPLIT_BIN, dtype=torch.uint8, device=device)
        return cls(feature, bin_threshold)

    @classmethod
    def from_value_thresholds(cls, feature: Tensor, threshold: Tensor, matrix: BinnedMatrix) -> Splits:
        """Invert `get_value_thresholds`. The inputs are (C, M) on the CPU, and the result is on `matrix.device`."""
        lower_edge_counts = (matrix.edges[feature] < threshold[..., None]).sum(dim=2)
        bin_threshold = torch.where(feature != NO_FEATURE, lower_edge_counts.to(torch.uint8), NO_SPLIT_BIN)
        return cls(feature.long(), bin_threshold).to(matrix.device)

    def to(self, device: torch.device | str) -> Splits:
        """Return the splits on `device`."""
        return Splits(self.feature.to(device), self.bin_threshold.to(device))

    def get_value_thresholds(self, matrix: BinnedMatrix) -> Tensor:
        """Return the (C, M) minimum feature value that goes right at each node, on the CPU."""
        feature = self.feature.cpu()
        edge_indices = self.bin_threshold.cpu().long().clamp_max(matrix.num_bins - 2)
        return torch.where(feature != NO_FEATURE, matrix.edges[feature, edge_indices], torch.inf)

    def prune_nodes(self, keep_mask: Tensor) -> Splits:
        """Return the trees without the splits outside (C, M) `keep_mask`."""
        feature = torch.where(keep_mask, self.feature, NO_FEATURE)
        bin_threshold = torch.where(keep_mask, self.bin_threshold, NO_SPLIT_BIN)
        return Splits(feature, bin_threshold)

    def compute_leaf_indices(self, matrix: BinnedMatrix) -> Tensor:
        """Return the (C, N) index of the leaf that each sample of `matrix` reaches."""
        column_indices = self.feature.clamp_min(0)  # A node without a split can read any column.

        def goes_right(node_index: int) -> Tensor:
            return matrix.get_bins(column_indices[:, node_index]) > self.bin_threshold[:, node_index, None]

        return route_to_leaves(goes_right, column_indices.shape[1])
