"""Benchmark of three implementations of the voting layer's correlation, forward and backward."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import DEVICE, measure_seconds, print_report
from partwise.ops.correlation import correlate_direct, correlate_spectral

SHAPES = ((8, 22, 30, 39), (8, 25, 25, 18), (1, 14, 20, 6))  # B, H, W, S
KERNEL_SIZE = 15
CONCEPT_COUNT = 256
REPEAT_COUNT = 5


def correlate_fft(maps: Tensor, kernel: Tensor) -> Tensor:
    """Correlate (B, H, W, V) `maps` with a (K, K, V, S) `kernel` by `torch.fft`."""
    _, height, width, _ = maps.shape
    radius = kernel.shape[0] // 2
    fft_shape = [8 * math.ceil((side + radius) / 8) for side in (height, width)]  # Multiples of 8 are fast.
    map_spectrum = torch.fft.rfft2(maps, fft_shape, dim=(1, 2)).permute(1, 2, 0, 3).contiguous()
    kernel_spectrum = torch.fft.rfft2(kernel.flip(0, 1), fft_shape, dim=(0, 1)).contiguous()
    padded_output: Tensor = torch.fft.irfft2(map_spectrum @ kernel_spectrum, fft_shape, dim=(0, 1))
    return padded_output[radius : radius + height, radius : radius + width].permute(2, 0, 1, 3)


def run_forward_and_backward(correlate: Callable[[Tensor, Tensor], Tensor], maps: Tensor, kernel: Tensor) -> None:
    correlate(maps, kernel).square().sum().backward()


def measure_shape(batch_size: int, height: int, width: int, part_count: int) -> list[str]:
    """Return a table row: the shape, each implementation's milliseconds per image, and the largest relative error."""
    maps = torch.randn(batch_size, height, width, CONCEPT_COUNT, device=DEVICE, requires_grad=True)
    kernel = torch.randn(KERNEL_SIZE, KERNEL_SIZE, CONCEPT_COUNT, part_count, device=DEVICE, requires_grad=True)
    expected = correlate_direct(maps, kernel)
    timing_cells = []
    relative_errors = []
    for correlate in (correlate_direct, correlate_fft, correlate_spectral):
        difference = correlate(maps, kernel) - expected
        relative_errors.append((difference.norm() / expected.norm()).item())
        seconds = measure_seconds(partial(run_forward_and_backward, correlate, maps, kernel), REPEAT_COUNT)
        timing_cells.append(f"{1000 * seconds / batch_size:.1f}")
    return [f"{batch_size} x {height} x {width}, {part_count} parts", *timing_cells, f"{max(relative_errors):.0e}"]


def main() -> None:
    title = f"{KERNEL_SIZE} x {KERNEL_SIZE} voting from {CONCEPT_COUNT} concepts, ms per image"
    rows = [measure_shape(*shape) for shape in SHAPES]
    print_report(title, ["Batch", "conv2d", "rfft2", "Spectral", "Error"], rows)


if __name__ == "__main__":
    main()
