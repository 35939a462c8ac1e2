"""Write the booster file and the margins that `test_boosters.py` reads.

    python -m tests.stored.write_boosters

Run it once for each new booster format. The files of a released format are never written again.
"""

from pathlib import Path

import numpy as np

from boosting import PartBudgetClassifier
from boosting.storage import FORMAT_VERSION

BOOSTER_DIRECTORY = Path(__file__).parent / "boosters"
STORED_ROUNDS = 3
RESUMED_ROUNDS = 6


def make_timestamp_data():
    """Return (200, 2) timestamps and counts, and one (200, 1) label column with a rare run of positives."""
    steps = np.arange(200)
    features = np.column_stack([1_700_000_000 + 7 * steps, steps * 37 % 200])
    is_positive = ((steps >= 101) & (steps < 106)) | (features[:, 1] >= 195)
    return features, is_positive.astype(int)[:, None]


def write_booster():
    """Save an unfinished fit, and its training margins before and after it is resumed."""
    features, labels = make_timestamp_data()
    classifier = PartBudgetClassifier(n_rounds=STORED_ROUNDS, warm_start=True, device="cpu").fit(features, labels)
    path = BOOSTER_DIRECTORY / f"format-{FORMAT_VERSION}.safetensors"
    classifier.save(path)
    stored_margins = classifier.decision_function(features)
    resumed_margins = classifier.set_params(n_rounds=RESUMED_ROUNDS).fit(features, labels).decision_function(features)
    np.save(path.with_suffix(".npy"), [stored_margins, resumed_margins])


if __name__ == "__main__":
    write_booster()
