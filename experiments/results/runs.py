"""Finished runs, with everything about them that does not depend on a table's layout."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from experiments.results.bootstrap import Replicates, read_replicates
from experiments.results.collecting import RunCollection, RunRecord, collect_runs
from experiments.results.factors import Factors, RunIdentity, format_value, identify_runs
from experiments.results.metrics import COST_LABELS, get_task
from experiments.results.view import TableView, parse_table_config
from partwise.errors import InputError

REPEAT_FACTOR = "repeat"
MISSING_VALUE = "\N{EN DASH}"
MAX_LISTED_NAMES = 3


@dataclass
class Run:
    """A finished run.

    Attributes:
        name: Its path below the common parent of all runs.
        seed: Its `seed_everything`.
        factors: What distinguishes it from runs with other settings, data or code, and from reruns.
        metrics: Its scores by key, and its costs.
        task: `detection` or `categorization`.
        dataset: Equal for runs whose test scores can be compared.
        record: The contents of its directory.
        duplicate_of: The name of an earlier run with equal factors, seed and test scores.
    """

    name: str
    seed: str
    factors: Factors
    metrics: dict[str, float]
    task: str
    dataset: str
    record: RunRecord
    duplicate_of: str | None = None

    @property
    def directory(self) -> Path:
        return self.record.directory

    @property
    def source_hash(self) -> str | None:
        return self.record.result.get("source_hash")

    @property
    def is_synthetic(self) -> bool:
        return bool(self.record.result.get("synthetic"))

    @cached_property
    def replicates(self) -> dict[str, Replicates]:
        """The bootstrap replicates by metric key. Without a readable file, intervals are labeled as over seeds."""
        try:
            return read_replicates(self.directory)
        except InputError:
            return {}


@dataclass
class RunSet:
    """The finished runs under some directories.

    Attributes:
        runs: Including duplicates.
        swept_factors: The factors that a sweep file names.
        preset: The `table` of the first sweep.
        notes: Sentences about the runs that no table includes.
    """

    runs: list[Run]
    swept_factors: list[str]
    preset: TableView
    notes: list[str]

    @property
    def tasks(self) -> list[str]:
        return list(dict.fromkeys(run.task for run in self.runs))

    def get_task_runs(self, task: str) -> list[Run]:
        """Return the runs of `task`, without duplicates."""
        return [run for run in self.runs if run.task == task and run.duplicate_of is None]


def list_factors(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(factor for run in runs for factor in run.factors))


def parse_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def list_factor_values(runs: Iterable[Run], factor: str) -> list[str]:
    """Return the distinct values of `factor`: ascending if all are numbers, and otherwise in the order of `runs`."""
    values = list(dict.fromkeys(run.factors.get(factor, MISSING_VALUE) for run in runs))
    if any(parse_number(value) is None for value in values if value != MISSING_VALUE):
        return values
    return sorted(values, key=lambda value: float("-inf" if value == MISSING_VALUE else value))


def format_names(names: Sequence[str]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names`, and count the others."""
    listed_names = "; ".join(names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names


def _create_run(record: RunRecord, identity: RunIdentity, base_directory: Path) -> Run:
    costs = {key: record.result[key] for key in COST_LABELS if isinstance(record.result.get(key), int | float)}
    return Run(
        name=record.directory.relative_to(base_directory).as_posix(),
        seed=format_value(record.config.get("seed_everything")),
        factors=identity.factors,
        metrics=record.result["metrics"] | costs,
        task=get_task(record.result["metrics"]),
        dataset=identity.dataset,
        record=record,
    )


def _get_test_scores(run: Run) -> dict[str, float]:
    return {key: value for key, value in run.metrics.items() if key.startswith("test/")}


def _mark_reruns(runs: Sequence[Run]) -> None:
    """Among runs with equal factors and seed, mark those with equal scores as duplicates, and number the others."""
    distinct_runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    repeat_numbers = []
    for run in runs:
        earlier_runs = distinct_runs[repr(run.factors), run.seed]
        earlier_scores = [_get_test_scores(earlier_run) for earlier_run in earlier_runs]
        if earlier_scores and _get_test_scores(run) in earlier_scores:
            repeat_index = earlier_scores.index(_get_test_scores(run))
            run.duplicate_of = earlier_runs[repeat_index].name
        else:
            repeat_index = len(earlier_runs)
            earlier_runs.append(run)
        repeat_numbers.append(repeat_index + 1)
    if max(repeat_numbers, default=1) > 1:
        for run, repeat_number in zip(runs, repeat_numbers, strict=True):
            run.factors[REPEAT_FACTOR] = str(repeat_number)


def _describe_excluded_runs(records: Sequence[RunRecord], runs: Sequence[Run]) -> list[str]:
    notes = []
    duplicate_names = [run.name for run in runs if run.duplicate_of is not None]
    if duplicate_names:
        notes.append(
            f"Not counted, since another run has equal settings, seed and scores: {format_names(duplicate_names)}."
        )
    status_counts = Counter(record.status for record in records if record.status != "finished")
    if status_counts:
        counts = ", ".join(f"{count:,} {status}" for status, count in status_counts.items())
        notes.append(f"Runs without a result: {counts}.")
    read_errors = [record.log for record in records if record.status == "unreadable"]
    if read_errors:
        notes.append(f"Unreadable: {format_names(read_errors)}.")
    return notes


def find_base_directory(records: Sequence[RunRecord]) -> Path:
    """Return the directory that the names of runs are relative to."""
    return Path(os.path.commonpath([record.directory.parent for record in records]))


def create_run_set(collection: RunCollection) -> RunSet:
    records, manifests = collection
    base_directory = find_base_directory(records)
    finished_records = [record for record in records if record.status == "finished"]
    runs = [
        _create_run(record, identity, base_directory)
        for record, identity in zip(finished_records, identify_runs(finished_records), strict=True)
    ]
    _mark_reruns(runs)
    return RunSet(
        runs=runs,
        swept_factors=list(dict.fromkeys(factor for record in records for factor in record.factors)),
        preset=parse_table_config(manifests[0]["table"] if manifests else {}),
        notes=_describe_excluded_runs(records, runs),
    )


def load_run_set(roots: Sequence[Path]) -> RunSet:
    """Read the finished runs under `roots`, without their curves. Raise `InputError` if there is none."""
    run_set = create_run_set(collect_runs(roots, with_curves=False))
    if not run_set.runs:
        raise InputError(f"found no finished run in {', '.join(map(str, roots))}. {' '.join(run_set.notes)}")
    return run_set
