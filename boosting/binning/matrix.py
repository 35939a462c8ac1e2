"""The quantized training features: one byte per value, in GPU memory, in host memory or in a temporary file."""

import math
import shutil
import tempfile
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from boosting.binning.class_boundaries import ClassBoundaryFinder
from boosting.binning.column_reader import read_array_columns, release_mapped_pages
from boosting.binning.edges import assign_bins, compute_bin_edges
from boosting.hardware import get_free_memory_bytes

MAX_BINS = 256
DEFAULT_MAX_BYTES = 2e9
CHUNK_VALUE_COUNT = 2**22
MIN_CHUNK_COLUMNS = 16  # One cache line of each row of a float32 input.
SAMPLE_ALIGNMENT = 128  # On a GPU, each column is padded to a multiple of this many samples.
MAX_GPU_MEMORY_FRACTION = 0.75  # The bins are stored on the GPU if they fit in this fraction of its free memory.
GPU_WORKSPACE_BYTES_PER_VALUE = 96  # A generous bound on the memory that binning one chunk takes.

ColumnReader = Callable[[int, int], NDArray[np.float32] | Tensor]


def get_aligned_sample_count(num_samples: int) -> int:
    """Round `num_samples` up to a multiple of `SAMPLE_ALIGNMENT`."""
    return math.ceil(num_samples / SAMPLE_ALIGNMENT) * SAMPLE_ALIGNMENT


def _create_temporary_memory_map(shape: tuple[int, int]) -> NDArray[np.uint8]:
    required_bytes = math.prod(shape)
    directory = tempfile.gettempdir()
    if shutil.disk_usage(directory).free < required_bytes:
        raise OSError(
            f"the binned features need {required_bytes / 1e9:.1f} GB in {directory}; set TMPDIR to a larger disk"
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.uint8, "w+", shape=shape)


class BinnedMatrix:
    """Quantile bins of N samples and P columns. They are computed in chunks, so the input need not fit in memory.

    Args:
        read_columns: Maps (start, stop) to the (stop - start, N) finite values of those columns, as an array or as a
            tensor on any device. Several threads call it concurrently.
        shape: (N, P).
        num_bins: Maximum number of bins of a column.
        weights: (N,) sample weights for the quantiles. A sample of weight 0 does not affect the edges.
        device: The device for binning and boosting.
        max_bytes: Memory limit of the bins, and separately of each data structure that a grower derives from them.
            It does not apply to bins that fit on the GPU.
        signed_labels: (C, N) +1, -1 or 0. If given, edges move from the quantiles to sharp class boundaries.

    Attributes:
        edges: (P, num_bins - 1) on the CPU. The bin of a value is the number of edges at or below it.
        is_on_gpu: Whether the bins are stored in GPU memory.
    """

    def __init__(
        self,
        read_columns: ColumnReader,
        shape: tuple[int, int],
        num_bins: int = 32,
        weights: NDArray[np.float64] | None = None,
        device: torch.device | str = "cpu",
        max_bytes: float = DEFAULT_MAX_BYTES,
        signed_labels: NDArray[np.int8] | None = None,
    ) -> None:
        self.num_samples, self.num_columns = shape
        self.num_bins = int(num_bins)
        # The current CUDA device is thread-local, so the worker threads need an explicit device index.
        self.device = torch.empty(0, device=device).device
        self.max_bytes = max_bytes

        # So is inference mode, and only code in that mode may write to a tensor that was created in it.
        with torch.inference_mode(False):
            self._allocate_bins()
            self.edges = torch.empty(self.num_columns, self.num_bins - 1, dtype=torch.float32)
        self._compute_bins(read_columns, np.ones(self.num_samples) if weights is None else weights, signed_labels)

    @classmethod
    def from_array(cls, array: NDArray[Any], **options: Any) -> Self:
        """Bin an (N, P) array or memory map. `options` are the constructor's optional arguments."""
        num_samples, num_columns = array.shape
        return cls(partial(read_array_columns, array), (num_samples, num_columns), **options)

    def _allocate_bins(self) -> None:
        """Allocate the bins in the fastest storage that they fit in."""
        shape = (self.num_columns, self.num_samples)
        aligned_shape = (self.num_columns, get_aligned_sample_count(self.num_samples))
        self.is_on_gpu = False
        if self.device.type == "cuda":
            self.is_on_gpu = math.prod(aligned_shape) <= MAX_GPU_MEMORY_FRACTION * get_free_memory_bytes(self.device)

        self._memory_map: NDArray[np.uint8] | None = None
        if self.is_on_gpu:
            self._bins = torch.zeros(aligned_shape, dtype=torch.uint8, device=self.device)
        elif math.prod(shape) > self.max_bytes:
            self._memory_map = _create_temporary_memory_map(shape)
            self._bins = torch.from_numpy(self._memory_map)
        else:
            self._bins = torch.from_numpy(np.empty(shape, np.uint8))  # NumPy requests huge pages for large arrays.

    def _release_mapped_pages(self) -> None:
        if self._memory_map is not None:
            release_mapped_pages(self._memory_map)

    def _map_chunks[Result](self, process_chunk: Callable[[slice], Result]) -> list[Result]:
        """Call `process_chunk` with consecutive ranges of columns in a thread pool, and return the results."""
        thread_count = torch.get_num_threads()
        columns_per_thread = math.ceil(self.num_columns / thread_count)
        chunk_size = max(MIN_CHUNK_COLUMNS, min(CHUNK_VALUE_COUNT // self.num_samples, columns_per_thread))
        if self.device.type == "cuda":
            workspace_bytes = GPU_WORKSPACE_BYTES_PER_VALUE * chunk_size * self.num_samples
            max_concurrent_chunks = get_free_memory_bytes(self.device) // workspace_bytes
            thread_count = max(1, min(thread_count, max_concurrent_chunks))

        chunk_starts = range(0, self.num_columns, chunk_size)
        chunks = [slice(start, min(start + chunk_size, self.num_columns)) for start in chunk_starts]
        with ThreadPoolExecutor(thread_count) as executor:
            return list(executor.map(process_chunk, chunks))

    def _compute_bins(
        self, read_columns: ColumnReader, weights: NDArray[np.float64], signed_labels: NDArray[np.int8] | None
    ) -> None:
        is_used = weights > 0
        used_indices = None if is_used.all() else torch.from_numpy(np.flatnonzero(is_used)).to(self.device)
        used_weights = weights[is_used]
        has_equal_weights = used_weights.min() == used_weights.max()
        quantile_weights = None if has_equal_weights else torch.from_numpy(used_weights).double()
        boundary_finder = (
            None if signed_labels is None else ClassBoundaryFinder(signed_labels[:, is_used], used_weights)
        )

        def select_used_samples(values: Tensor) -> Tensor:
            return values if used_indices is None else values.index_select(1, used_indices)

        def bin_chunk(chunk: slice) -> None:
            columns = torch.as_tensor(read_columns(chunk.start, chunk.stop)).detach()
            columns = columns.to(self.device, torch.float32).contiguous()
            used_columns = select_used_samples(columns)
            edges = compute_bin_edges(used_columns, self.num_bins, quantile_weights)
            bins = assign_bins(columns, edges)
            if boundary_finder is not None:
                quantile_edges = edges
                edges = boundary_finder.move_edges(used_columns, select_used_samples(bins), quantile_edges)
                has_moved = (edges != quantile_edges).any(dim=1)
                bins[has_moved] = assign_bins(columns[has_moved], edges[has_moved])
            self._bins[chunk, : self.num_samples].copy_(bins)
            self.edges[chunk].copy_(edges)
            self._release_mapped_pages()

        self._map_chunks(bin_chunk)

    def compute_checksum(self) -> int:
        """Return a checksum of the bins and edges that depends on neither the device nor the chunk size.

        Saved boosters store it, so the formula must not change.
        """

        def compute_chunk_checksum(chunk: slice) -> int:
            bins = self._bins[chunk, : self.num_samples].cpu().numpy()
            checksum = sum(
                zlib.crc32(column_bins) * (column_index + 1)
                for column_index, column_bins in enumerate(bins, start=chunk.start)
            )
            self._release_mapped_pages()
            return checksum

        return sum(self._map_chunks(compute_chunk_checksum)) + zlib.crc32(self.edges.numpy().data)

    def get_bins(self, column_indices: Tensor) -> Tensor:
        """Return the (..., N) bins of the columns with (...) `column_indices`, on `device`."""
        bins = self._bins.index_select(0, column_indices.flatten().to(self._bins.device))
        self._release_mapped_pages()
        return bins.to(self.device)[:, : self.num_samples].view(*column_indices.shape, self.num_samples)

    def get_aligned_bins(self, column_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return bins on `device` whose rows are padded to `SAMPLE_ALIGNMENT`, and each requested column's row index.

        Nothing is copied if `is_on_gpu`.
        """
        if self.is_on_gpu:
            return self._bins, column_indices
        padding = get_aligned_sample_count(self.num_samples) - self.num_samples
        row_indices = torch.arange(len(column_indices), device=self.device)
        return F.pad(self.get_bins(column_indices), (0, padding)), row_indices
