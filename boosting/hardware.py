"""Queries of a CUDA device's capabilities and memory."""

import logging
import subprocess
from functools import cache

import torch

# CUDA compute capabilities.
AMPERE = (8, 0)
HOPPER = (9, 0)

logger = logging.getLogger(__name__)


@cache
def supports_triton(device: torch.device, min_capability: tuple[int, int] = AMPERE) -> bool:
    """Return whether `device` is an NVIDIA GPU of at least `min_capability` on which Triton can launch kernels."""
    if device.type != "cuda" or torch.version.hip:
        return False
    if torch.cuda.get_device_capability(device) < min_capability:
        return False
    try:
        import triton

        # The driver compiles a C extension, so this fails without a compiler, Python.h or libcuda.
        triton.runtime.driver.active.get_current_target()
    except (AssertionError, ImportError, OSError, RuntimeError, subprocess.CalledProcessError) as error:
        logger.warning("Triton is unavailable, so slower PyTorch operations run on %s: %s", device, error)
        return False
    return True


def get_free_memory_bytes(device: torch.device) -> int:
    """Return the free memory of a CUDA `device`, including the unused part of torch's allocator cache."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free_bytes + cached_bytes


def get_shared_memory_bytes(device: torch.device) -> int:
    """Return the maximum shared memory of one thread block on a CUDA `device`."""
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin
