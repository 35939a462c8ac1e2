"""The Ray task of a trial. It does not import torch, so that a Ray worker starts quickly."""

import os
import socket
from collections.abc import Mapping, Sequence

import ray

from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.process import run_partwise_command


def run_trial(
    directory: SweepDirectory, trial_name: str, arguments: Sequence[str], environment_overrides: Mapping[str, str]
) -> int:
    """Run `partwise` with `arguments` on the cores and GPUs that Ray has assigned, and return its exit code.

    The command runs in a child process, because Lightning's DDP cannot start inside a Ray worker.
    """
    context = ray.get_runtime_context()
    num_cpus = int(context.get_assigned_resources()["CPU"])
    gpu_ids = [str(gpu_id) for gpu_id in ray.get_gpu_ids()]
    visible_devices = ",".join(gpu_ids)
    num_ranks = max(1, len(gpu_ids))
    environment = {
        **os.environ,
        **environment_overrides,
        "CUDA_VISIBLE_DEVICES": visible_devices,
        # This limits both torch's threads and the number of DataLoader workers.
        "OMP_NUM_THREADS": str(max(1, num_cpus // num_ranks)),
    }
    node_name = f"{socket.gethostname()}, Ray node {context.get_node_id()[:8]}"
    directory.append_to_log(trial_name, f"Running on {node_name}, with {num_cpus} cores and GPUs [{visible_devices}]")

    return run_partwise_command(arguments, directory.get_log_path(trial_name), environment)
