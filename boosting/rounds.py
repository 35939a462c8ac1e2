"""The device-side work of one boosting round: growing, pruning and evaluating one tree per category."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from boosting.growers import Grower
from boosting.growers.cuda_graphs import CudaGraphRunner
from boosting.trees.layout import NO_FEATURE, compute_keep_mask, compute_merged_leaf_indices
from boosting.trees.splits import Splits
from boosting.weights import SampleWeights


class GrownTrees(NamedTuple):
    """One tree per category, with the training samples routed through it."""

    splits: Splits
    leaf_indices: Tensor  # (C, N)
    leaf_signed_weights: Tensor  # (C, L), quantized


class RoundResult(NamedTuple):
    """The trees of a round that has not yet been added to a booster.

    Attributes:
        splits: The trees.
        leaf_signed_weights: (C, L) sum of the quantized signed weights in each leaf.
        votes: (C, N) +1 or -1.
        statistics: (C, 2 L + 1) `balance`, `cover` and `error`, packed so that one transfer copies them to the CPU.
    """

    splits: Splits
    leaf_signed_weights: Tensor
    votes: Tensor
    statistics: Tensor

    @property
    def balance(self) -> Tensor:
        """(C, L) sum of the normalized signed weights in each leaf."""
        num_leaves = self.leaf_signed_weights.shape[1]
        return self.statistics[:, :num_leaves]

    @property
    def cover(self) -> Tensor:
        """(C, L) fraction of the initial weight in each leaf."""
        num_leaves = self.leaf_signed_weights.shape[1]
        return self.statistics[:, num_leaves:-1]

    @property
    def error(self) -> Tensor:
        """(C,) weighted error of each tree."""
        return self.statistics[:, -1]


def compute_votes(leaf_signed_weights: Tensor, leaf_indices: Tensor) -> Tensor:
    """Return the (C, N) majority votes, +1 or -1, of the leaves with (C, N) `leaf_indices`."""
    leaf_votes = torch.where(leaf_signed_weights > 0, 1.0, -1.0).double()
    return leaf_votes.gather(1, leaf_indices)


def _prune_trees(trees: GrownTrees) -> GrownTrees:
    """Remove the splits that change no vote, so that they do not consume the budget."""
    keep_mask = compute_keep_mask(trees.leaf_signed_weights)
    # On a GPU, this shortcut would force a host synchronization.
    if keep_mask.is_cpu and torch.equal(keep_mask, trees.splits.feature != NO_FEATURE):
        return trees

    merged_indices = compute_merged_leaf_indices(keep_mask)
    merged_weights = torch.zeros_like(trees.leaf_signed_weights)
    merged_weights.scatter_add_(1, merged_indices, trees.leaf_signed_weights)
    leaf_indices = merged_indices.gather(1, trees.leaf_indices)
    return GrownTrees(trees.splits.prune_nodes(keep_mask), leaf_indices, merged_weights)


class RoundRunner:
    """Computes rounds under the current sample weights, without modifying them.

    Args:
        grower: Grows the trees.
        weights: The booster's weights. They must only change in place, since a CUDA graph may hold their address.
        is_active: (C,) CPU mask of the categories for which trees are grown. The others get trees without splits.
    """

    def __init__(self, grower: Grower, weights: SampleWeights, is_active: Tensor) -> None:
        self.is_active = is_active
        self._grower = grower
        self._weights = weights
        self._active_indices = is_active.nonzero()[:, 0].to(grower.matrix.device)
        self._graph_runner = CudaGraphRunner[RoundResult](grower.matrix.device)

    def _grow_splits(self, signed_weights: Tensor, column_indices: Tensor, depth: int) -> Splits:
        num_categories = len(signed_weights)
        num_active = len(self._active_indices)
        if len(column_indices) > 0 and num_active == num_categories:
            return self._grower.grow_trees(signed_weights, column_indices, depth)

        splits = Splits.create_empty(num_categories, depth, signed_weights.device)
        if len(column_indices) > 0 and num_active > 0:
            active_splits = self._grower.grow_trees(signed_weights[self._active_indices], column_indices, depth)
            splits.feature[self._active_indices] = active_splits.feature
            splits.bin_threshold[self._active_indices] = active_splits.bin_threshold
        return splits

    def _grow_trees(self, signed_weights: Tensor, column_indices: Tensor, depth: int) -> GrownTrees:
        splits = self._grow_splits(signed_weights, column_indices, depth)
        leaf_indices = splits.compute_leaf_indices(self._grower.matrix)
        leaf_signed_weights = signed_weights.new_zeros(len(signed_weights), 2**depth)
        leaf_signed_weights.scatter_add_(1, leaf_indices, signed_weights)
        return GrownTrees(splits, leaf_indices, leaf_signed_weights)

    def _compute_round_on_device(self, column_indices: Tensor, depth: int) -> RoundResult:
        signed_weights = self._weights.get_normalized_weights().mul_(self._weights.signed_labels)
        quantized_weights = self._weights.quantize_weights(signed_weights)
        trees = _prune_trees(self._grow_trees(quantized_weights, column_indices, depth))
        votes = compute_votes(trees.leaf_signed_weights, trees.leaf_indices)

        balance = trees.leaf_signed_weights / self._weights.quantization_scale
        cover = torch.zeros_like(balance).scatter_add_(1, trees.leaf_indices, self._weights.initial_weights)
        # The product of a signed weight and a vote is negative exactly where the vote is wrong.
        error = signed_weights.mul_(votes).clamp_(max=0).sum(dim=1, keepdim=True).abs()
        statistics = torch.cat([balance, cover, error], dim=1)
        return RoundResult(trees.splits, trees.leaf_signed_weights, votes, statistics)

    def compute_round(self, column_indices: Tensor, depth: int) -> RoundResult:
        """Return trees of `depth` levels on the given columns, with `splits` and `statistics` on the CPU.

        The next call may overwrite the tensors that remain on a GPU.
        """
        compute_on_device = partial(self._compute_round_on_device, column_indices, depth)
        if self._grower.supports_cuda_graph and len(column_indices) > 0:
            graph_key = (depth, self._grower.get_prepared_columns(column_indices))
            result = self._graph_runner(graph_key, compute_on_device)
        else:
            result = compute_on_device()
        return result._replace(splits=result.splits.to("cpu"), statistics=result.statistics.cpu())
