"""`partwise status`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from experiments.progress import RunProgress, write_progress
from experiments.sweep_directory import SweepDirectory, TrialStatus
from experiments.sweeping.heartbeat import Heartbeat, read_heartbeat, write_heartbeat
from partwise.io.files import write_json

TRIAL_NAMES = ("done", "active", "next", "last", "broken")


@pytest.fixture
def directory(tmp_path):
    """A sweep that runs in this process, with two slots and trials of 100 seconds."""
    directory = SweepDirectory(tmp_path / "out")
    entries = [{"name": name, "factors": {"method": name}, "shared": False} for name in TRIAL_NAMES]
    directory.write_manifest("study", {"metric": None}, entries)
    result = {"metrics": {"test/mAP": 0.5}, "num_parts": 1, "seconds": 100}
    write_json(directory.get_run_path("done") / "result.json", result)
    directory.write_final_status("broken", TrialStatus.FAILED)
    directory.get_run_path("active").mkdir()
    progress = RunProgress(
        "training",
        time.time(),
        "node7",
        1,
        "cuda:3",
        epoch=4,
        total_epochs=10,
        step=40,
        total_steps=100,
        seconds_left=60,
        metrics={"train/loss": 1.5, "val/mAP": 0.25},
    )
    write_progress(directory.get_run_path("active"), progress)
    statuses = {"active": "running", "next": "waiting", "last": "waiting", "broken": "failed"}
    heartbeat = Heartbeat(str(directory.root), socket.gethostname(), os.getpid(), time.time(), statuses, slot_count=2)
    write_heartbeat(directory, heartbeat)
    return directory


def read_status(cli, path):
    return json.loads(cli("status", path, "--json")[1])


def test_status_shows_each_trial_and_the_total(cli, directory):
    exit_code, stdout, _ = cli("status", directory.root)

    lines = [" ".join(line.split()) for line in stdout.splitlines()]
    assert exit_code == 0
    assert lines[1:] == [
        "done finished test/mAP 0.5",
        "next waiting",
        "last waiting",
        "broken failed",
        "active running: training cuda:3 on node7 4/10 val/mAP 0.25 0:01:00",
        "",
        "study: running (2 waiting, 1 running, 1 finished, 1 failed); about 0:02:10 left",
    ]


def get_exited_pid():
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as process:
        return process.pid


@pytest.mark.parametrize("cause", ["killed_here", "killed_elsewhere", "exited", "copied"])
def test_status_does_not_show_stopped_sweep_as_running(cli, directory, tmp_path, cause):
    path = shutil.copytree(directory.root, tmp_path / "copy") if cause == "copied" else directory.root
    changes = {
        "killed_here": {"pid": get_exited_pid()},
        "killed_elsewhere": {"host": "node7", "updated_at": time.time() - 1000},
        "exited": {"has_exited": True},
        "copied": {},
    }
    write_heartbeat(directory, replace(read_heartbeat(directory), **changes[cause]))
    if cause == "killed_elsewhere":
        write_progress(path / "runs" / "active", RunProgress("training", time.time() - 1000, "node7", 1, "cpu", 4))

    status = read_status(cli, path)

    assert (status["state"], status["seconds_left"]) == ("interrupted", None)
    assert [trial["state"] for trial in status["trials"]] == ["finished", "interrupted", "waiting", "waiting", "failed"]
    assert (status["trials"][1]["epoch"], status["trials"][1]["seconds_left"]) == (4, None)


def test_status_shows_trial_that_runs_without_sweep_process(cli, directory):
    directory.heartbeat_path.unlink()

    status = read_status(cli, directory.root)

    assert (status["state"], status["trials"][1]["device"]) == ("running", "cuda:3")


def test_status_follows_sweep_from_interruption_to_end(cli, run_sweep, cluster, tmp_path):
    sweep = {"recipe": "deepvoting", "settings": {"data.levels": [0]}, "seeds": [0, 1, 2]}
    cluster.interrupted_name = "seed=1"
    run_sweep(sweep)
    interrupted = read_status(cli, tmp_path / "out")
    run_sweep(sweep)

    assert [trial["state"] for trial in interrupted["trials"]] == ["finished", "interrupted", "waiting"]
    assert cli("status", tmp_path / "out")[1].endswith("sweep: finished (3 finished)\n")


def test_status_reads_sweep_of_released_format_without_importing_torch(stored_archive):
    script = "import sys; from experiments.cli import main; main(sys.argv[1:]); assert 'torch' not in sys.modules"

    stdout = subprocess.check_output([sys.executable, "-c", script, "status", stored_archive / "sweep"], text=True)

    assert "finished (1 finished)" in stdout


def test_status_rejects_other_directory(cli, tmp_path):
    exit_code, _, stderr = cli("status", tmp_path)

    assert exit_code == 1
    assert "has no sweep.json" in stderr
