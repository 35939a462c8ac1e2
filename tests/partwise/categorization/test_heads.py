import numpy as np
import pytest
import torch
from sklearn.kernel_approximation import AdditiveChi2Sampler
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import precision_recall_curve
from sklearn.svm import LinearSVC

from boosting import PartBudgetClassifier
from partwise.categorization import heads
from partwise.categorization.analysis import compute_box_agreement, compute_category_overlaps, compute_source_fractions
from partwise.categorization.heads import BoostedTreesHead, LinearHead, compute_chi2_features
from partwise.categorization.linear import fit_linear_classifier, select_penalty
from partwise.categorization.part_bank import PartSource
from partwise.metrics.categorization_evaluator import CategorizationEvaluator


@pytest.fixture
def dataset():
    """(150, 10) inputs and (150, 3) signed labels."""
    torch.manual_seed(0)
    labels = torch.arange(150) % 3
    inputs = torch.randn(150, 10) + 0.6 * torch.randn(3, 10)[labels]
    return inputs, 2.0 * torch.eye(3)[labels] - 1


def test_softmax_regression_matches_scikit_learn(dataset):
    inputs, signed_labels = dataset
    weight, bias = fit_linear_classifier(inputs, signed_labels, "softmax", penalty=2)
    reference = LogisticRegression(alpha=2, tol=1e-8).fit(inputs.double().numpy(), signed_labels.argmax(1))
    np.testing.assert_allclose((inputs @ weight + bias).softmax(1), reference.predict_proba(inputs.numpy()), atol=2e-3)


@pytest.mark.parametrize("loss", ["logistic", "hinge"])
def test_one_vs_rest_excludes_ignored_samples_and_inputs_with_zero_gain(dataset, loss):
    inputs, signed_labels = dataset
    signed_labels[:20, 1] = 0
    input_gains = torch.ones(10, 3)
    input_gains[7:, 1] = 0
    if loss == "logistic":
        reference = LogisticRegression(alpha=2, tol=1e-8)
    else:
        reference = LinearSVC(C=0.5, intercept_scaling=100, tol=1e-8)
    reference.fit(inputs[20:, :7].double().numpy(), signed_labels[20:, 1])

    classifier = fit_linear_classifier(inputs, signed_labels, loss, 2, input_gains)

    np.testing.assert_allclose(classifier.weight[:, 1], np.r_[reference.coef_[0], 0, 0, 0], atol=3e-3)


def test_select_penalty_penalizes_noise_more_than_signal(dataset):
    _, signed_labels = dataset
    noise = torch.randn(150, 30) / 5
    signal = noise + signed_labels.repeat(1, 10) / 5
    assert select_penalty(noise, signed_labels, "softmax") > 10 * select_penalty(signal, signed_labels, "softmax")


def test_chi2_features_match_scikit_learn():
    values = torch.tensor([[0.0, 0.1, 2.5], [7.0, 1.0, 0.4]])
    expected = AdditiveChi2Sampler(sample_steps=2).fit_transform(values.numpy())
    np.testing.assert_allclose(compute_chi2_features(values).transpose(1, 2).flatten(1), expected, atol=1e-6)


def reload_head(head):
    loaded_head = type(head)()
    loaded_head.load_state_dict(head.state_dict())
    return loaded_head


def assert_terms_sum_to_scores(head, global_features, responses):
    """Check the decomposition of each sample's scores, and return the (N, C, S) part terms."""
    terms = [head.decompose_scores(*sample) for sample in zip(global_features, responses, strict=True)]
    sums = torch.stack([term.bias + term.global_term + term.part_terms.sum(1) for term in terms])
    torch.testing.assert_close(sums, head(global_features, responses).double(), atol=1e-5, rtol=0)
    return torch.stack([term.part_terms for term in terms])


@pytest.mark.parametrize("use_chi2_kernel", [False, True])
def test_linear_head_terms_sum_to_scores_and_give_importances(dataset, use_chi2_kernel):
    inputs, signed_labels = dataset
    global_features, responses = inputs.split([4, 6], dim=1)
    head = LinearHead.fit(global_features, responses, signed_labels, "hinge", 1, use_chi2_kernel=use_chi2_kernel)
    head = reload_head(head)

    part_terms = assert_terms_sum_to_scores(head, global_features, responses)

    assert (head(global_features, responses).argmax(1) == signed_labels.argmax(1)).float().mean() > 0.8
    torch.testing.assert_close(head.compute_importances(4, 6), part_terms.var(0, correction=0), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("max_depth", [1, 3])
def test_boosted_trees_head_matches_estimator_and_terms_sum_to_scores(dataset, monkeypatch, max_depth):
    monkeypatch.setattr(heads, "MAX_TREE_IMAGE_PAIRS", 2000)
    inputs, signed_labels = dataset
    estimator = PartBudgetClassifier(budget=6, n_rounds=15, max_depth=max_depth)
    estimator.fit(inputs.numpy(), signed_labels.argmax(1).numpy())
    selected_indices = torch.tensor([column - 4 for column in estimator.selected_features_ if column >= 4])
    head = reload_head(BoostedTreesHead.from_forest(estimator.forest_, 4, selected_indices, 4))
    global_features = inputs[:, :4]
    responses = inputs[:, 4 + selected_indices]

    assert_terms_sum_to_scores(head, global_features, responses)
    np.testing.assert_allclose(head(global_features, responses), estimator.decision_function(inputs.numpy()), atol=1e-5)


def test_evaluator_ap_matches_scikit_learn_with_ties_ignored_labels_and_repeated_samples():
    rng = np.random.default_rng(0)
    # The positives come first, where a stable sort of tied scores would favor them.
    signed_labels = -np.sort(rng.choice([-1, 0, 1], (60, 3)), 0)
    scores = 40.0 * (rng.integers(0, 4, (60, 3)) + signed_labels)
    sample_ids = torch.tensor([*range(60), 0, 1])
    evaluator = CategorizationEvaluator(["a", "b", "c"], multi_label=False, device=torch.device("cpu"))

    evaluator.update(sample_ids, torch.tensor(scores)[sample_ids], torch.tensor(signed_labels)[sample_ids])
    metrics = evaluator.compute("test")

    for column, category in enumerate("abc"):
        is_scored = signed_labels[:, column] != 0
        precision, recall, _ = precision_recall_curve(signed_labels[is_scored, column], scores[is_scored, column])
        expected_ap = (np.maximum.accumulate(precision)[:-1] * -np.diff(recall)).sum()
        assert metrics[f"test/AP/{category}"] == pytest.approx(expected_ap)
    assert metrics["test/accuracy"] == np.mean(signed_labels[np.arange(60), scores.argmax(1)] == 1)


def test_analysis_splits_importance_by_part_type_and_source_category():
    sources = [
        PartSource("a.jpg", ["cat"], [], 1.0, "cat"),
        PartSource("b.jpg", ["cat", "sofa"], [], 0.55, "sofa"),
        PartSource("c.jpg", ["sofa"], [], 0.0, None),
    ]
    importances = np.array([[0.8, 0.2, 0], [0.4, 0.5, 0.1]])
    categories = ["cat", "sofa"]

    histograms = compute_box_agreement(importances, sources, categories)

    nonzero_bins = {
        part_type: {bin_index: round(value, 6) for bin_index, value in enumerate(histogram) if value}
        for part_type, histogram in histograms.items()
    }
    assert nonzero_bins == {"own": {5: 0.25, 9: 0.4}, "other": {5: 0.1, 9: 0.2}, "context": {0: 0.05}}
    np.testing.assert_allclose(compute_category_overlaps(importances), [[1, 0.6], [0.6, 1]])
    np.testing.assert_allclose(compute_source_fractions(importances, sources, categories), [[0.9, 0.1], [0.65, 0.35]])
