"""The present state of a sweep and its trials, read from its directory. This module does not import torch."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from experiments.progress import RunProgress, read_progress
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.heartbeat import Heartbeat, has_process_exited, read_heartbeat
from partwise.errors import InputError

PREFERRED_METRICS = ("test/accuracy", "test/mAP", "val/accuracy", "val/mAP", "train/loss", "train/error")
TRIAL_EXIT_TIMEOUT_SECONDS = 30  # The trials of a killed sweep have stopped writing by then.


@dataclass
class TrialState:
    """What a trial is doing. The fields that `RunProgress` describes are None unless the trial has got that far.

    Attributes:
        action: `train`, `test` (another trial's model) or `shared`.
        metric: The key of `value`: the sweep's table metric once that is known, and before that a training metric.
        seconds: The duration of a finished trial.
    """

    name: str
    factors: dict[str, Any]
    action: str
    state: TrialStatus
    phase: str | None = None
    host: str | None = None
    device: str | None = None
    epoch: int | None = None
    total_epochs: int | None = None
    step: int | None = None
    total_steps: int | None = None
    metric: str | None = None
    value: float | None = None
    seconds: float | None = None
    seconds_left: float | None = None


@dataclass
class SweepState:
    """A sweep's trials and their total.

    Attributes:
        state: `running`, `finished`, `failed` or `interrupted`.
        counts: The number of trials in each state. Those that a search has yet to propose are `waiting`.
        seconds_left: An estimate for a running sweep; None if there is nothing to base one on.
    """

    name: str
    state: TrialStatus
    counts: dict[str, int]
    seconds_left: float | None
    trials: list[TrialState]


def _set_metric(trial: TrialState, metrics: Mapping[str, float], table_metric: str | None) -> None:
    keys = [table_metric, *PREFERRED_METRICS, *metrics]
    trial.metric = next((key for key in keys if key in metrics), None)
    trial.value = None if trial.metric is None else metrics[trial.metric]


def _is_running_alone(name: str, progress: RunProgress, heartbeat: Heartbeat | None) -> bool:
    """Return whether a trial runs without the sweep's process, as it does under a W&B agent."""
    if not progress.is_running or has_process_exited(progress.host, progress.pid):
        return False
    if heartbeat is None or name not in heartbeat.statuses:
        return True
    return progress.updated_at > heartbeat.updated_at + TRIAL_EXIT_TIMEOUT_SECONDS


def _read_trial_state(
    directory: SweepDirectory,
    entry: dict[str, Any],
    table_metric: str | None,
    heartbeat: Heartbeat | None,
    is_live: bool,
) -> TrialState:
    name = entry["name"]
    action = "shared" if entry["shared"] else "test" if "source" in entry else "train"
    final_status = directory.read_final_status(name)
    trial = TrialState(name, entry["factors"], action, final_status or TrialStatus.WAITING)
    if final_status == TrialStatus.FINISHED:
        with suppress(InputError):  # `partwise table` reports a damaged result.
            metrics = directory.read_metrics(name)
            trial.seconds = metrics["seconds"]
            _set_metric(trial, metrics, table_metric)
        return trial

    progress = read_progress(directory.get_run_path(name))
    reported_status = None if heartbeat is None else heartbeat.statuses.get(name)
    if reported_status is not None and (is_live or reported_status == TrialStatus.SKIPPED):
        trial.state = TrialStatus(reported_status)
    elif progress is not None and _is_running_alone(name, progress, heartbeat):
        trial.state = TrialStatus.RUNNING
    elif final_status is None and (reported_status == TrialStatus.RUNNING or directory.get_run_path(name).exists()):
        trial.state = TrialStatus.INTERRUPTED

    is_running = trial.state == TrialStatus.RUNNING
    if is_running:
        trial.phase = "starting"
    if progress is not None:
        trial.epoch, trial.total_epochs = progress.epoch, progress.total_epochs
        trial.step, trial.total_steps = progress.step, progress.total_steps
        _set_metric(trial, progress.metrics, table_metric)
        # The file may be that of an earlier attempt.
        if is_running and progress.is_running and not has_process_exited(progress.host, progress.pid):
            trial.phase, trial.seconds_left = progress.phase, progress.seconds_left
            trial.host, trial.device = progress.host, progress.device
    return trial


def _estimate_durations(trials: Sequence[TrialState]) -> dict[str, float]:
    """Return the mean duration of a trial by action, from finished trials and the pace of running ones."""
    durations = defaultdict(list)
    for trial in trials:
        if trial.seconds is not None:
            durations[trial.action].append(trial.seconds)
        elif trial.seconds_left is not None and trial.step and trial.total_steps and trial.step < trial.total_steps:
            durations[trial.action].append(trial.seconds_left / (1 - trial.step / trial.total_steps))
    return {action: fmean(values) for action, values in durations.items()}


def _estimate_seconds_left(trials: Sequence[TrialState], heartbeat: Heartbeat) -> float | None:
    durations = _estimate_durations(trials)
    durations.setdefault("test", 0.0)  # A test is short beside a training.
    remaining_seconds = [durations.get("train")] * heartbeat.unproposed_count
    for trial in trials:
        if trial.state == TrialStatus.RUNNING and trial.step and trial.seconds_left is not None:
            remaining_seconds.append(trial.seconds_left)
        elif trial.state in (TrialStatus.RUNNING, TrialStatus.WAITING):
            remaining_seconds.append(durations.get(trial.action, durations.get("train")))

    known_seconds = [seconds for seconds in remaining_seconds if seconds is not None]
    if len(known_seconds) < len(remaining_seconds) or not any(known_seconds):
        return None
    return max(*known_seconds, sum(known_seconds) / max(1, heartbeat.slot_count))


def read_sweep_state(directory: SweepDirectory) -> SweepState:
    """Return the state of each trial in the manifest, and of the whole sweep. Nothing is written or locked."""
    manifest = directory.read_manifest()
    heartbeat = read_heartbeat(directory)
    is_live = heartbeat is not None and heartbeat.is_running_in(directory)
    table_metric = manifest["table"].get("metric")
    if isinstance(table_metric, list):
        table_metric = next(iter(table_metric), None)
    trials = [_read_trial_state(directory, entry, table_metric, heartbeat, is_live) for entry in manifest["trials"]]

    counts = {str(status): sum(trial.state == status for trial in trials) for status in TrialStatus}
    counts[TrialStatus.WAITING] += 0 if heartbeat is None else heartbeat.unproposed_count
    if is_live or counts[TrialStatus.RUNNING]:
        state = TrialStatus.RUNNING
    elif counts[TrialStatus.WAITING] or counts[TrialStatus.INTERRUPTED]:
        state = TrialStatus.INTERRUPTED
    else:
        state = TrialStatus.FAILED if counts[TrialStatus.FAILED] else TrialStatus.FINISHED
    seconds_left = _estimate_seconds_left(trials, heartbeat) if heartbeat is not None and is_live else None
    return SweepState(manifest["name"], state, counts, seconds_left, trials)
