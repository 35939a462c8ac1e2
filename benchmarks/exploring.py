"""The time of binning and of one exploring round, for synthetic candidate pools of increasing size."""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from benchmarks.timing import DEVICE, get_peak_memory_gigabytes, get_synchronized_time, measure_seconds, print_report
from boosting import Offer, PartBudgetClassifier, Progress
from boosting.adaboost import Booster, BoosterConfig
from boosting.binning.matrix import BinnedMatrix
from boosting.growers import NativeGrower

NUM_SAMPLES = 5011
NUM_CATEGORIES = 20
LABELS = np.arange(NUM_SAMPLES) % NUM_CATEGORIES
SIGNAL_STRENGTH = 0.8  # Added to uniform noise in [0, 1) where a sample belongs to an informative column's category.
WARMUP_CANDIDATE_COUNT = 2000

FILE_HEADINGS = ["Candidates", "Binning, s", "Round, s", "us per candidate", "Peak GB", "Informative selected"]
DEVICE_HEADINGS = ["Candidates", "Binning, s", "First round, s", "Second, s", "GPU GB", "Informative selected"]


def get_informative_columns(num_candidates: int) -> NDArray[np.int64]:
    """Return each category's informative column. They are evenly spaced, and all other columns are noise."""
    return np.arange(NUM_CATEGORIES) * (num_candidates // NUM_CATEGORIES)


def format_informative_count(selected_columns: NDArray[np.int64], num_candidates: int) -> str:
    informative_count = np.isin(get_informative_columns(num_candidates), selected_columns).sum()
    return f"{informative_count} of {NUM_CATEGORIES}"


def write_pool(path: Path, num_candidates: int) -> None:
    """Write (N, `num_candidates`) float16 responses in row-major order."""
    rng = np.random.default_rng(0)
    informative_columns = get_informative_columns(num_candidates)
    with path.open("wb") as file:
        for label in LABELS:
            responses = rng.random(num_candidates, np.float32)
            responses[informative_columns[label]] += SIGNAL_STRENGTH
            file.write(responses.astype(np.float16).data)


def measure_pool_in_file(path: Path, num_candidates: int) -> list[str]:
    """Fit one round to the memory-mapped pool at `path`, and return a row for `FILE_HEADINGS`."""
    sampler_call_times = []

    def offer_all_candidates(progress: Progress) -> Offer:
        # The sampler is called between binning and the first round.
        sampler_call_times.append(get_synchronized_time())
        return Offer(progress.candidates)

    responses = np.memmap(path, np.float16, "r", shape=(NUM_SAMPLES, num_candidates))
    classifier = PartBudgetClassifier(n_rounds=1, sampler=offer_all_candidates, calibration_share=0)
    start_time = get_synchronized_time()
    classifier.fit(responses, LABELS)
    round_seconds = get_synchronized_time() - sampler_call_times[0]
    binning_seconds = sampler_call_times[0] - start_time
    return [
        f"{num_candidates:,}",
        f"{binning_seconds:.1f}",
        f"{round_seconds:.1f}",
        f"{1e6 * round_seconds / num_candidates:.1f}",
        f"{get_peak_memory_gigabytes():.1f}",
        format_informative_count(classifier.selected_features_, num_candidates),
    ]


def generate_columns(num_candidates: int, is_positive: Tensor, start: int, stop: int) -> Tensor:
    """Return (stop - start, N) random responses on the device of the (C, N) mask `is_positive`."""
    columns = torch.rand(stop - start, NUM_SAMPLES, device=is_positive.device)
    for category_index, column_index in enumerate(get_informative_columns(num_candidates).tolist()):
        if start <= column_index < stop:
            columns[column_index - start] += SIGNAL_STRENGTH * is_positive[category_index]
    return columns


def measure_pool_on_device(num_candidates: int) -> list[str]:
    """Bin responses that are generated on the device, run two rounds, and return a row for `DEVICE_HEADINGS`.

    No file is written, because that of the paper's pool would take 100 GB.
    """
    is_positive = torch.from_numpy(LABELS) == torch.arange(NUM_CATEGORIES)[:, None]
    read_columns = partial(generate_columns, num_candidates, is_positive.to(DEVICE))
    start_time = get_synchronized_time()
    matrix = BinnedMatrix(read_columns, (NUM_SAMPLES, num_candidates), device=DEVICE)
    binning_seconds = get_synchronized_time() - start_time

    signed_labels = torch.where(is_positive, 1, -1)
    balanced_weights = torch.where(is_positive, NUM_CATEGORIES - 1.0, 1.0)
    config = BoosterConfig(sampler=lambda progress: Offer(progress.candidates))
    booster = Booster(NativeGrower(matrix), signed_labels, balanced_weights, config)
    first_round_seconds = measure_seconds(booster.step)
    second_round_seconds = measure_seconds(booster.step)
    return [
        f"{num_candidates:,}",
        f"{binning_seconds:.2f}",
        f"{first_round_seconds:.2f}",
        f"{second_round_seconds:.2f}",
        f"{torch.cuda.max_memory_allocated() / 1e9:.1f}",
        format_informative_count(booster.budget.get_selected_features().numpy(), num_candidates),
    ]


def measure_pool_in_subprocess(num_candidates: int) -> list[str]:
    """Write a temporary pool and measure it in a new process, so that the peak memory is that of the fit alone."""
    with (
        tempfile.TemporaryDirectory() as directory,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor,
    ):
        path = Path(directory, "pool")
        write_pool(path, num_candidates)
        return executor.submit(measure_pool_in_file, path, num_candidates).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", type=int, nargs="+", default=[125_000, 250_000, 500_000, 1_000_000])
    parser.add_argument("--on-card", action="store_true", help="generate the responses on the GPU instead of in a file")
    arguments = parser.parse_args()

    title = f"Exploring at depth 2, {NUM_SAMPLES:,} samples, {NUM_CATEGORIES} categories"
    if arguments.on_card:
        measure_pool_on_device(WARMUP_CANDIDATE_COUNT)  # Loads and compiles the kernels.
        print_report(title, DEVICE_HEADINGS, [measure_pool_on_device(count) for count in arguments.candidates])
    else:
        print_report(title, FILE_HEADINGS, [measure_pool_in_subprocess(count) for count in arguments.candidates])


if __name__ == "__main__":
    main()
