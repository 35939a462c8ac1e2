"""Rare classes that lie within one quantile bin."""

import numpy as np
import pytest
import torch
from sklearn.ensemble import AdaBoostClassifier
from sklearn.metrics import average_precision_score
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.class_weight import compute_sample_weight

from boosting.binning.matrix import BinnedMatrix
from tests.boosting.helpers import fit_classifier, get_all_bins

NUM_SAMPLES = 2000
RARE_FEATURES = np.random.default_rng(0).random((NUM_SAMPLES, 3))
FIRST, SECOND, THIRD = RARE_FEATURES.T
IS_IN_MIDDLE = np.abs(FIRST - 0.42) < 0.005
RARE_LABELS = {
    "upper_tail": FIRST > 0.99,
    "lower_tail": FIRST < 0.01,
    "both_tails": np.abs(FIRST - 0.5) > 0.495,
    "middle": IS_IN_MIDDLE,
    "across_a_quantile": np.abs(FIRST - np.median(FIRST)) < 0.005,
    "rare_negatives": ~IS_IN_MIDDLE,
    "three_samples": np.sort(FIRST)[-4] < FIRST,
    "either_feature": (FIRST > 0.995) | (SECOND < 0.005),
    "multiclass": np.select([FIRST > 0.99, FIRST > 0.98, IS_IN_MIDDLE, SECOND < 0.01, THIRD > 0.5], [1, 2, 3, 4, 5]),
    "multilabel": np.column_stack([FIRST > 0.99, IS_IN_MIDDLE, SECOND < 0.01]).astype(int),
}
SAMPLE_WEIGHTS = {
    "balanced": compute_sample_weight("balanced", IS_IN_MIDDLE),
    "heavy_positives": np.where(IS_IN_MIDDLE, 10_000, 1),
    "light_positives": np.where(IS_IN_MIDDLE, 0.01, 1),
    "fractional": np.random.default_rng(1).exponential(size=NUM_SAMPLES),
    "repeat_counts": np.random.default_rng(1).integers(4, size=NUM_SAMPLES),
}


def bin_with_labels(features, is_positive, **options):
    signed_labels = np.where(np.atleast_2d(is_positive), 1, -1).astype(np.int8)
    return BinnedMatrix.from_array(features, signed_labels=signed_labels, **options)


@pytest.mark.parametrize("case", RARE_LABELS)
def test_classifier_separates_a_rare_class_with_default_bins(case):
    classifier = fit_classifier(RARE_FEATURES, RARE_LABELS[case], n_rounds=10, calibration_share=0)
    assert classifier.score(RARE_FEATURES, RARE_LABELS[case]) == 1


@pytest.mark.parametrize("case", SAMPLE_WEIGHTS)
def test_classifier_separates_a_weighted_rare_class(case):
    weights = SAMPLE_WEIGHTS[case]
    classifier = fit_classifier(RARE_FEATURES, IS_IN_MIDDLE, weights, n_rounds=10, calibration_share=0)
    assert classifier.score(RARE_FEATURES, IS_IN_MIDDLE, weights) == 1


def test_classifier_ranks_a_rare_class_with_label_noise_like_scikit_learn_adaboost():
    rng = np.random.default_rng(2)
    noisy_labels = IS_IN_MIDDLE ^ (rng.random(NUM_SAMPLES) < 0.003)
    test_features = rng.random((10_000, 3))
    test_labels = np.abs(test_features[:, 0] - 0.42) < 0.005
    baseline = AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=15, random_state=0)
    baseline_margins = baseline.fit(RARE_FEATURES, noisy_labels).decision_function(test_features)

    margins = fit_classifier(RARE_FEATURES, noisy_labels).decision_function(test_features)

    assert average_precision_score(test_labels, margins) > average_precision_score(test_labels, baseline_margins) - 0.03


def test_binned_matrix_isolates_a_class_of_single_values():
    identifiers = np.arange(NUM_SAMPLES) % 300
    is_positive = np.isin(identifiers, [12, 137, 250])
    [bins] = get_all_bins(bin_with_labels(identifiers[:, None], is_positive))
    assert not set(bins[is_positive]) & set(bins[~is_positive])


def test_binned_matrix_keeps_the_quantiles_of_overlapping_classes():
    rng = np.random.default_rng(0)
    labels = np.arange(NUM_SAMPLES) % 10
    features = rng.normal(size=(NUM_SAMPLES, 50)) + 0.5 * rng.normal(size=(10, 50))[labels]
    matrix = bin_with_labels(features, labels == np.arange(10)[:, None])
    assert torch.equal(matrix.edges, BinnedMatrix.from_array(features).edges)


@pytest.mark.parametrize("num_bins", [2, 8, 32, 256])
def test_class_boundaries_leave_no_bin_empty(num_bins):
    is_positive = (FIRST * 200).astype(int) == np.arange(0, 200, 5)[:, None]
    bins = get_all_bins(bin_with_labels(RARE_FEATURES, is_positive, num_bins=num_bins))
    assert [len(np.unique(column_bins)) for column_bins in bins] == [num_bins] * 3


def test_class_boundaries_treat_integer_weights_as_repeat_counts():
    repeat_counts = SAMPLE_WEIGHTS["repeat_counts"]
    weighted = bin_with_labels(RARE_FEATURES, IS_IN_MIDDLE, weights=repeat_counts.astype(float))
    repeated = bin_with_labels(RARE_FEATURES.repeat(repeat_counts, axis=0), IS_IN_MIDDLE.repeat(repeat_counts))
    assert torch.equal(weighted.edges, repeated.edges)


@pytest.mark.gpu
@pytest.mark.parametrize("case", SAMPLE_WEIGHTS)
def test_class_boundaries_on_gpu_match_cpu(case):
    weights = SAMPLE_WEIGHTS[case].astype(float)
    expected = bin_with_labels(RARE_FEATURES, IS_IN_MIDDLE, weights=weights)
    actual = bin_with_labels(RARE_FEATURES, IS_IN_MIDDLE, weights=weights, device="cuda")
    assert actual.compute_checksum() == expected.compute_checksum()
