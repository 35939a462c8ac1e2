"""Interrupted runs resume, and custom models and models stored by hub hash load, in every released format."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import partwise
from tests.helpers import CATEGORY_RECIPES, load_json
from tests.stored.archives import disable_bfloat16, unpack_archive
from tests.stored.custom_model import GainVoting
from tests.stored.write_interrupted import (
    CUSTOM_MODEL_NAME,
    HUB_MODELS,
    INTERRUPTED_RUNS,
    install_hub_weights,
    predict_test_image,
    use_hub_directory,
)

ARCHIVE_PATHS = sorted(Path(__file__).parent.glob("interrupted-format-*.zip"))


@pytest.fixture(scope="module", params=ARCHIVE_PATHS, ids=lambda path: path.stem)
def archive_root(request, tmp_path_factory):
    with disable_bfloat16():
        yield unpack_archive(request.param, tmp_path_factory.mktemp("interrupted"))


@pytest.fixture(scope="module")
def hub_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("hub")
    install_hub_weights(directory)
    return directory


def assert_predictions_match(archive_root, model_name):
    expected = load_json(archive_root / "expected.json")[model_name]
    np.testing.assert_allclose(predict_test_image(archive_root, model_name), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("model_name", HUB_MODELS)
def test_model_stored_by_hub_hash_reproduces_its_predictions(archive_root, hub_directory, model_name):
    assert load_json(archive_root / model_name / "model.json")["backbone"]["hub_hash"]
    with use_hub_directory(hub_directory):
        assert_predictions_match(archive_root, model_name)


def test_custom_model_is_rebuilt_by_its_class_and_reproduces_its_predictions(archive_root, hub_directory):
    if not (archive_root / CUSTOM_MODEL_NAME).exists():
        pytest.skip("format 1 could not store a custom model")
    with use_hub_directory(hub_directory):
        predictor = partwise.load(archive_root / CUSTOM_MODEL_NAME, "cpu")
        assert isinstance(predictor.model.head.voting, GainVoting)
        assert_predictions_match(archive_root, CUSTOM_MODEL_NAME)


@pytest.mark.parametrize("recipe", INTERRUPTED_RUNS)
def test_interrupted_run_resumes_from_its_checkpoint(cli, archive_root, tmp_path, recipe):
    run_directory = shutil.copytree(archive_root / recipe, tmp_path / "run")
    checkpoint_path = run_directory / "checkpoints" / "last.ckpt"
    checkpoint = torch.load(checkpoint_path)
    stored_rows = checkpoint["callbacks"]["Curves"]["rows"]

    exit_code, _, stderr = cli("train", run_directory / "config.yaml", "--out", run_directory)

    assert exit_code == 0, stderr
    assert "Resuming" in stderr
    rows = list(csv.DictReader((run_directory / "metrics.csv").read_text().splitlines()))
    for row, stored_row in zip(rows[: len(stored_rows)], stored_rows, strict=True):
        assert {key: float(row[key]) for key in stored_row} == stored_row
    actual = load_json(run_directory / "result.json")["metrics"]
    expected = load_json(archive_root / "expected.json")[recipe]
    if recipe in CATEGORY_RECIPES:
        assert actual == pytest.approx(expected, abs=0.01)
        return
    assert [row["epoch"] for row in rows] == ["1", "2"]
    stored_state = checkpoint["optimizer_states"][0]["state"]
    resumed_state = torch.load(checkpoint_path)["optimizer_states"][0]["state"]
    for parameter_index, parameter_state in stored_state.items():
        assert resumed_state[parameter_index]["exp_avg"].shape == parameter_state["exp_avg"].shape
        assert resumed_state[parameter_index]["step"] > parameter_state["step"]
