"""Groups runs into experiments, finds their baselines, and computes means and confidence intervals."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from math import fsum, sqrt
from statistics import fmean
from typing import NamedTuple

from scipy.special import stdtrit

from experiments.results.bootstrap import UPPER_QUANTILE, Estimate, average_estimates
from experiments.results.factors import Factors, is_data_factor
from experiments.results.runs import MISSING_VALUE, Run, list_factors


@dataclass(eq=False)
class Experiment:
    """Runs that differ only in their seed, and in merged factors.

    Attributes:
        factors: The value of every factor, which can be `MISSING_VALUE`.
        runs: At least one run.
    """

    factors: Factors
    runs: list[Run]

    @property
    def datasets(self) -> frozenset[str]:
        """One dataset, unless a merged factor selects the data."""
        return frozenset(run.dataset for run in self.runs)

    def has_values(self, values: Mapping[str, str]) -> bool:
        return all(self.factors.get(factor) == value for factor, value in values.items())


class MeanInterval(NamedTuple):
    """A mean over seeds, with the half-width of its 95 % confidence interval if there are several."""

    mean: float
    half_width: float | None
    num_seeds: int


def group_experiments(runs: Sequence[Run], merged_factors: Collection[str] = ()) -> list[Experiment]:
    factors = [factor for factor in list_factors(runs) if factor not in merged_factors]
    runs_by_values = defaultdict(list)
    for run in runs:
        runs_by_values[tuple(run.factors.get(factor, MISSING_VALUE) for factor in factors)].append(run)
    return [Experiment(dict(zip(factors, values, strict=True)), group) for values, group in runs_by_values.items()]


def find_baseline(
    experiment: Experiment, candidates: Sequence[Experiment], baseline_factors: Collection[str], swept: Collection[str]
) -> Experiment | None:
    """Return the candidate to compare `experiment` with, or None unless exactly one qualifies.

    Args:
        experiment: An experiment that is not a baseline.
        candidates: The experiments that have the baseline's values.
        baseline_factors: The factors of those values.
        swept: The factors of sweeps. The baseline must agree in those that both have. In the other factors it agrees
            if it can, since methods have different defaults.
    """
    for factor, value in experiment.factors.items():
        if factor in swept and factor not in baseline_factors and value != MISSING_VALUE:
            candidates = [candidate for candidate in candidates if candidate.factors[factor] in (value, MISSING_VALUE)]
    if not any(map(is_data_factor, baseline_factors)):
        datasets = experiment.datasets
        candidates = [candidate for candidate in candidates if candidate.datasets == datasets]
    for factor, value in experiment.factors.items():
        candidates = [candidate for candidate in candidates if candidate.factors[factor] == value] or candidates
    return candidates[0] if len(candidates) == 1 else None


def _get_estimate(run: Run, metric_key: str, with_replicates: bool) -> Estimate:
    return Estimate(run.metrics[metric_key], run.replicates.get(metric_key) if with_replicates else None)


def _average(estimates: Sequence[Estimate]) -> Estimate:
    return estimates[0] if len(estimates) == 1 else average_estimates(estimates)


def collect_estimates(
    experiments: Sequence[Experiment], metric_keys: Sequence[str], with_replicates: bool = False
) -> dict[str, Estimate]:
    """Return the mean over `experiments` and `metric_keys` by seed, for the seeds that have every combination."""
    estimates_by_seed = defaultdict(list)
    for experiment in experiments:
        run_estimates_by_seed = defaultdict(list)
        for run in experiment.runs:
            if all(key in run.metrics for key in metric_keys):
                estimates = [_get_estimate(run, key, with_replicates) for key in metric_keys]
                run_estimates_by_seed[run.seed].append(_average(estimates))
        for seed, run_estimates in run_estimates_by_seed.items():
            estimates_by_seed[seed].append(_average(run_estimates))
    return {seed: _average(values) for seed, values in estimates_by_seed.items() if len(values) == len(experiments)}


@cache
def compute_t_interval_factor(sample_count: int) -> float:
    """Return the half-width of a mean's 95 % confidence interval, divided by the sample standard deviation."""
    return float(stdtrit(sample_count - 1, UPPER_QUANTILE)) / sqrt(sample_count)


def compute_mean_interval(values: Sequence[float]) -> MeanInterval:
    """Return the mean of one or more `values`, with Student's t interval."""
    mean = fmean(values)
    if len(values) == 1:
        return MeanInterval(mean, None, 1)
    variance = fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return MeanInterval(mean, compute_t_interval_factor(len(values)) * sqrt(variance), len(values))
