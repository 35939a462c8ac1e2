"""Exact splits on columns whose values collide in float32, such as Unix timestamps and large ids.

A tree depends only on the order of a column's values. Such a column is therefore trained on the ranks of its distinct
values, and a `RankMap` converts new values, in their own precision, to ranks that take the same branches.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from boosting.binning.column_reader import read_array_columns
from boosting.binning.edges import compute_midpoints
from boosting.features import MAX_EXACT_FLOAT64_INTEGER, FeatureTable
from boosting.trees.forest import Forest

Array = NDArray[Any]

# A column is ranked if one float32 value absorbs this fraction of its distinct values. Any long column has some smaller
# collisions, which are far below the resolution of the bins.
MIN_COLLISION_FRACTION = 0.001
MAX_ROUNDING_ERROR = 1e-12  # Fractional values with a smaller relative difference, like 0.1 + 0.2 and 0.3, are equal.


class RankMap(NamedTuple):
    """The K thresholds that the trees use on one ranked column, in ascending order. The field names are keys in files.

    Attributes:
        rank_thresholds: The thresholds in the forest.
        lower_values: The largest training value below each threshold.
        upper_values: The smallest training value above each threshold.
    """

    rank_thresholds: list[float]
    lower_values: list[int] | list[float]
    upper_values: list[int] | list[float]

    def find_collision(self, dtype: DTypeLike) -> tuple[float, float] | None:
        """Return two values that a threshold separates but that are equal in the floating-point `dtype`, if any."""
        for lower_value, upper_value in zip(self.lower_values, self.upper_values, strict=True):
            if np.array(lower_value).astype(dtype) == np.array(upper_value).astype(dtype):
                return lower_value, upper_value
        return None

    def compute_value_thresholds(self, dtype: DTypeLike) -> Array:
        """Return the (K,) minimum values that go right, in `dtype`: the midpoints of the adjacent training values."""
        if np.issubdtype(dtype, np.integer):
            limits = np.iinfo(np.dtype(dtype).name)
            value_pairs = zip(self.lower_values, self.upper_values, strict=True)
            midpoints = [(lower_value + upper_value + 1) // 2 for lower_value, upper_value in value_pairs]
            return np.array([min(max(midpoint, limits.min), limits.max) for midpoint in midpoints], dtype)
        lower_values = torch.from_numpy(np.array(self.lower_values).astype(dtype))
        upper_values = torch.from_numpy(np.array(self.upper_values).astype(dtype))
        return compute_midpoints(lower_values, upper_values).numpy()

    def convert_to_ranks(self, values: Array, column_name: str) -> NDArray[np.float32]:
        """Return a rank for each of (N,) `values` that is on the same side of every threshold.

        Raises:
            ValueError: If the type of `values` is too coarse for a threshold.
        """
        is_integer_comparison = values.dtype.kind in "iu" and isinstance(self.lower_values[0], int)
        if not is_integer_comparison:
            is_narrow_float = values.dtype.kind == "f" and values.dtype.itemsize <= 4
            values = values.astype(np.float32 if is_narrow_float else np.float64)
            collision = self.find_collision(values.dtype)
            if collision is not None:
                raise ValueError(
                    f"{column_name} of X is {values.dtype}, but the model distinguishes {collision[0]} from "
                    f"{collision[1]}, which are equal in that type. Pass the column in the type that it had in fit."
                )
        interval_indices = np.searchsorted(self.compute_value_thresholds(values.dtype), values, side="right")
        interval_ranks: NDArray[np.float32] = np.array([0, *self.rank_thresholds], np.float32)[interval_indices]
        return interval_ranks


def _has_collisions(distinct_values: Array) -> bool:
    """Return whether rounding to float32 would merge a substantial part of the sorted (V,) `distinct_values`."""
    _, start_indices, group_sizes = np.unique(distinct_values.astype(np.float32), return_index=True, return_counts=True)
    first_values = distinct_values[start_indices]
    group_ranges = distinct_values[start_indices + group_sizes - 1] - first_values
    is_rounding_error = (group_ranges < 1) & (group_ranges <= MAX_ROUNDING_ERROR * np.abs(first_values))
    is_large = group_sizes - 1 >= MIN_COLLISION_FRACTION * len(distinct_values)
    return bool((is_large & ~is_rounding_error).any())


class RankEncoder:
    """Reads the training columns of `table` as float32, and replaces those with collisions by their ranks."""

    def __init__(self, table: FeatureTable) -> None:
        self._table = table
        self._checksum_by_column: dict[int, int] = {}  # Of each ranked column's distinct values.

    def _find_candidate_columns(self, start: int, stop: int) -> list[int]:
        """Return a superset of the columns from `start` to `stop` that have collisions, with one vectorized pass."""
        array = self._table.array
        if np.can_cast(array.dtype, np.float32):
            return []
        sorted_values = read_array_columns(
            array, start, stop, dtype=array.dtype if array.dtype.kind in "iu" else np.float64
        )
        sorted_values.sort()
        rounded_values = sorted_values.astype(np.float32)
        distinct_counts = 1 + np.count_nonzero(sorted_values[:, 1:] != sorted_values[:, :-1], axis=1)
        rounded_counts = 1 + np.count_nonzero(rounded_values[:, 1:] != rounded_values[:, :-1], axis=1)
        loses_values = distinct_counts - rounded_counts >= MIN_COLLISION_FRACTION * distinct_counts
        may_be_rounded = np.abs(rounded_values[:, [0, -1]]).max(axis=1) >= MAX_EXACT_FLOAT64_INTEGER
        column_indices: list[int] = (start + np.flatnonzero(loses_values | may_be_rounded)).tolist()
        return column_indices

    def read_columns(self, start: int, stop: int) -> NDArray[np.float32]:
        """Return the (stop - start, N) values or ranks of those columns. Several threads may call this concurrently."""
        columns = self._table.read_columns(start, stop)
        for column_index in self._find_candidate_columns(start, stop):
            distinct_values, ranks = np.unique(self._table.read_exact_column(column_index), return_inverse=True)
            if _has_collisions(distinct_values):
                columns[column_index - start] = ranks
                self._checksum_by_column[column_index] = zlib.crc32(distinct_values.data)
        return columns

    def compute_checksum(self) -> int:
        """Return a checksum of the values that the ranks replaced, or 0 if no column is ranked."""
        return sum((column_index + 1) * checksum for column_index, checksum in self._checksum_by_column.items())

    def create_rank_maps(self, forest: Forest) -> dict[int, RankMap]:
        """Return the map of each ranked column that `forest` splits, by column index."""
        rank_maps = {}
        for column_index in sorted(self._checksum_by_column.keys() & forest.get_used_features().tolist()):
            is_split = (forest.feature == column_index) & forest.threshold.isfinite()
            rank_thresholds = forest.threshold[is_split].unique().numpy()
            if len(rank_thresholds) == 0:
                continue
            distinct_values = np.unique(self._table.read_exact_column(column_index))
            upper_indices = np.searchsorted(np.arange(len(distinct_values)).astype(np.float32), rank_thresholds)
            rank_maps[column_index] = RankMap(
                rank_thresholds.tolist(),
                distinct_values[upper_indices - 1].tolist(),
                distinct_values[upper_indices].tolist(),
            )
        return rank_maps


def restore_value_thresholds(forest: Forest, rank_maps: Mapping[int, RankMap]) -> Forest:
    """Return `forest` with float32 values in place of its rank thresholds, none of which may have a collision."""
    threshold = forest.threshold.clone()
    for column_index, rank_map in rank_maps.items():
        is_split = (forest.feature == column_index) & forest.threshold.isfinite()
        threshold_indices = np.searchsorted(rank_map.rank_thresholds, forest.threshold[is_split].numpy())
        threshold[is_split] = torch.from_numpy(rank_map.compute_value_thresholds(np.float32)[threshold_indices])
    return forest._replace(threshold=threshold)
