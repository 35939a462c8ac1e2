"""Usage: python -m experiments.sweeping.ray_driver PORT

The process that talks to Ray. It serves the method calls of `cluster.Cluster` over an authenticated connection to
`PORT` on the loopback interface.
"""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Client, Connection
from typing import Any

import ray

from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.process import AUTH_KEY_VARIABLE, LOOPBACK_HOST
from experiments.sweeping.resources import Resources
from experiments.sweeping.worker import run_trial
from partwise.errors import InputError

MIN_OBJECT_STORE_BYTES = 80 * 2**20  # Ray's minimum. Trials exchange nothing through the object store.
LOGGING_OPTIONS: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}


class RayDriver:
    def __init__(self) -> None:
        self._tasks: dict[str, ray.ObjectRef] = {}
        # Without max_calls=0, Ray starts a new worker for each task that reserves a GPU.
        self._remote_run_trial = ray.remote(max_retries=0, max_calls=0)(run_trial)

    def start_local_cluster(self, resources: Resources) -> None:
        ray.init(
            "local",
            num_cpus=resources.num_cpus,
            num_gpus=int(resources.num_gpus),
            object_store_memory=MIN_OBJECT_STORE_BYTES,
            include_dashboard=False,
            **LOGGING_OPTIONS,
        )

    def connect(self, address: str) -> None:
        try:
            ray.init(address, **LOGGING_OPTIONS)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"cannot reach Ray at --address {address}: {error}") from error

    def disconnect(self) -> None:
        ray.shutdown()

    def list_nodes(self) -> list[Resources]:
        node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        return [Resources(int(resources.get("CPU", 0)), resources.get("GPU", 0)) for resources in node_resources]

    def submit_trial(
        self,
        directory: SweepDirectory,
        trial_name: str,
        arguments: Sequence[str],
        resources: Resources,
        environment_overrides: Mapping[str, str],
    ) -> None:
        remote_function = self._remote_run_trial.options(num_cpus=resources.num_cpus, num_gpus=resources.num_gpus)
        self._tasks[trial_name] = remote_function.remote(directory, trial_name, arguments, environment_overrides)

    def cancel_trial(self, trial_name: str) -> None:
        ray.cancel(self._tasks[trial_name], force=True)

    def wait_for_trials(self, timeout_seconds: float) -> dict[str, str | None]:
        ready_tasks, _ = ray.wait(list(self._tasks.values()), timeout=timeout_seconds)
        ended_names = [name for name, task in self._tasks.items() if task in ready_tasks]
        errors: dict[str, str | None] = {}
        for name in ended_names:
            try:
                exit_code = ray.get(self._tasks.pop(name))
                errors[name] = None if exit_code == 0 else f"The trial exited with code {exit_code}"
            except ray.exceptions.RayError as error:
                errors[name] = f"The trial's Ray task failed: {error}"
        return errors


def serve_requests(connection: Connection) -> None:
    """Answer each `(method_name, arguments)` with the method's result, or with the `InputError` that it raised."""
    driver = RayDriver()
    while True:
        method_name, arguments = connection.recv()
        try:
            response = getattr(driver, method_name)(*arguments)
        except InputError as error:
            response = error
        connection.send(response)


if __name__ == "__main__":
    auth_key = os.environ.pop(AUTH_KEY_VARIABLE).encode()
    serve_requests(Client((LOOPBACK_HOST, int(sys.argv[1])), authkey=auth_key))
