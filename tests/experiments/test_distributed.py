"""Training and testing with two DDP processes on the CPU."""

import json
import sys

import numpy as np
import pytest

from experiments.results.bootstrap import read_replicates
from experiments.results.images import read_outcomes
from tests.experiments.run_files import get_train_arguments, load_metric_rows, load_metrics, write_tiny_dataset
from tests.helpers import COMMAND, DETECT_ARGS, ON_CPU, PART_SHARING_ARGS, get_model_arguments, load_json
from tests.processes import run_in_loopback_namespace, run_process

# The command with a short timeout. Rank 1 takes longer than that in each method of DELAYED_METHODS.
DELAYING_COMMAND = """
import datetime, functools, os, sys, time
import torch
from experiments.cli import main
from experiments.training import distributed
from lightning_modules import DeepVoting

def add_delay(method_name):
    method = getattr(DeepVoting, method_name)
    @functools.wraps(method)
    def delayed_method(self, *args):
        time.sleep(5 * self.global_rank)
        return method(self, *args)
    setattr(DeepVoting, method_name, delayed_method)

def shorten_timeout(self, stage):
    torch.distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=4))

DeepVoting.setup = shorten_timeout  # After the rendezvous, which waits for the other rank's imports
for name in os.environ["DELAYED_METHODS"].split():
    add_delay(name)
sys.exit(main())
"""


def run_command(*arguments):
    """Return the command's stdout. Each process has one thread, since sums over several threads round differently."""
    finished = run_process([*COMMAND, *map(str, arguments), ON_CPU], OMP_NUM_THREADS="1")
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def assert_equal_outcomes(actual_directory, expected_directory):
    assert read_replicates(actual_directory)
    for read_file in (read_outcomes, read_replicates):
        np.testing.assert_equal(read_file(actual_directory), read_file(expected_directory))


def test_ddp_test_metrics_equal_single_process_metrics(deepvoting_run, tmp_path):
    def run_test(process_count):
        # 21 samples make 7 batches, so the second rank gets one batch as padding.
        settings = ["--data.levels=[0,1,3]", "--data.batch_size=3", "--model.cache=false"]
        options = ["--json", f"--trainer.devices={process_count}", "--out", tmp_path / str(process_count)]
        return json.loads(run_command("test", deepvoting_run, *settings, *options))

    single_process_result = run_test(1)
    ddp_result = run_test(2)

    assert ddp_result["hardware"]["processes"] == 2
    assert single_process_result["metrics"]["test/L0/mAP"] > 0.3
    assert ddp_result["metrics"] == single_process_result["metrics"]
    assert_equal_outcomes(tmp_path / "2", tmp_path / "1")


def test_ddp_writes_one_run_that_a_single_process_can_test(cli, vehicle_dataset, tmp_path):
    settings = ["--trainer.devices=2", "--trainer.max_epochs=3", "--data.levels=[0,2]", "--best_metric=val/mAP"]

    stdout = run_command(*get_train_arguments(vehicle_dataset, tmp_path, *settings))

    assert stdout.count("The run is in") == 1
    last_row = load_metric_rows(tmp_path)[-1]
    assert (last_row["epoch"], last_row["step"]) == ("3", "9")
    single_process_result = json.loads(cli("test", tmp_path, "--json", ON_CPU)[1])
    assert single_process_result["hardware"]["processes"] == 1
    ddp_metrics = load_metrics(tmp_path)
    for key, value in single_process_result["metrics"].items():
        assert ddp_metrics[key] == pytest.approx(value, abs=1e-4)


def test_ddp_categorizer_equals_single_process_categorizer(color_class_dataset, tmp_path, monkeypatch):
    settings = get_model_arguments(PART_SHARING_ARGS | {"rounds": 120, "fusion": "late", "global_rounds": 10})
    single_process_run = tmp_path / "single"
    ddp_run = tmp_path / "ddp"

    for process_count, run_directory in ((1, single_process_run), (2, ddp_run)):
        monkeypatch.setenv("PARTWISE_CACHE", f"{run_directory}-cache")
        options = ["--data.root", color_class_dataset, "--out", run_directory, f"--trainer.devices={process_count}"]
        run_command("train", "categorize", *options, *settings)

    assert load_json(ddp_run / "result.json")["hardware"]["processes"] == 2
    assert load_metrics(ddp_run) == load_metrics(single_process_run)
    assert_equal_outcomes(ddp_run, single_process_run)
    for file_name in ("metrics.csv", "model/model.safetensors"):
        assert (ddp_run / file_name).read_bytes() == (single_process_run / file_name).read_bytes()


def test_ddp_trains_detect_with_loopback_sockets_only(shape_dataset, tmp_path):
    settings = get_model_arguments(DETECT_ARGS | {"num_views": 1})
    settings += ["--data.min_epoch_size=0", "--data.levels=[0,2]", "--trainer.devices=2", "--trainer.max_epochs=10"]
    command = [*COMMAND, "train", "detect", f"--data.root={shape_dataset}", f"--out={tmp_path}", *settings]

    finished = run_in_loopback_namespace(command, tmp_path / "trace", OMP_NUM_THREADS="1")

    assert finished.returncode == 0, finished.stderr
    assert load_metrics(tmp_path)["test/L0/mAP"] > 0.3


@pytest.mark.parametrize(
    ("delayed_methods", "times_out"), [("on_train_start finalize_model test_step", False), ("backward", True)]
)
def test_timeout_ends_a_stalled_step_but_not_a_long_phase(tmp_path, delayed_methods, times_out):
    script_path = tmp_path / "command.py"
    script_path.write_text(DELAYING_COMMAND)
    settings = ["--trainer.devices=2", "--trainer.max_epochs=1", "--data.num_workers=0", ON_CPU]
    arguments = get_train_arguments(write_tiny_dataset(tmp_path / "data"), tmp_path / "run", *settings)

    finished = run_process([sys.executable, script_path, *arguments], DELAYED_METHODS=delayed_methods)

    assert (finished.returncode != 0) == times_out, finished.stderr
    assert ("Timed out" in finished.stderr) == times_out, finished.stderr
