"""`progress.json` through the phases of a run."""

import time
from dataclasses import replace
from functools import wraps

import pytest

from experiments.progress import STALE_AFTER_SECONDS, RunProgress, read_progress, write_progress
from experiments.training import progress_writer
from lightning_modules import DeepVoting, PartSharing
from partwise.runtime.progress import get_active_tasks, show_progress
from tests.experiments.run_files import expect_crash, get_train_arguments, load_metric_rows, write_tiny_dataset
from tests.helpers import PART_SHARING_ARGS, get_model_arguments
from tests.processes import wait_until


@pytest.fixture
def observe(monkeypatch, tmp_path):
    """A function that returns the list of the records in `tmp_path/run` during each call of a method."""
    monkeypatch.setattr(progress_writer, "UPDATE_INTERVAL_SECONDS", 0.01)

    def read_next_record():
        previous_time = read_progress(tmp_path / "run").updated_at
        return wait_until(
            lambda: (record := read_progress(tmp_path / "run")).updated_at > previous_time and record, 60, 0.01
        )

    def observe_method(owner, method_name):
        method = getattr(owner, method_name)
        records = []

        @wraps(method)
        def observed_method(*args, **kwargs):
            read_next_record()  # This one may describe the time before the call.
            records.append(read_next_record())
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, method_name, observed_method)
        return records

    return observe_method


def test_progress_round_trips_and_goes_stale(tmp_path):
    progress = RunProgress("training", time.time(), "node1", 7, "cuda:1", epoch=2, metrics={"train/loss": 0.5})

    write_progress(tmp_path, progress)

    assert read_progress(tmp_path) == progress
    assert progress.is_running
    assert not replace(progress, has_exited=True).is_running
    assert not replace(progress, updated_at=time.time() - STALE_AFTER_SECONDS - 1).is_running


@pytest.mark.parametrize("content", [b"", b"\0\0\xff", b'{"phase": "tra', b"[]", b"7", b'{"phase": "training"}'])
def test_damaged_progress_file_reads_as_none(tmp_path, content):
    (tmp_path / "progress.json").write_bytes(content)

    assert read_progress(tmp_path) is None


def test_progress_follows_the_phases_of_a_detector(cli, observe, tmp_path):
    steps = observe(DeepVoting, "training_step")
    validations = observe(DeepVoting, "validation_step")
    calibrations = observe(DeepVoting, "finalize_model")
    tests = observe(DeepVoting, "test_step")
    run_directory = tmp_path / "run"

    cli(*get_train_arguments(write_tiny_dataset(tmp_path / "data"), run_directory, "--trainer.max_epochs=2"))

    assert [(record.epoch, record.step) for record in steps] == [(1, 0), (1, 1), (2, 2), (2, 3)]
    last_step = steps[-1]
    assert (last_step.total_epochs, last_step.total_steps, last_step.phase_fraction) == (2, 4, 0.75)
    assert last_step.seconds_left > 0
    assert last_step.metrics["train/loss"] == float(load_metric_rows(run_directory)[0]["train/loss"])
    phases = [records[0].phase for records in (steps, validations, calibrations, tests)]
    assert phases == ["training", "validating", "calibrating", "testing"]
    assert read_progress(run_directory) is None


def test_progress_counts_boosting_rounds(cli, observe, color_class_dataset, tmp_path):
    rounds = observe(PartSharing, "run_fit_step")
    settings = get_model_arguments(PART_SHARING_ARGS | {"rounds": 4})

    cli("train", "categorize", "--data.root", color_class_dataset, "--out", tmp_path / "run", *settings)

    assert [(record.phase, record.step, record.total_steps) for record in rounds] == [
        ("boosting", step, 4) for step in range(4)
    ]
    assert "train/error" in rounds[-1].metrics


def test_failed_run_keeps_its_last_progress(cli, tmp_path):
    with expect_crash("on_train_batch_start", lambda trainer: trainer.global_step == 3):
        cli(*get_train_arguments(write_tiny_dataset(tmp_path / "data"), tmp_path / "run"))

    progress = read_progress(tmp_path / "run")
    assert (progress.epoch, progress.step, progress.is_running) == (2, 3, False)


def test_progress_bar_is_an_active_task_until_its_loop_ends():
    for index in show_progress(range(4), "Computing features"):
        [task] = get_active_tasks()
        assert task.completed_fraction == index / 4
        if index == 2:
            break

    assert get_active_tasks() == []
