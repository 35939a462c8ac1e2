"""Stacking of tensors whose shapes differ."""

from collections.abc import Sequence

import torch
from torch import Tensor


def pad_and_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Stack `tensors`, after appending zeros along each dimension in which one is shorter than the longest."""
    shapes = {tensor.shape for tensor in tensors}
    if len(shapes) == 1:
        return torch.stack(list(tensors))
    max_shape = [max(lengths) for lengths in zip(*shapes, strict=True)]
    stacked = tensors[0].new_zeros(len(tensors), *max_shape)
    for index, tensor in enumerate(tensors):
        stacked[index][tuple(slice(length) for length in tensor.shape)] = tensor
    return stacked
