from unittest.mock import Mock

import pytest
import torch

from partwise.ops import correlation
from partwise.ops.correlation import correlate, correlate_direct, correlate_spectral


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


def make_inputs(kernel_size, map_shape=(6, 9), **options):
    return torch.randn(2, *map_shape, 5, **options), torch.randn(kernel_size, kernel_size, 5, 3, **options)


def compute_output_and_gradients(function, inputs):
    output = function(*inputs)
    output_gradient = torch.arange(output.numel(), device=output.device).view(output.shape) % 7 - 3
    return output, *torch.autograd.grad(output, inputs, output_gradient.to(output.dtype))


def test_correlate_places_vote_at_negated_kernel_offset():
    maps = torch.zeros(1, 9, 9, 1)
    maps[0, 2, 7] = 2
    kernel = torch.zeros(15, 15, 1, 1)
    kernel[7 - 3, 7 + 4] = 0.5  # The concept is 3 cells above and 4 cells to the right of the part.
    expected = torch.zeros(1, 9, 9, 1)
    expected[0, 5, 3] = 1

    torch.testing.assert_close(correlate(maps, kernel), expected)


@pytest.mark.parametrize("map_shape", [(1, 1), (3, 20), (14, 14), (23, 17)])
@pytest.mark.parametrize("kernel_size", [1, 11, 15, 19])
def test_correlate_spectral_matches_conv2d_values_and_gradients(map_shape, kernel_size):
    inputs = make_inputs(kernel_size, map_shape, dtype=torch.float64, requires_grad=True)
    expected = compute_output_and_gradients(correlate_direct, inputs)
    torch.testing.assert_close(compute_output_and_gradients(correlate_spectral, inputs), expected)


@pytest.mark.parametrize("kernel_size", [3, 15])
def test_correlate_runs_on_meta_device(kernel_size):
    maps, kernel = make_inputs(kernel_size, device="meta", requires_grad=True)

    output, map_gradient, kernel_gradient = compute_output_and_gradients(correlate, (maps, kernel))

    assert (output.shape, map_gradient.shape, kernel_gradient.shape) == ((2, 6, 9, 3), maps.shape, kernel.shape)
    with torch.no_grad():
        assert correlate(maps, kernel).shape == output.shape


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kernel_size", [3, 15])
def test_correlate_compiles_without_graph_breaks(kernel_size, device):
    inputs = make_inputs(kernel_size, device=device, requires_grad=True)
    expected = compute_output_and_gradients(correlate, inputs)
    torch.compiler.reset()
    compiled_correlate = torch.compile(correlate, fullgraph=True, backend="aot_eager")

    torch.testing.assert_close(compute_output_and_gradients(compiled_correlate, inputs), expected, atol=1e-3, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(compiled_correlate(*inputs), expected[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("kernel_size", [3, 15])
def test_correlate_ignores_autocast(kernel_size):
    maps, kernel = make_inputs(kernel_size)
    maps = maps.bfloat16()

    with torch.autocast("cpu", torch.bfloat16):
        actual = correlate(maps, kernel)

    torch.testing.assert_close(actual, correlate_direct(maps.float(), kernel), atol=1e-4, rtol=0)


def test_correlate_reuses_kernel_spectrum_until_values_change(monkeypatch):
    compute_spectrum = Mock(wraps=correlation._compute_kernel_spectrum)
    monkeypatch.setattr(correlation, "_compute_kernel_spectrum", compute_spectrum)
    monkeypatch.setattr(correlation, "_kernel_spectrum_cache", correlation._KernelSpectrumCache())
    maps, kernel = make_inputs(15)

    for expected_call_count in (1, 2):
        for _ in range(2):
            torch.testing.assert_close(correlate(maps, kernel), correlate_direct(maps, kernel), atol=1e-4, rtol=0)
        assert compute_spectrum.call_count == expected_call_count
        kernel.data.copy_(kernel.flip(0))  # Changes neither the version counter nor the sum.


def test_correlate_trains_after_inference_mode():
    inputs = make_inputs(9, map_shape=(5, 4), requires_grad=True)
    with torch.inference_mode():
        correlate(*inputs)

    expected = compute_output_and_gradients(correlate_direct, inputs)
    torch.testing.assert_close(compute_output_and_gradients(correlate, inputs), expected, atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("matmul_precision", ["highest", "high"])
@pytest.mark.parametrize("kernel_size", [3, 15])
def test_correlate_on_gpu_is_exact_without_synchronization(kernel_size, matmul_precision):
    inputs = make_inputs(kernel_size, dtype=torch.float64, requires_grad=True)
    expected = compute_output_and_gradients(correlate_direct, inputs)
    gpu_inputs = [tensor.detach().float().cuda().requires_grad_() for tensor in inputs]

    def correlate_under_autocast(maps, kernel):
        with torch.autocast("cuda", torch.bfloat16):
            return correlate(maps, kernel)

    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(matmul_precision)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = compute_output_and_gradients(correlate_under_autocast, gpu_inputs)
        with torch.no_grad():
            inference_output = correlate_under_autocast(*gpu_inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.set_float32_matmul_precision(previous_precision)

    options = {"atol": 3e-4, "rtol": 0, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(actual, expected, **options)
    torch.testing.assert_close(inference_output, expected[0], **options)
