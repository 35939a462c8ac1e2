import numpy as np
import pytest
from sklearn.datasets import make_classification, make_multilabel_classification

from tests.boosting.helpers import FEATURES, fit_classifier


def compute_calibration_error(probabilities, outcomes):
    """Return the expected calibration error over ten probability bins."""
    bin_indices = np.minimum(10 * probabilities, 9).astype(int)
    return np.abs(np.bincount(bin_indices, outcomes - probabilities)).sum() / len(bin_indices)


@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.parametrize("num_classes", [2, 5, 12])
def test_probabilities_match_test_accuracy_despite_overfitting(num_classes, budget):
    X, y = make_classification(5000, 80, n_informative=6, n_classes=num_classes, flip_y=0.2, random_state=1)
    parameters = {"budget": budget, "n_rounds": 200, "max_depth": 3}

    def compute_test_error(classifier):
        probabilities = classifier.predict_proba(X[2000:])
        return compute_calibration_error(probabilities.max(axis=1), probabilities.argmax(axis=1) == y[2000:])

    with_holdout = fit_classifier(X[:1000], y[:1000], calibration_share=0.25, **parameters)
    without_holdout = fit_classifier(X[:1000], y[:1000], calibration_share=0, **parameters)

    assert compute_test_error(with_holdout) < 0.07
    assert compute_test_error(without_holdout) > 0.1
    assert compute_test_error(without_holdout.calibrate(X[1000:2000], y[1000:2000])) < 0.05


def test_multilabel_probabilities_match_label_frequencies():
    X, y = make_multilabel_classification(3000, 40, n_classes=15, random_state=0)
    probabilities = fit_classifier(X[:1000], y[:1000], budget=None, n_rounds=100).predict_proba(X[1000:])
    assert compute_calibration_error(probabilities.ravel(), y[1000:].ravel()) < 0.03


@pytest.mark.parametrize("budget", [12, None])
def test_calibration_holdout_does_not_change_the_margins(budget):
    expected = fit_classifier(budget=budget, calibration_share=0)
    actual = fit_classifier(budget=budget, calibration_share=0.25)
    np.testing.assert_allclose(actual.decision_function(FEATURES), expected.decision_function(FEATURES), atol=1e-12)


@pytest.mark.parametrize("weight", [1e-9, 1e9])
def test_probabilities_are_insensitive_to_the_scale_of_the_weights(weight):
    actual = fit_classifier(sample_weight=np.full(len(FEATURES), weight)).predict_proba(FEATURES)
    np.testing.assert_allclose(actual, fit_classifier().predict_proba(FEATURES), atol=0.01)
