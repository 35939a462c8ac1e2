"""Logging the losses and learning rates of single steps, without waiting for the device at each one."""

import math
from typing import Any, NamedTuple

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from torch import Tensor

from lightning_modules.base import LIGHTNING_LOG_INTERVAL_STEPS

TARGET_NUM_POINTS = 1000
FLUSH_INTERVAL_STEPS = 50


class _StepRecord(NamedTuple):
    step: int
    losses: dict[str, Tensor]
    learning_rates: list[float]


def _choose_interval(trainer: Trainer) -> int:
    """Return the user's `log_every_n_steps`, or one that gives a short run a curve, as Lightning's default does not."""
    interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
    total_steps = trainer.estimated_stepping_batches
    if interval != LIGHTNING_LOG_INTERVAL_STEPS or not 0 < total_steps < math.inf:
        return interval
    return min(interval, math.ceil(total_steps / TARGET_NUM_POINTS))


class StepMetricsLogger(Callback):
    """Logs `train/NAME_step` for each loss, and `train/lr`, `train/lr_2`, ... for the parameter groups.

    The values are those of rank 0's last batch before an optimizer step. They stay on the device, and are copied
    together every `FLUSH_INTERVAL_STEPS` steps. A module without automatic optimization logs its own steps.
    """

    def __init__(self) -> None:
        self._interval = 0
        self._step = 0
        self._learning_rates: list[float] = []
        self._records: list[_StepRecord] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not pl_module.automatic_optimization:
            return
        self._interval = _choose_interval(trainer)
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if any(isinstance(callback, LearningRateMonitor) for callback in callbacks):
            trainer.log_every_n_steps = self._interval  # type: ignore[attr-defined]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._step = trainer.global_step
        # The scheduler is stepped before the batch ends.
        self._learning_rates = [group["lr"] for optimizer in trainer.optimizers for group in optimizer.param_groups]

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *args: Any, **kwargs: Any
    ) -> None:
        has_stepped = trainer.global_step > self._step
        if not (self._interval and has_stepped and outputs and trainer.is_global_zero):
            return
        if trainer.global_step % self._interval == 0:
            total_loss = outputs["loss"] * trainer.accumulate_grad_batches  # Lightning has divided it.
            losses = {**getattr(pl_module, "step_losses", {}), "loss": total_loss}
            self._records.append(_StepRecord(self._step, losses, self._learning_rates))
        if trainer.global_step % FLUSH_INTERVAL_STEPS == 0:
            self._flush(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._flush(trainer)

    def _flush(self, trainer: Trainer) -> None:
        records, self._records = self._records, []
        if not records:
            return
        losses = [loss.reshape(()).float() for record in records for loss in record.losses.values()]
        loss_values = iter(torch.stack(losses).tolist())
        for record in records:
            metrics = {f"train/{name}_step": next(loss_values) for name in record.losses}
            for group_number, learning_rate in enumerate(record.learning_rates, start=1):
                metrics["train/lr" if group_number == 1 else f"train/lr_{group_number}"] = float(learning_rate)
            for logger in trainer.loggers:
                logger.log_metrics(metrics, record.step)
