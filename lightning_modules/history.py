"""The callback that records a module's training curves."""

import time
from typing import Any

from lightning import Callback, LightningModule, Trainer


class MetricsHistory(Callback):
    """Records one row of metrics per epoch, or per boosting round. The rows and the elapsed time are checkpointed.

    Attributes:
        rows: The logged metrics, with the `epoch` (from 1) and the `step`.
    """

    def __init__(self) -> None:
        self.rows: list[dict[str, float]] = []
        self._start_time = time.monotonic()
        self._has_validated = False
        self._epoch_start_index = 0

    @property
    def state_key(self) -> str:
        return "Curves"  # Stored checkpoints have this key.

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows, "seconds": self.elapsed_seconds}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows = state_dict["rows"]
        self._start_time -= state_dict["seconds"]

    def _create_row(self, trainer: Trainer) -> dict[str, float]:
        row: dict[str, float] = {"epoch": trainer.current_epoch + 1, "step": trainer.global_step}
        for key, value in trainer.callback_metrics.items():
            # Lightning keeps the last validation's values through the epochs that have none.
            if self._has_validated or not key.startswith("val/"):
                row[key] = float(value)
        return row

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = False
        self._epoch_start_index = len(self.rows)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = True

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *args: Any, **kwargs: Any) -> None:
        if not pl_module.automatic_optimization:
            self.rows.append(self._create_row(trainer))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if len(self.rows) > self._epoch_start_index:
            self.rows.pop()  # The last round's row is replaced by one that includes the validation.
        self.rows.append(self._create_row(trainer))


def find_history(trainer: Trainer) -> MetricsHistory | None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    return next((callback for callback in callbacks if isinstance(callback, MetricsHistory)), None)
