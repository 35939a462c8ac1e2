"""A sweep's terminal output: its plan, its progress and its results."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table

from experiments.results.factors import format_value
from experiments.results.terminal import print_sweep_tables
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.schedulers import Scheduler
from experiments.sweeping.spec import SearchConfig
from experiments.sweeping.trials import Trial
from experiments.tables import create_table, format_percent, print_table
from partwise.errors import InputError

NUM_OCCLUSION_LEVELS = 4
MAX_LOG_LINE_LENGTH = 80

logger = logging.getLogger("partwise")


def print_plan(scheduler: Scheduler) -> None:
    scheduler.planner.check_stored_inputs()
    rows = []
    for trial in scheduler.trials:
        action = "train" if trial.source_trial is None else f"test the model of {trial.source_trial.name}"
        rows.append((trial.name, action, scheduler.get_status(trial)))
    search = scheduler.planner.sweep.search
    title = f"{len(rows)} trials" if search is None else f"{search.trials} trials from {format_value(search.space)}"
    print_table(title, ["Trial", "Action", "Status"], rows, is_numeric=False)


class ProgressReporter:
    """A context manager that shows a live table in a terminal, and otherwise logs a line for each trial that ends."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._logged_statuses = scheduler.get_statuses()
        self._live = Live(console=Console(stderr=True), auto_refresh=False, transient=True)

    def __enter__(self) -> Self:
        self._live.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._live.stop()

    def update(self) -> None:
        if self._live.console.is_terminal:
            self._live.update(self._create_table(), refresh=True)
            return
        for name, status in self._scheduler.get_statuses().items():
            has_ended = status not in (TrialStatus.WAITING, TrialStatus.RUNNING)
            if has_ended and status != self._logged_statuses.get(name):
                self._logged_statuses[name] = status
                logger.info("%s: %s", name, status)

    def _create_table(self) -> Table:
        statuses = self._scheduler.get_statuses()
        rows = []
        for name, status in statuses.items():
            if status in (TrialStatus.RUNNING, TrialStatus.FAILED):
                last_line = self._scheduler.directory.read_log_tail(name).rpartition("\n")[2]
                rows.append((name, status if last_line else "queued", last_line[:MAX_LOG_LINE_LENGTH]))
        title = ", ".join(f"{count} {status}" for status, count in Counter(statuses.values()).items())
        return create_table(title, ["Trial", "Status", "Last log line"], rows, is_numeric=False)


def _format_searched_value(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else format_value(value)


def _print_search_results(scheduler: Scheduler, search: SearchConfig, trials: Sequence[Trial]) -> None:
    scores = {trial.name: scheduler.directory.read_metrics(trial.name)[search.metric] for trial in trials}
    rows = []
    for trial in sorted(trials, key=lambda trial: scores[trial.name], reverse=search.mode == "max"):
        factor_values = [_format_searched_value(trial.factors[key]) for key in search.space]
        rows.append([trial.name, *factor_values, format_percent(scores[trial.name])])
    print_table("Finished trials, best first", ["Trial", *search.space, f"{search.metric}, %"], rows)


def print_results(scheduler: Scheduler) -> None:
    """Print the table that compares the finished trials, if there are any."""
    trials = [
        trial
        for trial in scheduler.trials
        if scheduler.get_status(trial) == TrialStatus.FINISHED and not trial.is_shared
    ]
    if not trials:
        return
    search = scheduler.planner.sweep.search
    if search is None:
        print_sweep_tables(scheduler.directory.root)
    else:
        _print_search_results(scheduler, search, trials)


def report_failures(directory: SweepDirectory, failed_names: Sequence[str]) -> None:
    """Log the end of each failed trial's log, and raise `InputError` if there is one."""
    for name in failed_names:
        logger.error(
            "%s failed. The end of %s:\n%s\n", name, directory.get_log_path(name), directory.read_log_tail(name)
        )
    if failed_names:
        raise InputError(
            f"{len(failed_names)} of the trials failed; rerun the command to retry them. See {directory.dashboard_path}"
        )
