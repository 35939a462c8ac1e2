"""Models, finished runs, sweeps and booster files of every released format still load."""

import shutil

import numpy as np
import pytest

from boosting import PartBudgetClassifier
from tests.helpers import ON_CPU, load_json
from tests.stored.archives import disable_bfloat16
from tests.stored.write import (
    COMPLETE_RUNS,
    STORED_MODELS,
    SWEEP_ARGUMENTS,
    get_dataset_name,
    make_booster_data,
    predict_test_image,
)


@pytest.fixture(autouse=True)
def use_writer_environment(stored_archive, monkeypatch):
    """Use the working directory and the precision with which the archive was written."""
    monkeypatch.chdir(stored_archive)
    with disable_bfloat16():
        yield


def read_test_map(run_directory):
    return load_json(run_directory / "result.json")["metrics"]["test/mAP"]


@pytest.mark.parametrize("run_name", STORED_MODELS)
def test_stored_model_reproduces_its_predictions(stored_archive, run_name):
    actual = predict_test_image(stored_archive, run_name)

    np.testing.assert_allclose(actual, load_json("expected.json")[run_name], rtol=0.01, atol=0.01)


def test_stored_booster_reproduces_its_probabilities_and_continues_training():
    classifier = PartBudgetClassifier.load("booster.safetensors")
    features, labels = make_booster_data()

    np.testing.assert_allclose(classifier.predict_proba(features), load_json("expected.json")["booster"], atol=1e-6)

    classifier.set_params(n_rounds=12, warm_start=True).fit(features, labels)
    assert len(list(classifier.staged_predict(features))) == 12


@pytest.mark.parametrize("run_name", COMPLETE_RUNS)
def test_stored_run_reproduces_its_map_when_retested(cli, stored_archive, tmp_path, run_name):
    run_directory = shutil.copytree(stored_archive / run_name, tmp_path / "run")
    data_argument = f"--data.root={get_dataset_name(run_name)}"

    exit_code, _, stderr = cli("test", run_directory, "--out", tmp_path / "test", data_argument, ON_CPU)

    assert exit_code == 0, stderr
    assert read_test_map(tmp_path / "test") == pytest.approx(read_test_map(stored_archive / run_name), abs=0.01)


@pytest.mark.parametrize("run_name", COMPLETE_RUNS)
def test_stored_run_reproduces_its_map_when_resumed(cli, stored_archive, tmp_path, run_name):
    run_directory = shutil.copytree(stored_archive / run_name, tmp_path / "run")
    (run_directory / "result.json").unlink()

    exit_code, _, stderr = cli("train", run_directory / "config.yaml", "--out", run_directory)

    assert exit_code == 0, stderr
    assert "Resuming" in stderr
    assert "epoch 1:" not in stderr
    assert read_test_map(run_directory) == pytest.approx(read_test_map(stored_archive / run_name), abs=0.01)


def test_stored_sweep_does_not_rerun_its_finished_trial(cli, stored_archive):
    [result_path] = stored_archive.glob("sweep/runs/*/result.json")
    modification_time = result_path.stat().st_mtime_ns

    exit_code, _, stderr = cli(*SWEEP_ARGUMENTS)

    assert exit_code == 0, stderr
    assert result_path.stat().st_mtime_ns == modification_time


def test_dashboard_includes_all_stored_runs(cli, stored_archive, tmp_path):
    page_path = tmp_path / "dashboard.html"

    exit_code, _, stderr = cli("dashboard", stored_archive, "--out", page_path)

    assert exit_code == 0, stderr
    page = page_path.read_text()
    assert [name for name in ("Detect", "PartSharing", "LinearProbe") if name not in page] == []
