"""Times a short `detect` sweep on one GPU from a cold cache: four trials at a time, then one at a time."""

import argparse
import os
import socket
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean

import torch

from benchmarks.dashboard import METRIC_KEYS
from benchmarks.inputs import Inputs
from benchmarks.measuring import CLI, BenchmarkRow, measure_command
from benchmarks.timing import measure_seconds, print_report
from experiments.progress import RunProgress, write_progress
from experiments.sweep_directory import SweepDirectory
from experiments.sweeping.cluster import get_local_resources
from experiments.sweeping.heartbeat import Heartbeat, write_heartbeat
from experiments.sweeping.running import plan_sweep
from partwise.io.files import read_json, write_json

CATEGORIZE_SWEEP = """
recipe: categorize
settings: {model.backbone: resnet18.a1_in1k, model.num_candidates: 3000, model.rounds: 100}
grid: {model.budget: [50, 200]}
gpus: 0
cpus: 1
"""
DETECT_SWEEP = """
recipe: detect
settings: {model.num_views: 800, trainer.max_epochs: 4, data.levels: [0]}
grid: {model.lr: [0.001, 0.002, 0.003, 0.004]}
"""
# As sitecustomize.py, it logs each rename that completes a feature cache entry.
LOG_CACHE_WRITES_SCRIPT = """
import os, sys

def log_cache_write(event, arguments):
    if event == "os.rename" and "features" in str(arguments[1]):
        with open(os.environ["PARTWISE_CACHE"] + ".log", "a") as log_file:
            print(arguments[1], file=log_file)

sys.addaudithook(log_cache_write)
"""


def benchmark_sweep(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Compare a CPU sweep of `2 * scale` trials with the same trials as plain processes, both from a cold cache."""
    work_directory = inputs.root / f"sweep-{scale}"
    work_directory.mkdir()
    sweep_path = work_directory / "sweep.yaml"
    sweep_path.write_text(CATEGORIZE_SWEEP)
    (work_directory / "sitecustomize.py").write_text(LOG_CACHE_WRITES_SCRIPT)
    python_path = os.pathsep.join([str(work_directory), *filter(None, [os.environ.get("PYTHONPATH")])])
    variables = {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
    overrides = [f"--data.root={inputs.get_class_dataset(80, 80)}", f"--sweep.seeds={list(range(scale))}"]

    def run_plain_trial(arguments: Sequence[str]) -> None:
        measure_command(*arguments, PARTWISE_CACHE=str(work_directory / "plain-cache"), **variables)

    scheduler = plan_sweep(sweep_path, work_directory / "plain", overrides)
    trial_arguments = [trial.prepare_arguments(scheduler.directory) for trial in scheduler.trials]
    with ThreadPoolExecutor(get_local_resources().num_cpus) as pool:
        baseline_seconds = measure_seconds(lambda: list(pool.map(run_plain_trial, trial_arguments)))

    sweep_arguments = ["sweep", sweep_path, "--out", work_directory / "sweep", *overrides]
    cost = measure_command(*sweep_arguments, PARTWISE_CACHE=str(work_directory / "sweep-cache"), **variables)
    cache_writes = (work_directory / "sweep-cache.log").read_text().splitlines()
    entry_count = len(set(cache_writes))
    if len(cache_writes) != entry_count:
        raise RuntimeError(f"the sweep wrote its {entry_count} cache entries {len(cache_writes)} times")
    yield BenchmarkRow("Sweeping", CLI, f"{2 * scale} trials", cost, "Plain processes", baseline_seconds)


def write_running_sweep(directory: SweepDirectory, trial_count: int) -> None:
    """Write a sweep whose trials have finished, except for a tenth that is running."""
    names = [f"kernel_size=15,seed={seed}" for seed in range(trial_count)]
    entries = [{"name": name, "factors": {"model.kernel_size": 15}, "shared": False} for name in names]
    directory.write_manifest("benchmark", {}, entries)
    running_names = names[::10]
    for name in names:
        run_path = directory.get_run_path(name)
        run_path.mkdir(parents=True)
        if name in running_names:
            progress = RunProgress("training", time.time(), "node", 1, "cuda:0", 3, 20, 30, 200, seconds_left=100)
            write_progress(run_path, progress)
        else:
            result = {"metrics": dict.fromkeys(METRIC_KEYS, 1 / 3), "num_parts": 18, "seconds": 120}
            write_json(run_path / "result.json", result)
    statuses = dict.fromkeys(running_names, "running")
    write_heartbeat(directory, Heartbeat(str(directory.root), socket.gethostname(), os.getpid(), time.time(), statuses))


def benchmark_status(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Compare `partwise status` of `100 * scale` trials with only starting the command."""
    directory = SweepDirectory(inputs.root / f"status-{scale}")
    write_running_sweep(directory, 100 * scale)
    cost = measure_command("status", directory.root)
    yield BenchmarkRow("Status", CLI, f"{100 * scale:,} trials", cost, "--help", measure_command("--help").seconds)


def measure_shared_gpu(data_root: Path, trials_per_gpu: int, overrides: Sequence[str]) -> list[str]:
    """Run `DETECT_SWEEP` on the first visible GPU, and return its table row."""
    gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    with tempfile.TemporaryDirectory() as work_directory:
        sweep_path = Path(work_directory, "sweep.yaml")
        sweep_path.write_text(DETECT_SWEEP)
        output_directory = Path(work_directory, "out")
        arguments = [f"--data.root={data_root}", f"--out={output_directory}", f"--sweep.gpus={1 / trials_per_gpu}"]
        cost = measure_command("sweep", sweep_path, *arguments, *overrides, CUDA_VISIBLE_DEVICES=gpu_id)
        trial_seconds = [read_json(path)["seconds"] for path in output_directory.glob("runs/*/result.json")]
    return [str(trials_per_gpu), f"{cost.seconds:.1f}", f"{fmean(trial_seconds):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.sweeping",
        description=__doc__,
        epilog="Other options, such as --trainer.max_epochs=10, are passed to `partwise sweep`.",
    )
    parser.add_argument("data_root", type=Path, help="a dataset with annotated parts")
    parser.add_argument("--trials-per-gpu", type=int, nargs="+", default=[4, 1], help="default: 4 1")
    arguments, overrides = parser.parse_known_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark requires a CUDA GPU")

    rows = []
    for trials_per_gpu in arguments.trials_per_gpu:
        rows.append(measure_shared_gpu(arguments.data_root, trials_per_gpu, overrides))
        print(" | ".join(rows[-1]), flush=True)
    print_report("A `detect` sweep from a cold cache", ["Trials per GPU", "Sweep, s", "Mean trial, s"], rows)


if __name__ == "__main__":
    main()
