"""A user's subclass trains, resumes, retests, predicts and exports as itself."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from partwise import saving
from tests.experiments.run_files import (
    assert_equal_runs,
    expect_crash,
    get_train_arguments,
    load_checkpoint,
    load_metrics,
    load_weights,
    write_tiny_dataset,
)
from tests.helpers import COMMAND, ON_CPU, load_json
from tests.processes import run_process
from tests.stored.archives import disable_bfloat16

MODULE_NAME = "user_voting_models"
MODULE_SOURCE = """
from pathlib import Path

import torch
from torch import nn

from lightning_modules import DeepVoting
from partwise.detection.voting import VotingLayer

Path("imported.txt").touch()


class NegatedVoting(VotingLayer):
    def forward(self, concepts):
        return super().forward(-concepts)


class GainVoting(VotingLayer):
    def __init__(self, num_concepts, num_parts, kernel_size, gain):
        super().__init__(num_concepts, num_parts, kernel_size)
        self.gain = nn.Parameter(torch.full((num_concepts,), gain))

    def forward(self, concepts):
        return super().forward(concepts * self.gain)


class Negated(DeepVoting):
    def create_model(self, source):
        model = super().create_model(source)
        kernel_size, _, num_concepts, num_parts = model.head.voting.heatmaps.shape
        model.head.voting = NegatedVoting(num_concepts, num_parts, kernel_size)
        return model


class Gained(DeepVoting):
    def __init__(self, gain: float = 1.0, **kwargs):
        super().__init__(**kwargs)

    def create_model(self, source):
        model = super().create_model(source)
        kernel_size, _, num_concepts, num_parts = model.head.voting.heatmaps.shape
        model.head.voting = GainVoting(num_concepts, num_parts, kernel_size, self.hparams["gain"])
        return model


class Regularized(DeepVoting):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.auxiliary = nn.Parameter(torch.ones(()))
        self.frozen = nn.Parameter(torch.ones(()), requires_grad=False)

    def create_model(self, source):
        model = super().create_model(source)
        model.extra = nn.Parameter(torch.ones(()))
        return model

    def training_step(self, batch):
        return super().training_step(batch) + self.auxiliary**2 + self.frozen**2 + self.model.extra**2
"""
SETTINGS_BY_CLASS = {"Negated": [], "Gained": ["--model.gain=2.0"]}


@pytest.fixture(scope="module")
def tiny_dataset(tmp_path_factory):
    return write_tiny_dataset(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def user_directory(tmp_path, monkeypatch):
    """A working directory with the user's module, which is not on `sys.path`."""
    (tmp_path / f"{MODULE_NAME}.py").write_text(MODULE_SOURCE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop(MODULE_NAME, None)


def get_arguments(data_root, run_directory, class_name):
    class_settings = SETTINGS_BY_CLASS.get(class_name, [])
    return get_train_arguments(data_root, run_directory, f"--model={MODULE_NAME}.{class_name}", *class_settings)


@pytest.mark.parametrize("class_name", SETTINGS_BY_CLASS)
def test_subclass_trains_resumes_retests_and_exports_as_itself(cli, tiny_dataset, tmp_path, class_name):
    run_directory = tmp_path / "resumed"
    exit_code, _, stderr = cli(*get_arguments(tiny_dataset, tmp_path / "uninterrupted", class_name))
    assert exit_code == 0, stderr
    with expect_crash("on_train_batch_end", lambda trainer: trainer.current_epoch == 2):
        cli(*get_arguments(tiny_dataset, run_directory, class_name))

    assert cli("train", run_directory / "config.yaml", "--out", run_directory)[0] == 0

    assert_equal_runs(run_directory, tmp_path / "uninterrupted")
    voting_layer = saving.load_model(run_directory).head.voting
    assert type(voting_layer).__module__ == MODULE_NAME
    retest_metrics = json.loads(cli("test", run_directory, "--json", ON_CPU)[1])["metrics"]
    assert "test/L0/mAP" in retest_metrics
    assert retest_metrics.items() <= load_metrics(run_directory).items()

    onnxruntime = pytest.importorskip("onnxruntime")
    image_path = min((tiny_dataset / "test").iterdir())
    image = np.asarray(Image.open(image_path).convert("RGB"))
    export_arguments = ["--out=model.onnx", "--size", image.shape[1], image.shape[0], f"--import={MODULE_NAME}"]
    assert cli("export", run_directory, *export_arguments)[0] == 0
    [onnx_scores] = onnxruntime.InferenceSession("model.onnx").run(["scores"], {"picture": image})
    with disable_bfloat16():
        [detections] = saving.load(run_directory, "cpu")(image_path)
    assert onnx_scores.max() == pytest.approx(detections.scores.max(), abs=0.02)


def test_saved_subclass_needs_import_except_for_test_command(cli, tiny_dataset, tmp_path):
    run_directory = tmp_path / "run"
    cli(*get_arguments(tiny_dataset, run_directory, "Gained"))
    assert not torch.equal(load_weights(run_directory)["head.voting.gain"], torch.full((48,), 2.0))
    Path("imported.txt").unlink()
    predict_command = [*COMMAND, "predict", run_directory, tiny_dataset / "test", "--out=out", "--device=cpu"]

    rejected = run_process(predict_command)

    assert (rejected.returncode, rejected.stderr.count("\n")) == (1, 1)
    assert f"{MODULE_NAME}.Gained" in rejected.stderr
    assert f"--import {MODULE_NAME}" in rejected.stderr
    assert not Path("imported.txt").exists()

    accepted = run_process([*predict_command, "--import", MODULE_NAME, "--import", "json"])
    assert accepted.returncode == 0, accepted.stderr
    [detections] = saving.load(run_directory, "cpu")(min((tiny_dataset / "test").iterdir()))
    assert load_json("out/predictions.json")[0]["score"] == pytest.approx(detections.ranking_scores[0], abs=0.02)
    retested = run_process([*COMMAND, "test", run_directory, "--json", ON_CPU])
    assert json.loads(retested.stdout)["metrics"].items() <= load_metrics(run_directory).items()


def test_unlisted_parameters_are_trained_in_a_final_group_unless_frozen(cli, tiny_dataset, tmp_path):
    cli(*get_train_arguments(tiny_dataset, tmp_path / "stock", "--trainer.max_epochs=1"))

    assert cli(*get_arguments(tiny_dataset, tmp_path / "run", "Regularized"))[0] == 0

    checkpoint = load_checkpoint(tmp_path / "run")
    assert checkpoint["state_dict"]["auxiliary"] < 0.99
    assert checkpoint["state_dict"]["frozen"] == 1
    assert load_weights(tmp_path / "run")["extra"] < 0.99
    *listed_groups, final_group = checkpoint["optimizer_states"][0]["param_groups"]
    stock_groups = load_checkpoint(tmp_path / "stock")["optimizer_states"][0]["param_groups"]
    assert [group["params"] for group in listed_groups] == [group["params"] for group in stock_groups]
    assert len(final_group["params"]) == 2


def test_recipe_help_lists_a_subclass_argument_and_the_inherited_ones(cli):
    stdout = cli("train", "deepvoting", f"--model={MODULE_NAME}.Gained", "--help")[1]

    assert "--model.gain" in stdout
    assert "--model.kernel_size" in stdout


@pytest.mark.parametrize(
    ("module_name", "expected_message"),
    [("absent_module", "No module named 'absent_module'"), (f"{MODULE_NAME}.py", "must be a module name")],
)
def test_invalid_import_is_reported_in_one_line(cli, module_name, expected_message):
    exit_code, _, stderr = cli("export", "run", "--out=model.onnx", "--import", module_name)

    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert expected_message in stderr
