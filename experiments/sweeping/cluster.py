"""A Ray cluster on this machine or at the user's address.

Ray's driver runs in a child process. Ray therefore cannot replace this process's signal handlers or block its exit,
and all the processes of a local cluster are in one process group, which is killed as a whole.
"""

import os
import secrets
import shutil
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.process import start_connected_process
from experiments.sweeping.resources import Resources
from experiments.training.tracking import DISABLED_ENDPOINT_URL
from experiments.training.wandb_settings import get_forwarded_environment
from partwise.errors import InputError
from partwise.io.cache_root import get_cache_root

HOME_VARIABLE = "USERPROFILE" if sys.platform == "win32" else "HOME"
NO_TELEMETRY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": DISABLED_ENDPOINT_URL,  # Some ways of starting Ray report that reporting is off.
}
# Without this, Ray replaces 127.0.0.1 with the machine's external address and listens there.
LOOPBACK_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def get_local_resources() -> Resources:
    num_cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return Resources(num_cpus, torch.cuda.device_count())


def get_trial_environment() -> dict[str, str]:
    """Return the variables of this process that a trial needs on any node."""
    environment = get_forwarded_environment()
    if os.environ.get("PARTWISE_CACHE"):
        environment["PARTWISE_CACHE"] = str(get_cache_root().resolve())
    return environment


class Cluster:
    """Runs the trials of `directory` through the `ray_driver.RayDriver` at the other end of `connection`."""

    def __init__(self, connection: Connection, directory: SweepDirectory, log_path: Path) -> None:
        self._connection = connection
        self._directory = directory
        self._log_path = log_path
        self.trial_environment = get_trial_environment()

    def call_driver(self, method_name: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method_name, arguments))
            response = self._connection.recv()
        except (EOFError, ConnectionError) as error:
            raise InputError(f"Ray exited unexpectedly; see {self._log_path}. Rerun the command to resume") from error
        if isinstance(response, InputError):
            raise response
        return response

    def list_nodes(self) -> list[Resources]:
        return self.call_driver("list_nodes")

    def submit_trial(self, trial_name: str, arguments: Sequence[str], resources: Resources) -> None:
        """Run `partwise` with `arguments` as soon as `resources` are free."""
        self.call_driver("submit_trial", self._directory, trial_name, arguments, resources, self.trial_environment)

    def cancel_trial(self, trial_name: str) -> None:
        """Kill a trial. `wait_for_trials` still reports its end."""
        self.call_driver("cancel_trial", trial_name)

    def wait_for_trials(self, timeout_seconds: float) -> dict[str, str | None]:
        """Wait until a trial ends. Return an error message, or None for success, by the name of each ended trial."""
        return self.call_driver("wait_for_trials", timeout_seconds)


@contextmanager
def _start_driver(directory: SweepDirectory, environment_overrides: dict[str, str]) -> Iterator[Cluster]:
    log_path = directory.root / "ray.log"
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT | environment_overrides
    command = [sys.executable, "-m", "experiments.sweeping.ray_driver"]
    with start_connected_process(command, log_path, environment) as connection:
        yield Cluster(connection, directory, log_path)
    if log_path.stat().st_size == 0:
        with suppress(PermissionError):  # On Windows, a process that is still exiting has it open.
            log_path.unlink()


@contextmanager
def start_local_cluster(directory: SweepDirectory) -> Iterator[Cluster]:
    """Start Ray on the loopback interface. Its processes are killed when the block exits or this process dies."""
    # Without ray_bootstrap_config.yaml in its home directory, Ray queries cloud metadata addresses.
    ray_home = directory.root / ".ray-home"
    ray_home.mkdir(exist_ok=True)
    (ray_home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = LOOPBACK_ENVIRONMENT | {
        HOME_VARIABLE: str(ray_home),
        "PYTHONUSERBASE": site.getuserbase(),  # It would otherwise follow HOME, and hide `pip install --user`.
        "RAY_AUTH_MODE": "token",  # Other users of this machine cannot submit tasks.
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "RAY_process_group_cleanup_enabled": "0",  # Keeps Ray's workers in the driver's process group.
    }
    try:
        with _start_driver(directory, environment) as cluster:
            cluster.trial_environment[HOME_VARIABLE] = str(Path.home())
            cluster.call_driver("start_local_cluster", get_local_resources())
            yield cluster
    finally:
        shutil.rmtree(ray_home, ignore_errors=True)


@contextmanager
def connect_to_cluster(directory: SweepDirectory, address: str) -> Iterator[Cluster]:
    """Connect to a running Ray cluster. Ray kills the submitted trials when the block exits or this process dies."""
    is_loopback = address.startswith(("127.", "localhost"))
    with _start_driver(directory, LOOPBACK_ENVIRONMENT if is_loopback else {}) as cluster:
        cluster.call_driver("connect", address)
        yield cluster
        cluster.call_driver("disconnect")
