import pytest
import torch

from partwise.detection.regression import BoxRegression
from partwise.ops.correlation import correlate_direct


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("kernel_size", [1, 3, 15])
def test_box_regression_matches_dense_convolution(kernel_size, requires_grad):
    layer = BoxRegression(num_concepts=5, num_parts=3, kernel_size=kernel_size)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    activations = torch.randn(2, 9, 17, 5, requires_grad=requires_grad)
    cell_indices = torch.stack([torch.randperm(2 * 9 * 17) for _ in range(3)])
    kernel = torch.cat(list(layer.kernels)).permute(1, 2, 3, 0)
    dense_deltas = correlate_direct(activations, kernel).unflatten(-1, (3, 4)) + layer.bias
    expected = dense_deltas.flatten(0, 2)[cell_indices, torch.arange(3)[:, None]]

    actual = layer(activations, cell_indices)

    torch.testing.assert_close(actual, expected)
    inputs = [activations, *layer.parameters()] if requires_grad else list(layer.parameters())
    upstream = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad(expected, inputs, upstream)
    torch.testing.assert_close(torch.autograd.grad(actual, inputs, upstream), expected_gradients, atol=1e-4, rtol=1e-4)
