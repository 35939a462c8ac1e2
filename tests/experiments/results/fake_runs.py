"""Run and sweep directories with chosen scores, written without training."""

import csv
import io

import yaml

from experiments.cli import main
from experiments.results.runs import load_run_set
from experiments.results.table import compute_tables
from partwise.io.files import write_json, write_text

LEVELS = ("L0", "L1", "L2", "L3")


def create_level_metrics(*scores, name="mAP"):
    return {f"test/{level}/{name}": score for level, score in zip(LEVELS, scores, strict=False)}


def write_run(directory, metrics, seed=0, model="DeepVoting", settings=None, **result):
    """Write a finished run. `metrics` can be the mAP at L0, and `settings` has dotted keys."""
    config = {
        "seed_everything": seed,
        "model": {"class_path": f"lightning_modules.{model}", "init_args": {}},
        "data": {"class_path": "datamodules.PartData", "init_args": {"root": "/data/vehicles"}},
    }
    for key, value in (settings or {}).items():
        section, name = key.split(".")
        config[section]["init_args"][name] = value
    write_text(directory / "config.yaml", yaml.safe_dump(config, sort_keys=False))
    metrics = metrics if isinstance(metrics, dict) else create_level_metrics(metrics)
    default_result = {"format": 2, "metrics": metrics, "data_fingerprint": "0" * 64, "seconds": 5.0, "num_parts": 2}
    write_json(directory / "result.json", default_result | result)
    if "trained_run" not in result:
        (directory / "model").mkdir()


def write_sweep(root, trials, table=None):
    """Write a sweep of `trials`, which are `(factors, seed, metrics)` or `(factors, seed, metrics, result)`."""
    entries = []
    for index, (factors, seed, metrics, *result) in enumerate(trials):
        settings = {key: value for key, value in factors.items() if "." in key}
        if metrics is not None:
            write_run(root / "runs" / str(index), metrics, seed, settings=settings, **(result[0] if result else {}))
        entries.append({"name": str(index), "factors": factors, "shared": False})
    write_json(root / "sweep.json", {"format": 1, "name": "sweep", "table": table or {}, "trials": entries})
    return root


def load_table(root, **options):
    [table] = compute_tables(load_run_set([root]), options)
    return table


def get_means(table):
    """Return each cell's mean in percent, by the values of its row and its column."""
    return {row + column: round(100 * cell.estimate.mean, 6) for (row, column), cell in table.cells.items()}


def get_differences(table):
    cells = table.cells.items()
    return {row + column: round(100 * cell.difference.mean, 6) for (row, column), cell in cells if cell.difference}


def run_command(capsys, *arguments):
    assert main([*map(str, arguments)]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))
