"""Zero-padded 2-D cross-correlation with a large kernel: the operation of the voting layer.

Each implementation takes (B, H, W, V) maps and a (K, K, V, S) kernel with odd K, and returns (B, H, W, S).
"""

import math
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from partwise.runtime.precision import autocast_to, get_widest_dtype

MAX_DIRECT_KERNEL_SIZE = 7  # Up to this size, conv2d is faster on a CPU.

Shape = tuple[int, int]  # height, width


class _FourierBasis(NamedTuple):
    """A real 2-D discrete Fourier transform as real matrices, for Fy vertical and Fx horizontal frequencies.

    Attributes:
        row_basis: (Fx * 2, W). Transforms each row into real and imaginary parts.
        column_basis: (Fy * 2, 2 * H). Transforms each complex column. Its transpose is the unnormalized inverse.
        inverse_row_basis: (W, Fx * 2). Inverts `row_basis`, and includes the normalization of both axes.
    """

    row_basis: Tensor
    column_basis: Tensor
    inverse_row_basis: Tensor


def _compute_sinusoids(period: int, frequency_count: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (frequency_count, N) cosines and sines of the lowest frequencies at (N,) integer `positions`."""
    frequencies = torch.arange(frequency_count, device=positions.device)
    phases = torch.outer(frequencies, positions) % period
    angles = phases.to(get_widest_dtype(positions.device)) * (2 * math.pi / period)
    return angles.cos(), angles.sin()


def _compute_fourier_basis(
    period: Shape, shape: Shape, origin: int, device: torch.device, dtype: torch.dtype
) -> _FourierBasis:
    """Return the transform of an array of `shape` whose first element is at position `origin` on both axes."""
    period_height, period_width = period
    y_positions = torch.arange(origin, origin + shape[0], device=device)
    x_positions = torch.arange(origin, origin + shape[1], device=device)

    # The spectrum of a real signal is conjugate-symmetric, so half of the horizontal frequencies suffice.
    x_frequency_count = period_width // 2 + 1
    x_cosines, x_sines = _compute_sinusoids(period_width, x_frequency_count, x_positions)
    row_basis = torch.stack([x_cosines, x_sines], dim=1).flatten(0, 1).to(dtype)

    y_cosines, y_sines = _compute_sinusoids(period_height, period_height, y_positions)
    real_rows = torch.cat([y_cosines, -y_sines], dim=1)
    imaginary_rows = torch.cat([y_sines, y_cosines], dim=1)
    column_basis = torch.stack([real_rows, imaginary_rows], dim=1).flatten(0, 1).to(dtype)

    # In the inverse, each frequency also stands for its omitted conjugate, except for zero and the Nyquist frequency.
    x_frequencies = torch.arange(2 * x_frequency_count, device=device) // 2
    is_self_conjugate = (2 * x_frequencies) % period_width == 0
    multiplicities = 2 - is_self_conjugate.to(dtype)
    inverse_row_basis = row_basis.T * multiplicities / (period_height * period_width)
    return _FourierBasis(row_basis, column_basis, inverse_row_basis)


@lru_cache(maxsize=128)
def _get_cached_fourier_basis(
    period: Shape, shape: Shape, origin: int, device: torch.device, dtype: torch.dtype
) -> _FourierBasis:
    with torch.inference_mode(False):  # Autograd may save the cached tensors later.
        return _compute_fourier_basis(period, shape, origin, device, dtype)


def _get_fourier_basis(period: Shape, shape: Shape, origin: int, kernel: Tensor) -> _FourierBasis:
    """Return the basis with the device and dtype of `kernel`. Traced tensors must not enter the cache."""
    if torch.compiler.is_compiling():
        return _compute_fourier_basis(period, shape, origin, kernel.device, kernel.dtype)
    return _get_cached_fourier_basis(period, shape, origin, kernel.device, kernel.dtype)


def _compute_spectrum(values: Tensor, basis: _FourierBasis) -> Tensor:
    """Transform (W, H, N) `values` into (Fx * Fy, 2, N) real and imaginary parts."""
    _, height, channel_count = values.shape
    row_spectra = (basis.row_basis @ values.flatten(1)).view(-1, 2 * height, channel_count)
    column_bases = basis.column_basis.expand(row_spectra.shape[0], -1, -1)
    return torch.bmm(column_bases, row_spectra).view(-1, 2, channel_count)


def _compute_kernel_spectrum(kernel: Tensor, period: Shape) -> Tensor:
    """Return the (Fx * Fy, 2, S * V) spectrum of the kernel, centered at the origin."""
    kernel_size = kernel.shape[0]
    basis = _get_fourier_basis(period, (kernel_size, kernel_size), -(kernel_size // 2), kernel)
    return _compute_spectrum(kernel.permute(1, 0, 3, 2).reshape(kernel_size, kernel_size, -1), basis)


class _KernelSpectrumCache:
    """Holds the spectrum of the most recent CPU kernel, which is most of the computation for a single image.

    A hit requires equal values, so no kind of in-place update can make the entry stale. On a GPU that comparison
    would synchronize with the host.
    """

    def __init__(self) -> None:
        self._entry: tuple[Hashable, bytearray, Tensor] | None = None  # One attribute, replaced atomically

    def get_spectrum(self, kernel: Tensor, period: Shape) -> Tensor:
        kernel = kernel.detach()
        key = (period, kernel.shape, kernel.dtype)
        kernel_bytes = kernel.contiguous().view(-1).view(torch.uint8).numpy().data
        entry = self._entry
        if entry is not None:
            cached_key, cached_bytes, spectrum = entry
            # A bytearray compares by memcmp, which is several times faster than torch.equal.
            if cached_key == key and cached_bytes == kernel_bytes:
                return spectrum
        spectrum = _compute_kernel_spectrum(kernel, period)
        self._entry = (key, bytearray(kernel_bytes), spectrum)
        return spectrum


_kernel_spectrum_cache = _KernelSpectrumCache()


@torch.compiler.assume_constant_result
def _is_tf32_matmul_enabled() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def correlate_direct(maps: Tensor, kernel: Tensor) -> Tensor:
    """Correlate with `conv2d`, which is subject to autocast and to cuDNN's TF32 setting."""
    weight = kernel.permute(3, 2, 0, 1)
    output = F.conv2d(maps.permute(0, 3, 1, 2), weight, padding=kernel.shape[0] // 2)
    return output.permute(0, 2, 3, 1)


def correlate_spectral(maps: Tensor, kernel: Tensor) -> Tensor:
    """Correlate by the convolution theorem, in the dtype of `kernel` regardless of autocast and TF32 settings.

    The transforms are matrix multiplications. For maps with sides of a few dozen cells this is faster than an FFT: it
    skips the zero padding, and leaves the frequencies in the first dimension, where the product over V needs them.
    """
    output_dtype = kernel.dtype
    if kernel.is_cuda and output_dtype == torch.float32 and _is_tf32_matmul_enabled():
        # The setting is global, so it cannot be disabled for one thread or for the backward pass.
        kernel = kernel.double()
    with autocast_to(torch.float32, maps.device):
        return _correlate_spectral(maps.to(kernel.dtype), kernel).to(output_dtype)


def _correlate_spectral(maps: Tensor, kernel: Tensor) -> Tensor:
    batch_size, height, width, in_channels = maps.shape
    kernel_size, _, _, out_channels = kernel.shape
    # With this period, the circular correlation wraps around only into the zero padding.
    period = (height + kernel_size // 2, width + kernel_size // 2)

    basis = _get_fourier_basis(period, (height, width), 0, kernel)
    map_spectrum = _compute_spectrum(maps.permute(2, 1, 0, 3).reshape(width, height, -1), basis)
    needs_gradient = torch.is_grad_enabled() and (kernel.requires_grad or maps.requires_grad)
    if torch.compiler.is_compiling() or needs_gradient or not kernel.is_cpu:
        kernel_spectrum = _compute_kernel_spectrum(kernel, period)
    else:
        kernel_spectrum = _kernel_spectrum_cache.get_spectrum(kernel, period)

    # Multiply the maps by the kernel's complex conjugate, and sum over V. One matmul gives all four real products.
    map_spectrum = map_spectrum.view(-1, 2 * batch_size, in_channels)
    kernel_spectrum = kernel_spectrum.view(-1, 2 * out_channels, in_channels)
    products = (map_spectrum @ kernel_spectrum.mT).view(-1, 2, batch_size, 2, out_channels)
    real_map_products, imaginary_map_products = products.unbind(1)
    real_part = real_map_products[:, :, 0] + imaginary_map_products[:, :, 1]
    imaginary_part = imaginary_map_products[:, :, 0] - real_map_products[:, :, 1]
    output_spectrum = torch.stack([real_part, imaginary_part], dim=1)

    output_spectrum = output_spectrum.view(-1, basis.column_basis.shape[0], batch_size * out_channels)
    row_spectra = basis.column_basis.T @ output_spectrum
    output = basis.inverse_row_basis @ row_spectra.view(basis.row_basis.shape[0], -1)
    return output.view(width, height, batch_size, out_channels).permute(2, 1, 0, 3)


def correlate(maps: Tensor, kernel: Tensor) -> Tensor:
    """Correlate in the dtype of `kernel`, regardless of autocast and TF32 settings, without host synchronization.

    An exported graph has a plain convolution. A CUDA device always uses the spectral form, because cuDNN rounds
    float32 to TF32 by default.
    """
    is_small_kernel = kernel.shape[0] <= MAX_DIRECT_KERNEL_SIZE
    if torch.compiler.is_exporting():
        return correlate_direct(maps, kernel)
    if is_small_kernel and not kernel.is_cuda:
        with autocast_to(torch.float32, maps.device):
            return correlate_direct(maps.to(kernel.dtype), kernel)
    return correlate_spectral(maps, kernel)
