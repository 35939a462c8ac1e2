"""Reading a run directory, and making a run crash, for the tests of the commands."""

import csv
import subprocess
import sys
from contextlib import contextmanager

import pytest
import safetensors.torch
import torch

from lightning_modules.history import MetricsHistory
from tests.helpers import SMALL_RUN_ARGUMENTS, load_json, write_shape_dataset


def get_train_arguments(data_root, run_directory, *extra_arguments, recipe="deepvoting"):
    """Return the arguments of a DeepVoting run of four short epochs."""
    settings = [*SMALL_RUN_ARGUMENTS, "--trainer.max_epochs=4", "--data.levels=[0]", *map(str, extra_arguments)]
    return ["train", str(recipe), f"--data.root={data_root}", f"--out={run_directory}", *settings]


def write_tiny_dataset(root):
    """Write a dataset with two training batches of `get_train_arguments`, for tests that need no accuracy."""
    return write_shape_dataset(root, {"train": 9, "test": 2})


def load_weights(run_directory):
    return safetensors.torch.load_file(run_directory / "model" / "model.safetensors")


def load_checkpoint(run_directory, name="last"):
    return torch.load(run_directory / "checkpoints" / f"{name}.ckpt", map_location="cpu")


def load_metrics(run_directory):
    return load_json(run_directory / "result.json")["metrics"]


def load_metric_rows(run_directory):
    return list(csv.DictReader((run_directory / "metrics.csv").read_text().splitlines()))


def read_wandb_record(run_directory):
    """Return the one offline W&B run in `run_directory` as JSON lines."""
    [record_path] = run_directory.glob("wandb/offline-run-*/*.wandb")
    command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", record_path]
    return subprocess.run(command, capture_output=True, text=True).stdout


def assert_equal_runs(actual_directory, expected_directory):
    torch.testing.assert_close(load_weights(actual_directory), load_weights(expected_directory), atol=0, rtol=0)
    assert load_metric_rows(actual_directory) == load_metric_rows(expected_directory)
    assert load_metrics(actual_directory) == load_metrics(expected_directory)


@contextmanager
def expect_crash(hook_name, should_crash):
    """Expect the enclosed command to crash in the first call of a callback hook where `should_crash(trainer)`."""
    original_hook = getattr(MetricsHistory, hook_name)

    def crash_or_continue(self, trainer, *args):
        if should_crash(trainer):
            raise RuntimeError("simulated crash")
        original_hook(self, trainer, *args)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(RuntimeError, match="simulated crash"):
        patch.setattr(MetricsHistory, hook_name, crash_or_continue)
        yield
