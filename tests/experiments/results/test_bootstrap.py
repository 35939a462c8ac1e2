"""The interval of a difference, against SciPy's t intervals and in simulated experiments."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.significance import NOISES, measure_rates
from experiments.results.bootstrap import Estimate, average_estimates, compare_groups
from experiments.results.resampling import compute_replicates
from partwise.metrics.outcomes import Outcomes

IMAGE_COUNT = 16
SOURCE_IDS = [f"image {index}" for index in range(IMAGE_COUNT)]


def estimate_mean(values, source_ids=SOURCE_IDS):
    """Return the estimate of a metric that is the mean of one value for each sample."""
    sample_ids = np.arange(len(values))
    outcomes = Outcomes([], sample_ids, values, {}, {"accuracy": np.column_stack([sample_ids, values])}, np.empty(0))
    return Estimate(values.mean(), compute_replicates(outcomes, source_ids).get("test/accuracy"))


def create_group(values, first_seed=0):
    return {seed: Estimate(value) for seed, value in enumerate(values, first_seed)}


def get_t_half_width(values):
    interval = stats.ttest_1samp(values, 0).confidence_interval()
    return (interval.high - interval.low) / 2


@pytest.mark.parametrize("metric", ["mAP", "accuracy"])
@pytest.mark.parametrize("noise_name", ["seeds", "images"])
def test_at_most_7_percent_of_equal_methods_differ(metric, noise_name):
    rates = measure_rates(metric, IMAGE_COUNT, NOISES[noise_name], 0, num_test_sets=20, seed_counts=(1, 2, 3))

    assert max(rates.false_positive.values()) <= 0.07
    if noise_name == "images":
        assert rates.seed_only_false_positive[3] > 0.2


def test_three_seeds_find_most_large_gains():
    rates = measure_rates("mAP", 100, NOISES["both"], 0.6, num_test_sets=5, seed_counts=(3,))
    assert rates.power[3] > 0.6


def test_consistent_small_gain_on_few_images_is_not_significant():
    rng = np.random.default_rng(0)
    baseline_values = rng.random(IMAGE_COUNT)
    changes = rng.normal(0, 0.05, IMAGE_COUNT)
    values = baseline_values + changes - changes.mean() + 0.002
    group = {seed: estimate_mean(values + 1e-5 * seed) for seed in range(2)}
    baseline = dict.fromkeys(range(2), estimate_mean(baseline_values))

    difference = compare_groups(group, baseline)

    assert (difference.kind, difference.num_images, difference.is_significant) == ("bootstrap", IMAGE_COUNT, False)
    assert difference.half_width == pytest.approx(get_t_half_width(changes), rel=0.15)
    seed_only_difference = compare_groups(group, create_group([baseline_values.mean()] * 2))
    assert (seed_only_difference.kind, seed_only_difference.is_significant) == ("seeds", True)


def test_one_seed_has_an_interval_over_images_and_is_never_significant():
    values = np.random.default_rng(0).random(IMAGE_COUNT)

    difference = compare_groups({0: estimate_mean(values + 5)}, {0: estimate_mean(values / 2)})

    assert (difference.kind, difference.is_significant) == ("images", False)
    assert 0 < difference.half_width < difference.mean
    assert compare_groups(create_group([2]), create_group([1, 0.5]))[:3] == (1.25, None, "none")
    assert compare_groups({}, create_group([1])) is None


def test_runs_on_other_images_get_the_paired_t_interval_of_their_common_seeds():
    values = np.random.default_rng(0).random((7, IMAGE_COUNT))
    group = {seed: estimate_mean(values[seed]) for seed in range(4)}
    baseline = {seed: estimate_mean(values[4 + seed], ["other", *SOURCE_IDS[1:]]) for seed in range(3)}

    difference = compare_groups(group, baseline)

    expected = (values[:3] - values[4:]).mean(axis=1)
    assert difference == (pytest.approx(expected.mean()), pytest.approx(get_t_half_width(expected)), "seeds", 3, None)


def test_groups_without_common_seeds_are_independent_samples():
    difference = compare_groups(create_group([5, 6, 8]), create_group([1, 2], first_seed=10))
    assert difference.half_width == pytest.approx(np.hypot(get_t_half_width([5, 6, 8]), get_t_half_width([1, 2])))


def test_replicates_do_not_depend_on_the_order_or_the_repetition_of_images():
    values = np.random.default_rng(0).random(IMAGE_COUNT)
    expected = estimate_mean(values).replicates

    actual = estimate_mean(np.tile(values[::-1], 4), 4 * SOURCE_IDS[::-1]).replicates

    assert actual[:2] == expected[:2] == (expected.key, IMAGE_COUNT)
    np.testing.assert_allclose(actual.values, expected.values)
    assert estimate_mean(values, ["one image"] * IMAGE_COUNT).replicates is None


def test_average_of_estimates_is_the_estimate_of_the_average():
    levels = np.random.default_rng(0).random((3, IMAGE_COUNT))
    expected = estimate_mean(levels.mean(axis=0))

    actual = average_estimates([estimate_mean(values) for values in levels])

    assert (actual.value, actual.replicates.key) == (pytest.approx(expected.value), expected.replicates.key)
    np.testing.assert_allclose(actual.replicates.values, expected.replicates.values)
    assert average_estimates([expected, Estimate(0.5)]).replicates is None
