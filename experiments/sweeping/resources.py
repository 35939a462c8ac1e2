"""The cores and GPUs that a node has, and that a trial reserves."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from experiments.sweeping.spec import Sweep
from partwise.errors import InputError

DEFAULT_CPU_TRIALS_PER_NODE = 8


class Resources(NamedTuple):
    num_cpus: int
    num_gpus: float


def compute_trial_resources(sweep: Sweep, num_devices: int, nodes: Sequence[Resources]) -> Resources:
    """Return the resources that each trial reserves.

    Args:
        sweep: Its `gpus` and `cpus` override the defaults.
        num_devices: The largest `trainer.devices` of any trial, which is the default GPU count if there are GPUs.
        nodes: The resources of each node.

    Raises:
        InputError: If no node can satisfy the request, for which Ray would wait forever.
    """
    largest_node = max(nodes, key=lambda node: (node.num_gpus, node.num_cpus))
    num_gpus = sweep.gpus
    if num_gpus is None:
        num_gpus = num_devices if largest_node.num_gpus > 0 else 0
    if num_gpus > largest_node.num_gpus:
        raise InputError(
            f"each trial requests {num_gpus:g} GPUs, but no node has more than {largest_node.num_gpus:g}; "
            "lower --sweep.gpus"
        )

    if sweep.cpus is not None:
        num_cpus = sweep.cpus
    elif num_gpus > 0:
        num_cpus = max(1, int(largest_node.num_cpus * num_gpus / largest_node.num_gpus))
    else:
        num_cpus = max(1, largest_node.num_cpus // DEFAULT_CPU_TRIALS_PER_NODE)
    max_cpus = max(node.num_cpus for node in nodes if node.num_gpus >= num_gpus)
    if num_cpus > max_cpus:
        raise InputError(
            f"each trial requests {num_cpus} cores, but no node has more than {max_cpus}; lower --sweep.cpus"
        )
    return Resources(num_cpus, num_gpus)


def count_trial_slots(trial_resources: Resources, nodes: Sequence[Resources]) -> int:
    """Return how many trials fit on `nodes` at the same time."""
    slot_count = 0
    for node in nodes:
        cpu_slot_count = node.num_cpus // trial_resources.num_cpus
        if trial_resources.num_gpus == 0:
            gpu_slot_count = cpu_slot_count
        elif trial_resources.num_gpus < 1:  # A fraction cannot span two GPUs.
            gpu_slot_count = int(node.num_gpus) * math.floor(1 / trial_resources.num_gpus)
        else:
            gpu_slot_count = int(node.num_gpus // trial_resources.num_gpus)
        slot_count += min(cpu_slot_count, gpu_slot_count)
    return slot_count
