"""Checks of scalar arguments. Each raises a ValueError that names the argument, its value and the expected range."""

import math
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


def _is_in_range(value: Any, number_type: type, min_value: float, max_value: float) -> bool:
    is_number = isinstance(value, number_type) and not isinstance(value, bool)
    return is_number and min_value <= value <= max_value


def _format_range(min_value: float, max_value: float) -> str:
    return f"of at least {min_value}" if max_value == math.inf else f"from {min_value} to {max_value}"


def check_integer(name: str, value: object, min_value: int, max_value: float = math.inf) -> None:
    """Check that `value` is a Python or NumPy integer in [`min_value`, `max_value`]."""
    if not _is_in_range(value, Integral, min_value, max_value):
        raise ValueError(f"{name} must be an integer {_format_range(min_value, max_value)}, got {value!r}")


def check_number(name: str, value: object, min_value: float, max_value: float = math.inf) -> None:
    """Check that `value` is a real number in [`min_value`, `max_value`]."""
    if not _is_in_range(value, Real, min_value, max_value):
        raise ValueError(f"{name} must be a number {_format_range(min_value, max_value)}, got {value!r}")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    """Check that `value` is one of `choices`."""
    valid_values = list(choices)
    if value not in valid_values:
        raise ValueError(f"{name} must be one of {valid_values}, got {value!r}")
