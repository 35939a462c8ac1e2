"""`progress.json`, the state of an unfinished run. This module does not import torch."""

import json
import time
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

PROGRESS_FILE_NAME = "progress.json"
UPDATE_INTERVAL_SECONDS = 2
STALE_AFTER_SECONDS = 120  # Allows for a network file system's attribute cache, and for clock skew between nodes.


@dataclass(frozen=True)
class RunProgress:
    """What a run's rank 0 was doing at `updated_at`.

    Attributes:
        phase: Such as `computing features`, `training`, `boosting`, `validating`, `calibrating` or `testing`.
        updated_at: The Unix time of this record.
        host: The name of the machine.
        pid: The process ID on `host`.
        device: Such as `cpu` or `cuda:2`, where the number is the GPU's entry in `CUDA_VISIBLE_DEVICES`, if that is
            set. With several processes on `host`, `cuda:2,3`.
        epoch: The current epoch, from 1; 0 before training.
        total_epochs: None if training has no fixed number of epochs.
        step: The number of optimizer steps or boosting rounds so far.
        total_steps: None if unknown.
        phase_fraction: The completed fraction of `phase`, or None if unknown.
        seconds_left: Until training ends; before and after training, until `phase` ends. None if unknown.
        metrics: The latest finite value of each training and validation metric, other than those of single parts.
        has_exited: True if the process ended with an error or a signal.
    """

    phase: str
    updated_at: float
    host: str
    pid: int
    device: str
    epoch: int = 0
    total_epochs: int | None = None
    step: int = 0
    total_steps: int | None = None
    phase_fraction: float | None = None
    seconds_left: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    has_exited: bool = False

    @property
    def is_running(self) -> bool:
        """False if the process has exited, or has stopped updating the file, as it does when it is killed."""
        return not self.has_exited and time.time() - self.updated_at < STALE_AFTER_SECONDS


def write_progress(run_path: Path, progress: RunProgress) -> None:
    """Replace the run's record atomically. It is not synced to the disk, since no result depends on it."""
    temporary_path = run_path / f".{PROGRESS_FILE_NAME}.new"
    temporary_path.write_text(json.dumps(asdict(progress)), encoding="utf-8")
    temporary_path.replace(run_path / PROGRESS_FILE_NAME)


def read_progress(run_path: Path) -> RunProgress | None:
    """Return the run's record. None if the run has not started, has finished, or lost the file in a crash."""
    try:
        record = json.loads((run_path / PROGRESS_FILE_NAME).read_bytes())
        return RunProgress(**{item.name: record[item.name] for item in fields(RunProgress) if item.name in record})
    except OSError, ValueError, TypeError:
        return None
