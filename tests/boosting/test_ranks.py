"""Columns whose values collide in float32."""

import numpy as np
import pandas as pd
import pytest

from boosting import PartBudgetClassifier
from boosting.storage import read_file
from tests.boosting.helpers import FEATURES, fit_classifier

STEPS = np.random.default_rng(0).permutation(200)
LABELS = (STEPS // 50) % 2
NOISE = np.random.default_rng(1).normal(size=len(STEPS))
SECONDS = 1_700_000_000 + STEPS
COLLIDING_COLUMNS = {
    "seconds": SECONDS,
    "int32_seconds": SECONDS.astype(np.int32),
    "fractional_seconds": 1.7e9 + STEPS / 1000,
    "milliseconds": 1.7e12 + STEPS,
    "nanoseconds": 1_700_000_000_000_000_000 + STEPS,
    "negative_ids": -(2**62) + STEPS,
    "unsigned_ids": np.uint64(2**63) + STEPS.astype(np.uint64),
    "two_id_ranges": np.where(STEPS < 100, 10**9, 10**17) + STEPS,
    "zero_for_missing": np.where(STEPS < 40, 0, SECONDS),
    "underflowing_p_values": 10.0 ** (-60 - STEPS),
}


def make_frame(column):
    return pd.DataFrame({"noise": NOISE, "time": column})


@pytest.mark.parametrize("case", COLLIDING_COLUMNS)
def test_classifier_splits_a_colliding_column_like_its_ranks_after_saving(case, tmp_path):
    column = COLLIDING_COLUMNS[case]
    rank_frame = make_frame(np.unique(column, return_inverse=True)[1])
    expected_margins = fit_classifier(rank_frame, LABELS).decision_function(rank_frame)
    frame = make_frame(column)

    fit_classifier(frame, LABELS).save(tmp_path / "model")
    loaded = PartBudgetClassifier.load(tmp_path / "model")

    assert loaded.score(frame, LABELS) == 1
    np.testing.assert_array_equal(loaded.decision_function(frame), expected_margins)


def test_classifier_reads_large_integers_exactly_from_every_container():
    identifiers = COLLIDING_COLUMNS["nanoseconds"]
    rows = [[0.5, identifier] for identifier in identifiers.tolist()]
    inputs = [
        rows,
        np.array(rows, object),
        np.column_stack([0 * identifiers, identifiers]),
        np.column_stack([0 * identifiers, identifiers]).astype(np.uint64),
        pd.DataFrame(rows).convert_dtypes(),
    ]
    classifier = fit_classifier(rows, LABELS)
    assert [classifier.score(features, LABELS) for features in inputs] == [1] * len(inputs)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_classifier_splits_unseen_timestamps_at_the_midpoint(dtype, monkeypatch):
    monkeypatch.setattr("boosting.estimator.PREDICTION_BATCH_SIZE", 4)
    classifier = fit_classifier(1_700_000_000 + 10 * STEPS[:, None], STEPS >= 100)
    new_seconds = 1_700_000_000 + np.array([-(10**9), 990, 994, 995, 1000, 10**9], dtype)
    assert classifier.predict(new_seconds[:, None]).tolist() == [False] * 3 + [True] * 3


def test_warm_start_with_timestamps_equals_one_fit_and_rejects_shifted_ones():
    labels = LABELS ^ (NOISE > 1)
    frame = make_frame(SECONDS)
    classifier = fit_classifier(frame, labels, n_rounds=3, warm_start=True).set_params(n_rounds=15)

    with pytest.raises(ValueError, match="X differs"):
        classifier.fit(make_frame(SECONDS + 1), labels)

    expected = fit_classifier(frame, labels).decision_function(frame)
    np.testing.assert_array_equal(classifier.fit(frame, labels).decision_function(frame), expected)


def test_float32_input_and_export_are_rejected_if_a_split_needs_more_precision():
    frame = make_frame(SECONDS)
    classifier = fit_classifier(frame, LABELS)

    with pytest.raises(ValueError, match="column 'time' of X is float32"):
        classifier.predict(frame.astype(np.float32))
    with pytest.raises(ValueError, match=r"float32: in column 'time'.*Subtract an offset"):
        classifier.to_xgboost()


def test_float32_input_and_export_work_if_the_splits_avoid_the_collisions():
    frame = make_frame(SECONDS + 86_400 * (STEPS // 50))
    classifier = fit_classifier(frame, STEPS >= 100, max_depth=1)
    margins = classifier.decision_function(frame)

    np.testing.assert_array_equal(classifier.decision_function(frame.astype(np.float32)), margins)
    np.testing.assert_allclose(classifier.to_xgboost().inplace_predict(frame), margins, atol=1e-4)


def test_classifier_does_not_split_on_rounding_errors():
    features = np.where(LABELS, 0.1 + 0.2, 0.3)[:, None]
    assert len(fit_classifier(features, LABELS).selected_features_) == 0


def test_save_uses_format_2_only_for_ranked_columns(tmp_path):
    fit_classifier(FEATURES).save(tmp_path / "plain")
    fit_classifier(make_frame(SECONDS), LABELS).save(tmp_path / "ranked")
    assert [read_file(tmp_path / name)[0]["format"] for name in ("plain", "ranked")] == [1, 2]


@pytest.mark.parametrize("columns", [["time"], ["noise", "time"]])
def test_fit_rejects_datetimes_with_a_remedy(columns):
    frame = make_frame(pd.to_datetime(SECONDS, unit="s"))[columns]
    with pytest.raises(ValueError, match=r"datetime64.*astype\('int64'\)"):
        fit_classifier(frame, LABELS)
