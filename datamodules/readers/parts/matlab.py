"""MATLAB files before version 7.3."""

from pathlib import Path
from typing import Any


def read_mat_variable(path: Path, name: str) -> Any:
    """Return the variable `name` of the file at `path`, as `scipy.io.loadmat` represents it."""
    from scipy.io import loadmat  # It is slow to import, and most datasets do not need it.

    return loadmat(path)[name]
