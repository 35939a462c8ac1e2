"""The callbacks that a run adds to a Trainer: exact resuming, `metrics.csv` and a progress bar."""

import csv
import io
import logging
import math
import sys
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, RichProgressBar

from lightning_modules.history import MetricsHistory
from partwise.errors import InputError
from partwise.io.files import write_atomically, write_text

SUMMARY_METRICS = ("train/loss", "train/error", "train/num_parts", "val/mAP")

logger = logging.getLogger("partwise")


class EpochCheckpoint(Checkpoint):
    """Seeds every epoch and saves one checkpoint after it, so that a resumed run equals an uninterrupted one."""

    def __init__(self, checkpoint_path: Path, seed: int) -> None:
        self.checkpoint_path = checkpoint_path
        self.seed = seed

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        seed_sequence = np.random.SeedSequence([self.seed, trainer.current_epoch, trainer.global_rank])
        torch.manual_seed(seed_sequence.generate_state(1)[0])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            trainer.save_checkpoint(self.checkpoint_path, weights_only=False)  # Joins the barrier; writes nothing.
            return
        with write_atomically(self.checkpoint_path) as temporary_path:
            trainer.save_checkpoint(temporary_path, weights_only=False)


class MetricsWriter(Callback):
    """Writes `history` as a CSV file after every epoch, and stops a run whose loss is not finite.

    It must follow `history` in the Trainer's callbacks.
    """

    def __init__(self, history: MetricsHistory, csv_path: Path) -> None:
        self.history = history
        self.csv_path = csv_path

    def _write_csv(self) -> None:
        column_names = list(dict.fromkeys(key for row in self.history.rows for key in row))
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, column_names)
        writer.writeheader()
        writer.writerows(self.history.rows)
        write_text(self.csv_path, buffer.getvalue())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        row = self.history.rows[-1]
        if not math.isfinite(row.get("train/loss", 0)):
            raise InputError(f"the loss is {row['train/loss']} in epoch {row['epoch']}; lower the learning rates")
        if not trainer.is_global_zero:
            return
        self._write_csv()
        summaries = [f"{key} {row[key]:.4g}" for key in SUMMARY_METRICS if key in row]
        if summaries and not sys.stderr.isatty():  # A terminal has the progress bar instead.
            logger.info("epoch %d: %s", row["epoch"], ", ".join(summaries))


class ProgressBar(RichProgressBar):
    """A progress bar on stderr that counts epochs from 1, as `metrics.csv` does."""

    def __init__(self) -> None:
        super().__init__(console_kwargs={"stderr": True})

    def _get_train_description(self, current_epoch: int) -> str:
        max_epochs = self.trainer.max_epochs
        if max_epochs is None or max_epochs <= 0:
            return f"Epoch {current_epoch + 1}"
        return f"Epoch {current_epoch + 1}/{max_epochs}"
