"""`partwise status`. It does not import torch."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from experiments.sweep_directory import MANIFEST_NAME, SweepDirectory, TrialStatus
from experiments.sweeping.states import SweepState, TrialState, read_sweep_state
from partwise.errors import InputError

HEADINGS = ("Trial", "State", "Device", "Epoch", "Latest metric", "Time left")
# The end of a long list is what stays on the screen.
STATE_ORDER = ("finished", "pruned", "waiting", "skipped", "interrupted", "failed", "running")


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def _format_epoch(trial: TrialState) -> str:
    if trial.total_epochs is not None:
        return f"{trial.epoch}/{trial.total_epochs}"
    if trial.total_steps is not None:
        return f"step {trial.step}/{trial.total_steps}"
    return str(trial.epoch or "")


def _format_row(trial: TrialState) -> list[str]:
    return [
        trial.name,
        trial.state if trial.phase is None else f"{trial.state}: {trial.phase}",
        "" if trial.device is None else f"{trial.device} on {trial.host}",
        _format_epoch(trial),
        "" if trial.value is None else f"{trial.metric} {trial.value:.4g}",
        "" if trial.seconds_left is None else format_duration(trial.seconds_left),
    ]


def _format_columns(rows: Sequence[Sequence[str]]) -> str:
    """Align `rows` as plain text. A Rich table of 1,000 rows would take seconds."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows]
    return "\n".join(line.rstrip() for line in lines)


def _format_total(sweep: SweepState) -> str:
    counts = ", ".join(f"{count} {state}" for state, count in sweep.counts.items() if count)
    total = f"{sweep.name}: {sweep.state} ({counts or 'no trials yet'})"
    if sweep.seconds_left is not None:
        return f"{total}; about {format_duration(sweep.seconds_left)} left"
    if sweep.state in (TrialStatus.INTERRUPTED, TrialStatus.FAILED):
        return f"{total}; rerun its command to resume"
    return total


def _convert_to_json(sweep: SweepState) -> str:
    trials = []
    for trial in sweep.trials:
        is_finite = trial.value is not None and math.isfinite(trial.value)
        trials.append(vars(trial) | {"value": trial.value if is_finite else None})
    return json.dumps(vars(sweep) | {"trials": trials})


def print_status(path: Path, as_json: bool) -> None:
    """Print the state of each trial of the sweep directory `path`, and the sweep's total."""
    directory = SweepDirectory(path)
    if not directory.manifest_path.exists():
        raise InputError(f"{path}: has no {MANIFEST_NAME}; pass the --out of a `partwise sweep` that has started")
    sweep = read_sweep_state(directory)
    if as_json:
        print(_convert_to_json(sweep))
        return
    trials = sorted(sweep.trials, key=lambda trial: STATE_ORDER.index(trial.state))
    print(_format_columns([HEADINGS, *map(_format_row, trials)]))
    print(f"\n{_format_total(sweep)}")
