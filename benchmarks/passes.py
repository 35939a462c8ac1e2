"""The lower bound of a job on images: the backbone passes that it needs, run in sequence on all cores."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.measuring import Cost, Job, run_in_subprocess
from benchmarks.timing import DEVICE, get_peak_memory_gigabytes, measure_seconds
from partwise.backbones import Backbone
from partwise.runtime.precision import autocast_to

LOWER_BOUND_NAME = "Backbone passes"
REPLAYED_PASS_COUNT = 40


class BackbonePass(NamedTuple):
    """One recorded call: the backbone, the shape of its input, and the dtype that it computed in."""

    backbone: Backbone
    input_shape: torch.Size
    dtype: torch.dtype


@torch.no_grad()
def _measure_pass(backbone_pass: BackbonePass) -> float:
    pixels = torch.randint(256, backbone_pass.input_shape, dtype=torch.uint8, device=DEVICE)
    with autocast_to(backbone_pass.dtype, DEVICE):
        return measure_seconds(partial(backbone_pass.backbone.compute_activations, pixels))


def _count_input_elements(passes: Sequence[BackbonePass]) -> int:
    return sum(backbone_pass.input_shape.numel() for backbone_pass in passes)


def _estimate_total_seconds(passes: Sequence[BackbonePass]) -> float:
    """Replay an evenly spaced sample of `passes`, and extrapolate its time by the size of the inputs."""
    sampled_passes = passes[:: max(1, len(passes) // REPLAYED_PASS_COUNT)]
    _measure_pass(sampled_passes[0])  # Warmup
    sampled_seconds = sum(_measure_pass(backbone_pass) for backbone_pass in sampled_passes)
    return sampled_seconds * _count_input_elements(passes) / _count_input_elements(sampled_passes)


def _measure_in_process(job: Job, *arguments: Any) -> tuple[Cost, float]:
    timed_function = job(*arguments)
    passes: list[BackbonePass] = []
    compute_activations = Backbone.compute_activations

    def record_pass(backbone: Backbone, pixels: Tensor) -> Any:
        dtype = torch.get_autocast_dtype(DEVICE.type) if torch.is_autocast_enabled(DEVICE.type) else torch.float32
        passes.append(BackbonePass(backbone, pixels.shape, dtype))
        return compute_activations(backbone, pixels)

    with patch.object(Backbone, "compute_activations", record_pass):
        cost = Cost(measure_seconds(timed_function), get_peak_memory_gigabytes())
    for backbone in {backbone_pass.backbone for backbone_pass in passes}:
        backbone.to(DEVICE)  # A Trainer moves its model back to the CPU.
    return cost, _estimate_total_seconds(passes)


def measure_with_lower_bound(job: Job, *arguments: Any) -> tuple[Cost, float]:
    """Return the cost of `job(*arguments)` in a new process, and the seconds of its backbone passes alone."""
    return run_in_subprocess(_measure_in_process, job, *arguments)
