"""The time that the main process spends on loading, masks and targets in a training step of `detect`."""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.profilers import SimpleProfiler

from benchmarks.timing import print_report
from datamodules import PartData
from lightning_modules import Detect

WARMUP_STEP_COUNT = 5
LOADING_ACTIONS = ("train_dataloader_next", "batch_to_device")


class StepTimer(Callback):
    """Records the time at which each step ends."""

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self.end_times.append(time.perf_counter())


class UncalibratedDetect(Detect):
    def finalize_model(self) -> None:
        """Skip the calibration, which is not timed."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images with annotated parts")
    parser.add_argument("--num-views", type=int, default=4500)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    profiler = SimpleProfiler()
    profiler.describe = lambda: None  # type: ignore[method-assign]
    timer = StepTimer()
    trainer = Trainer(
        devices=1,
        max_steps=WARMUP_STEP_COUNT + args.steps,
        limit_val_batches=0,
        callbacks=timer,
        profiler=profiler,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(UncalibratedDetect(num_views=args.num_views), PartData(args.root))

    durations = [values for name, values in profiler.recorded_durations.items() if name.endswith(LOADING_ACTIONS)]
    seconds_by_phase = {
        "Loading, masks and targets": np.sum([values[-args.steps :] for values in durations], axis=0),
        "Whole step": np.diff(timer.end_times)[-args.steps :],
    }
    rows = [
        [phase, f"{1000 * seconds.mean():.2f}", f"{1000 * np.median(seconds):.2f}"]
        for phase, seconds in seconds_by_phase.items()
    ]
    print_report(f"The main process in {args.steps} training steps, in ms", ["", "Mean", "Median"], rows)


if __name__ == "__main__":
    main()
