"""Collects the JSON object that the page's scripts read as `DATA`."""

import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.dashboard.finished_runs import describe_curves, describe_finished_runs
from experiments.progress import RunProgress, read_progress
from experiments.results.collecting import RecordCache, RunRecord, collect_runs
from experiments.results.factors import format_value
from experiments.results.runs import RunSet, create_run_set, find_base_directory
from experiments.settings import read_settings

ASSETS_DIRECTORY = Path(__file__).with_name("assets")
MAX_SWEEPS_IN_TITLE = 4


def _describe_progress(progress: RunProgress) -> dict[str, Any]:
    is_training = progress.step > 0 and progress.total_steps
    return {
        "phase": progress.phase,
        "fraction": progress.step / (progress.total_steps or 1) if is_training else progress.phase_fraction,
        "epoch": progress.epoch,
        "totalEpochs": progress.total_epochs,
        "step": progress.step,
        "totalSteps": progress.total_steps,
        "metrics": {key: value for key, value in progress.metrics.items() if math.isfinite(value)},
        "secondsLeft": progress.seconds_left,
        "device": progress.device,
        "host": progress.host,
    }


def _get_swept_factors(record: RunRecord) -> dict[str, str]:
    return {factor: format_value(value) for factor, value in record.factors.items()}


def _describe_unfinished_run(record: RunRecord, base_directory: Path) -> dict[str, Any]:
    description = {
        "name": record.directory.relative_to(base_directory).as_posix(),
        "status": "not started" if record.status == "missing" else record.status,
        "seed": format_value(record.config.get("seed_everything")),
        "factors": list(_get_swept_factors(record).items()),
        "log": record.log,
        **describe_curves(record),
    }
    progress = read_progress(record.directory)
    if record.status == "unfinished" and progress is not None and progress.is_running:
        description |= {"status": "running", "progress": _describe_progress(progress)}
    return description


def _list_color_values(records: Sequence[RunRecord], run_set: RunSet) -> list[tuple[str, list[str]]]:
    """Return the values of each factor in the order of the sweep, which does not change as its trials finish."""
    values_by_factor: dict[str, dict[str, None]] = defaultdict(dict)
    for factors in itertools.chain(map(_get_swept_factors, records), (run.factors for run in run_set.runs)):
        for factor, value in factors.items():
            values_by_factor[factor][value] = None
    return [(factor, list(values)) for factor, values in values_by_factor.items()]


def _compute_results_version(run_set: RunSet) -> str:
    """Return a hash that tells an open page whether its tables and images are current."""
    results = [(run.name, run.factors, run.record.result) for run in run_set.runs]
    return hashlib.sha256(ascii((results, run_set.preset)).encode()).hexdigest()


class PageDataCollector:
    """Reads the runs under `roots`. A later call of `collect` repeats only the work for what has changed."""

    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self._record_cache: RecordCache = {}
        self._results_state: object = None
        self._results: dict[str, Any] = {}

    def collect(self) -> dict[str, Any]:
        collection = collect_runs(self.roots, cache=self._record_cache)
        records, manifests = collection
        base_directory = find_base_directory(records)
        run_set = create_run_set(collection)
        results_state = (run_set.runs, run_set.preset, run_set.swept_factors)
        if results_state != self._results_state:
            self._results = describe_finished_runs(run_set) | {"resultsVersion": _compute_results_version(run_set)}
            self._results_state = results_state

        sweep_names = [manifest["name"] for manifest in manifests]
        title = ", ".join(sweep_names[:MAX_SWEEPS_IN_TITLE]) or base_directory.name or "Runs"
        if len(sweep_names) > MAX_SWEEPS_IN_TITLE:
            title += f" and {len(sweep_names) - MAX_SWEEPS_IN_TITLE} more"
        unfinished_records = [record for record in records if record.status != "finished"]
        return {
            "title": title,
            "directories": [str(root.resolve()) for root in self.roots],
            "baseDirectory": base_directory.as_posix(),
            "notes": run_set.notes,
            "colorValues": _list_color_values(records, run_set),
            "unfinishedRuns": [_describe_unfinished_run(record, base_directory) for record in unfinished_records],
            "publishedTables": read_settings(ASSETS_DIRECTORY / "papers.yaml")["tables"],
            **self._results,
        }
