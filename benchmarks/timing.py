"""Timers that synchronize with the GPU, and result tables that name the hardware."""

import platform
import resource
import time
from collections.abc import Callable, Sequence

import torch

from experiments.tables import print_table
from partwise.runtime.threads import get_core_count

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def get_synchronized_time() -> float:
    """Return `time.perf_counter()` after all queued GPU work has finished."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def measure_seconds(function: Callable[[], object], repeat_count: int = 1) -> float:
    """Return the minimum wall time of `repeat_count` calls of `function`."""
    durations = []
    for _ in range(repeat_count):
        start_time = get_synchronized_time()
        function()
        durations.append(get_synchronized_time() - start_time)
    return min(durations)


def get_peak_memory_gigabytes() -> float:
    """Return the peak resident set size of this process. The unit assumes Linux."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def print_report(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a table whose title includes the hardware and the torch version."""
    is_gpu = DEVICE.type == "cuda"
    hardware = torch.cuda.get_device_name() if is_gpu else f"{get_core_count()} {platform.machine()} cores"
    print_table(f"{title} ({hardware}, torch {torch.__version__})", headings, rows)
