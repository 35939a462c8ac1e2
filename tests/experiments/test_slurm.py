"""Slurm jobs, emulated with `SLURM_*` variables, CPU processes and a fake `scontrol`."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

from experiments import slurm
from experiments.progress import read_progress
from partwise.errors import InputError
from tests.experiments.run_files import assert_equal_runs, get_train_arguments, load_metric_rows, write_tiny_dataset
from tests.helpers import COMMAND, ON_CPU, load_json
from tests.processes import PROCESS_TIMEOUT_SECONDS, run_process, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")

BATCH_SCRIPT_VARIABLES = {"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}
# The command, which stalls in its second epoch if STALL_MARKER is set
STALLING_COMMAND = """
import os, pathlib, sys, time
from experiments.cli import main
from lightning_modules.history import MetricsHistory

def stall(self, trainer, *args):
    if trainer.current_epoch == 1:
        pathlib.Path(os.environ["STALL_MARKER"] + str(trainer.global_rank)).touch()
        time.sleep(600)

if "STALL_MARKER" in os.environ:
    MetricsHistory.on_train_batch_start = stall
sys.exit(main())
"""
# Two tasks in a network namespace that has only loopback, since torch's TCP store looks up its clients' names
TWO_NODE_SCRIPT = """
ip link set lo up
SLURM_PROCID=1 SLURM_NODEID=1 "$@" &
SLURM_PROCID=0 SLURM_NODEID=0 "$@" && wait $!
"""


def get_task_variables(task_index=0, tasks_per_node=2, num_nodes=1):
    """Return what `srun` sets for one task of job 41."""
    variables = {
        "JOB_ID": 41,
        "JOB_NAME": "train",
        "STEP_ID": 0,
        "NTASKS": tasks_per_node * num_nodes,
        "STEP_NUM_TASKS": tasks_per_node * num_nodes,
        "NNODES": num_nodes,
        "STEP_TASKS_PER_NODE": f"{tasks_per_node}(x{num_nodes})",
        "STEP_NODELIST": "127.0.0.1",
        "PROCID": task_index,
        "LOCALID": task_index % tasks_per_node,
        "NODEID": task_index // tasks_per_node,
    }
    return {f"SLURM_{name}": str(value) for name, value in variables.items()} | {"ENVIRONMENT": "BATCH"}


@pytest.fixture
def set_variables(monkeypatch):
    def set_all(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_all


@pytest.fixture
def scontrol_log(tmp_path, monkeypatch):
    """The file to which a fake `scontrol` on the PATH appends its arguments."""
    script_path = tmp_path / "bin" / "scontrol"
    script_path.parent.mkdir()
    script_path.write_text(f'#!/bin/sh\necho "$@" >> "{tmp_path}/scontrol.log"\n')
    script_path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{script_path.parent}:{os.environ['PATH']}")
    return tmp_path / "scontrol.log"


@pytest.fixture(scope="module")
def get_arguments(tmp_path_factory):
    data_root = write_tiny_dataset(tmp_path_factory.mktemp("data"))
    settings = ["--trainer.max_epochs=2", "--data.num_workers=0", "--trainer.callbacks+=LearningRateMonitor", ON_CPU]
    return lambda run_directory, *more_settings: get_train_arguments(
        data_root, run_directory, *settings, *more_settings
    )


@pytest.fixture(scope="module")
def one_task_run(get_arguments, tmp_path_factory):
    """A run with two devices in a step of one task."""
    run_directory = tmp_path_factory.mktemp("one-task")
    command = [*COMMAND, *get_arguments(run_directory, "--trainer.devices=2")]
    finished = run_process(command, **get_task_variables(tasks_per_node=1))
    assert finished.returncode == 0, finished.stderr
    return run_directory


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param({}, id="no job"),
        pytest.param(BATCH_SCRIPT_VARIABLES, id="batch script without srun"),
        pytest.param({"SLURM_JOB_ID": "41", "SLURM_NTASKS": "4"}, id="salloc"),
        pytest.param(get_task_variables() | {"SLURM_STEP_ID": "4294967290"}, id="interactive step"),
        pytest.param(get_task_variables() | {"SLURM_PTY_PORT": "9", "SLURM_TASK_PID": "1"}, id="srun --pty"),
        pytest.param(get_task_variables(tasks_per_node=1) | {"SLURM_NTASKS": "8", "SLURM_NNODES": "2"}, id="one task"),
    ],
)
def test_single_slurm_process_may_launch_any_number_of_local_ranks(set_variables, variables):
    set_variables(variables)

    assert slurm.find_parallel_step() is None
    slurm.check_process_layout(num_devices=3, num_nodes=1)
    with pytest.raises(InputError, match="srun --nodes=2 --ntasks-per-node=3"):
        slurm.check_process_layout(num_devices=3, num_nodes=2)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (get_task_variables(tasks_per_node=4, num_nodes=2), [4, 4]),
        (get_task_variables() | {"SLURM_JOB_NAME": "interactive"}, [2]),
        (get_task_variables() | {"SLURM_STEP_NUM_TASKS": "7", "SLURM_STEP_TASKS_PER_NODE": "2(x3),1"}, [2, 2, 2, 1]),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "4", "SLURM_NNODES": "2"}, [2, 2]),
    ],
)
def test_step_has_the_task_count_of_each_node(set_variables, variables, expected):
    set_variables(variables)

    assert slurm.find_parallel_step().tasks_per_node == expected


@pytest.mark.parametrize(
    ("variables", "settings", "remedy"),
    [
        (get_task_variables(), [], "--trainer.devices 2 --trainer.num_nodes 1"),
        (get_task_variables(), ["--trainer.devices=4"], "srun --nodes=1 --ntasks-per-node=4"),
        (get_task_variables(num_nodes=2), ["--trainer.devices=2"], "--trainer.devices 2 --trainer.num_nodes 2"),
        (get_task_variables() | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "2,1"}, [], "same number"),
        (BATCH_SCRIPT_VARIABLES, ["--trainer.num_nodes=2"], "srun --nodes=2 --ntasks-per-node=1"),
    ],
)
def test_layout_mismatch_stops_with_the_remedy(
    cli, set_variables, get_arguments, tmp_path, variables, settings, remedy
):
    set_variables(variables)

    exit_code, _, stderr = cli(*get_arguments(tmp_path / "run", *settings))

    assert exit_code == 1
    assert remedy in stderr
    assert not (tmp_path / "run").exists()


def test_requeue_names_the_array_element_and_reports_a_failure(set_variables, scontrol_log):
    set_variables({"SLURM_JOB_ID": "41", "SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "3"})

    assert slurm.requeue_job() == "Requeued job 41_3."
    assert scontrol_log.read_text() == "requeue 41_3\n"

    (scontrol_log.parent / "bin" / "scontrol").write_text("#!/bin/sh\necho Operation is disabled >&2; exit 1\n")
    assert "failed (Operation is disabled)" in slurm.requeue_job()


def test_one_task_launches_a_process_for_each_device(one_task_run):
    assert load_json(one_task_run / "result.json")["hardware"]["processes"] == 2


def test_two_nodes_compute_what_two_local_ranks_do(get_arguments, one_task_run, tmp_path):
    if run_process(["sh", "-c", "unshare -n ip link set lo up"]).returncode != 0:
        pytest.skip("needs permission to create a network namespace")
    command = [*COMMAND, *get_arguments(tmp_path, "--trainer.num_nodes=2")]
    variables = get_task_variables(tasks_per_node=1, num_nodes=2)

    finished = run_process(
        ["unshare", "-n", "sh", "-c", TWO_NODE_SCRIPT, "sh", *command], GLOO_SOCKET_IFNAME="lo", **variables
    )

    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.count("The run is in") == 1
    assert_equal_runs(tmp_path, one_task_run)


@pytest.fixture
def start_tasks(tmp_path):
    """A function that starts two tasks on one node, whose output goes to `tmp_path/slurm.out`."""
    processes = []

    def start(arguments, **variables):
        for task_index in range(2):
            environment = os.environ | get_task_variables(task_index) | {"WANDB_MODE": "offline"} | variables
            command = [sys.executable, "-c", STALLING_COMMAND, *arguments]
            with (tmp_path / "slurm.out").open("a") as log_file:
                options = {"stdout": log_file, "stderr": log_file, "start_new_session": True}
                processes.append(subprocess.Popen(command, env=environment, **options))
        return processes[-2:]

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_tasks_resume_exactly_after_requeueing_and_preemption(
    start_tasks, scontrol_log, get_arguments, one_task_run, tmp_path
):
    run_directory = tmp_path / "run"
    arguments = get_arguments(run_directory, "--trainer.devices=2")

    for restart_count, signal_number in enumerate((signal.SIGUSR1, signal.SIGTERM)):
        marker = f"stalled-{restart_count}-"
        tasks = start_tasks(arguments, STALL_MARKER=str(tmp_path / marker), SLURM_RESTART_COUNT=str(restart_count))
        wait_until(lambda marker=marker: len(list(tmp_path.glob(f"{marker}*"))) == 2)
        for task in tasks:
            os.killpg(task.pid, signal_number)
        assert [task.wait(PROCESS_TIMEOUT_SECONDS) for task in tasks] == [128 + signal_number] * 2
        assert len(load_metric_rows(run_directory)) == 1
        assert read_progress(run_directory).pid == tasks[0].pid
    exit_codes = [task.wait(PROCESS_TIMEOUT_SECONDS) for task in start_tasks(arguments, SLURM_RESTART_COUNT="2")]

    output = (tmp_path / "slurm.out").read_text()
    assert exit_codes == [0, 0], output
    assert scontrol_log.read_text() == "requeue 41\n"
    for line in ("Starting:", "Stopped by SIGUSR1. Requeued job 41.", "Stopped by SIGTERM", "The run is in"):
        assert output.count(line) == 1, output
    assert "Traceback" not in output
    assert_equal_runs(run_directory, one_task_run)
    wandb_run_ids = [path.name.rpartition("-")[2] for path in run_directory.glob("wandb/offline-run-*")]
    assert wandb_run_ids == [(run_directory / "wandb" / "run-id").read_text()] * 3
    assert not list(run_directory.glob(".rendezvous-*"))
