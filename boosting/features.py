"""Validation of a classifier's `X`, and access to its columns in float32 or in their original precision."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import _safe_indexing
from sklearn.utils.validation import validate_data

from boosting.binning.column_reader import read_array_columns
from boosting.targets import to_numpy

MAX_EXACT_FLOAT64_INTEGER = 2.0**53


class FeatureTable(NamedTuple):
    """The (N, P) features as the caller passed them in `source`, and as one `array`, which may be a memory map."""

    source: Any
    array: NDArray[Any]

    def read_columns(self, start: int, stop: int) -> NDArray[np.float32]:
        """Return the (stop - start, N) values of those columns, after checking that they are finite."""
        return read_array_columns(self.array, start, stop)

    def read_exact_column(self, column_index: int) -> NDArray[Any]:
        """Return the (N,) values of one column without any rounding."""
        dtype = self.array.dtype if np.can_cast(self.array.dtype, np.float64) else np.float64
        values: NDArray[Any] = read_array_columns(self.array, column_index, column_index + 1, dtype=dtype)[0]
        if values.dtype != np.float64 or np.abs(values).max() < MAX_EXACT_FLOAT64_INTEGER:
            return values

        # A table of integer and floating-point columns becomes a float64 array, which rounds the largest integers.
        if isinstance(self.source, list | tuple):
            source_values = [row[column_index] for row in self.source]
        else:
            source_values = np.asarray(_safe_indexing(self.source, column_index, axis=1)).tolist()
        if not all(isinstance(value, Integral) for value in source_values):
            return values
        for integer_type in (np.int64, np.uint64):
            limits = np.iinfo(integer_type)
            if limits.min <= min(source_values) and max(source_values) <= limits.max:
                return np.array(source_values, integer_type)
        return values


def get_column_labels(X: Any) -> list[str] | None:
    """Return a data frame's column labels as strings, or None if `X` has none."""
    return [str(label) for label in X.columns] if hasattr(X, "columns") else None


def check_column_order(X: Any, fitted_labels: list[str] | None) -> None:
    """Reject a permutation of the `fitted_labels`. scikit-learn checks only labels that are strings."""
    labels = get_column_labels(X)
    if labels is None or fitted_labels is None:
        return
    if labels != fitted_labels and sorted(labels) == sorted(fitted_labels):
        index = next(index for index, label in enumerate(labels) if label != fitted_labels[index])
        raise ValueError(
            f"column {index} of X has the label {labels[index]}, but had {fitted_labels[index]} in fit. "
            "Pass the columns in the same order as in fit."
        )


def _check_no_datetimes(X: Any) -> None:
    """Reject dates and durations, whose numeric values depend on a unit that can change between fit and predict."""
    dtypes = X.dtypes if hasattr(X, "columns") and hasattr(X, "dtypes") else [getattr(X, "dtype", None)]
    for column_index, dtype in enumerate(dtypes):
        if getattr(dtype, "kind", None) in ("m", "M"):
            raise ValueError(
                f"column {column_index} of X has the type {dtype}, but features must be numbers. Convert it in a fixed "
                "unit, for example with column.dt.as_unit('ms').astype('int64')."
            )


def validate_features(classifier: Any, X: Any, reset: bool) -> FeatureTable:
    """Check the shape and column names of `X`, without copying a memory map. Finiteness is checked on reading.

    Args:
        classifier: Has the `n_features_in_` and `feature_names_in_` to compare with.
        X: (N, P) features.
        reset: Set those attributes instead.
    """
    source = to_numpy(X)
    _check_no_datetimes(source)
    return FeatureTable(source, validate_data(classifier, source, reset=reset, ensure_all_finite=False))
