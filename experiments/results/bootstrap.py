"""The 95 % confidence interval of a difference between two groups of runs, over test images and seeds together.

Each run stores bootstrap replicates of its test metrics. Runs on the same images draw the same resamples, so their
replicates are paired, and a comparison needs neither their predictions nor random numbers.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from partwise.errors import wrap_read_errors
from partwise.io.files import write_atomically

REPLICATES_FILE_NAME = "replicates.npz"
UPPER_QUANTILE = 0.975  # Of a two-sided 95 % interval

IntervalKind = Literal["bootstrap", "seeds", "images", "none"]
INTERVAL_LABELS: dict[IntervalKind, str] = {
    "bootstrap": "paired bootstrap over test images and seeds",
    "seeds": "over seeds only",
    "images": "paired bootstrap over test images only, from one seed",
    "none": "no interval, from one seed",
}


class Replicates(NamedTuple):
    """One metric on R resamples of the test images.

    Attributes:
        key: Identifies the resamples. Replicates with equal keys are paired.
        num_images: The number of independent test images that determine the metric. It is at least 2.
        values: (R,) in the metric's unit.
    """

    key: str
    num_images: int
    values: NDArray[np.float64]


class Estimate(NamedTuple):
    """One metric of one run."""

    value: float
    replicates: Replicates | None = None


class Difference(NamedTuple):
    """The mean of a group minus that of its baseline.

    Attributes:
        mean: The difference.
        half_width: Of its 95 % interval; None if `kind` is `none`.
        kind: The sources of variation that the interval covers.
        num_seeds: The number of compared runs in the smaller group.
        num_images: The number of resampled test images, if the interval covers them.
    """

    mean: float
    half_width: float | None
    kind: IntervalKind
    num_seeds: int
    num_images: int | None

    @property
    def is_significant(self) -> bool:
        """Whether the interval excludes zero. One seed is never enough, since another could reverse the sign."""
        return self.num_seeds > 1 and self.half_width is not None and abs(self.mean) > self.half_width


def write_replicates(run_directory: Path, replicates: Mapping[str, Replicates]) -> None:
    """Store the `replicates` of a test by metric key. They must share one `key`."""
    [key] = {entry.key for entry in replicates.values()}
    with write_atomically(run_directory / REPLICATES_FILE_NAME) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(
            file,
            key=key,
            metrics=list(replicates),
            num_images=[entry.num_images for entry in replicates.values()],
            values=np.array([entry.values for entry in replicates.values()], np.float32),
        )


def read_replicates(run_directory: Path) -> dict[str, Replicates]:
    """Return the replicates of a run's test metrics by metric key; none for a run that stored none."""
    path = run_directory / REPLICATES_FILE_NAME
    if not path.exists():
        return {}
    with wrap_read_errors(path, "file of bootstrap replicates"), path.open("rb") as file, np.load(file) as arrays:
        key = str(arrays["key"])
        rows = zip(arrays["metrics"].tolist(), arrays["num_images"].tolist(), arrays["values"], strict=True)
        return {metric: Replicates(key, num_images, values.astype(float)) for metric, num_images, values in rows}


def average_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Return the mean of one seed's `estimates`, such as those of several occlusion levels or object classes."""
    value = fmean(estimate.value for estimate in estimates)
    replicates = [estimate.replicates for estimate in estimates if estimate.replicates is not None]
    if len(replicates) < len(estimates):
        return Estimate(value)
    key = "+".join(sorted({entry.key for entry in replicates}))
    num_images = min(entry.num_images for entry in replicates)
    return Estimate(value, Replicates(key, num_images, np.mean([entry.values for entry in replicates], axis=0)))


def _get_squared_quantile(sample_count: int) -> float:
    return float(stdtrit(sample_count - 1, UPPER_QUANTILE)) ** 2


def _compute_seed_term(values: NDArray[np.float64]) -> float:
    """Return the squared half-width of the t interval of the mean of (S,) `values`."""
    return _get_squared_quantile(len(values)) * float(values.var(ddof=1)) / len(values)


def _compute_interaction_variance(replicates: NDArray[np.float64]) -> float:
    """Return the share of the variance of the mean of (S, R) `replicates` that is not common to the S seeds."""
    residuals = replicates - replicates.mean(axis=0)
    return float(residuals.var(axis=1, ddof=1).mean()) / (len(replicates) - 1)


def compare_groups[K: Hashable](
    estimates: Mapping[K, Estimate], baseline_estimates: Mapping[K, Estimate]
) -> Difference | None:
    """Return the difference between two groups of runs, each given by seed, or None if a group is empty.

    With two or more seeds in common, only those are compared, in pairs. Otherwise the groups are independent samples.
    Each source of variation has its own t quantile, since a few seeds and a few images both make percentiles of the
    replicates too narrow. The squared half-widths are added.
    """
    if not estimates or not baseline_estimates:
        return None
    common_seeds = [seed for seed in estimates if seed in baseline_estimates]
    is_paired = len(common_seeds) > 1
    groups = [
        [group[seed] for seed in (common_seeds if is_paired else group)] for group in (estimates, baseline_estimates)
    ]
    num_seeds = min(len(group) for group in groups)

    def get_independent_samples(first: NDArray[np.float64], second: NDArray[np.float64]) -> list[NDArray[np.float64]]:
        if num_seeds == 1:
            return []
        return [first - second] if is_paired else [first, second]

    values, baseline_values = (np.array([estimate.value for estimate in group]) for group in groups)
    mean = float(values.mean() - baseline_values.mean())
    seed_term = sum(map(_compute_seed_term, get_independent_samples(values, baseline_values)))

    replicates = [estimate.replicates for group in groups for estimate in group if estimate.replicates is not None]
    if len(replicates) < len(values) + len(baseline_values) or len({entry.key for entry in replicates}) > 1:
        if num_seeds == 1:
            return Difference(mean, None, "none", num_seeds, None)
        return Difference(mean, math.sqrt(seed_term), "seeds", num_seeds, None)

    num_images = min(entry.num_images for entry in replicates)
    matrix, baseline_matrix = np.split(np.array([entry.values for entry in replicates]), [len(values)])
    image_variance = float((matrix.mean(axis=0) - baseline_matrix.mean(axis=0)).var(ddof=1))
    # A seed's luck on these particular images is part of both variances, and counts once.
    interaction_variance = sum(map(_compute_interaction_variance, get_independent_samples(matrix, baseline_matrix)))
    image_factor = _get_squared_quantile(num_images) * num_images / (num_images - 1)
    squared_half_width = image_factor * image_variance + max(0, seed_term - image_factor * interaction_variance)
    kind: IntervalKind = "images" if num_seeds == 1 else "bootstrap"
    return Difference(mean, math.sqrt(squared_half_width), kind, num_seeds, num_images)
