"""Measurement of wall time and peak memory, each in a new process with an empty feature cache."""

import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import get_peak_memory_gigabytes, measure_seconds

# Does the untimed setup, and returns the function to time.
Job = Callable[..., Callable[[], object]]

# The values of `BenchmarkRow.interface`.
CLI = "Command"
API = "Python"
TRAINER = "Trainer"

PARTWISE_EXECUTABLE = Path(sys.executable).with_name("partwise")
# A child process inherits its parent's peak memory, so commands are started from this small script.
LAUNCHER_SCRIPT = """
import resource, subprocess, sys, time
start_time = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start_time, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9)
"""


class Cost(NamedTuple):
    """Wall time and peak resident memory."""

    seconds: float
    gigabytes: float


class BenchmarkRow(NamedTuple):
    """The cost of one feature through one interface at one input size, with the name and time of its baseline."""

    feature: str
    interface: str
    size: str
    cost: Cost
    baseline: str
    baseline_seconds: float


def measure_process(*arguments: object, **environment_variables: str) -> Cost:
    """Measure a process, including its startup. If it has child processes, the memory is that of the largest."""
    command = [sys.executable, "-c", LAUNCHER_SCRIPT, *map(str, arguments)]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = os.environ | {"PARTWISE_CACHE": cache_directory} | environment_variables
        result = subprocess.run(command, env=environment, capture_output=True)
    if result.returncode != 0:
        raise RuntimeError(result.stderr.decode())
    seconds, gigabytes = result.stdout.split()
    return Cost(float(seconds), float(gigabytes))


def measure_command(*arguments: object, **environment_variables: str) -> Cost:
    """Measure the `partwise` command with `arguments`."""
    return measure_process(PARTWISE_EXECUTABLE, *arguments, **environment_variables)


def _run_isolated[T](function: Callable[[], T]) -> T:
    """Call `function` with an empty feature cache, and with warnings and logging suppressed."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as cache_directory:
        os.environ["PARTWISE_CACHE"] = cache_directory
        return function()


def run_in_subprocess[T](function: Callable[..., T], *arguments: Any) -> T:
    """Return `function(*arguments)` from a new process that has already imported the project's packages."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["datamodules", "lightning_modules"])
    with ProcessPoolExecutor(max_workers=1, mp_context=context) as executor:
        return executor.submit(_run_isolated, partial(function, *arguments)).result()


def _measure_job_in_process(job: Job, *arguments: Any) -> Cost:
    timed_function = job(*arguments)
    return Cost(measure_seconds(timed_function), get_peak_memory_gigabytes())


def measure_job(job: Job, *arguments: Any) -> Cost:
    """Measure the function that `job(*arguments)` returns, in a new process."""
    return run_in_subprocess(_measure_job_in_process, job, *arguments)
