import itertools
import re
import shlex
from urllib.parse import urlencode

import numpy as np
import pytest

from experiments.results.defaults import resolve_view
from experiments.results.runs import list_factor_values, list_factors, load_run_set
from experiments.results.table import compute_table
from tests.experiments.dashboard.page_actions import (
    MARKUP_NAMES,
    export_table,
    read_table,
    select_option,
    toggle_values,
    write_random_replicates,
)
from tests.experiments.results.fake_runs import create_level_metrics, parse_csv, run_command, write_run, write_sweep

READ_TABLE_SCRIPT = """(fragment) => {
    history.replaceState(null, "", fragment);
    renderLocation();
    const { rowAxes, rows, columns, cells } = computeTable(task, layout);
    const describeCell = ({ row, column, estimate, difference, isBaseline, isBest }) => ({
        labels: [row, column, estimate.count, isBaseline, isBest, difference?.kind, difference?.count,
                 difference && isSignificant(difference)],
        numbers: [estimate.mean, estimate.halfWidth, difference?.mean, difference?.halfWidth],
    });
    return { rowAxes, rows, columns, cells: cells.map(describeCell) };
}"""
URL_FIELDS = {"metrics": "metric", "rows": "rows", "columns": "columns", "merge": "merge"}


def write_random_sweep(root, rng):
    """Write a sweep with gaps: missing trials, levels and replicates, a factor of one method, and other code."""
    trials = []
    for method, object_class, dropout, seed in itertools.product("ABC", ("bus", "car"), (0.5, 0.0), range(4)):
        factors = {"method": method, "data.object_class": object_class}
        if method != "C":
            factors["model.dropout"] = dropout
        scores = rng.random(rng.choice([2, 3], p=[0.1, 0.9]))
        metrics = create_level_metrics(*scores) | create_level_metrics(*rng.random(3), name="scale_error")
        result = {"source_hash": rng.choice(["a" * 16, "b" * 16], p=[0.95, 0.05]), "seconds": rng.random()}
        trials.append((factors, seed, metrics if rng.random() < 0.85 else None, result))
    write_sweep(root, trials)
    for index, (factors, _, metrics, _) in enumerate(trials):
        if metrics is not None and rng.random() < 0.93:
            write_random_replicates(root / "runs" / str(index), metrics, rng, factors["data.object_class"])
    return root


def create_random_options(runs, rng):
    def choose(values, max_count, min_count=0):
        return tuple(rng.permutation(values)[: rng.integers(min_count, max_count + 1)].tolist())

    factors = list_factors(runs)
    merge = choose(factors, 1) if rng.random() < 0.4 else ()
    factors = [factor for factor in factors if factor not in merge]
    axes = rng.permutation([*factors, "level"]).tolist()
    values = {factor: list_factor_values(runs, factor) for factor in list_factors(runs)}
    values |= {"level": ["L0", "L1", "L2"], "seed": ["0", "1", "2", "3"]}
    return {
        "metrics": choose(["test/mAP", "test/scale_error", "seconds"], 2, 1),
        "rows": choose(axes[:2], 2),
        "columns": choose(axes[2:], 2),
        "merge": merge,
        "mean_over": rng.choice(axes).item() if rng.random() < 0.5 else None,
        "baseline": {factor: choose(values[factor], 1, 1)[0] for factor in choose(factors, 2, int(rng.random() < 0.9))},
        "filters": {axis: choose(values[axis], 3, 1) for axis in choose(list(values), 2)},
    }


def format_fragment(options):
    fields = {field: options[key] for key, field in URL_FIELDS.items()}
    fields["meanOver"] = [options["mean_over"] or ""]
    fields["baseline"] = [f"{factor}={value}" for factor, value in options["baseline"].items()]
    fields["filter"] = [f"{axis}={value}" for axis, values in options["filters"].items() for value in values]
    return "#" + urlencode({field: values or [""] for field, values in fields.items()}, doseq=True)


def describe_cell(row, column, cell):
    mean, half_width, kind, num_seeds, _ = cell.difference or [None] * 5
    is_significant = cell.difference and cell.difference.is_significant
    labels = [list(row), list(column), cell.estimate.num_seeds, cell.is_baseline, cell.is_best]
    return {
        "labels": [*labels, kind, num_seeds, is_significant],
        "numbers": pytest.approx([cell.estimate.mean, cell.estimate.half_width, mean, half_width], abs=1e-9),
    }


@pytest.mark.parametrize("seed", range(2))
def test_table_equals_python_table_for_random_runs_and_views(open_dashboard, tmp_path, seed):
    rng = np.random.default_rng(seed)
    root = write_random_sweep(tmp_path / "sweep", rng)
    run_set = load_run_set([root])
    page = open_dashboard(root)
    interval_kinds = set()

    for _ in range(40):
        options = create_random_options(run_set.runs, rng)
        actual = page.evaluate(READ_TABLE_SCRIPT, format_fragment(options))

        table = compute_table(run_set, "detection", resolve_view(run_set, "detection", options))
        assert actual == {
            "rowAxes": list(table.row_axes),
            "rows": [list(row) for row in table.rows],
            "columns": [list(column) for column in table.columns],
            "cells": [describe_cell(row, column, cell) for (row, column), cell in table.cells.items()],
        }, options
        interval_kinds |= {cell.difference.kind for cell in table.cells.values() if cell.difference}
    assert interval_kinds >= {"bootstrap", "seeds", "images"}


@pytest.mark.parametrize(
    "preset",
    [
        {},
        {
            "rows": "data.object_class",
            "columns": ["level", "method"],
            "mean_over": "data.object_class",
            "filters": {"model.dropout": 0.5},
            "only_columns": [{"level": "L0"}, {"method": ["A", "B"]}],
        },
    ],
)
def test_shown_command_prints_the_exported_table(open_dashboard, tmp_path, capsys, preset):
    root = write_random_sweep(tmp_path / "it's a sweep", np.random.default_rng(0))
    manifest_path = root / "sweep.json"
    manifest_path.write_text(manifest_path.read_text().replace('"table": {}', f'"table": {preset}'.replace("'", '"')))
    page = open_dashboard(root)

    def assert_equal_tables():
        program, *arguments = shlex.split(page.inner_text("#table-command"))
        expected_rows = parse_csv(run_command(capsys, *arguments, "--format=csv"))
        actual_rows = parse_csv(export_table(page, "CSV"))
        assert program == "partwise"
        for key in ("mean", "difference", "difference_half_interval"):
            actual, expected = (sorted(float(row[key] or 0) for row in rows) for rows in (actual_rows, expected_rows))
            assert actual == pytest.approx(expected)

    assert_equal_tables()
    toggle_values(page, "model.dropout", "0.5")
    select_option(page, "Baseline", "method = B")
    assert_equal_tables()
    toggle_values(page, "Columns", "level")
    select_option(page, "Mean over", "None")
    toggle_values(page, "level", "L0", "L2")
    assert_equal_tables()


def test_each_class_has_its_own_baseline_which_filters_keep(open_dashboard, tmp_path):
    scores = {("DeepVoting", "bus"): 0.5, ("DeepVoting", "car"): 0.6, ("KVC", "bus"): 0.45, ("KVC", "car"): 0.56}
    trials = [({"method": method, "data.object_class": name}, 0, score) for (method, name), score in scores.items()]
    page = open_dashboard(write_sweep(tmp_path / "sweep", trials, {"rows": "method", "baseline": "DeepVoting"}))

    assert read_table(page, ".difference")["KVC · car"] == ["-4.0"]

    toggle_values(page, "method", "KVC")

    assert read_table(page, ".difference") == {"KVC · bus": ["-5.0"], "KVC · car": ["-4.0"]}
    assert "Baseline: method = DeepVoting (hidden by the filters)" in page.inner_text("#results .notes")


def test_mean_over_levels_leaves_out_run_that_lacks_a_level(open_dashboard, tmp_path):
    trials = [({"method": "A"}, 0, create_level_metrics(0.9, 0.5)), ({"method": "B"}, 0, create_level_metrics(0.8))]
    page = open_dashboard(write_sweep(tmp_path / "sweep", trials))

    toggle_values(page, "Columns", "level")

    assert read_table(page, ".mean") == {"A": ["70.0"]}
    assert "Left out, since they lack the metric or a level: 1." in page.inner_text("#results .notes")


def test_reruns_copies_and_other_data_or_code_share_no_mean(open_dashboard, tmp_path):
    for name, score, seed, result in [
        ("a", 0.1, 0, {}),
        ("copy", 0.1, 0, {}),
        ("other-code", 0.2, 1, {"source_hash": "b" * 16}),
        ("other-data", 0.3, 2, {"data_fingerprint": "1" * 64}),
        ("rerun", 0.4, 0, {}),
    ]:
        write_run(tmp_path / "runs" / name, score, seed, **{"source_hash": "a" * 16} | result)

    page = open_dashboard(tmp_path / "runs")

    assert sorted(read_table(page, ".mean").values()) == [["10.0"], ["20.0"], ["30.0"], ["40.0"]]
    assert re.search(r"Not counted.*: copy\.", page.inner_text("#results .notes"))


def test_search_shows_every_searched_setting(open_dashboard, tmp_path):
    trials = [({"model.lr": 0.1 / 3**index, "model.dropout": index / 4}, 0, 0.5) for index in range(2)]

    page = open_dashboard(write_sweep(tmp_path / "sweep", trials))

    assert list(read_table(page, ".mean")) == ["lr 0.033333 · dropout 0.25", "lr 0.1 · dropout 0.0"]


def test_detectors_and_categorizers_have_separate_tables(open_dashboard, tmp_path):
    trials = [({"method": "DeepVoting"}, 0, 0.5), ({"method": "Probe"}, 0, {"test/mAP": 0.9})]
    page = open_dashboard(write_sweep(tmp_path / "sweep", trials, {"rows": "method", "columns": "level"}))
    assert read_table(page, ".mean") == {"DeepVoting": ["50.0"]}
    assert "unoccluded" in page.inner_text("#table thead")
    assert "L0 to L3 are occlusion levels" in page.inner_text("#level-note")

    page.get_by_role("button", name="Categorization, 1 run").click()

    assert read_table(page, ".mean") == {"Probe": ["90.0"]}
    assert "L0" not in page.inner_text("#results")


def test_significance_has_an_arrow_and_seed_intervals_are_labeled(open_dashboard, tmp_path):
    gains = {"base": 0, "lucky": 0.002, "better": 0.3, "old": -0.2}
    trials = [
        ({"method": method}, seed, create_level_metrics(0.5 + gain + seed / 100))
        for (method, gain), seed in itertools.product(gains.items(), range(2))
    ]
    root = write_sweep(tmp_path / "sweep", trials)
    rng = np.random.default_rng(0)
    for index, (_, _, metrics) in enumerate(trials[:6]):
        write_random_replicates(root / "runs" / str(index), metrics, rng)

    page = open_dashboard(root)

    differences = read_table(page, ".difference")
    assert re.fullmatch(r"\+0\.2 ± [1-9]\d*\.\d", differences["lucky"][0])
    assert re.fullmatch(r"\+30\.0 ± [\d.]+ ↑", differences["better"][0])
    assert differences["old"] == ["-20.0 ± 0.0 ↓ †"]
    assert "test images and seeds (16 images); †, over seeds only" in page.inner_text("#results .notes")


def test_page_says_when_it_has_no_room_for_replicates(open_dashboard, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.dashboard.outcomes.MAX_REPLICATE_BYTES", 0)
    page = open_dashboard(write_random_sweep(tmp_path / "sweep", np.random.default_rng(0)))
    assert "no room" not in page.inner_text("#results .notes")

    select_option(page, "Metric", "test/scale_error")

    assert "no room for the bootstrap" in page.inner_text("#results .notes")
    assert "paired bootstrap" not in page.inner_text("#results .notes")


def test_exports_escape_names_and_mark_the_best(open_dashboard, tmp_path):
    trials = [({"method": name}, 0, index / 10) for index, name in enumerate(MARKUP_NAMES)]
    page = open_dashboard(write_sweep(tmp_path / "sweep", trials))

    row_labels = [row["method"] for row in parse_csv(export_table(page, "CSV"))]
    assert row_labels == [MARKUP_NAMES[0], f"'{MARKUP_NAMES[1]}", MARKUP_NAMES[2]]
    markdown = export_table(page, "Markdown")
    assert "| =1+1\\|a\\_b \\& 50% | 10.0 (+10.0) |" in markdown
    assert "| **20.0** (+20.0) |" in markdown
    assert re.search(r"(?<!\\)<", markdown) is None
    latex = export_table(page, "LaTeX")
    assert "{=1+1\\textbar{}a\\_b \\& 50\\%}" in latex
    assert "\\{\\textbackslash{}d\\}} & \\textbf{20.0}" in latex
    assert "\\toprule" in latex
    assert "n = 1 seed" in latex
