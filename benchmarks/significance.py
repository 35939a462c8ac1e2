"""How often a comparison is marked significant, with and without a true difference, in simulated experiments."""

import argparse
from collections.abc import Iterable, Sequence
from itertools import combinations, product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from experiments.results.bootstrap import Difference, Estimate, compare_groups
from experiments.results.resampling import compute_replicates
from experiments.tables import format_percent, print_table
from partwise.metrics import voc_ap
from partwise.metrics.outcomes import Outcomes, compute_metrics
from partwise.metrics.rankings import GROUND_TRUTH, create_ranking
from partwise.metrics.voc_ap import FloatArray

NUM_CLASSES = 4
PART_PROBABILITY = 0.6  # That an image has a part of a given class
BASE_SKILL = 1.2  # The mean score of a true class or box. Wrong ones have a mean of 0.
NUM_EQUAL_METHODS = 8
SEED_COUNTS = (1, 2, 3, 5)
METRICS = ("mAP", "accuracy")


class Noise(NamedTuple):
    """The standard deviations of three terms of a score. A fourth, of 0.7, is common to all runs on an image.

    Attributes:
        seed: Of a run's skill on all images.
        image: Of a method's score on one image, which all its seeds share.
        interaction: Of one run's score on one image.
    """

    seed: float
    image: float
    interaction: float


NOISES = {"seeds": Noise(0.3, 0, 0.1), "images": Noise(0, 0.5, 0.1), "both": Noise(0.1, 0.3, 0.3)}
SHARED_NOISE = 0.7


class Rates(NamedTuple):
    """By the number of seeds, the fractions of comparisons that are marked significant.

    Attributes:
        false_positive: Between equal methods.
        seed_only_false_positive: The same without replicates.
        power: Between a better method and the others.
        gain: The mean difference in those comparisons.
    """

    false_positive: dict[int, float]
    seed_only_false_positive: dict[int, float]
    power: dict[int, float]
    gain: float


def _create_outcomes(metric: str, scores: FloatArray, has_part: FloatArray) -> Outcomes:
    """Return a run's outcomes from (N, C, 3) `scores`, of one true and two false boxes for each image and class.

    For the accuracy, the three scores of class 0 are those of the true category and of two others.
    """
    sample_ids = np.arange(len(scores))
    outcomes = Outcomes([str(label) for label in range(NUM_CLASSES)], sample_ids, np.empty(0), {}, {}, np.empty(0))
    if metric == "accuracy":
        outcomes.tables[metric] = np.column_stack([sample_ids, scores[:, 0].argmax(axis=1) == 0]).astype(float)
        return outcomes
    row_scores = np.dstack([scores, scores[..., 0]])
    row_outcomes = np.full(row_scores.shape, voc_ap.FALSE_POSITIVE)
    row_outcomes[..., 0] = np.where(has_part * (scores[..., 0] > 0), voc_ap.TRUE_POSITIVE, voc_ap.IGNORED)
    row_outcomes[..., -1] = np.where(has_part, GROUND_TRUTH, voc_ap.IGNORED)
    row_sample_ids, labels, _ = np.indices(row_scores.shape).reshape(3, -1)
    outcomes.rankings[metric] = create_ranking(row_sample_ids, labels, row_scores.ravel(), row_outcomes.ravel())
    return outcomes


def simulate_methods(
    metric: str, num_images: int, noise: Noise, skills: Sequence[float], num_seeds: int, rng: np.random.Generator
) -> list[list[Estimate]]:
    """Draw a test set, and return the estimate of each seed of a method with each of `skills` on it."""
    shape = (num_images, NUM_CLASSES, 3)
    source_ids = [f"{source_id:x}" for source_id in rng.integers(2**60, size=num_images)]
    has_part = (rng.random(shape[:2]) < PART_PROBABILITY).astype(float)
    shared_scores = rng.normal(0, SHARED_NOISE, shape)
    methods = []
    for skill in skills:
        method_scores = shared_scores + rng.normal(0, noise.image, shape)
        estimates = []
        for _ in range(num_seeds):
            scores = method_scores + rng.normal(0, noise.interaction, shape)
            scores[..., 0] += rng.normal(skill, noise.seed)
            outcomes = _create_outcomes(metric, scores, has_part)
            key = f"test/{metric}"
            estimates.append(Estimate(compute_metrics(outcomes)[key], compute_replicates(outcomes, source_ids)[key]))
        methods.append(estimates)
    return methods


def _compare_pairs(pairs: Iterable[tuple[list[Estimate], list[Estimate]]], num_seeds: int) -> list[Difference]:
    differences = (compare_groups(*(dict(enumerate(runs[:num_seeds])) for runs in pair)) for pair in pairs)
    return [difference for difference in differences if difference is not None]


def measure_rates(
    metric: str,
    num_images: int,
    noise: Noise,
    skill_gain: float,
    num_test_sets: int,
    seed_counts: Sequence[int] = SEED_COUNTS,
) -> Rates:
    """On each test set, compare all pairs of `NUM_EQUAL_METHODS` methods, and a better method with each of them."""
    rng = np.random.default_rng(0)
    skills = [BASE_SKILL + skill_gain, *[BASE_SKILL] * NUM_EQUAL_METHODS]
    equal_pairs: list[tuple[list[Estimate], list[Estimate]]] = []
    seed_only_pairs: list[tuple[list[Estimate], list[Estimate]]] = []
    unequal_pairs = []
    for _ in range(num_test_sets):
        better_method, *methods = simulate_methods(metric, num_images, noise, skills, max(seed_counts), rng)
        equal_pairs += combinations(methods, 2)
        seed_only_pairs += combinations([[Estimate(run.value) for run in runs] for runs in methods], 2)
        unequal_pairs += [(better_method, method) for method in methods]

    rates = [
        {count: fmean(each.is_significant for each in _compare_pairs(pairs, count)) for count in seed_counts}
        for pairs in (equal_pairs, seed_only_pairs, unequal_pairs)
    ]
    gain = fmean(difference.mean for difference in _compare_pairs(unequal_pairs, max(seed_counts)))
    return Rates(rates[0], rates[1], rates[2], gain)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.significance", description=__doc__)
    parser.add_argument("--images", nargs="+", type=int, default=[16, 100, 500], help="the sizes of the test sets")
    parser.add_argument("--test-sets", type=int, default=40, help="the number of test sets for each row")
    parser.add_argument("--skill-gain", type=float, default=0.6, help="the better method's advantage in score")
    args = parser.parse_args()

    rows = []
    for metric, num_images, noise_name in product(METRICS, args.images, NOISES):
        rates = measure_rates(metric, num_images, NOISES[noise_name], args.skill_gain, args.test_sets)
        cells = [" / ".join(format_percent(rate) for rate in by_count.values()) for by_count in rates[:3]]
        rows.append([metric, str(num_images), noise_name, *cells, format_percent(rates.gain)])
    headings = ["Metric", "Images", "Noise", "No difference", "The same, seeds only", "True gain", "Gain"]
    print_table(f"% marked significant with {' / '.join(map(str, SEED_COUNTS))} seeds", headings, rows)


if __name__ == "__main__":
    main()
