"""End-to-end tests of `partwise sweep`."""

import json
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from experiments import catalog
from experiments.sweeping.cluster import LOOPBACK_ENVIRONMENT, NO_TELEMETRY_ENVIRONMENT, get_local_resources
from tests.helpers import COMMAND, DEEPVOTING_ARGS, PART_SHARING_ARGS, load_json
from tests.processes import (
    find_processes,
    get_file_signatures,
    run_in_loopback_namespace,
    run_process,
    run_with_random_kills,
    wait_until,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="requires /proc and network namespaces")

EXIT_TIMEOUT_SECONDS = 10
DETECTOR_SETTINGS = {f"model.{key}": value for key, value in DEEPVOTING_ARGS.items()}
DETECTOR_SETTINGS |= {"data.min_epoch_size": 0, "data.levels": [0], "trainer.max_epochs": 1}
CPU_DETECTOR_SETTINGS = DETECTOR_SETTINGS | {"trainer.accelerator": "cpu"}
BUDGETS = [3, 6, 9]
BUDGET_SWEEP = {
    "recipe": "categorize",
    "settings": {f"model.{key}": value for key, value in PART_SHARING_ARGS.items()},
    "grid": {"model.budget": BUDGETS},
    "table": {"rows": "model.budget", "columns": [], "detail": "mean"},
    "gpus": 0,
}
TWO_NODE_CLUSTER_SCRIPT = """
import sys
from ray.cluster_utils import Cluster

resources = {"num_cpus": 1, "num_gpus": 1, "object_store_memory": 80 * 2**20}
cluster = Cluster(initialize_head=True, head_node_args=resources | {"include_dashboard": False})
cluster.add_node(**resources)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# As sitecustomize.py, it blocks the trials of `factor` until `trial_count` of them have started.
TRIAL_BARRIER_SCRIPT = """
import os, pathlib, sys, time

if any("{factor}=" in argument for argument in sys.orig_argv):
    print("OMP_NUM_THREADS is", os.environ["OMP_NUM_THREADS"], flush=True)
    while len(list(pathlib.Path(__file__).parent.glob("out/trials/*{factor}=*.log"))) < {trial_count}:
        time.sleep(0.1)
"""
PRUNE_SECOND_TRIAL_SCRIPT = """
import sys
from optuna.pruners import MedianPruner
from experiments.cli import main

MedianPruner.prune = lambda self, study, trial: trial.number == 1
sys.exit(main())
"""
CUSTOM_MODEL_SOURCE = """
import torch
from lightning_modules import DeepVoting


class Constant(torch.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.register_buffer("value", torch.tensor(value))


class MyModel(DeepVoting):
    def __init__(self, constant: float = 0.0, **kwargs):
        super().__init__(**kwargs)
        self.constant = constant

    def create_model(self, source):
        model = super().create_model(source)
        model.custom_layer = Constant(self.constant)
        return model

    def on_test_epoch_end(self):
        super().on_test_epoch_end()
        self.log("test/constant", self.model.custom_layer.value)
"""


def write_sweep(directory, sweep, data_root):
    """Write `sweep` to `directory`, and return the arguments that run it into directory/out."""
    sweep_path = directory / "sweep.yaml"
    sweep_path.write_text(yaml.safe_dump(sweep))
    return ["sweep", str(sweep_path), f"--data.root={data_root}", f"--out={directory / 'out'}"]


def prepend_to_python_path(directory):
    return os.pathsep.join([str(directory), *filter(None, [os.environ.get("PYTHONPATH")])])


class ProcessTracker:
    """Starts `partwise` with a unique environment variable, by which it finds all the descendant processes."""

    def __init__(self):
        self._marker = uuid.uuid4().hex
        # Without SPT_NOENV, Ray's workers overwrite their environment with their process title.
        self.variables = {"SWEEP_MARKER": self._marker, "SPT_NOENV": "1"}

    def start(self, arguments, stderr=subprocess.DEVNULL):
        environment = os.environ | self.variables
        command = [*COMMAND, *arguments]
        return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=stderr, text=True)

    @contextmanager
    def start_then_kill(self, arguments, stderr=subprocess.DEVNULL):
        with self.start(arguments, stderr) as process:
            try:
                yield process
            finally:
                process.kill()

    def find_process_ids(self, text):
        processes = find_processes(self._marker)
        return [pid for pid, command in processes.items() if text in command and "watchdog.py" not in command]

    def wait_until_all_exit(self):
        wait_until(lambda: not find_processes(self._marker), EXIT_TIMEOUT_SECONDS)


@pytest.fixture
def tracker():
    return ProcessTracker()


def test_sweep_survives_killed_trial_and_resumes_after_sigkill(cli, color_class_dataset, tracker, tmp_path):
    sequential_sweep = BUDGET_SWEEP | {"cpus": get_local_resources().num_cpus}
    arguments = write_sweep(tmp_path, sequential_sweep, color_class_dataset)
    output_directory = tmp_path / "out"

    with tracker.start_then_kill(arguments):
        wait_until(lambda: tracker.find_process_ids("budget=6,"))
        assert "sweep: running" in cli("status", output_directory)[1]
    assert "sweep: interrupted" in cli("status", output_directory)[1]
    tracker.wait_until_all_exit()
    [first_result_path] = output_directory.glob("runs/*/result.json")
    first_result_signature = get_file_signatures([first_result_path])

    with tracker.start_then_kill(arguments, stderr=subprocess.PIPE) as process:
        trial_pids = wait_until(lambda: tracker.find_process_ids("budget=6,"))
        os.kill(trial_pids[0], signal.SIGKILL)
        _, stderr = process.communicate()
    assert process.returncode == 1
    assert "budget=6,seed=0 failed" in stderr
    assert "exited with code -9" in stderr
    assert "budget=9,seed=0: finished" in stderr
    assert "exited with code -9" in (output_directory / "dashboard.html").read_text()

    completed = run_process([*COMMAND, *arguments], **tracker.variables)
    assert completed.returncode == 0, completed.stderr
    assert completed.stderr.count("finished") == 1
    assert get_file_signatures([first_result_path]) == first_result_signature
    results = [load_json(output_directory / "runs" / f"budget={budget},seed=0" / "result.json") for budget in BUDGETS]
    expected_rows = [
        [str(result["num_parts"]), f"{100 * result['metrics']['test/accuracy']:.1f}"] for result in results
    ]
    assert [line.split() for line in completed.stdout.splitlines() if re.match(r" +\d", line)] == expected_rows
    tracker.wait_until_all_exit()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
@pytest.mark.parametrize("phase", ["planning", "starting_ray", "running_trials"])
def test_sweep_exits_on_signal_and_leaves_no_process(color_class_dataset, tracker, tmp_path, phase, signal_number):
    with tracker.start_then_kill(write_sweep(tmp_path, BUDGET_SWEEP, color_class_dataset)) as process:
        phase_conditions = {
            "planning": lambda: "libtorch" in Path(f"/proc/{process.pid}/maps").read_text(),
            "starting_ray": lambda: tracker.find_process_ids("raylet"),
            "running_trials": lambda: tracker.find_process_ids("budget=3,"),
        }
        wait_until(phase_conditions[phase])

        process.send_signal(signal_number)

        assert process.wait(EXIT_TIMEOUT_SECONDS) == 128 + signal_number
    tracker.wait_until_all_exit()
    assert not list(tmp_path.glob("out/trials/*.outcome"))


@pytest.fixture
def two_node_cluster(tmp_path):
    """Yields the address of a Ray cluster with one declared GPU per node, and the variables that authenticate to it."""
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "sitecustomize.py").write_text(TRIAL_BARRIER_SCRIPT.format(factor="kernel", trial_count=2))
    auth_variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": uuid.uuid4().hex}
    environment = os.environ | NO_TELEMETRY_ENVIRONMENT | LOOPBACK_ENVIRONMENT | auth_variables
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": prepend_to_python_path(tmp_path)}
    command = [sys.executable, "-c", TWO_NODE_CLUSTER_SCRIPT]
    with subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as cluster:
        yield cluster.stdout.readline().strip(), auth_variables


def test_sweep_distributes_trials_over_two_nodes_and_reuses_models(two_node_cluster, vehicle_dataset, tmp_path):
    sweep = {
        "recipe": "deepvoting",
        "settings": CPU_DETECTOR_SETTINGS,
        "grid": {"kernel": {"small": {"model.kernel_size": 5}, "large": {}}, "model.true_scale": [False, True]},
        "shared": {"model.scale_run": "scalenet"},
    }
    address, auth_variables = two_node_cluster
    command = [*COMMAND, *write_sweep(tmp_path, sweep, vehicle_dataset), f"--address={address}"]

    completed = run_process(command, **auth_variables, WANDB_MODE="offline")

    assert completed.returncode == 0, completed.stderr
    logs = [path.read_text() for path in tmp_path.glob("out/trials/*.log")]
    placements = [re.search(r"node (?P<node>\w+).*GPUs (?P<gpus>.*)", log) for log in logs]
    assert len(placements) == 5
    assert len({placement["node"] for placement in placements}) == 2
    assert {placement["gpus"] for placement in placements} == {"[0]"}
    for run_directory in tmp_path.glob("out/runs/*true_scale*"):
        is_retest = "true_scale=true" in run_directory.name
        assert (run_directory / "model").exists() != is_retest
        assert load_json(run_directory / "result.json")["scale"] == ("true" if is_retest else "predicted")
        [wandb_path] = run_directory.glob("wandb/offline-run-*/*.wandb")
    wandb_records = run_process([sys.executable, "-m", "wandb", "leet", "inspect", "--json", wandb_path]).stdout
    for expected in ('"kernel"', '"sweep"', run_directory.name, "test/L0/mAP"):
        assert expected in wandb_records


def test_search_prunes_running_trial_and_connects_only_to_loopback(vehicle_dataset, tmp_path):
    search = {"space": {"model.dropout": {"low": 0.1, "high": 0.5}}, "trials": 2}
    settings = CPU_DETECTOR_SETTINGS | {"trainer.max_epochs": 25}
    sweep = {"recipe": "deepvoting", "settings": settings, "search": search, "gpus": 0}
    command = [sys.executable, "-c", PRUNE_SECOND_TRIAL_SCRIPT, *write_sweep(tmp_path, sweep, vehicle_dataset)]

    completed = run_in_loopback_namespace(command, tmp_path / "trace", WANDB_MODE="offline")

    assert completed.returncode == 0, completed.stderr
    assert "trial-001: pruned" in completed.stderr
    assert "trial-000" in completed.stdout
    assert not (tmp_path / "out/runs/trial-001/result.json").exists()


def test_ddp_trial_produces_one_run_inside_a_slurm_step(vehicle_dataset, tmp_path):
    settings = CPU_DETECTOR_SETTINGS | {"trainer.devices": 2}
    sweep = {"recipe": "deepvoting", "settings": settings, "grid": {"model.dropout": [0.2]}, "gpus": 0}
    slurm_variables = {"SLURM_NTASKS": "4", "SLURM_NTASKS_PER_NODE": "1", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7"}

    command = [*COMMAND, *write_sweep(tmp_path, sweep, vehicle_dataset)]
    completed = run_process(command, WANDB_MODE="offline", **slurm_variables)

    assert completed.returncode == 0, completed.stderr
    [run_directory] = tmp_path.glob("out/runs/*")
    assert load_json(run_directory / "result.json")["hardware"]["processes"] == 2
    assert len(list(run_directory.glob("wandb/offline-run-*"))) == 1


@pytest.mark.gpu
def test_four_trials_share_one_gpu_and_split_the_cores(vehicle_dataset, tmp_path):
    num_cpus = get_local_resources().num_cpus
    if num_cpus < 4:
        pytest.skip("requires four cores")
    grid = {"model.dropout": [0.1, 0.2, 0.3, 0.4]}
    sweep = {"recipe": "deepvoting", "settings": DETECTOR_SETTINGS, "grid": grid, "gpus": 0.25}
    (tmp_path / "sitecustomize.py").write_text(TRIAL_BARRIER_SCRIPT.format(factor="dropout", trial_count=4))
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = [*COMMAND, *write_sweep(tmp_path, sweep, vehicle_dataset)]

    completed = run_process(command, CUDA_VISIBLE_DEVICES=gpu_id, PYTHONPATH=prepend_to_python_path(tmp_path))

    assert completed.returncode == 0, completed.stderr
    run_directories = list(tmp_path.glob("out/runs/*"))
    assert len(run_directories) == 4
    for run_directory in run_directories:
        assert load_json(run_directory / "result.json")["hardware"]["device"] != "cpu"
        log = (tmp_path / "out" / "trials" / f"{run_directory.name}.log").read_text()
        assert f"GPUs [{gpu_id}]" in log
        assert f"OMP_NUM_THREADS is {num_cpus // 4}\n" in log


@pytest.mark.parametrize("module_location", ["working_directory", "python_path"])
@pytest.mark.parametrize("launcher", ["ray", "only"])
def test_sweep_trains_and_retests_user_subclass(vehicle_dataset, tmp_path, monkeypatch, launcher, module_location):
    module_directory = tmp_path / "source"
    module_directory.mkdir()
    (module_directory / "my_module.py").write_text(CUSTOM_MODEL_SOURCE)
    if module_location == "working_directory":
        monkeypatch.chdir(module_directory)
    else:
        monkeypatch.setenv("PYTHONPATH", prepend_to_python_path(module_directory))
    recipe = yaml.safe_load(catalog.find_recipe("deepvoting").read_text())
    recipe["model"]["class_path"] = "my_module.MyModel"
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    settings = CPU_DETECTOR_SETTINGS | {"model.constant": 0.75}
    sweep = {"recipe": "recipe.yaml", "settings": settings, "grid": {"model.nms_iou": [0.3, 0.4]}, "gpus": 0}
    arguments = write_sweep(tmp_path, sweep, vehicle_dataset)
    if launcher == "only":
        arguments += ["--only", json.dumps({"model/nms_iou": 0.4, "seed": 0})]

    completed = run_process([*COMMAND, *arguments])

    assert completed.returncode == 0, completed.stderr
    training_run = tmp_path / "out/runs/nms_iou=0.3,seed=0"
    retest_run = tmp_path / "out/runs/nms_iou=0.4,seed=0"
    assert "my_module.MyModel" in (training_run / "model" / "model.json").read_text()
    assert not (retest_run / "model").exists()
    for run_directory in (training_run, retest_run):
        assert load_json(run_directory / "result.json")["metrics"]["test/constant"] == 0.75


@pytest.mark.slow
def test_sweep_killed_at_random_times_repeats_no_trial_and_leaves_no_process(color_class_dataset, tracker, tmp_path):
    arguments = write_sweep(tmp_path, BUDGET_SWEEP, color_class_dataset)

    def get_result_signatures(output_directory):
        tracker.wait_until_all_exit()
        return get_file_signatures(output_directory.glob("runs/*/result.json"))

    def read_metrics(output_directory):
        return {path.parent.name: load_json(path)["metrics"] for path in output_directory.glob("runs/*/result.json")}

    uninterrupted_directory, *killed_directories = run_with_random_kills(
        lambda output_directory: [*arguments, f"--out={output_directory}"],
        get_result_signatures,
        tmp_path,
        lambda attempt_arguments, _: tracker.start(attempt_arguments),
    )

    expected = read_metrics(uninterrupted_directory)
    assert len(expected) == len(BUDGETS)
    for output_directory in killed_directories:
        assert read_metrics(output_directory) == expected
