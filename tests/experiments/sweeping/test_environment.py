"""The environment variables of Ray and of the trials."""

import json
import os
import site
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import Mock

import pytest

from experiments.sweep_directory import SweepDirectory
from experiments.sweeping import cluster as cluster_module
from experiments.sweeping.process import run_partwise_command
from experiments.sweeping.resources import Resources

# As sitecustomize.py, it replaces the command.
PRINT_ENVIRONMENT_SCRIPT = "import json, os\nprint(json.dumps(dict(os.environ)), flush=True)\nos._exit(0)"


@pytest.fixture
def driver(monkeypatch):
    """Takes the place of the connection to Ray's driver, and records the `environment` that it would start with."""
    connection = Mock()

    @contextmanager
    def start_connected_process(command, log_path, environment):
        log_path.touch()
        connection.environment = environment
        yield connection

    monkeypatch.setattr(cluster_module, "start_connected_process", start_connected_process)
    return connection


def test_trial_does_not_inherit_rank_of_slurm_or_torchrun(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRINT_ENVIRONMENT_SCRIPT)
    launcher_variables = {"SLURM_NTASKS": "4", "SLURM_PROCID": "2", "RANK": "2", "MASTER_PORT": "29500"}
    other_variables = {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "2,3"}

    run_partwise_command(["list"], tmp_path / "log", launcher_variables | other_variables)

    environment = json.loads((tmp_path / "log").read_text())
    assert environment.keys().isdisjoint(launcher_variables)
    assert environment.items() >= other_variables.items()


def test_cluster_passes_wandb_settings_to_trials(driver, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)

    with cluster_module.connect_to_cluster(SweepDirectory(tmp_path), "auto") as cluster:
        cluster.submit_trial("seed=0", ["list"], Resources(1, 0))
        _, (*_, environment) = driver.send.call_args.args[0]

    assert (environment["WANDB_BASE_URL"], environment["WANDB_MODE"]) == ("http://127.0.0.1:1", "disabled")
    assert environment["PARTWISE_CACHE"] == os.environ["PARTWISE_CACHE"]
    assert "WANDB_API_KEY" not in environment


def test_local_cluster_finds_user_site_packages_under_its_temporary_home(driver, tmp_path):
    command = [sys.executable, "-c", "import site; print(site.getusersitepackages())"]

    with cluster_module.start_local_cluster(SweepDirectory(tmp_path)):
        stdout = subprocess.check_output(command, env=driver.environment, text=True)

    assert driver.environment[cluster_module.HOME_VARIABLE].startswith(str(tmp_path))
    assert stdout.strip() == site.getusersitepackages()
