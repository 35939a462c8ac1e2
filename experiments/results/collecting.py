"""Finds run and sweep directories, and reads them into plain values."""

import csv
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from experiments.settings import flatten_settings, read_settings
from experiments.sweep_directory import MANIFEST_NAME, SweepDirectory
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import is_ignored_file, read_json

MAX_RESULT_FORMAT = 2  # training.run_directory.RUN_FORMAT, whose import would load torch
MAX_CURVE_POINTS = 60
RUN_SUBDIRECTORIES = {"checkpoints", "comparisons", "examples", "figures", "model", "wandb"}
RUN_FILE_NAMES = ("config.yaml", "result.json", "metrics.csv")


class Curve(NamedTuple):
    steps: list[int]
    values: list[float]


@dataclass
class RunRecord:
    """A run, or a trial of a sweep that has no run directory yet.

    Attributes:
        directory: The run directory, which need not exist.
        status: `finished`, `unfinished`, `failed`, `pruned`, `missing` or `unreadable`.
        config: Its settings by dotted key.
        factors: Its value of each factor of its sweep.
        result: The contents of result.json.
        curves: The training curves by metric key.
        curve_error: Why its metrics.csv is unreadable, or an empty string.
        log: The end of its log, or the reason why it is unreadable.
    """

    directory: Path
    status: str = "missing"
    config: dict[str, Any] = field(default_factory=dict)
    factors: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)
    curve_error: str = ""
    log: str = ""


class RunCollection(NamedTuple):
    records: list[RunRecord]
    sweep_manifests: list[dict[str, Any]]


RecordCache = dict[Path, tuple[object, RunRecord]]  # By run directory, the state of its files and its record


def _find_directories(root: Path) -> Iterator[tuple[Path, bool]]:
    """Yield `(resolved_path, is_sweep)` for each run or sweep directory under `root`, following symbolic links."""
    if not root.is_dir():
        raise InputError(f"{root}: no such directory")
    visited_paths = set()
    for directory, subdirectory_names, file_names in os.walk(root, followlinks=True):
        path = Path(directory).resolve()
        if path in visited_paths:
            subdirectory_names.clear()
            continue
        visited_paths.add(path)

        is_run = "config.yaml" in file_names and ("data.json" in file_names or "result.json" in file_names)
        skipped_names = RUN_SUBDIRECTORIES if is_run else set()
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if name not in skipped_names and not is_ignored_file(name)
        )
        if is_run or MANIFEST_NAME in file_names:
            yield path, not is_run


def _subsample_points(points: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """Return at most `MAX_CURVE_POINTS` evenly spaced points, including the last one."""
    stride = max(1, math.ceil(len(points) / MAX_CURVE_POINTS))
    first_index = (len(points) - 1) % stride
    return points[first_index::stride]


def read_curves(path: Path) -> dict[str, Curve]:
    """Read the finite points of the training and validation curves of a metrics.csv, except for per-class APs.

    Curves of equal length are subsampled at the same steps, so that they can be averaged over seeds.
    """
    if not path.exists():
        return {}
    curves = {}
    with wrap_read_errors(path, "metrics file"), path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
        step_index = header.index("step")
        complete_rows = [row for row in rows if len(row) == len(header)]  # A writer may be in the middle of a row.
        for column_index, key in enumerate(header):
            if not key.startswith(("train/", "val/")) or "/AP/" in key:
                continue
            points = [(row[step_index], float(row[column_index])) for row in complete_rows if row[column_index]]
            points = _subsample_points([point for point in points if math.isfinite(point[1])])
            if points:
                curves[key] = Curve([int(step) for step, _ in points], [float(f"{value:.4g}") for _, value in points])
    return curves


def _read_result(path: Path) -> dict[str, Any]:
    """Read a result.json, dropping the metrics that are not finite."""
    with wrap_read_errors(path, "result"):
        result = read_json(path)
        if result["format"] > MAX_RESULT_FORMAT:
            raise ValueError(f"it has format {result['format']}; upgrade Partwise")
        result["metrics"] = {key: float(value) for key, value in result["metrics"].items() if math.isfinite(value)}
    return result


def _read_run(directory: Path, with_curves: bool) -> RunRecord:
    record = RunRecord(directory, "unfinished")
    result_path = directory / "result.json"
    try:
        record.config = flatten_settings(read_settings(directory / "config.yaml"))
        if result_path.exists():
            record.result = _read_result(result_path)
            record.status = "finished"
    except InputError as error:
        return RunRecord(directory, "unreadable", log=str(error))
    if with_curves:
        try:
            record.curves = read_curves(directory / "metrics.csv")
        except InputError as error:
            record.curve_error = str(error)
    return record


def _get_file_state(path: Path) -> tuple[int, int] | None:
    try:
        file_status = path.stat()
    except FileNotFoundError:
        return None
    return file_status.st_mtime_ns, file_status.st_size


def _read_run_with_cache(directory: Path, with_curves: bool, cache: RecordCache | None) -> RunRecord:
    if cache is None:
        return _read_run(directory, with_curves)
    state = (with_curves, [_get_file_state(directory / name) for name in RUN_FILE_NAMES])
    if directory not in cache or cache[directory][0] != state:
        cache[directory] = (state, _read_run(directory, with_curves))
    return replace(cache[directory][1])  # `collect_runs` sets the fields that come from the sweep.


def collect_runs(roots: Sequence[Path], with_curves: bool = True, cache: RecordCache | None = None) -> RunCollection:
    """Read all runs under `roots`. The trials of sweeps come first, in the order of their manifests.

    Args:
        roots: Runs, sweeps, or directories that contain them.
        with_curves: Whether to read each metrics.csv.
        cache: A dictionary that the caller keeps between calls, so that unchanged runs are read once.
    """
    directories = dict(entry for root in roots for entry in _find_directories(root))
    sweeps = [SweepDirectory(path) for path, is_sweep in directories.items() if is_sweep]
    remaining_records = {
        path: _read_run_with_cache(path, with_curves, cache) for path, is_sweep in directories.items() if not is_sweep
    }

    records = []
    manifests = [sweep.read_manifest() for sweep in sweeps]
    for sweep, manifest in zip(sweeps, manifests, strict=True):
        for trial in manifest["trials"]:
            run_path = sweep.get_run_path(trial["name"]).resolve()
            record = remaining_records.pop(run_path, RunRecord(run_path))
            record.factors = trial["factors"]
            if record.status in ("unfinished", "missing"):
                record.status = sweep.read_final_status(trial["name"]) or record.status
                record.log = sweep.read_log_tail(trial["name"])
            # A shared trial is not compared with the others, so it is listed only if it has no result.
            if not trial["shared"] or record.status != "finished":
                records.append(record)
    records.extend(remaining_records.values())
    if not records:
        raise InputError(f"found no run in {', '.join(str(root) for root in roots)}")
    return RunCollection(records, manifests)
