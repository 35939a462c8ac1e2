"""The size of a trained model, and the time that it takes for one image."""

import logging
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from lightning import Trainer
from torch import nn

from lightning_modules.base import PartwiseModule
from partwise.errors import summarize_error

MAX_TIMED_IMAGES = 15
MIN_TIMED_IMAGES = 3
TIME_BUDGET_SECONDS = 1.0
# The buffers of their layers are normalization statistics and lookup tables.
LAYER_LIBRARIES = ("torch", "torchvision", "timm")

logger = logging.getLogger("partwise")


def _count_fitted_buffer_values(model: nn.Module) -> int:
    """Count the saved floats of the layers that are fitted without gradients, such as trees and part detectors."""
    buffers: dict[int, torch.Tensor] = {}
    for layer in model.modules():
        is_library_layer = type(layer).__module__.partition(".")[0] in LAYER_LIBRARIES
        if not is_library_layer and next(layer.parameters(), None) is None:
            own_state = {name: value for name, value in layer.state_dict(keep_vars=True).items() if "." not in name}
            buffers |= {id(value): value for value in own_state.values() if isinstance(value, torch.Tensor)}
    return sum(buffer.numel() for buffer in buffers.values() if buffer.is_floating_point())


def count_parameters(model: nn.Module) -> dict[str, int]:
    """Return the number of all weights of `model`, and of those that are not frozen."""
    fitted_count = _count_fitted_buffer_values(model)
    total_count = sum(parameter.numel() for parameter in model.parameters())
    trainable_count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    return {"num_parameters": total_count + fitted_count, "num_trainable_parameters": trainable_count + fitted_count}


def _wait_for_device(device: torch.device) -> None:
    torch.zeros(1, device=device).item()  # Reading a value waits for the queued kernels, on every kind of device.


def _measure_seconds(run_network: Callable[[], Any], device: torch.device) -> float:
    _wait_for_device(device)
    start_time = time.perf_counter()
    run_network()
    _wait_for_device(device)
    return time.perf_counter() - start_time


def _measure_median_seconds(module: PartwiseModule[Any], samples: Sequence[Any]) -> float | None:
    durations: list[float] = []
    for sample in samples[:MAX_TIMED_IMAGES]:
        run_network = module.prepare_inference(sample)
        if run_network is None:
            return None
        if not durations or module.device.type != "cpu":
            run_network()  # A GPU selects its kernels at the first call with each shape.
        durations.append(_measure_seconds(run_network, module.device))
        if len(durations) >= MIN_TIMED_IMAGES and sum(durations) > TIME_BUDGET_SECONDS:
            break
    return statistics.median(durations)


def measure_inference_ms(trainer: Trainer, module: PartwiseModule[Any], samples: Sequence[Any]) -> float | None:
    """Return the median time from the pixels of one of `samples` to the network's output, in batches of one image.

    It uses the device and the precision of the test. None means that the module's network cannot be called that way.
    """
    original_device = module.device  # Lightning has moved the module back to the CPU.
    training_modes = {layer: layer.training for layer in module.modules()}
    module.to(trainer.strategy.root_device).eval()
    try:
        with torch.no_grad(), trainer.precision_plugin.forward_context():
            seconds = _measure_median_seconds(module, samples)
    except Exception as error:  # A subclass may call its network with other arguments. Its test has succeeded.
        logger.warning("Omitting inference_ms, since prepare_inference failed: %s", summarize_error(error))
        return None
    finally:
        module.to(original_device)
        for layer, is_training in training_modes.items():
            layer.training = is_training
    return None if seconds is None else 1000 * seconds
