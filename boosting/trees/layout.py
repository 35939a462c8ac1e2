"""The array layout of a tree, and the operations that depend only on that layout.

A tree of depth D is complete. It has M = 2^D - 1 internal nodes, stored level by level, and L = 2^D leaves. The node
at position i of level l has its left child at position i of the next level, and its right child at position i + 2^l.
A level therefore consists of all left children followed by all right children, and the lowest l bits of a leaf's index
are the position of its ancestor in level l. A node without a split has the feature `NO_FEATURE` and sends every sample
left.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor

NO_FEATURE = -1


def get_depth(num_nodes: int) -> int:
    """Return the depth of a tree with `num_nodes` internal nodes."""
    return num_nodes.bit_length()


def get_node_index(level: int, position: int) -> int:
    """Return the index of the node at `position` within `level`."""
    return 2**level - 1 + position


def get_level_slice(level: int) -> slice:
    """Return the range of the node indices of `level`."""
    return slice(get_node_index(level, 0), get_node_index(level + 1, 0))


def get_ancestor_positions(leaf_indices: Tensor, level: int) -> Tensor:
    """Return the position within `level` of each leaf's ancestor."""
    return leaf_indices & (2**level - 1)


def route_to_leaves(goes_right: Callable[[int], Tensor], num_nodes: int) -> Tensor:
    """Return the (..., N) index of the leaf that each sample reaches in each tree.

    Every node is evaluated for every sample, because byte masks are much faster than gathers.

    Args:
        goes_right: Maps a node index to a (..., N) mask of the samples that this node would send right.
        num_nodes: Number of internal nodes of a tree.
    """
    positions = goes_right(0).view(torch.uint8)
    for level in range(1, get_depth(num_nodes)):
        right_mask = torch.zeros_like(positions, dtype=torch.bool)
        for position in range(2**level):
            right_mask |= goes_right(get_node_index(level, position)) & (positions == position)
        positions = positions.add(right_mask.view(torch.uint8), alpha=2**level)
    return positions.long()


def _sum_siblings(level_values: Tensor) -> Tensor:
    left_values, right_values = level_values.chunk(2, dim=-1)
    return left_values + right_values


def compute_subtree_sums(leaf_values: Tensor) -> list[Tensor]:
    """Return the sum of (..., L) `leaf_values` below each node, as one tensor per level from the root to the leaves."""
    level_sums = [leaf_values]
    while level_sums[0].shape[-1] > 1:
        level_sums.insert(0, _sum_siblings(level_sums[0]))
    return level_sums


def compute_split_gains(leaf_signed_weights: Tensor) -> Tensor:
    """Return the (..., M) reduction in misclassified weight at each split, from (..., L) `leaf_signed_weights`."""
    magnitudes = [level_sums.abs() for level_sums in compute_subtree_sums(leaf_signed_weights)]
    level_gains = [_sum_siblings(children) - parents for parents, children in pairwise(magnitudes)]
    return torch.cat(level_gains, dim=-1) / 2


def compute_keep_mask(leaf_signed_weights: Tensor) -> Tensor:
    """Return a (..., M) mask of the nodes whose subtree misclassifies less weight than a single leaf would."""
    subtree_scores = torch.cat(compute_subtree_sums(leaf_signed_weights.abs())[:-1], dim=-1)
    single_leaf_scores = torch.cat(compute_subtree_sums(leaf_signed_weights)[:-1], dim=-1).abs()
    return subtree_scores > single_leaf_scores


def compute_merged_leaf_indices(keep_mask: Tensor) -> Tensor:
    """Return the (C, L) leaf that each leaf merges into when the nodes outside (C, M) `keep_mask` are pruned.

    That is the leftmost leaf below the first pruned node on the leaf's path.
    """
    num_trees, num_nodes = keep_mask.shape
    merged_indices = torch.arange(num_nodes + 1, device=keep_mask.device).repeat(num_trees, 1)
    for level in reversed(range(get_depth(num_nodes))):
        ancestor_positions = get_ancestor_positions(merged_indices, level)
        is_ancestor_kept = keep_mask[:, get_level_slice(level)].gather(1, ancestor_positions)
        merged_indices = torch.where(is_ancestor_kept, merged_indices, ancestor_positions)
    return merged_indices
