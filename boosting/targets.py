"""Encoding of scikit-learn labels and sample weights as one-vs-rest targets."""

from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

Task = Literal["binary", "multiclass", "multilabel"]

MAX_REPEAT_COUNT = 2**31  # Larger integer weights are normalized like fractional ones.


class Targets(NamedTuple):
    """One-vs-rest targets. A binary task has one category; otherwise each class or label is a category.

    Attributes:
        task: The type of the labels.
        classes: The classes, or the column indices of a multi-label `y`. Two labels are an exception, because
            scikit-learn would take [0, 1] for a binary task: they have the (2, 2) values of each column.
        signed_labels: (C, N) +1, -1, or 0 where the label is ignored or its weight is 0.
        initial_weights: (N,) or (C, N) weights. Integers are unchanged, and other weights are scaled to a mean of 1.
        negative_label: The value of a negative in a multi-label `y`: 0 or -1.
    """

    task: Task
    classes: NDArray[Any]
    signed_labels: NDArray[np.int8]
    initial_weights: NDArray[np.float64]
    negative_label: int


def to_numpy(values: Any) -> Any:
    """Convert a tensor to an array, without a copy if possible. Other types are returned unchanged."""
    if not isinstance(values, torch.Tensor):
        return values
    if values.dtype == torch.bfloat16:  # NumPy has no such type.
        values = values.float()
    return values.numpy(force=True)


def _is_nan(value: Any) -> Any:
    """Return whether `value` is NaN, elementwise. Unlike `np.isnan`, this accepts strings and objects."""
    return value != value


def _compute_ignore_mask(y: NDArray[Any], ignore_label: Any) -> NDArray[np.bool_]:
    if ignore_label is None:
        return np.zeros(y.shape, bool)
    return np.asarray(_is_nan(y) if _is_nan(ignore_label) else y == ignore_label)


def _validate_labels(y: Any, num_samples: int, ignore_label: Any) -> NDArray[Any]:
    """Return `y` as (N,) classes or as an (N, C) indicator matrix."""
    if y is None:
        raise ValueError("fitting requires y to be passed, but the target y is None")
    y = y.toarray() if sparse.issparse(y) else to_numpy(y)
    y = check_array(y, ensure_2d=False, dtype=None, ensure_all_finite=not _is_nan(ignore_label), input_name="y")
    if len(y) != num_samples:
        raise ValueError(f"X has {num_samples} samples but y has {len(y)}")

    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)  # scikit-learn's scorers treat one column as classes, even if it is 0/1.
    return y


def _encode_classes(y: NDArray[Any], ignore_mask: NDArray[np.bool_]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the classes of (N,) `y`, and a (classes, N) mask of each one's samples."""
    known_labels = y[~ignore_mask]
    check_classification_targets(known_labels)
    classes, class_indices = np.unique(known_labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError(f"y has {len(classes)} class, but boosting needs at least two")
    is_positive = np.zeros((len(classes), len(y)), bool)
    is_positive[class_indices, np.flatnonzero(~ignore_mask)] = True
    return classes, is_positive


def _get_negative_label(y: NDArray[Any], ignore_mask: NDArray[np.bool_]) -> int:
    """Validate the values of an (N, C) indicator matrix `y`, and return the one that denotes a negative."""
    label_values = set(y[~ignore_mask].tolist())
    if label_values <= {0, 1}:
        return 0
    if label_values <= {-1, 1}:
        return -1
    raise ValueError(
        "a 2-D y must hold 1 for a positive and either 0 or -1 for a negative, got "
        f"{sorted(label_values, key=str)[:5]}. If one of these marks an unknown label, pass it as ignore_label."
    )


def _encode_sample_weights(sample_weight: Any, num_samples: int, num_categories: int) -> NDArray[np.float64]:
    """Validate `sample_weight`, and convert it to `Targets.initial_weights`."""
    if sample_weight is None:
        return np.ones(num_samples)
    weights = check_array(to_numpy(sample_weight), ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape not in ((num_samples,), (num_samples, num_categories)):
        raise ValueError(
            f"sample_weight must have shape ({num_samples},) or ({num_samples}, {num_categories}), "
            f"got shape {weights.shape}"
        )
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, got {weights.min()}")
    if not weights.any():
        raise ValueError("sample_weight must contain a positive weight, but all weights are zero")

    are_repeat_counts = (weights == weights.round()).all() and weights.max() < MAX_REPEAT_COUNT
    if not are_repeat_counts:
        weights = weights / weights[weights > 0].mean()
    return np.array(weights.T, order="C")


def encode_targets(y: Any, sample_weight: Any, num_samples: int, ignore_label: Any = None) -> Targets:
    """Validate and encode the `y` and `sample_weight` of `PartBudgetClassifier.fit`.

    Raises:
        ValueError: If a shape or value is invalid, or a class has no positive sample.
    """
    y = _validate_labels(y, num_samples, ignore_label)
    ignore_mask = _compute_ignore_mask(y, ignore_label)
    task: Task
    if y.ndim == 1:
        classes, is_positive = _encode_classes(y, ignore_mask)
        task = "binary" if len(classes) == 2 else "multiclass"
        negative_label = 0
    else:
        negative_label = _get_negative_label(y, ignore_mask)
        classes = np.arange(y.shape[1])
        is_positive = (y == 1).T
        task = "multilabel"

    num_categories = 1 if task == "binary" else len(classes)
    initial_weights = _encode_sample_weights(sample_weight, num_samples, num_categories)
    is_used = ~ignore_mask.T & (initial_weights > 0)
    signed_labels = np.where(is_used, 2 * is_positive.astype(np.int8) - 1, np.int8(0))

    classes_without_positives = classes[(signed_labels <= 0).all(axis=1)]
    if len(classes_without_positives) > 0:
        noun = "column" if task == "multilabel" else "class"
        raise ValueError(
            f"{noun} {classes_without_positives[0]} of y has no positive sample that is neither ignored nor of zero "
            f"weight; add one, or remove the {noun}"
        )
    if task == "binary":  # The only category is the second class.
        signed_labels = signed_labels[1:]
    elif task == "multilabel" and num_categories == 2:
        classes = np.array([[negative_label, 1]] * num_categories)
    return Targets(task, classes, np.ascontiguousarray(signed_labels), initial_weights, negative_label)
