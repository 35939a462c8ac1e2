"""The booster compared with XGBoost, LightGBM and CatBoost on synthetic responses. Needs the `benchmarks` extra."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.inputs import Inputs
from benchmarks.learners import LEARNERS, Array
from benchmarks.measuring import API, BenchmarkRow, measure_job
from benchmarks.timing import get_peak_memory_gigabytes, get_synchronized_time, print_report

NUM_TEST_SAMPLES = 2000
NUM_LATENT_FACTORS = 64
NUM_GENERATION_CHUNKS = 50  # Keeps the float64 intermediates from setting the peak memory.
MAX_ROUNDS = 1000
NUM_EVALUATED_STAGES = 40
TARGET_ACCURACY_FRACTION = 0.98


class ProblemShape(NamedTuple):
    num_samples: int
    num_features: int
    num_categories: int
    target_seconds: float  # Approximate duration of each learner's longest fit.


SHAPES = {
    "voc": ProblemShape(5011, 1000, 20, 8),
    "mit67": ProblemShape(5360, 3350, 67, 20),
    "cub": ProblemShape(6000, 10_000, 200, 40),
    "small": ProblemShape(400, 60, 5, 1),
    "tall": ProblemShape(200_000, 50, 8, 5),
}


class LearnerResult(NamedTuple):
    first_round_seconds: float  # Includes the setup, which is mostly binning.
    seconds_per_round: float
    accuracy_by_round_count: dict[int, float]
    peak_gigabytes: float

    @property
    def best_accuracy(self) -> float:
        return max(self.accuracy_by_round_count.values())

    def estimate_seconds_to_accuracy(self, target_accuracy: float) -> float | None:
        """Return the training time until `target_accuracy` is first reached, or None if it never is."""
        for round_count, accuracy in self.accuracy_by_round_count.items():
            if accuracy >= target_accuracy:
                return self.first_round_seconds + (round_count - 1) * self.seconds_per_round
        return None


def generate_responses(num_samples: int, num_features: int, num_categories: int) -> tuple[Array, Array]:
    """Return (N, P) correlated features and (N,) labels: noisy mixtures of latent factors with class-specific means.

    The classes overlap, because on an easy task the baselines soon stop growing trees of full depth.
    """
    rng = np.random.default_rng(0)
    y = rng.permutation(num_samples) % num_categories
    class_means = 0.45 * rng.standard_normal((num_categories, NUM_LATENT_FACTORS))
    factors = class_means[y] + rng.standard_normal((num_samples, NUM_LATENT_FACTORS))
    mixing_matrix = rng.standard_normal((NUM_LATENT_FACTORS, num_features)) / np.sqrt(NUM_LATENT_FACTORS)
    X = np.empty((num_samples, num_features), np.float32)
    for row_indices in np.array_split(np.arange(num_samples), NUM_GENERATION_CHUNKS):
        noise = 0.5 * rng.standard_normal((len(row_indices), num_features))
        X[row_indices] = factors[row_indices] @ mixing_matrix + noise
    return X, y


def measure_learner(learner_name: str, shape: ProblemShape, use_cpu_time: bool) -> LearnerResult:
    """Time a fit of one round and fits of increasing length. Their difference excludes the setup.

    With `use_cpu_time`, the learner has one thread and the clock is the process's CPU time.
    """
    get_time = time.process_time if use_cpu_time else get_synchronized_time
    if use_cpu_time:
        torch.set_num_threads(1)
    X, y = generate_responses(shape.num_samples + NUM_TEST_SAMPLES, shape.num_features, shape.num_categories)
    X_train, X_test = np.split(X, [shape.num_samples])
    y_train, y_test = np.split(y, [shape.num_samples])
    fit_learner = LEARNERS[learner_name]
    fit_learner(X_train[:, :2], y_train, 1)  # Imports the library and compiles its kernels.

    start_time = get_time()
    fit_learner(X_train, y_train, 1)
    first_round_seconds = get_time() - start_time

    num_rounds = 3
    while True:
        start_time = get_time()
        predict_stages = fit_learner(X_train, y_train, num_rounds)
        later_rounds_seconds = max(get_time() - start_time - first_round_seconds, 1e-3)
        if later_rounds_seconds > shape.target_seconds / 2 or num_rounds == MAX_ROUNDS:
            break
        extrapolated_rounds = int(num_rounds * shape.target_seconds / later_rounds_seconds)
        num_rounds = min(extrapolated_rounds, 20 * num_rounds, MAX_ROUNDS)
    peak_gigabytes = get_peak_memory_gigabytes()

    round_counts = np.unique(np.geomspace(1, num_rounds, NUM_EVALUATED_STAGES).round().astype(int)).tolist()
    accuracy_by_round_count = {
        round_count: float((scores.argmax(axis=1) == y_test).mean())
        for round_count, scores in zip(round_counts, predict_stages(X_test, round_counts), strict=True)
    }
    seconds_per_round = later_rounds_seconds / (num_rounds - 1)
    return LearnerResult(first_round_seconds, seconds_per_round, accuracy_by_round_count, peak_gigabytes)


def compare_learners(shape: ProblemShape, baseline_names: list[str], use_cpu_time: bool) -> None:
    """Measure the booster and each baseline in a process of its own, and print a table."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        results = {
            name: executor.submit(measure_learner, name, shape, use_cpu_time).result()
            for name in ("Partwise", *baseline_names)
        }

    # The target is an accuracy that both the booster and the best other library reach.
    partwise_result = results["Partwise"]
    library_accuracies = [result.best_accuracy for name, result in results.items() if not name.startswith("Partwise")]
    best_library_accuracy = max(library_accuracies, default=1.0)
    target_accuracy = TARGET_ACCURACY_FRACTION * min(partwise_result.best_accuracy, best_library_accuracy)

    headings = [
        "",
        "Setup and round 1, s",
        "ms per round",
        "Ratio",
        f"s to {100 * target_accuracy:.1f} %",
        "Best % (rounds)",
        "Peak GB",
    ]
    rows = []
    for name, result in results.items():
        seconds_to_target = result.estimate_seconds_to_accuracy(target_accuracy)
        rows.append(
            [
                name,
                f"{result.first_round_seconds:.2f}",
                f"{1000 * result.seconds_per_round:.1f}",
                f"{result.seconds_per_round / partwise_result.seconds_per_round:.1f}",
                "-" if seconds_to_target is None else f"{seconds_to_target:.2f}",
                f"{100 * result.best_accuracy:.1f} ({max(result.accuracy_by_round_count)})",
                f"{result.peak_gigabytes:.2f}",
            ]
        )
    title = f"{shape.num_samples:,} x {shape.num_features:,} x {shape.num_categories}"
    print_report(f"{title}, CPU time on one thread" if use_cpu_time else title, headings, rows)


def _prepare_fit(learner_name: str, num_features: int) -> Callable[[], object]:
    X, y = generate_responses(3000, num_features, 12)
    LEARNERS[learner_name](X[:, :2], y, 1)  # Imports the library and compiles its kernels.
    return partial(LEARNERS[learner_name], X, y, 30)


def benchmark_boosting(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Yield the booster's row of `python -m benchmarks`."""
    num_features = 500 * scale
    cost = measure_job(_prepare_fit, "Partwise", num_features)
    baseline_cost = measure_job(_prepare_fit, "XGBoost", num_features)
    yield BenchmarkRow("Boosting", API, f"{num_features:,} candidates", cost, "XGBoost", baseline_cost.seconds)


def main() -> None:
    baseline_names = [name for name in LEARNERS if name != "Partwise"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--peers", nargs="+", choices=baseline_names, default=baseline_names, help="the baselines")
    parser.add_argument("--cpu-time", action="store_true", help="measure CPU time on one thread, for a busy machine")
    arguments = parser.parse_args()
    for shape_name in arguments.shapes:
        compare_learners(SHAPES[shape_name], arguments.peers, arguments.cpu_time)


if __name__ == "__main__":
    main()
