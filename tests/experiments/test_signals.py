"""SIGTERM and SIGINT end the command within seconds in every phase, without a traceback or a leftover process."""

import os
import signal
import subprocess
import sys
import uuid
from contextlib import suppress

import pytest

from experiments.signals import SHUTDOWN_TIMEOUT_SECONDS
from experiments.training.run_directory import RunDirectory
from tests.experiments.run_files import get_train_arguments, load_metric_rows
from tests.helpers import DETECT_ARGS, get_model_arguments
from tests.processes import find_processes, run_process, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds leftover processes through /proc")

# The command, with one function replaced so that its phase lasts until the signal. DDP ranks run this script too.
STALLING_COMMAND = """
import os, pathlib, pkgutil, sys, time
from experiments.cli import main

def stall(*args, **kwargs):
    pathlib.Path(os.environ["STALL_MARKER"]).touch()
    time.sleep(600)

owner_name, _, function_name = os.environ["STALLED_FUNCTION"].rpartition(".")
setattr(pkgutil.resolve_name(owner_name), function_name, stall)
sys.exit(main())
"""
FAILING_WORKER_COMMAND = """
import sys
import torch.utils.data
from PIL import Image
from experiments.cli import main

open_image = Image.open

def open_image_in_main_process(*args, **kwargs):
    if torch.utils.data.get_worker_info() is not None:
        raise OSError("simulated read error")
    return open_image(*args, **kwargs)

Image.open = open_image_in_main_process
sys.exit(main())
"""
TRAINING_PHASES = {
    "image check": "PIL.Image.open",
    "feature pass": "partwise.backbones.Backbone.compute_activations",
    "training": "lightning_modules.Detect.training_step",
    "calibration": "lightning_modules.Detect.finalize_model",
    "test": "lightning_modules.Detect.test_step",
    "figures": "lightning_modules.Detect.create_report",
}


@pytest.fixture
def interrupt(tmp_path):
    """Start the command, signal it once `marker_path` exists, and check how it ends."""

    def start_and_signal(arguments, signal_number, target, stalled_function=None, marker_path=None):
        script_path = tmp_path / "command.py"
        script_path.write_text(STALLING_COMMAND)
        marker_path = marker_path or tmp_path / "stalled"
        process_tag = uuid.uuid4().hex
        environment = os.environ | {
            "STALLED_FUNCTION": stalled_function or "lightning_modules.Detect.create_report",
            "STALL_MARKER": str(tmp_path / "stalled"),
            "PARTWISE_CACHE": str(tmp_path / "cache"),
            "PROCESS_TAG": process_tag,
            "WANDB_MODE": "offline",
        }
        log_path = tmp_path / "stderr.log"
        command = [sys.executable, script_path, *arguments]
        with log_path.open("w") as log_file:
            process = subprocess.Popen(command, env=environment, stderr=log_file, start_new_session=True)
        try:
            wait_until(lambda: marker_path.exists() or process.poll() is not None)
            assert process.poll() is None, log_path.read_text()
            send_signal = os.killpg if target == "group" else os.kill
            send_signal(process.pid, signal_number)
            exit_code = process.wait(SHUTDOWN_TIMEOUT_SECONDS + 5)
            wait_until(lambda: not find_processes(process_tag), 10)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

        stderr = log_path.read_text()
        assert exit_code == 128 + signal_number, stderr
        assert "Traceback" not in stderr
        assert stderr.endswith(f"Stopped by {signal_number.name}. Run the same command again to resume.\n")

    return start_and_signal


def get_detect_arguments(data_root, run_directory):
    settings = get_model_arguments(DETECT_ARGS | {"num_views": 1})
    settings += ["--trainer.max_epochs=1", "--data.min_epoch_size=0", "--data.levels=[0]"]
    return ["train", "detect", f"--data.root={data_root}", f"--out={run_directory}", *settings]


@pytest.mark.parametrize(
    ("phase", "signal_number", "target"),
    [
        ("image check", signal.SIGINT, "process"),
        ("feature pass", signal.SIGTERM, "process"),
        ("training", signal.SIGINT, "group"),
        ("calibration", signal.SIGTERM, "group"),
        ("test", signal.SIGTERM, "group"),
        ("figures", signal.SIGINT, "process"),
    ],
)
def test_signal_ends_a_phase_of_train_and_the_run_resumes(
    cli, interrupt, shape_dataset, tmp_path, phase, signal_number, target
):
    arguments = get_detect_arguments(shape_dataset, tmp_path / "run")

    interrupt([*arguments, "--data.num_workers=2"], signal_number, target, TRAINING_PHASES[phase])

    assert not (tmp_path / "run" / "result.json").exists()
    assert cli(*arguments, "--data.num_workers=0")[0] == 0


@pytest.mark.parametrize(("signal_number", "target"), [(signal.SIGTERM, "process"), (signal.SIGINT, "group")])
def test_signal_ends_ddp_training_and_keeps_its_checkpoint(interrupt, vehicle_dataset, tmp_path, signal_number, target):
    run_directory = tmp_path / "run"
    settings = ["--trainer.devices=2", "--trainer.max_epochs=100000", "--data.num_workers=1"]
    checkpoint_path = run_directory / "checkpoints" / "last.ckpt"

    arguments = get_train_arguments(vehicle_dataset, run_directory, *settings)
    interrupt(arguments, signal_number, target, marker_path=checkpoint_path)

    assert RunDirectory(run_directory).find_checkpoint() == checkpoint_path
    assert load_metric_rows(run_directory)


def test_signal_ends_predict_without_partial_predictions(interrupt, deepvoting_run, vehicle_dataset, tmp_path):
    arguments = ["predict", deepvoting_run, vehicle_dataset / "test", "--out", tmp_path / "out"]

    interrupt(arguments, signal.SIGTERM, "process", "partwise.backbones.Backbone.compute_activations")

    assert not (tmp_path / "out" / "predictions.json").exists()


def test_worker_error_is_reported_in_one_line_that_names_the_file(shape_dataset, tmp_path):
    arguments = [*get_detect_arguments(shape_dataset, tmp_path / "run"), "--data.num_workers=2"]

    finished = run_process(
        [sys.executable, "-c", FAILING_WORKER_COMMAND, *arguments], PARTWISE_CACHE=str(tmp_path / "cache")
    )

    assert finished.returncode == 1
    assert "Traceback" not in finished.stderr
    last_line = finished.stderr.splitlines()[-1]
    assert last_line.startswith(f"error: {shape_dataset}")
    assert last_line.endswith("simulated read error")
