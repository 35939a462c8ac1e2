"""Reading ranges of columns from an (N, P) array or memory map as finite values."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

MAX_RESIDENT_BYTES = 2**28  # Span of a memory map that is read before its pages are released.
MIN_TILE_ROWS = 256
TILE_VALUE_COUNT = 2**16  # A tile of this size is transposed within the CPU cache.


def release_mapped_pages(array: NDArray[Any]) -> None:
    """Remove the pages of a memory-mapped `array` from this process's resident set. Other arrays are unaffected."""
    base_array: Any = array
    while isinstance(base_array.base, np.ndarray):
        base_array = base_array.base
    # Releasing the pages of a copy-on-write map would discard its modifications.
    is_shared_map = isinstance(base_array, np.memmap) and base_array.mode != "c"
    if is_shared_map and hasattr(base_array.base, "madvise"):
        base_array.base.madvise(mmap.MADV_DONTNEED)


def read_array_columns(
    array: NDArray[Any], start: int, stop: int, row_offset: int = 0, dtype: DTypeLike = np.float32
) -> NDArray[Any]:
    """Return `array[:, start:stop]` transposed, as a contiguous (stop - start, N) array.

    Args:
        array: (N, P) array or memory map.
        start: Index of the first column.
        stop: Index after the last column.
        row_offset: Added to the row index in an error message, for an `array` that is a slice of a larger one.
        dtype: Type of the result.

    Raises:
        ValueError: If a value is NaN or infinite in `dtype`.
    """
    source = array[:, start:stop]
    num_rows, num_columns = source.shape
    columns = np.empty((num_columns, num_rows), dtype)

    row_stride_bytes = max(1, abs(source.strides[0]))
    max_resident_rows = max(1, MAX_RESIDENT_BYTES // row_stride_bytes)
    tile_rows = min(max_resident_rows, max(MIN_TILE_ROWS, TILE_VALUE_COUNT // num_columns))
    tiles_per_release = max_resident_rows // tile_rows
    with np.errstate(over="ignore"):  # An overflow gives infinity, which is reported below.
        for tile_count, first_row in enumerate(range(0, num_rows, tile_rows), start=1):
            rows = slice(first_row, first_row + tile_rows)
            columns[:, rows] = source[rows].T
            if tile_count % tiles_per_release == 0:
                release_mapped_pages(array)
    release_mapped_pages(array)

    is_finite = np.isfinite(columns)
    if not is_finite.all():
        column_index, row_index = np.argwhere(~is_finite)[0].tolist()
        raise ValueError(
            f"X has {source[row_index, column_index]} at row {row_offset + row_index}, column {start + column_index}. "
            "Features must be finite in float32: replace NaN and infinity, and rescale larger values."
        )
    return columns
