"""`partwise results` and `partwise table`."""

import logging
import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments import catalog
from experiments.results.captions import describe_table
from experiments.results.formats import MARKDOWN_SIGNATURE, format_csv, format_tables
from experiments.results.rows import collect_rows
from experiments.results.runs import RunSet, load_run_set
from experiments.results.table import Table, compute_tables
from experiments.results.view import UNNAMED_FACTOR, parse_table_config
from experiments.settings import read_settings
from partwise.errors import check_argument
from partwise.io.files import format_json, write_text
from partwise.io.outputs import check_replaceable

FORMATS_BY_SUFFIX = {".md": "markdown", ".tex": "latex", ".csv": "csv"}
SIGNATURES = {
    "results": re.compile(rb'\Arun,status,seed,|\A\[\n \{\n  "run": .*\n  "status": '),
    "table": re.compile(rb"\A(%|<!--) Written by partwise table|\A.*,difference_half_interval,difference_interval,"),
}

logger = logging.getLogger("partwise")


def _write_output(text: str, output_path: Path | None, command: str) -> None:
    """Print `text`, or write it to `output_path`, which may hold an earlier output of `command`."""
    if output_path is None:
        print(text, end="")
        return

    def is_own_output(path: Path) -> bool:
        with path.open("rb") as file:
            return SIGNATURES[command].search(file.read(2**16)) is not None

    check_replaceable(output_path, command, is_own_output)
    write_text(output_path, text)
    print(f"Wrote {output_path}")


def write_results(directories: Sequence[Path], output_path: Path | None) -> None:
    """Write one row for each run as CSV or JSON, or print the CSV if `output_path` is None."""
    suffix = ".csv" if output_path is None else output_path.suffix.lower()
    check_argument(suffix in (".csv", ".json"), "--out", str(output_path), "a .csv or .json file")
    rows = collect_rows(directories)
    _write_output(format_json(rows) if suffix == ".json" else format_csv(rows, rows[0]), output_path, "results")


def _parse_filters(texts: Sequence[str]) -> dict[str, list[str]]:
    filters: dict[str, list[str]] = {}
    for text in texts:
        name, separator, values = text.partition("=")
        check_argument(bool(separator), "--filter", text, "FACTOR=VALUE or FACTOR=VALUE,VALUE")
        filters.setdefault(name.strip(), []).append(values)
    return filters


def _parse_baseline(texts: Sequence[str], run_set: RunSet) -> dict[str, str]:
    factor_values = {value for run in run_set.runs for value in run.factors.values()}
    baseline: dict[str, str] = {}
    for text in texts:
        name, separator, value = text.partition("=")
        has_name = separator and text not in factor_values
        baseline |= {name.strip(): value} if has_name else {UNNAMED_FACTOR: text}
    return baseline


def load_tables(arguments: Namespace) -> list[Table]:
    """Return the tables of `arguments.directories` in the view that the other `arguments` select."""
    run_set = load_run_set(arguments.directories)
    if arguments.preset is not None:
        sweep = read_settings(catalog.find_sweep(arguments.preset), "sweep")
        check_argument("table" in sweep, "--preset", arguments.preset, "a sweep, or a YAML file with the key table")
        run_set.preset = parse_table_config(sweep["table"])

    keys = ("metrics", "rows", "columns", "mean_over", "merge", "extras", "detail")
    options: dict[str, Any] = {
        key: getattr(arguments, key) for key in keys if getattr(arguments, key, None) is not None
    }
    if arguments.filters:
        options["filters"] = _parse_filters(arguments.filters)
    if arguments.baselines or getattr(arguments, "no_baseline", False):
        options["baseline"] = _parse_baseline(arguments.baselines or (), run_set)
    return compute_tables(run_set, options)


def write_tables(tables: Sequence[Table], format_name: str | None, output_path: Path | None) -> None:
    """Print or write `tables`. The default format follows the suffix of `output_path`, and is otherwise Markdown."""
    suffix = "" if output_path is None else output_path.suffix.lower()
    format_name = format_name or FORMATS_BY_SUFFIX.get(suffix, "markdown")
    text = format_tables(tables, format_name)
    if format_name == "markdown" and output_path is not None:
        text = f"{MARKDOWN_SIGNATURE}\n\n{text}"
    _write_output(text, output_path, "table")
    if format_name == "csv":  # It has no caption.
        for table in tables:
            logger.info("%s", " ".join(describe_table(table)))
