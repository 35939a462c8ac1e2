"""The input types, weights and labels that PartBudgetClassifier accepts, and its errors for invalid ones."""

import numpy as np
import pandas as pd
import pytest
import torch
import xgboost
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import get_scorer, make_scorer, roc_auc_score
from sklearn.model_selection import GridSearchCV

from boosting import PartBudgetClassifier
from tests.boosting.helpers import CLASS_INDICES, FEATURES, LABELS_BY_TASK, fit_classifier


def test_fit_gives_the_same_model_for_arrays_memory_maps_tensors_and_data_frames(tmp_path):
    bfloat16_tensor = torch.from_numpy(FEATURES).bfloat16()
    array = bfloat16_tensor.float().numpy()
    np.save(tmp_path / "row_major.npy", array)
    np.save(tmp_path / "column_major.npy", np.asfortranarray(array))
    inputs = [
        np.load(tmp_path / "row_major.npy", mmap_mode="r"),
        np.load(tmp_path / "column_major.npy", mmap_mode="r"),
        bfloat16_tensor,
        bfloat16_tensor.float().requires_grad_(),
        pd.DataFrame(array),
        array.tolist(),
    ]
    expected_margins = fit_classifier(array).decision_function(array)

    for features in inputs:
        classifier = fit_classifier(features, torch.from_numpy(CLASS_INDICES), max_memory_gb=0)
        np.testing.assert_array_equal(classifier.decision_function(features), expected_margins)


@pytest.mark.parametrize("mmap_mode", ["c", "r+"])
def test_fit_preserves_modifications_of_a_memory_map(tmp_path, mmap_mode):
    np.save(tmp_path / "features.npy", np.zeros_like(FEATURES))
    memory_map = np.load(tmp_path / "features.npy", mmap_mode=mmap_mode)
    memory_map[:] = FEATURES

    fit_classifier(memory_map)

    np.testing.assert_array_equal(memory_map, FEATURES)


@pytest.mark.parametrize("task", LABELS_BY_TASK)
def test_fit_treats_integer_weights_as_repeat_counts(task):
    labels = LABELS_BY_TASK[task]
    repeat_counts = np.random.default_rng(0).integers(4, size=len(FEATURES))

    weighted = fit_classifier(FEATURES, labels, repeat_counts)
    repeated = fit_classifier(FEATURES.repeat(repeat_counts, axis=0), labels.repeat(repeat_counts, axis=0))

    np.testing.assert_allclose(weighted.decision_function(FEATURES), repeated.decision_function(FEATURES), atol=1e-9)
    np.testing.assert_allclose(weighted.predict_proba(FEATURES), repeated.predict_proba(FEATURES), atol=1e-5)


@pytest.mark.parametrize(("negative_label", "ignore_label"), [(0, -1), (-1, 0), (0, np.nan)])
def test_ignore_label_equals_zero_weight_in_its_category(negative_label, ignore_label):
    labels = np.where(LABELS_BY_TASK["multilabel"], 1, negative_label)
    flipped_labels = np.where(labels == 1, negative_label, 1)
    is_known = np.random.default_rng(0).random(labels.shape) > 0.2
    is_known[:, 0] = True

    actual = fit_classifier(y=np.where(is_known, labels, ignore_label), ignore_label=ignore_label)
    expected = fit_classifier(y=np.where(is_known, labels, flipped_labels), sample_weight=is_known)

    np.testing.assert_array_equal(actual.decision_function(FEATURES), expected.decision_function(FEATURES))
    assert set(actual.predict(FEATURES).ravel()) == {1, negative_label}


def test_ignore_label_of_a_class_equals_removing_its_samples():
    keep_mask = CLASS_INDICES != 3
    actual = fit_classifier(ignore_label=3)
    expected = fit_classifier(FEATURES[keep_mask], CLASS_INDICES[keep_mask])
    np.testing.assert_allclose(actual.decision_function(FEATURES), expected.decision_function(FEATURES))


@pytest.mark.parametrize("convert_column", [np.asarray, pd.DataFrame, lambda column: column.astype(bool)])
def test_grid_search_scores_one_label_column_like_a_vector(convert_column):
    labels = LABELS_BY_TASK["binary"]
    scorers = ["roc_auc", "average_precision", "neg_log_loss", "f1"]
    classifier = PartBudgetClassifier(n_rounds=3, device="cpu")
    search = GridSearchCV(classifier, {"budget": [5]}, scoring=scorers, cv=2, refit=False, error_score="raise")
    expected = search.fit(FEATURES, labels).cv_results_

    with pytest.warns(DataConversionWarning):
        actual = search.fit(FEATURES, convert_column(labels[:, None])).cv_results_

    for scorer in scorers:
        assert actual[f"mean_test_{scorer}"] == expected[f"mean_test_{scorer}"]


@pytest.mark.parametrize("num_labels", [2, 3])
def test_scorers_receive_every_column_of_a_multilabel_task(num_labels):
    labels = LABELS_BY_TASK["multilabel"][:, :num_labels]
    classifier = fit_classifier(y=labels).calibrate(FEATURES, labels)
    expected = roc_auc_score(labels, classifier.decision_function(FEATURES))

    for scorer in (get_scorer("roc_auc"), make_scorer(roc_auc_score, response_method="predict_proba")):
        assert scorer(classifier, FEATURES, labels) == pytest.approx(expected)


@pytest.mark.parametrize("name_format", ["größe {}", "length [{} cm] < 5"])
def test_loaded_and_exported_models_keep_the_feature_names(tmp_path, name_format):
    frame = pd.DataFrame(FEATURES).rename(columns=name_format.format)
    reordered_frame = frame.iloc[:, ::-1]
    fit_classifier(frame).save(tmp_path / "model")
    loaded = PartBudgetClassifier.load(tmp_path / "model")
    loaded.to_xgboost().save_model(tmp_path / "exported.json")
    exported = xgboost.Booster(model_file=tmp_path / "exported.json")

    assert exported.feature_names == list(frame.columns)
    np.testing.assert_allclose(exported.inplace_predict(frame), loaded.decision_function(frame), atol=1e-5)
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(reordered_frame)
    with pytest.raises(ValueError, match="feature_names mismatch"):
        exported.inplace_predict(reordered_frame)


def test_predict_rejects_reordered_columns_with_integer_labels(tmp_path):
    frame = pd.DataFrame(FEATURES)
    fit_classifier(frame).save(tmp_path / "model")
    with pytest.raises(ValueError, match="column 0 of X has the label 29, but had 0"):
        PartBudgetClassifier.load(tmp_path / "model").predict(frame.iloc[:, ::-1])


def test_fit_accepts_numpy_integers_as_parameters():
    parameters = {"budget": 5, "n_rounds": 4, "max_depth": 3, "n_bins": 16, "n_global": 2, "global_rounds": 2}
    actual = fit_classifier(**{name: np.int32(value) for name, value in parameters.items()})
    expected = fit_classifier(**parameters)
    np.testing.assert_array_equal(actual.decision_function(FEATURES), expected.decision_function(FEATURES))


@pytest.mark.parametrize("value", [np.nan, np.inf, -1e39])
def test_fit_and_predict_locate_a_non_finite_feature(value):
    features = FEATURES.copy()
    features[7, 21] = value
    for function in (fit_classifier, fit_classifier().predict):
        with pytest.raises(ValueError, match="at row 7, column 21"):
            function(features)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": np.column_stack([CLASS_INDICES == 1, CLASS_INDICES == 9])}, "column 1 of y has no positive"),
        ({"sample_weight": CLASS_INDICES != 2}, "class 2 of y has no positive"),
        ({"y": CLASS_INDICES[1:]}, "X has 240 samples but y has 239"),
        ({"y": np.column_stack([CLASS_INDICES % 3 - 1, CLASS_INDICES % 2])}, "pass it as ignore_label"),
        ({"sample_weight": np.ones((240, 3))}, r"got shape \(240, 3\)"),
        ({"sample_weight": CLASS_INDICES - 1}, "sample_weight must not be negative, got -1"),
        ({"budget": 0}, "budget must be an integer of at least 1, got 0"),
        ({"budget": 0.5}, "budget must be an integer of at least 1, got 0.5"),
        ({"n_bins": 257}, "n_bins must be an integer from 2 to 256, got 257"),
        ({"max_depth": True}, "max_depth must be an integer from 1 to 8, got True"),
        ({"fusion_power": 2}, "fusion_power must be a number from 0 to 1, got 2"),
        ({"engine": "lightgbm"}, "engine must be one of .*native"),
        ({"sampler": "max-exploit"}, "sampler must be one of .*max_exploit"),
        ({"n_global": 30}, "n_global must be an integer from 0 to 29, got 30"),
        ({"device": "cuda:99"}, "cannot use the device 'cuda:99'"),
    ],
)
def test_fit_rejects_invalid_argument(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit_classifier(**arguments)
