"""Bin edges at sharp class boundaries.

A class with 1 % of the samples fills a third of one of 32 quantile bins, so no quantile edge can isolate it. A boundary
is sharp if the class is dense on one side of it and absent from a much larger range on the other. Where classes merely
overlap, few boundaries are sharp and the quantile edges remain.

The rank of a value is its index among the V distinct values of its column. A boundary has the rank of the value above.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from boosting.binning.edges import compute_midpoints
from boosting.weights import MAX_EXACT_SAMPLES

Indices = NDArray[np.intp]
Weights = NDArray[np.float64]

UNIT_WEIGHT = 2**8  # The quantized weight of one sample.
MAX_QUANTIZED_WEIGHT = 2**30
MAX_CLASS_FRACTION = 0.8  # The boundaries of a larger class are found from its complement, which is cheaper.
# The window on the dense side of a boundary holds this fraction of the class, and at least this many of its samples.
WINDOW_FRACTION = 0.05
MIN_WINDOW_SAMPLES = 4
# A column is searched only if that much of a class lies in bins where it is this many times as dense as the others.
MIN_ENRICHMENT = 6
NUM_AVERAGED_GAPS = 4
MIN_SHARPNESS = 16  # With random labels, under one in 1,000 values of a class reaches this.
MAX_MOVED_EDGE_FRACTION = 0.75


class ClassValues(NamedTuple):
    """The distinct values that each class has in one column, as E entries sorted by class and then by rank.

    Attributes:
        class_indices: (E,) the class of each entry.
        ranks: (E,) the rank of its value.
        weights: (E,) the weight of the class's samples with that value.
    """

    class_indices: Indices
    ranks: Indices
    weights: Weights


def _quantize_weights(weights: Weights) -> Weights:
    """Scale and round `weights` to integers, whose sums are independent of their order and hence of the device.

    As in `SampleWeights`, integer weights of a small total are repeat counts. Other weights are only relative.
    """
    are_repeat_counts = (weights == weights.round()).all() and weights.sum() <= MAX_EXACT_SAMPLES
    sample_counts = weights if are_repeat_counts else weights / np.median(weights)
    return (UNIT_WEIGHT * sample_counts).round().clip(1, MAX_QUANTIZED_WEIGHT).astype(np.float64)


def _sum_by_index(indices: Indices, weights: Weights) -> Weights:
    return np.bincount(indices, weights).astype(np.float64, copy=False)


def _compute_lower_sharpness(entries: ClassValues, weight_sums: Weights, window_weights: Weights) -> Weights:
    """Return the (E,) sharpness of a boundary just below each entry.

    That is the weight in the gap down to the class's previous value, divided by the weight of the other classes in the
    window that starts at the entry, plus that of one sample.

    Args:
        entries: The values of the classes.
        weight_sums: (V + 1,) weight of all samples below each rank.
        window_weights: The weight of each class that its window holds.
    """
    class_indices, ranks, weights = entries
    is_first_of_class = np.append(True, class_indices[1:] != class_indices[:-1])
    gap_start_ranks = np.where(is_first_of_class, 0, np.append(0, ranks[:-1] + 1))
    gap_weights = weight_sums[ranks] - weight_sums[gap_start_ranks]

    # A few outliers of the class, just below the boundary, must not hide a wide gap.
    entry_indices = np.arange(len(ranks))
    first_entry_indices = np.maximum.accumulate(entry_indices * is_first_of_class)
    first_gap_indices = np.maximum(entry_indices + 1 - NUM_AVERAGED_GAPS, first_entry_indices)
    gap_sums = np.append(0, gap_weights.cumsum())
    mean_gap_weights = (gap_sums[1:] - gap_sums[first_gap_indices]) / NUM_AVERAGED_GAPS
    gap_weights = np.where(gap_weights > 0, np.maximum(gap_weights, mean_gap_weights), 0)

    inclusive_sums = weights.cumsum()
    exclusive_sums = inclusive_sums - weights
    end_indices = inclusive_sums.searchsorted(exclusive_sums + window_weights[class_indices])
    has_window = np.append(class_indices, -1)[end_indices] == class_indices
    end_indices = np.where(has_window, end_indices, entry_indices)
    total_in_window = weight_sums[ranks[end_indices] + 1] - weight_sums[ranks]
    class_in_window = inclusive_sums[end_indices] - exclusive_sums
    sharpness: Weights = has_window * gap_weights / (total_in_window - class_in_window + UNIT_WEIGHT)
    return sharpness


def _find_sharp_boundaries(entries: ClassValues, weight_sums: Weights, window_weights: Weights) -> list[int]:
    """Return the distinct ranks of the sharp boundaries, sharpest first. See `_compute_lower_sharpness`."""
    lower_sharpness = _compute_lower_sharpness(entries, weight_sums, window_weights)
    # An upper boundary is a lower boundary of the negated column.
    max_rank = len(weight_sums) - 2
    negated_entries = ClassValues(entries.class_indices[::-1], max_rank - entries.ranks[::-1], entries.weights[::-1])
    upper_sharpness = _compute_lower_sharpness(negated_entries, weight_sums[-1] - weight_sums[::-1], window_weights)

    sharpness = np.concatenate([lower_sharpness, upper_sharpness[::-1]])
    boundary_ranks = np.concatenate([entries.ranks, entries.ranks + 1])
    is_sharp = sharpness >= MIN_SHARPNESS
    sort_indices = np.argsort(-sharpness[is_sharp], kind="stable")
    return list(dict.fromkeys(boundary_ranks[is_sharp][sort_indices].tolist()))


def _merge_edge_ranks(quantile_ranks: Indices, boundary_ranks: list[int], weight_sums: Weights) -> Indices:
    """Return at most as many ranks as `quantile_ranks`: the boundaries replace the edges between the lightest bins."""
    value_count = len(weight_sums) - 1
    limit_ranks = np.unique(np.concatenate([[0, value_count], quantile_ranks, boundary_ranks]))
    while len(limit_ranks) - 2 > len(quantile_ranks):
        merged_bin_weights = weight_sums[limit_ranks[2:]] - weight_sums[limit_ranks[:-2]]
        merged_bin_weights[limit_ranks.searchsorted(boundary_ranks) - 1] = np.inf
        limit_ranks = np.delete(limit_ranks, 1 + merged_bin_weights.argmin())
    return limit_ranks[1:-1]


class ClassBoundaryFinder:
    """Moves quantile edges to sharp class boundaries. The result does not depend on the device.

    Args:
        signed_labels: (C, N) +1, -1 or 0. The positives and the negatives of each category are each a class.
        weights: (N,) positive sample weights.
    """

    def __init__(self, signed_labels: NDArray[np.int8], weights: Weights) -> None:
        self._weights = _quantize_weights(weights)
        max_class_weight = MAX_CLASS_FRACTION * self._weights.sum()
        self._class_samples: list[Indices] = []
        for category_labels in signed_labels:
            for is_member in (category_labels > 0, category_labels < 0):
                if 0 < self._weights[is_member].sum() <= max_class_weight:
                    self._class_samples.append(np.flatnonzero(is_member))

        self._class_sizes = np.array([len(samples) for samples in self._class_samples])
        self._class_weights = np.array([self._weights[samples].sum() for samples in self._class_samples])
        window_weights = np.maximum(WINDOW_FRACTION * self._class_weights, MIN_WINDOW_SAMPLES * UNIT_WEIGHT)
        self._window_weights = np.minimum(window_weights.round(), self._class_weights)

    def _find_enriched_classes(self, bins: Tensor, num_bins: int) -> NDArray[np.bool_]:
        """Return a (P, classes) mask of the classes that are concentrated in a few of the (P, N) `bins`."""
        weights = torch.from_numpy(self._weights).to(bins.device)
        total_weight = self._weights.sum()

        def compute_histograms(sample_bins: Tensor, sample_weights: Tensor) -> Tensor:
            histograms = weights.new_zeros(len(bins), num_bins)
            return histograms.scatter_add_(1, sample_bins.long(), sample_weights.expand_as(sample_bins))

        total_histograms = compute_histograms(bins, weights)
        enriched_weights = weights.new_zeros(len(bins), len(self._class_samples))
        for class_index, class_weight in enumerate(self._class_weights):
            sample_indices = torch.from_numpy(self._class_samples[class_index]).to(bins.device)
            class_bins = bins.gather(1, sample_indices.expand(len(bins), -1))
            class_histograms = compute_histograms(class_bins, weights[sample_indices])
            other_histograms = total_histograms - class_histograms
            min_weight_ratio = float(MIN_ENRICHMENT * class_weight / (total_weight - class_weight))
            is_enriched_bin = class_histograms >= min_weight_ratio * other_histograms
            enriched_weights[:, class_index] = (class_histograms * is_enriched_bin).sum(dim=1)
        return enriched_weights.cpu().numpy() >= self._window_weights

    def _list_class_values(self, class_indices: Indices, sample_ranks: Indices, value_count: int) -> ClassValues:
        """Return the values of the classes with `class_indices`, given the (N,) `sample_ranks`."""
        class_samples = [self._class_samples[class_index] for class_index in class_indices.tolist()]
        sample_indices = np.concatenate(class_samples)
        sample_classes = class_indices.repeat(self._class_sizes[class_indices])
        keys, entry_indices = np.unique(
            sample_classes * value_count + sample_ranks[sample_indices], return_inverse=True
        )
        entry_classes, entry_ranks = np.divmod(keys, value_count)
        return ClassValues(entry_classes, entry_ranks, _sum_by_index(entry_indices, self._weights[sample_indices]))

    def _move_column_edges(self, values: Tensor, edges: Tensor, class_indices: Indices) -> Tensor:
        """Return new (B - 1,) `edges` for one column's (N,) CPU `values`, searching the given classes."""
        distinct_values, sample_ranks = np.unique(values.numpy(), return_inverse=True)
        weight_sums = np.append(0, _sum_by_index(sample_ranks, self._weights).cumsum())
        entries = self._list_class_values(class_indices, sample_ranks, len(distinct_values))
        boundary_ranks = _find_sharp_boundaries(entries, weight_sums, self._window_weights)
        if not boundary_ranks:
            return edges

        max_boundary_count = math.ceil(MAX_MOVED_EDGE_FRACTION * len(edges))
        quantile_ranks = distinct_values.searchsorted(edges.numpy())
        edge_ranks = _merge_edge_ranks(quantile_ranks, boundary_ranks[:max_boundary_count], weight_sums)
        lower_values = torch.from_numpy(distinct_values[edge_ranks - 1])
        upper_values = torch.from_numpy(distinct_values[edge_ranks])
        return F.pad(compute_midpoints(lower_values, upper_values), (0, len(edges) - len(edge_ranks)), value=torch.inf)

    def move_edges(self, columns: Tensor, bins: Tensor, edges: Tensor) -> Tensor:
        """Return new (P, B - 1) edges for (P, N) `columns`, given their quantile `edges` and the resulting `bins`."""
        is_enriched = self._find_enriched_classes(bins, edges.shape[1] + 1)
        moved_edges = edges.to("cpu", copy=True)
        for column_index in np.flatnonzero(is_enriched.any(axis=1)).tolist():
            class_indices = np.flatnonzero(is_enriched[column_index])
            values = columns[column_index].cpu()
            moved_edges[column_index] = self._move_column_edges(values, moved_edges[column_index], class_indices)
        return moved_edges.to(edges.device)
