"""One row for each run, with its settings and metrics as columns."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from experiments.results.collecting import RunRecord, collect_runs
from experiments.results.factors import CODE_VERSION_FACTOR, DATA_VERSION_FACTOR, format_value
from experiments.results.runs import REPEAT_FACTOR, Run, create_run_set, find_base_directory
from partwise.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

LEADING_COLUMNS = ("run", "status", "seed")
PROVENANCE_KEYS = (
    "synthetic",
    "data_fingerprint",
    "test_fingerprint",
    "source_hash",
    "commit",
    "dirty",
    "partwise_commit",
    "partwise_dirty",
)

Row = dict[str, Any]


def _to_scalar(value: Any) -> Any:
    """Return a list, a mapping or an infinity as text, so that any column can be grouped by and written as JSON."""
    is_scalar = math.isfinite(value) if isinstance(value, float) else isinstance(value, str | int | None)
    return value if is_scalar else format_value(value)


def _create_column_groups(record: RunRecord, run: Run | None, base_directory: Path) -> list[Row]:
    """Return the identity, factors, metrics, settings and provenance of a run. `run` is None unless it finished."""
    name = record.directory.relative_to(base_directory).as_posix()
    identity = dict(zip(LEADING_COLUMNS, (name, str(record.status), record.config.get("seed_everything")), strict=True))
    factors = {f"factor.{key}" if key in LEADING_COLUMNS else key: value for key, value in record.factors.items()}
    settings = {key: value for key, value in record.config.items() if not key.startswith("wandb.factors.")}
    provenance = {key: record.result[key] for key in PROVENANCE_KEYS if key in record.result}
    metrics = {}
    if run is not None:
        inferred_keys = (DATA_VERSION_FACTOR, CODE_VERSION_FACTOR, REPEAT_FACTOR)
        factors |= {key: run.factors[key] for key in inferred_keys if key in run.factors}
        metrics = run.metrics
        provenance["device"] = record.result.get("hardware", {}).get("device")
        provenance["duplicate_of"] = run.duplicate_of
    return [identity, factors, metrics, settings, provenance | {"directory": str(record.directory)}]


def collect_rows(roots: Sequence[Path]) -> list[Row]:
    """Return a row for each run under `roots` that has started. All rows have the same keys, with None for gaps."""
    collection = collect_runs(roots, with_curves=False)
    base_directory = find_base_directory(collection.records)
    runs_by_record = {id(run.record): run for run in create_run_set(collection).runs}
    run_groups = [
        _create_column_groups(record, runs_by_record.get(id(record)), base_directory)
        for record in collection.records
        if record.status != "missing"
    ]
    if not run_groups:
        raise InputError(f"no run has started in {', '.join(map(str, roots))}")
    empty_row = dict.fromkeys(key for groups in zip(*run_groups, strict=True) for group in groups for key in group)
    # A searched or swept value takes precedence over the parsed setting of the same name.
    return [
        empty_row | {key: _to_scalar(value) for group in reversed(groups) for key, value in group.items()}
        for groups in run_groups
    ]


def load_results(*directories: str | os.PathLike[str]) -> pd.DataFrame:
    """Return the rows of `partwise results`: one for each run under `directories`, with metrics as fractions."""
    import pandas as pd

    if not directories:
        raise InputError("load_results needs at least one run or sweep directory")
    return pd.DataFrame(collect_rows([Path(directory).expanduser() for directory in directories]))
