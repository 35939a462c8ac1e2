"""Quantile bin edges and bin assignment, with identical results on the CPU and on a GPU.

Tensors in this module are (P, N): each row holds the N values of one feature column.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CACHE_TILE_VALUE_COUNT = 2**17  # Number of values that stay in the CPU cache while they are compared with every edge.


def _sort_rows(values: Tensor) -> Tensor:
    if values.is_cpu:  # NumPy's sort uses SIMD instructions, and is many times faster than torch's.
        return torch.from_numpy(np.sort(values.numpy()))
    return values.sort(dim=1).values


def _argsort_rows(values: Tensor) -> Tensor:
    if values.is_cpu:
        return torch.from_numpy(np.argsort(values.numpy()))
    return values.argsort(dim=1)


def compute_midpoints(lower_values: Tensor, upper_values: Tensor) -> Tensor:
    """Return the elementwise midpoints, each of which is greater than its lower value."""
    midpoints = lower_values / 2 + upper_values / 2  # Halving first prevents an overflow.
    # The midpoint of two adjacent floats can round down to the lower one, which would then change bins.
    return torch.where(midpoints > lower_values, midpoints, upper_values)


def _find_weighted_quantile_indices(sorted_weights: Tensor, num_bins: int) -> Tensor:
    """Return the (P, num_bins - 1) indices at which the cumulative weight first exceeds each quantile."""
    cumulative_weights = sorted_weights.cumsum(dim=1)
    total_weights = cumulative_weights[:, -1:]
    bin_indices = torch.arange(1, num_bins, device=sorted_weights.device)
    # CUDA divides by a Python scalar by multiplying with its reciprocal, which rounds differently.
    divisor = torch.full_like(total_weights, num_bins)
    return torch.searchsorted(cumulative_weights, bin_indices * total_weights / divisor, right=True)


def _find_bin_minimums_with_ties(
    sorted_values: NDArray[np.float32], sorted_weights: NDArray[np.float64], num_bins: int
) -> NDArray[np.float32]:
    """Return the lowest value of each bin but the first, for one column in which a value spans several quantiles.

    Such a value gets one bin, and the remaining bins divide the remaining weight evenly.

    Args:
        sorted_values: (N,) values, sorted ascending.
        sorted_weights: (N,) their weights.
        num_bins: Maximum number of bins. The (num_bins - 1,) result is padded with infinity.
    """
    is_first_occurrence = np.append(True, sorted_values[1:] != sorted_values[:-1])
    start_indices = np.flatnonzero(is_first_occurrence)
    if len(start_indices) > num_bins:
        value_weights = np.add.reduceat(sorted_weights, start_indices)
        largest_weights = np.sort(value_weights)[::-1][:num_bins]
        # Element k is the weight that remains after the k heaviest values have taken one bin each.
        remaining_weights = value_weights.sum() - largest_weights.cumsum() + largest_weights
        remaining_bin_counts = np.arange(num_bins, 0, -1)
        weight_per_bin = (remaining_weights / remaining_bin_counts).min()

        capped_weights = np.minimum(value_weights, weight_per_bin)
        value_bins = (capped_weights.cumsum() - capped_weights / 2) // weight_per_bin
        is_bin_start = np.append(True, value_bins[1:] != value_bins[:-1])
        start_indices = start_indices[is_bin_start][:num_bins]

    bin_minimums = np.full(num_bins - 1, np.inf, np.float32)
    bin_minimums[: len(start_indices) - 1] = sorted_values[start_indices[1:]]
    return bin_minimums


def _resolve_ties(bin_minimums: Tensor, sorted_values: Tensor, sorted_weights: Tensor | None) -> None:
    """Recompute, in place, the rows of (P, num_bins - 1) `bin_minimums` that would leave a bin empty.

    This runs on the CPU: the result depends on the rounding of a sequential sum, which a parallel scan would change.
    """
    previous_minimums = torch.cat([sorted_values[:, :1], bin_minimums[:, :-1]], dim=1)
    tied_indices = (bin_minimums <= previous_minimums).any(dim=1).nonzero()[:, 0]
    if len(tied_indices) == 0:
        return

    tied_values = sorted_values.cpu().numpy()
    tied_weights = np.broadcast_to(1.0, tied_values.shape) if sorted_weights is None else sorted_weights.cpu().numpy()
    num_bins = bin_minimums.shape[1] + 1
    resolved_minimums = [
        _find_bin_minimums_with_ties(tied_values[row_index], tied_weights[row_index], num_bins)
        for row_index in tied_indices.tolist()
    ]
    bin_minimums[tied_indices] = torch.from_numpy(np.stack(resolved_minimums)).to(bin_minimums.device)


def compute_bin_edges(columns: Tensor, num_bins: int, weights: Tensor | None = None) -> Tensor:
    """Return (P, num_bins - 1) quantile edges on the device of `columns`, sorted ascending and padded with infinity.

    Each edge is the midpoint of two adjacent values. Equal values share a bin, and a column with at most `num_bins`
    distinct values gets one bin for each.

    Args:
        columns: (P, N) finite float32 values.
        num_bins: Maximum number of bins of a column.
        weights: (N,) positive float64 sample weights on the CPU, or None for equal weights.
    """
    output_device = columns.device
    if weights is not None and not torch.equal(weights, weights.round()):
        # Only integer sums are independent of their order, so a GPU could not reproduce the CPU's quantiles.
        columns = columns.cpu()
    columns = columns.contiguous()

    if weights is None:
        sorted_values = _sort_rows(columns)
        sorted_weights = None
        quantile_indices = torch.arange(1, num_bins, device=columns.device) * columns.shape[1] // num_bins
        bin_minimums = sorted_values.index_select(1, quantile_indices)
    else:
        sort_indices = _argsort_rows(columns)
        sorted_values = columns.gather(1, sort_indices)
        sorted_weights = weights.to(columns.device).take(sort_indices)
        bin_minimums = sorted_values.gather(1, _find_weighted_quantile_indices(sorted_weights, num_bins))
    _resolve_ties(bin_minimums, sorted_values, sorted_weights)

    previous_bin_maximums = sorted_values.gather(1, torch.searchsorted(sorted_values, bin_minimums) - 1)
    return compute_midpoints(previous_bin_maximums, bin_minimums).to(output_device)


def _count_edges_on_cpu(columns: NDArray[np.float32], edges: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Compare every value with every edge. This vectorizes, and so is faster on a CPU than a binary search."""
    bins = np.zeros(columns.shape, np.uint8)
    tile_rows = max(1, CACHE_TILE_VALUE_COUNT // columns.shape[1])
    for first_row in range(0, len(columns), tile_rows):
        rows = slice(first_row, first_row + tile_rows)
        for edge in edges[rows].T:
            bins[rows] += (columns[rows] >= edge[:, None]).view(np.uint8)
    return bins


def assign_bins(columns: Tensor, edges: Tensor) -> Tensor:
    """Return the (P, N) uint8 bins of `columns`: for each value, the number of its row's `edges` at or below it."""
    columns = columns.contiguous()
    if columns.is_cpu:
        return torch.from_numpy(_count_edges_on_cpu(columns.numpy(), edges.numpy()))
    return torch.searchsorted(edges.contiguous(), columns, right=True, out_int32=True).to(torch.uint8)
