import itertools
import json
import shutil
import subprocess
import sys

import pytest

import experiments
from experiments import catalog
from experiments.cli import main
from experiments.results.collecting import collect_runs
from experiments.results.terminal import print_sweep_tables
from experiments.settings import read_settings
from tests.experiments.results.fake_runs import create_level_metrics, parse_csv, run_command, write_run, write_sweep

MARKUP_NAMES = ["=1+1|a_b & 50%", "[x] *y* <b>\\input{z}</b>", '@größe ą 车 ↑\n#$^~--"', "-2+3"]
METHODS = ("KVC", "DVC", "VT", "FR", "DV", "DV+")


@pytest.fixture(scope="module")
def paper_sweep(tmp_path_factory):
    trials = []
    for (class_index, object_class), (method_index, method), seed in itertools.product(
        enumerate(("bus", "car")), enumerate(METHODS), (0, 1)
    ):
        score = 0.4 + method_index / 20 + class_index / 10 + seed * (1 + method_index) / 500
        scores = [score - level / 10 for level in range(4)]
        metrics = create_level_metrics(*scores)
        if method == "FR":
            metrics |= create_level_metrics(*scores, name="proposal_recall")
            metrics |= create_level_metrics(*scores, name="mAP_true_proposals")
        costs = {"num_parameters": 1_000_000 * (8 + method_index), "inference_ms": 20.0 + class_index}
        trials.append(({"data.object_class": object_class, "method": method}, seed, metrics, costs))
    table = read_settings(catalog.find_sweep("deepvoting-table-1"))["table"]
    return write_sweep(tmp_path_factory.mktemp("paper"), trials, table)


@pytest.fixture(scope="module")
def markup_sweep(tmp_path_factory):
    trials = [
        ({"method": name, "=size": size}, seed, 0.9 - index / 10 + seed / 100)
        for (index, name), size, seed in itertools.product(enumerate(MARKUP_NAMES), ("a_b", "{c"), (0, 1))
    ]
    return write_sweep(tmp_path_factory.mktemp("markup"), trials, {"columns": ["=size", "level"]})


def parse_markdown(text):
    lines = [line for line in text.splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip() for cell in line[2:-2].split(" | ")] for line in lines]
    return header, rows


def test_table_has_the_layout_of_deepvoting_table_1(paper_sweep, capsys):
    header, rows = parse_markdown(run_command(capsys, "table", paper_sweep))

    occluded_columns = [f"L{level} {method}" for level in (1, 2, 3) for method in METHODS[2:]]
    assert header == ["object_class", *(f"L0 {method}" for method in METHODS), *occluded_columns]
    assert [row[0] for row in rows] == ["bus", "car", "mean", "Parameters, M", "Inference, ms"]
    assert [row[6] for row in rows] == ["**65.6** ↑", "**75.6** ↑", "**70.6** ↑", "13.00", "20.5"]


def test_table_preset_has_the_layout_of_deepvoting_table_2(paper_sweep, capsys):
    cells = parse_csv(run_command(capsys, "table", paper_sweep, "--preset=deepvoting-table-2", "--format=csv"))

    assert [
        (cell["metric"], cell["method"], cell["level"]) for cell in cells if cell["data.object_class"] == "mean"
    ] == [
        *(("test/proposal_recall, %", "FR", f"L{level}") for level in range(4)),
        *(("test/mAP_true_proposals, %", "FR", f"L{level}") for level in (1, 2, 3)),
        *(("test/mAP, %", "DV+", f"L{level}") for level in (1, 2, 3)),
    ]


def test_table_options_override_the_preset(paper_sweep, capsys):
    options = "--rows method --metric L2/mAP --filter method=KVC,DV --filter object_class=car --baseline DV"
    output = run_command(capsys, "table", paper_sweep, *options.split(), "--detail=difference")

    header, rows = parse_markdown(output)
    assert header == ["method", "object_class", "L2", "Parameters, M", "Inference, ms"]
    assert rows[0] == ["KVC", "car", "30.1 ± 1.3 ↓ (-20.4 ± 5.1)", "8.00", "21.0"]
    assert "Filters: level = L2; method = KVC, DV; object_class = car." in output


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--rows=metod", "Did you mean 'method'?"),
        ("--metric=test/map", "Did you mean 'test/mAP'?"),
        ("--filter=method=XY", "--filter method must be one of KVC, DVC"),
        ("--filter=method", "FACTOR=VALUE"),
        ("--baseline=method=DV,VT", "one value"),
        ("--extra=size", "--extra must be one of num_parts"),
    ],
)
def test_table_rejects_an_unknown_name(paper_sweep, capsys, option, message):
    assert main(["table", str(paper_sweep), option]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="requires pdflatex")
def test_table_latex_compiles_and_prints_names_literally(paper_sweep, markup_sweep, tmp_path, capsys):
    tables = [run_command(capsys, "table", root, "--format=latex") for root in (paper_sweep, markup_sweep)]
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text("\n".join([preamble, *tables, r"\end{document}"]), encoding="utf-8")

    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, check=True)

    text = subprocess.run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert r"[x] *y* <b>\input{z}</b>" in text
    assert "U+8F66" in text
    assert all(phrase in tables[0] for phrase in (r"\toprule", r"\textbf{65.6}", "n = 2", "method = FR", "Filters"))


def test_table_markdown_keeps_names_in_their_cells(markup_sweep, capsys):
    _, rows = parse_markdown(run_command(capsys, "table", markup_sweep))

    assert [len(row) for row in rows] == [3] * len(MARKUP_NAMES)
    assert rows[1][0] == r"\[x\] \*y\* \<b\>\\input{z}\</b\>"


@pytest.mark.parametrize("arguments", [["results"], ["table", "--format=csv"]])
def test_csv_has_no_formula(markup_sweep, capsys, arguments):
    rows = parse_csv(run_command(capsys, *arguments, markup_sweep))

    expected_names = [name if name.startswith("[") else f"'{name}" for name in MARKUP_NAMES]
    assert list(dict.fromkeys(row["method"] for row in rows)) == expected_names
    assert "'=size" in rows[0]


@pytest.mark.parametrize("name", ["results a.csv", "results a.json", "table a.md", "table a.tex", "table a.csv"])
def test_out_replaces_only_an_earlier_output(paper_sweep, tmp_path, capsys, name):
    command, file_name = name.split()
    arguments = [command, str(paper_sweep), f"--out={tmp_path / file_name}"]

    assert [main(arguments), main(arguments)] == [0, 0]
    (tmp_path / file_name).write_text("my notes")
    assert main(arguments) == 1
    assert (tmp_path / file_name).read_text() == "my notes"


def test_results_and_load_results_give_the_same_rows(tmp_path, capsys):
    write_run(tmp_path / "runs" / "a", 0.25, seed=3, settings={"data.levels": [0, 1]}, commit="abc")
    write_run(tmp_path / "runs" / "b", {"test/accuracy": 0.5}, settings={"model.budget": 10})
    write_run(tmp_path / "runs" / "c", 0.25)
    (tmp_path / "runs" / "c" / "result.json").write_text("{")

    run_command(capsys, "results", tmp_path / "runs", "--out", tmp_path / "results.json")
    rows = json.loads((tmp_path / "results.json").read_text())
    frame = experiments.load_results(str(tmp_path / "runs"))

    expected_row = {"run": "a", "seed": 3, "test/L0/mAP": 0.25, "data.levels": "[0, 1]", "model.budget": None}
    assert rows[0].items() >= (expected_row | {"commit": "abc"}).items()
    assert [row["status"] for row in rows] == ["finished", "finished", "unreadable"]
    assert frame.astype(object).where(frame.notna(), None).to_dict("records") == rows


@pytest.mark.parametrize(
    ("text", "expected_values"),
    [
        ("step,train/loss\n0,0.9\n1,nan\n2,inf\n3,0.5\n", [0.9, 0.5]),
        ("step,train/loss\n0,0.9\n1", [0.9]),
        ("step,train/loss\n0,abc\n", None),
        ("", None),
    ],
)
def test_collect_runs_loses_only_the_curves_of_a_damaged_metrics_file(tmp_path, text, expected_values):
    write_run(tmp_path, 0.5)
    (tmp_path / "metrics.csv").write_text(text)

    [record] = collect_runs([tmp_path]).records

    assert record.status == "finished"
    assert [curve.values for curve in record.curves.values()] == ([expected_values] if expected_values else [])
    assert bool(record.curve_error) == (expected_values is None)


def test_collect_runs_rereads_a_changed_run_despite_the_cache(tmp_path):
    write_run(tmp_path, 0.5)
    cache = {}
    collect_runs([tmp_path], cache=cache)
    (tmp_path / "metrics.csv").write_text("step,train/loss\n0,0.9\n")

    assert collect_runs([tmp_path], cache=cache).records[0].curves["train/loss"].values == [0.9]


def test_table_and_results_import_neither_torch_nor_pandas(paper_sweep):
    code = (
        "import sys; from experiments.cli import main; "
        "assert main(['table', sys.argv[1]]) == main(['results', sys.argv[1]]) == 0; "
        "assert not {'torch', 'pandas'} & set(sys.modules)"
    )

    subprocess.run([sys.executable, "-c", code, paper_sweep], check=True, capture_output=True)


def test_table_mean_over_none_removes_the_mean_of_the_preset(paper_sweep, capsys):
    _, rows = parse_markdown(run_command(capsys, "table", paper_sweep, "--mean-over=none", "--extra"))

    assert [row[0] for row in rows] == ["bus", "car"]


def test_print_sweep_tables_splits_a_wide_table_between_columns(paper_sweep, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    print_sweep_tables(paper_sweep)

    lines = capsys.readouterr().out.splitlines()
    mean_values = [word for line in lines if line.startswith("  mean") for word in line.split() if "." in word]
    assert len(mean_values) == 18
    assert mean_values[5] == "70.6"
