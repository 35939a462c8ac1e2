import errno
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from boosting import EpsilonGreedy, PartBudgetClassifier
from boosting.atomic_write import write_atomically
from boosting.storage import read_file, write_file
from tests.boosting.helpers import CLASS_INDICES, FEATURES, LABELS_BY_TASK, fit_classifier, offer_odd_columns


@pytest.mark.parametrize("task", LABELS_BY_TASK)
@pytest.mark.parametrize("parameters", [{"budget": None}, {"sampler": EpsilonGreedy(0.2), "random_state": None}])
def test_saved_classifier_predicts_and_resumes_exactly(tmp_path, task, parameters):
    frame = pd.DataFrame(FEATURES).add_prefix("é")
    labels = LABELS_BY_TASK[task]
    np.random.seed(0)
    uninterrupted = fit_classifier(frame, labels, n_rounds=15, **parameters)
    np.random.seed(0)
    interrupted = fit_classifier(frame, labels, n_rounds=7, **parameters)
    interrupted.save(tmp_path / "model")

    for loaded in (PartBudgetClassifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(interrupted))):
        assert loaded.get_params() == interrupted.get_params()
        np.testing.assert_array_equal(loaded.predict(frame), interrupted.predict(frame))
        np.testing.assert_array_equal(loaded.predict_proba(frame), interrupted.predict_proba(frame))

        loaded.set_params(n_rounds=15, warm_start=True).fit(frame, labels)
        np.testing.assert_array_equal(loaded.decision_function(frame), uninterrupted.decision_function(frame))
        np.testing.assert_array_equal(loaded.predict_proba(frame), uninterrupted.predict_proba(frame))


@pytest.mark.parametrize("sampler", [offer_odd_columns, "tests.boosting.helpers.offer_odd_columns"])
def test_loaded_classifier_resumes_only_after_custom_sampler_is_set_again(tmp_path, sampler):
    fit_classifier(sampler=sampler).save(tmp_path / "model")
    loaded = PartBudgetClassifier.load(tmp_path / "model").set_params(warm_start=True, n_rounds=16)

    with pytest.raises(ValueError, match=r"offer_odd_columns.*set_params\(sampler"):
        loaded.fit(FEATURES, CLASS_INDICES)
    loaded.set_params(sampler=sampler).fit(FEATURES, CLASS_INDICES)

    assert (loaded.selected_features_ % 2 == 1).all()


def test_loaded_classifier_never_imports_a_module_that_the_file_names(tmp_path, monkeypatch):
    (tmp_path / "unrequested_module.py").write_text("from boosting.samplers import max_exploit as sample\n")
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "model"
    fit_classifier().save(path)
    header, tensors = read_file(path)
    header["params"]["sampler"] = "unrequested_module.sample"
    write_file(path, header, tensors)

    loaded = PartBudgetClassifier.load(path)
    loaded.predict(FEATURES)
    with pytest.raises(ValueError, match="placeholder"):
        loaded.fit(FEATURES, CLASS_INDICES)

    assert "unrequested_module" not in sys.modules


@pytest.mark.parametrize(
    ("parameters", "features", "labels", "message"),
    [
        ({"budget": 13}, FEATURES, CLASS_INDICES, "budget is 13, but was 12"),
        ({"n_rounds": 3}, FEATURES, CLASS_INDICES, "n_rounds is 3, fewer than the model's 15"),
        ({}, FEATURES[::-1], CLASS_INDICES, "X differs"),
        ({}, FEATURES, CLASS_INDICES[::-1], "y differs"),
    ],
)
def test_warm_start_rejects_a_different_fit_and_keeps_the_model(parameters, features, labels, message):
    classifier = fit_classifier(warm_start=True)
    expected_margins = classifier.decision_function(FEATURES)

    with pytest.raises(ValueError, match=message):
        classifier.set_params(**parameters).fit(features, labels)

    np.testing.assert_array_equal(classifier.decision_function(FEATURES), expected_margins)


def test_load_names_a_damaged_file(tmp_path):
    path = tmp_path / "model"
    fit_classifier().save(path)
    truncated_content = path.read_bytes()[:-50]
    corrupted_content = bytearray(path.read_bytes())
    corrupted_content[-50] ^= 1

    for content in (b"", truncated_content, corrupted_content):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="model: damaged"):
            PartBudgetClassifier.load(path)


def test_save_replaces_only_an_empty_file_or_a_saved_classifier(tmp_path):
    path = tmp_path / "model"
    classifier = fit_classifier()
    for content in (b"label,value\n", safetensors.numpy.save({"weight": np.ones(2)})):
        path.write_bytes(content)
        with pytest.raises(FileExistsError, match="model: exists"):
            classifier.save(path)
        assert path.read_bytes() == content

    path.write_bytes(b"")
    classifier.save(path)
    classifier.set_params(verbose=True).save(path)
    assert PartBudgetClassifier.load(path).verbose


def test_load_rejects_a_newer_format(tmp_path):
    write_file(tmp_path / "model", {"format": 99}, {})
    with pytest.raises(ValueError, match=r"has format 99.*upgrade"):
        PartBudgetClassifier.load(tmp_path / "model")


def test_write_atomically_keeps_the_old_file_and_names_it_after_an_error(tmp_path):
    path = tmp_path / "new_directory" / "file.txt"
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("old")

    with pytest.raises(OSError, match=r"file\.txt"), write_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")

    assert path.read_text() == "old"
    assert list(path.parent.iterdir()) == [path]
