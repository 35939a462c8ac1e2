"""Booster files keep the bins and the label layout of the version that wrote them."""

import numpy as np
import pytest

from boosting import PartBudgetClassifier
from tests.stored.write_boosters import BOOSTER_DIRECTORY, RESUMED_ROUNDS, make_timestamp_data


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@pytest.mark.parametrize("path", sorted(BOOSTER_DIRECTORY.glob("*.safetensors")), ids=lambda path: path.stem)
def test_stored_booster_predicts_resumes_and_calibrates_like_its_writer(path, tmp_path):
    features, labels = make_timestamp_data()
    stored_margins, resumed_margins = np.load(path.with_suffix(".npy"))
    PartBudgetClassifier.load(path).save(tmp_path / "saved_again")
    classifier = PartBudgetClassifier.load(tmp_path / "saved_again")

    np.testing.assert_allclose(classifier.decision_function(features), stored_margins, strict=True)

    classifier.set_params(n_rounds=RESUMED_ROUNDS).fit(features, labels).calibrate(features, labels)
    np.testing.assert_allclose(classifier.decision_function(features), resumed_margins, strict=True)
