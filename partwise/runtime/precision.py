"""The default numeric precision of each device, and autocast contexts. All functions can be traced by torch.compile."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


@torch.compiler.assume_constant_result
def _gpu_supports_bfloat16() -> bool:
    return torch.cuda.is_bf16_supported(including_emulation=False)


@torch.compiler.assume_constant_result
def _cpu_supports_bfloat16() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_half_dtype() -> torch.dtype:
    """Return bfloat16 if the current CUDA device supports it natively, and float16 otherwise."""
    return torch.bfloat16 if _gpu_supports_bfloat16() else torch.float16


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if `device` has instructions for one, and float32 otherwise or while exporting on a CPU."""
    if device.type == "cuda":
        return get_half_dtype()
    if device.type == "cpu" and _cpu_supports_bfloat16() and not torch.compiler.is_exporting():
        return torch.bfloat16
    return torch.float32


def get_widest_dtype(device: torch.device) -> torch.dtype:
    """Return float64 on the devices that are known to have it, and float32 on others, such as Apple's MPS."""
    return torch.float64 if device.type in ("cpu", "cuda", "meta") else torch.float32


def autocast_to(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that autocasts to `dtype` on `device`. For float32 it disables the caller's autocast."""
    if device.type == "meta":  # torch.autocast rejects this device.
        return nullcontext()
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype=dtype)


def autocast_on_gpu(device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that autocasts to half precision on a CUDA device, and has no effect on other devices."""
    return torch.autocast("cuda", dtype=get_half_dtype()) if device.type == "cuda" else nullcontext()
