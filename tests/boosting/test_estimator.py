import subprocess
import sys

import numpy as np
import pytest
import xgboost
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import AdaBoostClassifier
from sklearn.model_selection import train_test_split
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import parametrize_with_checks

from boosting import PartBudgetClassifier
from tests.boosting.helpers import CLASS_INDICES, ENGINES, FEATURES, LABELS_BY_TASK, fit_classifier
from tests.boosting.reference import compute_misclassified_weight, compute_split_error

# Features, labels, number of rounds, and whether the training accuracy must reach 1.
DEGENERATE_CASES = {
    "constant_columns": (np.zeros_like(FEATURES), CLASS_INDICES, 20, False),
    "ties": (FEATURES > 2, CLASS_INDICES, 20, False),
    "duplicate_columns": (FEATURES[:, [3] * 9], CLASS_INDICES, 20, False),
    "perfect_tree": (np.column_stack([FEATURES, CLASS_INDICES]), CLASS_INDICES, 20, True),
    "separable": (FEATURES[:60, :2], FEATURES[:60, 0] > FEATURES[:60, 1], 2000, True),
}


@parametrize_with_checks(
    [
        PartBudgetClassifier(n_rounds=12, device="cpu"),
        PartBudgetClassifier(budget=None, n_rounds=12, max_depth=3, device="cpu"),
        PartBudgetClassifier(budget=5, n_rounds=12, sampler="epsilon_greedy", device="cpu"),
    ]
)
def test_classifier_passes_scikit_learn_check(estimator, check):
    check(estimator)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("load_dataset", [load_digits, load_breast_cancer])
def test_classifier_without_budget_is_as_accurate_as_scikit_learn_adaboost(load_dataset, engine, device):
    X_train, X_test, y_train, y_test = train_test_split(*load_dataset(return_X_y=True), test_size=0.5, random_state=0)
    baseline = AdaBoostClassifier(DecisionTreeClassifier(max_depth=2), n_estimators=150, random_state=0)
    baseline.fit(X_train, y_train)

    classifier = fit_classifier(X_train, y_train, budget=None, n_rounds=150, engine=engine, device=device)

    # XGBoost's GPU implementation breaks ties between splits differently.
    tolerance = 0.02 if (engine, device) == ("xgboost", "cuda") else 0.01
    assert classifier.score(X_test, y_test) >= baseline.score(X_test, y_test) - tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("weight_unit", [None, 1.0, 0.3])
def test_classifier_resumes_cpu_fit_on_gpu(weight_unit):
    sample_weight = None if weight_unit is None else weight_unit * (np.arange(len(FEATURES)) % 4)
    expected = fit_classifier(sample_weight=sample_weight, n_rounds=15)

    actual = fit_classifier(sample_weight=sample_weight, n_rounds=4, warm_start=True)
    actual.set_params(n_rounds=15, device="auto").fit(FEATURES, CLASS_INDICES, sample_weight)

    np.testing.assert_allclose(actual.decision_function(FEATURES), expected.decision_function(FEATURES), atol=1e-9)


def test_classifier_selects_the_informative_features_among_many():
    X = np.random.default_rng(0).normal(size=(600, 2000)).astype(np.float32)
    y = (X[:, 17] > 0) + 2 * (X[:, 1500] > 0)

    classifier = fit_classifier(X[:400], y[:400], budget=2)

    assert classifier.selected_features_.tolist() == [17, 1500]
    assert classifier.score(X[400:], y[400:]) > 0.9


@pytest.mark.parametrize("task", LABELS_BY_TASK)
@pytest.mark.parametrize("depth", [1, 3, 8])
def test_to_xgboost_reproduces_margins_and_contributions(task, depth):
    classifier = fit_classifier(y=LABELS_BY_TASK[task], max_depth=depth, n_global=3, global_rounds=4)
    # Values that equal a threshold test the direction of the comparison.
    has_split = classifier.forest_.feature >= 0
    split_features = classifier.forest_.feature[has_split].numpy()
    row_indices = np.arange(len(split_features)) % len(FEATURES)
    features = FEATURES.astype(np.float32)
    features[row_indices, split_features] = classifier.forest_.threshold[has_split].numpy()

    margins = classifier.decision_function(features)
    contributions, biases = classifier.contributions(features)
    exported = classifier.to_xgboost()
    data = xgboost.DMatrix(features)

    np.testing.assert_allclose(contributions.sum(axis=-1) + biases, margins, atol=1e-12)
    np.testing.assert_allclose(exported.predict(data, output_margin=True), margins, atol=1e-5)
    exported_contributions = exported.predict(data, pred_contribs=True, approx_contribs=True)
    np.testing.assert_allclose(exported_contributions[..., classifier.selected_features_], contributions, atol=1e-5)


def test_feature_importances_are_fractions_of_the_error_reduction():
    labels = LABELS_BY_TASK["binary"]
    classifier = fit_classifier(y=labels, n_rounds=1, budget=None)
    node_features = classifier.forest_.feature[0, 0].tolist()
    node_thresholds = classifier.forest_.threshold[0, 0].numpy()
    root_right_mask = FEATURES[:, node_features[0]] >= node_thresholds[0]
    node_masks = (np.ones(len(FEATURES), bool), ~root_right_mask, root_right_mask)

    gains = np.zeros(FEATURES.shape[1])
    for feature, threshold, node_mask in zip(node_features, node_thresholds, node_masks, strict=True):
        signed_weights = (2.0 * labels - 1) * node_mask
        split_error = compute_split_error(signed_weights, FEATURES[:, feature] >= threshold)
        gains[feature] += compute_misclassified_weight(signed_weights) - split_error

    np.testing.assert_allclose(classifier.feature_importances_, gains / gains.sum(), atol=1e-6)


def test_part_importances_sum_to_the_number_of_trees_with_a_split():
    classifier = fit_classifier()
    has_root_split = classifier.forest_.feature[..., 0] >= 0
    np.testing.assert_allclose(classifier.part_importances_.sum(axis=1), has_root_split.sum(dim=0))


@pytest.mark.parametrize("task", LABELS_BY_TASK)
def test_staged_predictions_match_fits_with_fewer_rounds(task):
    classifier = fit_classifier(y=LABELS_BY_TASK[task], n_rounds=15)
    six_round_classifier = fit_classifier(y=LABELS_BY_TASK[task], n_rounds=6)

    staged_margins = list(classifier.staged_decision_function(FEATURES))
    staged_labels = list(classifier.staged_predict(FEATURES))

    assert len(staged_margins) == 15
    np.testing.assert_array_equal(staged_margins[-1], classifier.decision_function(FEATURES))
    np.testing.assert_array_equal(staged_margins[5], six_round_classifier.decision_function(FEATURES))
    np.testing.assert_array_equal(staged_labels[5], six_round_classifier.predict(FEATURES))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("case", DEGENERATE_CASES)
def test_classifier_outputs_are_finite_on_degenerate_data(case, engine):
    X, y, num_rounds, is_separable = DEGENERATE_CASES[case]

    classifier = fit_classifier(X, y, n_rounds=num_rounds, engine=engine, n_bins=64)

    margins = classifier.decision_function(X)
    for output in (margins, classifier.predict_proba(X), *classifier.contributions(X), classifier.feature_importances_):
        assert np.isfinite(output).all()
    np.testing.assert_allclose(classifier.to_xgboost().inplace_predict(X.astype(float)), margins, rtol=1e-3, atol=1e-3)
    if is_separable:
        assert classifier.score(X, y) == 1


def test_classifier_selects_no_duplicate_or_constant_column():
    features = np.column_stack([np.zeros(len(FEATURES)), FEATURES[:, [3] * 9]])
    assert fit_classifier(features).selected_features_.tolist() == [1]


def test_classifier_of_depth_two_solves_xor():
    X = [[0, 0], [0, 1], [1, 0], [1, 1]]
    y = [0, 1, 1, 0]
    assert fit_classifier(X, y, max_depth=2).predict(X).tolist() == y


def test_boosting_imports_only_the_libraries_in_use():
    script = """
import sys
import boosting.atomic_write
print({'torch', 'numpy', 'sklearn'} & set(sys.modules))
boosting.PartBudgetClassifier(n_rounds=2, device='cpu').fit([[0], [1]], [0, 1])
print({'xgboost', 'lightning', 'partwise', 'timm'} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["set()", "set()"]
