"""Keeping a run's `progress.json` current."""

import math
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Timer

from experiments.periodic import update_periodically
from experiments.progress import PROGRESS_FILE_NAME, UPDATE_INTERVAL_SECONDS, RunProgress, write_progress
from lightning_modules.history import find_history
from partwise.runtime.progress import Task, get_active_tasks


def _describe_device(trainer: Trainer) -> str:
    device_type = trainer.strategy.root_device.type
    if device_type != "cuda":
        return device_type
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpu_ids = [visible_devices.split(",")[index] if visible_devices else str(index) for index in trainer.device_ids]
    return f"cuda:{','.join(gpu_ids)}"


def _count_total_steps(trainer: Trainer, pl_module: LightningModule) -> int | None:
    step_limits = (trainer.estimated_stepping_batches, getattr(pl_module, "total_rounds", math.inf))
    return min((int(limit) for limit in step_limits if 0 < limit < math.inf), default=None)


class ProgressTracker(Callback):
    """Follows the Trainer's phases. Its hooks touch neither the device nor the disk."""

    def __init__(self) -> None:
        self._phase = Task("preparing")
        self._training: Task | None = None  # The steps of this process, after the first
        self._epoch = 0
        self._total_epochs: int | None = None
        self._total_steps: int | None = None
        self._metrics: dict[str, float] = {}
        self._num_rows_read = 0

    def _read_history(self, trainer: Trainer) -> None:
        history = find_history(trainer)
        if history is None:
            return
        metrics = dict(self._metrics)  # The writing thread may be reading the previous dictionary.
        for row in history.rows[max(0, self._num_rows_read - 1) :]:  # The history can replace its last row.
            metrics |= {key: value for key, value in row.items() if key.count("/") == 1 and math.isfinite(value)}
        self._num_rows_read = len(history.rows)
        self._metrics = metrics

    def _start_training_phase(self, pl_module: LightningModule) -> None:
        self._phase = Task("boosting" if hasattr(pl_module, "total_rounds") else "training")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._total_steps = _count_total_steps(trainer, pl_module)
        if pl_module.automatic_optimization and (trainer.max_epochs or 0) > 0:
            self._total_epochs = trainer.max_epochs
        self._epoch = trainer.current_epoch
        self._read_history(trainer)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._epoch = trainer.current_epoch + 1
        self._start_training_phase(pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if self._total_steps is not None:
            steps_left = self._total_steps - trainer.global_step
            # The first step includes one-time work, such as starting the loader's workers, so it is not timed.
            self._training = self._training or Task("training", steps_left)
            self._training.completed = (self._training.total or 0) - steps_left
            self._phase.total = self._total_steps
            self._phase.completed = trainer.global_step
        if not pl_module.automatic_optimization:
            self._read_history(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read_history(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = None
        self._phase = Task("saving")

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phase = Task("validating", int(sum(trainer.num_val_batches)))

    def on_validation_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._phase.completed += 1

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._start_training_phase(pl_module)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "test":
            self._phase = Task("testing")

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phase = Task("testing", int(sum(trainer.num_test_batches)))

    def on_test_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        self._phase.completed += 1

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._phase = Task("reporting")

    def _estimate_seconds_left(self, trainer: Trainer, phase: Task) -> float | None:
        training = self._training
        is_training = training is not None or phase.description in ("training", "boosting")
        if not is_training:
            return phase.estimate_seconds_left()
        estimates = [] if training is None else [training.estimate_seconds_left()]
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        estimates += [callback.time_remaining() for callback in callbacks if isinstance(callback, Timer)]
        return min((max(estimate, 0) for estimate in estimates if estimate is not None), default=None)

    def get_progress(self, trainer: Trainer, has_exited: bool = False) -> RunProgress:
        """Return the current state. Any thread may call this."""
        phase = next(iter(get_active_tasks()), self._phase)
        return RunProgress(
            phase=phase.description[0].lower() + phase.description[1:],
            updated_at=time.time(),
            host=socket.gethostname(),
            pid=os.getpid(),
            device=_describe_device(trainer),
            epoch=self._epoch,
            total_epochs=self._total_epochs,
            step=trainer.global_step,
            total_steps=self._total_steps,
            phase_fraction=phase.completed_fraction,
            seconds_left=None if has_exited else self._estimate_seconds_left(trainer, phase),
            metrics=self._metrics,
            has_exited=has_exited,
        )


@contextmanager
def record_progress(trainer: Trainer, run_path: Path) -> Iterator[None]:
    """Rewrite `progress.json` periodically while the block runs, and delete it if the block succeeds.

    A thread writes it, so that it stays current through a long step, and a slow file system delays no step.

    Args:
        trainer: The result of `create_trainer`.
        run_path: The run directory, whose lock the caller holds.
    """
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    [tracker] = [callback for callback in callbacks if isinstance(callback, ProgressTracker)]

    def update_file(has_exited: bool) -> None:
        with suppress(OSError):  # On Windows, a reader blocks the replacement. The next update makes up for it.
            write_progress(run_path, tracker.get_progress(trainer, has_exited))

    with update_periodically(update_file, UPDATE_INTERVAL_SECONDS):
        yield
    (run_path / PROGRESS_FILE_NAME).unlink(missing_ok=True)
