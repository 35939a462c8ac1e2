"""W&B tracking, offline and against a mock server on loopback."""

import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
import yaml

import experiments
from experiments.config import load_config
from experiments.training import tracking
from experiments.training.tracking import create_tracker
from partwise.errors import InputError
from tests.experiments.run_files import (
    get_train_arguments,
    load_metric_rows,
    load_metrics,
    read_wandb_record,
    write_tiny_dataset,
)
from tests.experiments.wandb_server import start_wandb_server
from tests.helpers import COMMAND, PART_SHARING_ARGS, get_model_arguments, load_json, save_image

LOGIN_VARIABLES = {"WANDB_API_KEY": "a" * 40}
TWO_RUNS_THEN_KILL_SCRIPT = """
import os, pathlib, signal, sys, time
from experiments.config import WandbSettings
from experiments.training.tracking import WandbRunLogger

root = pathlib.Path(sys.argv[1])
first_logger = WandbRunLogger(root / "first", WandbSettings(), {})
second_logger = WandbRunLogger(root / "second", WandbSettings(), {})
first_logger.log_metrics({"first_metric": 1}, 70)
second_logger.log_metrics({"second_metric": 1}, 80)
second_logger.log_model(root / "model")
assert os.environ["WANDB_ERROR_REPORTING"] == "false"
time.sleep(5)
os.killpg(0, signal.SIGKILL)
"""


@pytest.fixture
def server():
    with start_wandb_server() as server:
        yield server


def run_with_server(server, command, working_directory=None, **variables):
    """Run `command` without `WANDB_MODE`, and with the mock `server` as W&B's address."""
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_MODE"}
    environment["WANDB_BASE_URL"] = f"http://127.0.0.1:{server.server_port}"
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    finished = subprocess.run(
        list(map(str, command)),
        env=environment | variables,
        cwd=working_directory,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert finished.returncode == 0, finished.stderr
    return finished


@pytest.fixture
def train(server, vehicle_dataset, tmp_path):
    """A function that trains into `tmp_path` and returns stderr."""

    def run_training(*settings, **variables):
        arguments = get_train_arguments(vehicle_dataset, tmp_path, "--trainer.max_epochs=2", *settings)
        return run_with_server(server, [*COMMAND, *arguments], **variables).stderr

    return run_training


def test_loggers_of_one_process_stay_separate_survive_a_kill_and_leave_home_empty(tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    save_image(tmp_path / "model" / "weights.png")
    removed_prefixes = ("WANDB_DATA", "WANDB_ERROR", "XDG")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(removed_prefixes)}
    environment |= {"WANDB_MODE": "offline", "HOME": str(home_directory)}
    environment["MPLCONFIGDIR"] = matplotlib.get_cachedir()  # Its font cache is not the logger's file.

    command = [sys.executable, "-c", TWO_RUNS_THEN_KILL_SCRIPT, tmp_path]
    finished = subprocess.run(command, env=environment, start_new_session=True)

    assert finished.returncode == -signal.SIGKILL
    first_record = read_wandb_record(tmp_path / "first")
    assert "first_metric" in first_record
    assert "second_metric" not in first_record
    assert "second_metric" in read_wandb_record(tmp_path / "second")
    assert re.search(r'"step_?[mM]etric": ?"trainer/global_step"', first_record)
    assert not [path for path in home_directory.rglob("*") if path.is_file()]


def test_tracking_is_offline_by_default_even_when_logged_in(train, server, tmp_path):
    train(**LOGIN_VARIABLES)

    assert server.request_bodies == []
    record = read_wandb_record(tmp_path)
    assert record.count("train/loss") >= 2
    for key in ("model.kernel_size", "test/L0/mAP", "figures/heatmaps", "trainer/global_step"):
        assert key in record
    assert all(text in record for text in ("table-file", "boxes2D", "model.safetensors"))
    assert str(load_metrics(tmp_path)["test/L0/mAP"]) in record


def test_project_setting_tracks_online(train, server, tmp_path):
    assert "Tracking at" in train("--wandb.project=my-lab/cars", **LOGIN_VARIABLES)

    all_requests = "".join(server.request_bodies)
    for text in ('"cars"', '"my-lab"', "model.kernel_size", "train/loss", "test/L0/mAP", "createArtifact"):
        assert text in all_requests
    assert '"jobType":"train"' in all_requests
    assert "epoch 2: train/loss" in all_requests
    api_key = LOGIN_VARIABLES["WANDB_API_KEY"].encode()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and api_key in path.read_bytes()]


def test_wandb_offline_overrides_the_project_variable(train, server, tmp_path):
    run_with_server(server, [sys.executable, "-m", "wandb", "offline"], tmp_path)

    train(working_directory=tmp_path, WANDB_PROJECT="my-lab/cars", WANDB_MODE="", **LOGIN_VARIABLES)

    assert server.request_bodies == []
    assert list(tmp_path.glob("wandb/offline-run-*"))


def test_missing_login_is_reported_and_the_run_is_recorded_offline(train, server, tmp_path):
    assert "not logged in" in train(WANDB_PROJECT="cars")

    assert server.request_bodies == []
    assert list(tmp_path.glob("wandb/offline-run-*"))


def test_agent_runs_a_trial_of_an_exported_sweep_under_its_assigned_run_id(cli, server, color_class_dataset, tmp_path):
    sweep_file = tmp_path / "wandb.yaml"
    settings = [argument for argument in get_model_arguments(PART_SHARING_ARGS) if "budget" not in argument]
    settings += [f"--data.root={color_class_dataset}", "--sweep.grid.model.budget=[3, 6]"]
    assert cli("sweep", "samplers", "--out", tmp_path / "out", *settings, "--export", sweep_file)[0] == 0
    server.sweep_config = sweep_file.read_text()
    parameters = yaml.safe_load(server.sweep_config)["parameters"]
    assert parameters["model/budget"] == {"values": [3, 6]}
    assert parameters["seed"] == {"values": [0, 1, 2]}
    trial_arguments = {name: {"value": parameter["values"][1]} for name, parameter in parameters.items()}
    server.agent_commands = [{"type": "run", "run_id": "assigned1", "program": "partwise", "args": trial_arguments}]

    agent_command = [sys.executable, "-m", "wandb", "agent", "--count=1", "team/cars/s"]
    run_with_server(server, agent_command, tmp_path, **LOGIN_VARIABLES)

    [run_directory] = (tmp_path / "out" / "runs").iterdir()
    assert run_directory.name == "sampler=tieu_viola,budget=6,seed=1"
    assert load_json(run_directory / "result.json")["num_parts"] <= 6
    run_requests = [body for body in server.request_bodies if "upsertBucket" in body]
    assert any("assigned1" in body and '"sweep":"s"' in body for body in run_requests)
    assert "test/accuracy" in "".join(server.request_bodies)


def test_workspace_groups_the_runs_of_a_sweep_by_its_factors(cli, server, tmp_path):
    arguments = ["sweep", "kernel-size", "--data.root=x", "--out", tmp_path, "--sweep.seeds=[0]", "--workspace"]
    assert "--wandb.project" in cli(*arguments)[2]

    finished = run_with_server(server, [*COMMAND, *arguments, "--wandb.project=cars"], **LOGIN_VARIABLES)

    assert "/team/cars?nw=" in finished.stdout
    [view_request] = [body for body in server.request_bodies if "upsertView(" in body]
    assert all(text in view_request for text in ("kernel-size", "test/L3/mAP", "trainer/global_step"))
    assert "model.kernel_size.value" in view_request
    assert "model.value" not in view_request
    assert "`wandb online`" in cli(*arguments, "--wandb.project=cars")[2]


def test_sync_appends_the_pieces_of_a_resumed_run(cli, server, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    run_directory = tmp_path / "run"
    arguments = get_train_arguments(write_tiny_dataset(tmp_path / "data"), run_directory)
    for max_epochs in (2, 3):
        assert cli(*arguments, f"--trainer.max_epochs={max_epochs}", "--trainer.callbacks+=LearningRateMonitor")[0] == 0

    finished = run_with_server(
        server, [sys.executable, "-m", "wandb", "sync", "--yes", run_directory / "wandb"], tmp_path, **LOGIN_VARIABLES
    )

    assert "ERROR" not in finished.stderr
    history = [json.loads(line) for line in server.history_lines]
    assert [row["_step"] for row in history] == list(range(len(history)))
    step_rows = [row for row in history if "train/loss_step" in row]
    assert [row["trainer/global_step"] for row in step_rows] == list(range(6))
    for row, expected_row in zip(
        [row for row in history if "train/loss" in row], load_metric_rows(run_directory), strict=True
    ):
        epoch_rows = step_rows[2 * row["epoch"] : 2 * row["epoch"] + 2]
        for key in ("train/loss", "train/dice"):
            assert sum(item[f"{key}_step"] for item in epoch_rows) / 2 == pytest.approx(float(expected_row[key]))
    monitored_rates = [row["lr-AdamW/pg2"] for row in history if "lr-AdamW/pg2" in row]
    assert monitored_rates == [row["train/lr_2"] for row in step_rows]
    assert not [key for key in load_metric_rows(run_directory)[0] if key.endswith("_step")]


@pytest.fixture
def trained_run(tmp_path):
    """A run directory with only its config, which is all that a tracker reads."""
    run_directory = tmp_path / "cars"
    run_directory.mkdir()
    config = load_config(Path(experiments.__file__).parent / "recipes" / "deepvoting.yaml", [f"--data.root={tmp_path}"])
    (run_directory / "config.yaml").write_text(config.text, encoding="utf-8")
    return run_directory


def test_retests_have_distinct_names_and_their_own_job_type(trained_run, tmp_path):
    def get_run_arguments(output_directory, *overrides):
        config = load_config(trained_run / "config.yaml", overrides)
        return create_tracker(config, output_directory, trained_run)._run_arguments

    directories = [trained_run / "tests" / "0a", trained_run / "tests" / "0b", tmp_path / "x", tmp_path / "y/x"]
    retests = [get_run_arguments(directory) for directory in directories]

    assert len({retest["name"] for retest in retests}) == len(directories)
    assert retests[0]["name"] == "cars/test-0a"
    assert retests[0]["job_type"] == "test"
    assert get_run_arguments(tmp_path, "--wandb.name=mine")["name"] == "mine"


def test_retest_on_a_terminal_records_its_tag_commit_and_messages(trained_run, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(tracking, "get_commits", lambda config: {"commit": "c0ffee" * 6, "dirty": False})
    tracker = create_tracker(load_config(trained_run / "config.yaml"), tmp_path, trained_run)

    with pytest.raises(InputError), tracker:
        logging.getLogger("partwise").warning("a logged message")
        raise InputError("the final error")

    record = read_wandb_record(tmp_path)
    assert re.search(r'"commit": ?"c0ffee', record)
    assert all(text in record for text in ('"retest"', "a logged message", "the final error"))


def test_learning_rate_monitor_does_not_disturb_a_categorizer(cli, color_class_dataset, tmp_path):
    settings = [*get_model_arguments(PART_SHARING_ARGS), "--trainer.callbacks+=LearningRateMonitor"]

    exit_code, _, stderr = cli("train", "categorize", "--data.root", color_class_dataset, "--out", tmp_path, *settings)

    assert exit_code == 0, stderr
