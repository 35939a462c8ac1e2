"""Faster bfloat16 attention on a CPU, where torch's fused kernel computes in float32.

Measured on one core, a forward pass of DINOv2-S takes 69 instead of 86 ms for `detect`, and 173 instead of 244 ms for
`categorize`.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

MAX_TOKEN_COUNT = 4096  # Unlike the fused kernel, this allocates a (tokens, tokens) matrix.


def _compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend over (..., tokens, D) tensors one head at a time, so that the attention matrix fits the CPU's cache."""
    scaled_queries = queries * queries.shape[-1] ** -0.5
    heads = zip(scaled_queries.flatten(0, -3), keys.flatten(0, -3), values.flatten(0, -3), strict=True)
    outputs = [(query @ key.T).softmax(-1) @ value for query, key, value in heads]
    return torch.stack(outputs).unflatten(0, queries.shape[:-2])


class MatmulAttention(TorchFunctionMode):
    """Replaces unmasked bfloat16 `scaled_dot_product_attention` on a CPU with two matrix multiplications."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention and len(args) == 3:
            queries = args[0]
            has_options = any(isinstance(option, Tensor) or option for option in kwargs.values())
            is_cpu_bfloat16 = queries.is_cpu and queries.dtype == torch.bfloat16
            if is_cpu_bfloat16 and queries.shape[-2] <= MAX_TOKEN_COUNT and not has_options:
                return _compute_attention(*args)
        return func(*args, **kwargs)


def use_fastest_attention(device: torch.device) -> AbstractContextManager[Any]:
    """Return `MatmulAttention` for eager execution under CPU autocast, and a no-op context otherwise."""
    if device.type == "cpu" and not torch.compiler.is_compiling() and torch.is_autocast_enabled("cpu"):
        return MatmulAttention()
    return nullcontext()
