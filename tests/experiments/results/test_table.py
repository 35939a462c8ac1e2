import itertools
import shutil

import numpy as np
import pytest
import scipy.stats

from experiments.results.bootstrap import Replicates, write_replicates
from experiments.results.captions import describe_table, format_title
from experiments.results.runs import MISSING_VALUE, load_run_set
from experiments.results.table import MEAN_VALUE, compute_tables
from experiments.results.view import check_table_config
from partwise.errors import InputError
from tests.experiments.results.fake_runs import (
    create_level_metrics,
    get_differences,
    get_means,
    load_table,
    write_run,
    write_sweep,
)

CLASS_SCORES = {("bus", "DV"): 0.30, ("bus", "KVC"): 0.20, ("car", "DV"): 0.40, ("car", "KVC"): 0.36}


def get_notes(table):
    return " ".join(describe_table(table))


@pytest.fixture
def class_sweep(tmp_path):
    trials = [
        ({"data.object_class": object_class, "method": method}, seed, score + seed / 100)
        for (object_class, method), score in CLASS_SCORES.items()
        for seed in (0, 1)
    ]
    return write_sweep(tmp_path, trials, {"rows": "method", "columns": "level", "baseline": "DV"})


def test_table_matches_scipy_intervals(tmp_path):
    scores = np.random.default_rng(0).uniform(size=(2, 4))
    trials = [({"model.dropout": index}, seed, scores[index, seed].item()) for index, seed in np.ndindex(scores.shape)]

    cell = load_table(write_sweep(tmp_path, trials)).cells[("1",), ("L0",)]

    for actual, test in [
        (cell.estimate, scipy.stats.ttest_1samp(scores[1], 0)),
        (cell.difference, scipy.stats.ttest_rel(scores[1], scores[0])),
    ]:
        bounds = (actual.mean - actual.half_width, actual.mean + actual.half_width)
        assert bounds == pytest.approx(tuple(test.confidence_interval()))


def test_table_compares_each_class_with_its_own_baseline(class_sweep):
    table = load_table(class_sweep)

    assert get_differences(table) == {("KVC", "bus", "L0"): -10, ("KVC", "car", "L0"): -4}
    assert {row for (row, _), cell in table.cells.items() if cell.is_best} == {("DV", "bus"), ("DV", "car")}


@pytest.mark.parametrize("key", ["data.object_class", "data.root", "data.occluders", "data.seed"])
def test_table_never_compares_separate_runs_on_different_data(tmp_path, key):
    write_run(tmp_path / "a", 0.3, model="DeepVoting", settings={key: "first"})
    write_run(tmp_path / "b", 0.4, model="KVC", settings={key: "second"})

    table = load_table(tmp_path)

    assert table.rows == [("DeepVoting", "first"), ("KVC", "second")]
    assert get_differences(table) == {}
    assert not any(cell.is_best for cell in table.cells.values())


def test_table_compares_runs_on_a_copy_of_the_data(tmp_path):
    write_run(tmp_path / "a", 0.3, settings={"data.root": "first"}, test_fingerprint="same")
    write_run(tmp_path / "b", 0.4, model="KVC", settings={"data.root": "copy"}, test_fingerprint="same")

    assert list(get_differences(load_table(tmp_path)).values()) == [10]


def test_table_compares_datasets_if_the_baseline_names_one(class_sweep):
    table = load_table(class_sweep, baseline={"object_class": "bus"})

    assert get_differences(table) == {("DV", "car", "L0"): 10, ("KVC", "car", "L0"): 16}
    assert "on other test data" in get_notes(table)


def test_table_does_not_substitute_for_an_unfinished_baseline(tmp_path):
    scores = {("joint", 100): 0.5, ("joint", 200): None, ("separate", 100): 0.4, ("separate", 200): 0.6}
    trials = [({"method": method, "model.budget": budget}, 0, score) for (method, budget), score in scores.items()]

    table = load_table(write_sweep(tmp_path, trials, {"columns": "model.budget", "baseline": "joint"}))

    assert get_differences(table) == {("separate", "100"): -10}
    assert "1 missing" in get_notes(table)


def test_table_uses_a_baseline_that_lacks_a_setting(tmp_path):
    write_run(tmp_path / "a", 0.2, model="FasterRCNN")
    write_run(tmp_path / "b", 0.3, settings={"model.kernel_size": 11})
    write_run(tmp_path / "c", 0.4, settings={"model.kernel_size": 15})

    table = load_table(tmp_path)

    assert table.rows[0] == ("FasterRCNN", MISSING_VALUE)
    assert get_differences(table) == {("DeepVoting", "11", "L0"): 10, ("DeepVoting", "15", "L0"): 20}


@pytest.mark.parametrize("has_preset", [True, False])
def test_table_keeps_a_baseline_that_a_filter_hides(tmp_path, has_preset):
    trials = [({"method": method}, 0, score) for method, score in {"a": 0.1, "b": 0.2, "c": 0.4}.items()]
    write_sweep(tmp_path, trials, {"baseline": "a"} if has_preset else {})

    table = load_table(tmp_path, filters={"method": ["b,c"]})

    assert get_differences(table) == {("b", "L0"): 10, ("c", "L0"): 30}
    assert "method = a (hidden by the filters)" in get_notes(table)


def test_table_averages_the_same_levels_for_all_runs(tmp_path):
    write_run(tmp_path / "a", create_level_metrics(0.8, 0.4), model="DeepVoting")
    write_run(tmp_path / "b", create_level_metrics(0.7), model="KVC")

    table = load_table(tmp_path, columns=[])
    filtered_table = load_table(tmp_path, columns=[], filters={"level": ["0"]})

    assert get_means(table) == {("DeepVoting",): 60}
    assert format_title(table) == "test/mAP, %, mean over L0, L1"
    assert "one of the levels: b." in get_notes(table)
    assert get_means(filtered_table) == {("DeepVoting",): 80, ("KVC",): 70}


def test_table_mean_row_uses_only_seeds_with_every_class(class_sweep):
    shutil.rmtree(class_sweep / "runs" / "7")  # KVC on cars, seed 1

    table = load_table(class_sweep, rows=["object_class"], columns=["method"], mean_over="object_class")

    assert table.rows == [("bus",), ("car",), (MEAN_VALUE,)]
    assert get_means(table)[MEAN_VALUE, "DV"] == 35.5
    assert get_means(table)[MEAN_VALUE, "KVC"] == 28


def test_table_has_no_mean_for_a_method_that_lacks_a_class(class_sweep):
    for name in ("6", "7"):
        shutil.rmtree(class_sweep / "runs" / name)

    table = load_table(class_sweep, mean_over="object_class")

    assert [row for row in table.rows if MEAN_VALUE in row] == [("DV", MEAN_VALUE)]


def test_table_mean_row_has_the_mean_difference(class_sweep):
    table = load_table(class_sweep, mean_over="object_class")

    assert get_differences(table)["KVC", MEAN_VALUE, "L0"] == -7


@pytest.mark.parametrize(("key", "factor"), [("data_fingerprint", "data version"), ("source_hash", "code version")])
def test_table_separates_versions_unless_they_are_merged(tmp_path, key, factor):
    write_sweep(tmp_path, [({"method": "DV"}, 0, 0.2, {key: "old"}), ({"method": "DV"}, 1, 0.4, {key: "new"})])

    table = load_table(tmp_path)
    merged_table = load_table(tmp_path, merge=[factor])

    assert get_means(table) == {("DV", "old", "L0"): 20, ("DV", "new", "L0"): 40}
    assert get_means(merged_table) == {("DV", "L0"): 30}
    assert f"regardless of {factor}" in get_notes(merged_table)


def test_table_does_not_compare_methods_across_a_change_of_test_data(tmp_path):
    trials = [
        ({"method": method}, 0, 0.2, {"data_fingerprint": version, "test_fingerprint": version})
        for method, version in {"DV": "old", "KVC": "new"}.items()
    ]

    table = load_table(write_sweep(tmp_path, trials))

    assert table.rows == [("DV", "old"), ("KVC", "new")]
    assert get_differences(table) == {}


def test_table_notes_methods_from_different_code(tmp_path):
    write_sweep(tmp_path, [({"method": method}, 0, 0.2, {"source_hash": method}) for method in ("DV", "KVC")])

    assert "2 versions of the model code" in get_notes(load_table(tmp_path))


def test_table_compares_a_retest_with_its_trained_run(tmp_path):
    write_run(tmp_path / "run", 0.2, settings={"model.nms_iou": 0.3}, test_fingerprint="same")
    retest_result = {"data_fingerprint": "same", "test_fingerprint": "same", "trained_run": "../.."}
    write_run(tmp_path / "run" / "tests" / "a", 0.25, settings={"model.nms_iou": 0.5}, **retest_result)
    write_run(tmp_path / "run" / "tests" / "b", 0.2, settings={"model.nms_iou": 0.3}, **retest_result)

    assert get_differences(load_table(tmp_path)) == {("0.5", "L0"): 5}


def test_table_shows_a_rerun_and_names_a_copy(tmp_path):
    write_run(tmp_path / "first", 0.2)
    write_run(tmp_path / "rerun", 0.3)
    shutil.copytree(tmp_path / "first", tmp_path / "the copy")

    table = load_table(tmp_path)

    assert table.row_axes == ("model", "repeat")
    assert get_means(table) == {("DeepVoting", "1", "L0"): 20, ("DeepVoting", "2", "L0"): 30}
    assert "seed and scores: the copy." in get_notes(table)


def test_table_shows_every_searched_setting(tmp_path):
    trials = [
        ({"model.dropout": index / 7, "model.lr": index / 9, "model.size": index % 2}, 0, 0.5) for index in (1, 2)
    ]

    table = load_table(write_sweep(tmp_path, trials, {"rows": "model.dropout"}))

    assert table.row_axes == ("model.dropout", "model.lr", "model.size")


def test_table_separates_categorizers_from_detectors(tmp_path):
    trials = [({"method": "DV"}, 0, 0.5), ({"method": "probe"}, 0, {"test/mAP": 0.9})]
    write_sweep(tmp_path, trials, {"metric": "test/mAP", "rows": "method", "columns": "level", "baseline": "DV"})

    run_set = load_run_set([tmp_path])

    assert [get_means(table) for table in compute_tables(run_set)] == [{("DV", "L0"): 50}, {("probe",): 90}]
    assert [get_means(table) for table in compute_tables(run_set, {"filters": {"level": ["L0"]}})] == [
        {("DV", "L0"): 50}
    ]


def test_table_marks_the_lowest_time_as_best(tmp_path):
    write_sweep(tmp_path, [({"method": str(time)}, 0, 0.5, {"inference_ms": time}) for time in (20, 10)])

    table = load_table(tmp_path, metrics=["inference_ms"])

    assert [row for (row, _), cell in table.cells.items() if cell.is_best] == [("10",)]


def test_table_labels_the_interval_of_each_difference(tmp_path):
    random = np.random.default_rng(0)
    for model, seed in itertools.product(("A", "B", "Old"), (0, 1)):
        directory = tmp_path / f"{model}{seed}"
        score = 0.5 + (model != "A") * (0.002 + seed / 1e5)
        write_run(directory, score, seed, model)
        if model != "Old":
            write_replicates(directory, {"test/L0/mAP": Replicates("key", 16, random.normal(score, 0.05, 200))})

    table = load_table(tmp_path)

    differences = {row[0]: cell.difference for (row, _), cell in table.cells.items()}
    assert (differences["B"].kind, differences["B"].is_significant) == ("bootstrap", False)
    assert differences["Old"].kind == "seeds"
    assert "test images and seeds (16 images); †, over seeds only" in get_notes(table)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"rows": "metod"}, "table.rows is 'metod', which is not swept. Did you mean 'method'"),
        ({"row": "method"}, "unknown key 'table.row'"),
        ({"rows": "method", "columns": ["level", "method"]}, "different from table.columns"),
        ({"baseline": "VT"}, "table.baseline must be"),
        ({"baseline": {"method": 11}}, "table.baseline must be"),
        ({"extras": ["size"]}, "table.extras must be"),
        ({"filters": ["method"]}, "table.filters must be a mapping"),
        ({"filters": {"method": ["DV", "VT"]}}, "table.filters.method must be"),
        ({"rows": [["method"]]}, "table.rows must be"),
    ],
)
def test_check_table_config_names_the_mistake(table, message):
    with pytest.raises(InputError, match=message):
        check_table_config(table, {"method": ["DV", "KVC"], "model.kernel_size": [11, 15]})


def test_table_default_baseline_skips_a_factor_whose_variants_select_the_data(tmp_path):
    trials = [
        ({"dataset": dataset, "method": method}, 0, score, {"data_fingerprint": dataset})
        for (dataset, method), score in CLASS_SCORES.items()
    ]

    assert list(get_differences(load_table(write_sweep(tmp_path, trials))).values()) == [-10, -4]
