"""Sweeps on emulated Windows and NFS."""

import os
import sys
from pathlib import Path

import psutil
import pytest

from experiments import sweep_directory
from experiments.sweeping import running
from experiments.sweeping.process import start_connected_process, start_process_group
from experiments.sweeping.resources import Resources
from partwise import InputError
from partwise.io.files import write_json
from tests.processes import wait_until

SLEEPING_FAMILY_SCRIPT = """
import os, subprocess, sys, time

child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
print(os.getpid(), child.pid, flush=True)
time.sleep(600)
"""
ECHO_SCRIPT = """
import os, sys
from multiprocessing.connection import Client

connection = Client(("127.0.0.1", int(sys.argv[1])), authkey=os.environ["PARTWISE_AUTH_KEY"].encode())
connection.send(connection.recv())
"""


@pytest.fixture(params=["posix", "windows"])
def environment(request, tmp_path, monkeypatch):
    """The environment of child processes. For Windows, neither they nor this process have POSIX's functions."""
    if request.param == "posix":
        return dict(os.environ)
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.killpg, os.fork\n")
    monkeypatch.delattr(os, "killpg")
    return os.environ | {"PYTHONPATH": str(tmp_path)}


def is_running(process_id):
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_start_process_group_kills_descendants_at_exit(environment, tmp_path):
    log_path = tmp_path / "log"
    with start_process_group([sys.executable, "-c", SLEEPING_FAMILY_SCRIPT], log_path, environment):
        wait_until(lambda: log_path.read_text().endswith("\n"))
        process_ids = [int(word) for word in log_path.read_text().split()]
        assert [is_running(process_id) for process_id in process_ids] == [True, True]
    wait_until(lambda: not any(map(is_running, process_ids)), timeout_seconds=30)


def test_start_process_group_reports_exit_code(environment, tmp_path):
    with start_process_group([sys.executable, "-c", "raise SystemExit(3)"], tmp_path / "log", environment) as process:
        assert process.wait() == 3


def test_start_connected_process_exchanges_messages(environment, tmp_path):
    with start_connected_process([sys.executable, "-c", ECHO_SCRIPT], tmp_path / "log", environment) as connection:
        connection.send({"trial": 1})
        assert connection.recv() == {"trial": 1}


def test_start_connected_process_reports_exit_before_connection(environment, tmp_path):
    command = [sys.executable, "-c", "raise SystemExit(3)"]
    with pytest.raises(InputError, match="code 3"), start_connected_process(command, tmp_path / "log", environment):
        pytest.fail("the process has connected")


class SucceedingCluster:
    """Writes the result of each submitted trial, and reports its success."""

    def __init__(self, directory):
        self.directory = directory
        self.errors = {}

    def list_nodes(self):
        return [Resources(1, 0)]

    def submit_trial(self, trial_name, arguments, resources):
        result = {"metrics": {"test/mAP": 0.5}, "num_parts": 1, "seconds": 1}
        write_json(self.directory.get_run_path(trial_name) / "result.json", result)
        self.errors[trial_name] = None

    def wait_for_trials(self, timeout_seconds):
        errors, self.errors = self.errors, {}
        return errors


class SimulatedClock:
    seconds = 0.0

    def monotonic(self):
        return self.seconds

    def sleep(self, seconds):
        self.seconds += seconds


@pytest.mark.parametrize(("invisible_seconds", "expected_status"), [(60, "finished"), (1000, "failed")])
def test_sweep_waits_for_result_that_nfs_hides(create_scheduler, monkeypatch, invisible_seconds, expected_status):
    scheduler = create_scheduler({"recipe": "deepvoting"})
    clock = SimulatedClock()
    exists = Path.exists

    def exists_after_delay(path):
        return exists(path) and (path.name != "result.json" or clock.seconds >= invisible_seconds)

    monkeypatch.setattr(sweep_directory, "time", clock)
    monkeypatch.setattr(Path, "exists", exists_after_delay)

    running._run_trials(scheduler, SucceedingCluster(scheduler.directory), max_queued_trials=0)

    [trial] = scheduler.trials
    assert scheduler.get_status(trial) == expected_status
    assert ("shared file system" in scheduler.directory.read_log_tail(trial.name)) == (expected_status == "failed")
