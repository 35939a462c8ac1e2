"""Naive NumPy implementations that the optimized code is compared with."""

import numpy as np


def compute_misclassified_weight(signed_weights):
    """Return the weight that a majority vote misclassifies."""
    positive_weight = signed_weights[signed_weights > 0].sum()
    negative_weight = -signed_weights[signed_weights < 0].sum()
    return min(positive_weight, negative_weight)


def compute_split_error(signed_weights, right_mask):
    left_error = compute_misclassified_weight(signed_weights[~right_mask])
    return left_error + compute_misclassified_weight(signed_weights[right_mask])


def compute_min_split_error(bins, signed_weights):
    """Return the minimum error over every column of (P, N) `bins` and every threshold."""
    thresholds = range(int(bins.max()) + 1)
    return min(compute_split_error(signed_weights, column > threshold) for column in bins for threshold in thresholds)


def find_leaf_index(node_features, node_thresholds, sample):
    """Route one sample through one tree."""
    position = 0
    for level in range(len(node_features).bit_length()):
        node_index = 2**level - 1 + position
        feature = node_features[node_index]
        if feature >= 0 and sample[feature] >= node_thresholds[node_index]:
            position += 2**level
    return position


def compute_round_votes(forest, round_index, features):
    """Return the (C, N) votes of one round for (N, P) `features`."""
    trees = zip(
        forest.feature[round_index].numpy(),
        forest.threshold[round_index].numpy(),
        forest.balance[round_index].numpy(),
        strict=True,
    )
    votes = []
    for node_features, node_thresholds, leaf_balances in trees:
        leaf_indices = [find_leaf_index(node_features, node_thresholds, sample) for sample in features]
        votes.append(np.where(leaf_balances[leaf_indices] > 0, 1, -1))
    return np.array(votes)


def _find_bin_minimums_with_ties(distinct_values, value_weights, num_bins):
    """Give each heavy value one bin, and divide the weight of the others evenly among the remaining bins."""
    if len(distinct_values) <= num_bins:
        return list(distinct_values[1:])
    descending_weights = sorted(value_weights, reverse=True)
    weight_per_bin = min(
        sum(descending_weights[heavy_count:]) / (num_bins - heavy_count) for heavy_count in range(num_bins)
    )

    first_value_by_bin = {}
    cumulative_weight = 0.0
    for value, weight in zip(distinct_values, np.minimum(value_weights, weight_per_bin), strict=True):
        cumulative_weight += weight
        first_value_by_bin.setdefault((cumulative_weight - weight / 2) // weight_per_bin, value)
    return list(first_value_by_bin.values())[1:num_bins]


def compute_column_edges(column, num_bins, weights):
    """Return the (num_bins - 1,) quantile edges of one float32 `column`. Sums of its `weights` must be exact."""
    distinct_values = np.unique(column)
    value_weights = np.array([weights[column == value].sum() for value in distinct_values])
    bin_minimums = []
    for bin_index in range(1, num_bins):
        is_above_quantile = value_weights.cumsum() > bin_index * weights.sum() / num_bins
        bin_minimums.append(distinct_values[is_above_quantile][0])
    has_empty_bin = len({distinct_values[0], *bin_minimums}) < num_bins
    if has_empty_bin:
        bin_minimums = _find_bin_minimums_with_ties(distinct_values, value_weights, num_bins)

    edges = np.full(num_bins - 1, np.inf, np.float32)
    for edge_index, bin_minimum in enumerate(bin_minimums):
        previous_value = distinct_values[distinct_values < bin_minimum][-1]
        midpoint = previous_value / 2 + bin_minimum / 2
        edges[edge_index] = midpoint if midpoint > previous_value else bin_minimum
    return edges
