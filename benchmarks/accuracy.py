"""Compare the booster, without a budget, with scikit-learn's AdaBoost by five-fold cross-validation on real data."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.ensemble import AdaBoostClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from benchmarks.timing import get_synchronized_time, print_report
from boosting import PartBudgetClassifier

NUM_ROUNDS = 200
MAX_DEPTH = 2
NUM_FOLDS = 5
NUM_CONFIDENCE_BINS = 10
DATASET_LOADERS = {"Digits": load_digits, "Breast cancer": load_breast_cancer}


def compute_calibration_error(confidences: NDArray[np.float64], is_correct: NDArray[np.bool_]) -> float:
    """Return the gap between confidence and accuracy in each bin of confidence, averaged over the samples."""
    bin_indices = np.minimum(NUM_CONFIDENCE_BINS * confidences, NUM_CONFIDENCE_BINS - 1).astype(int)
    gap_sums = np.bincount(bin_indices, weights=is_correct - confidences)
    return float(np.abs(gap_sums).sum() / len(confidences))


def evaluate_classifier(classifier: Any, features: NDArray[np.float64], labels: NDArray[np.int64]) -> list[str]:
    """Return the cross-validated accuracy, log loss and calibration error, and the seconds, as table cells."""
    folds = StratifiedKFold(NUM_FOLDS, shuffle=True, random_state=0)
    start_time = get_synchronized_time()
    probabilities = cross_val_predict(classifier, features, labels, cv=folds, method="predict_proba")
    seconds = get_synchronized_time() - start_time

    is_correct = probabilities.argmax(axis=1) == labels
    calibration_error = compute_calibration_error(probabilities.max(axis=1), is_correct)
    return [
        f"{100 * is_correct.mean():.1f}",
        f"{log_loss(labels, probabilities):.3f}",
        f"{100 * calibration_error:.1f}",
        f"{seconds:.1f}",
    ]


def main() -> None:
    classifiers = {
        "Partwise": PartBudgetClassifier(budget=None, n_rounds=NUM_ROUNDS, max_depth=MAX_DEPTH),
        "Partwise, xgboost engine": PartBudgetClassifier(
            budget=None, n_rounds=NUM_ROUNDS, max_depth=MAX_DEPTH, engine="xgboost"
        ),
        "scikit-learn": AdaBoostClassifier(
            DecisionTreeClassifier(max_depth=MAX_DEPTH), n_estimators=NUM_ROUNDS, random_state=0
        ),
    }
    for title, load_dataset in DATASET_LOADERS.items():
        features, labels = load_dataset(return_X_y=True)
        rows = [[name, *evaluate_classifier(classifier, features, labels)] for name, classifier in classifiers.items()]
        print_report(title, ["", "Accuracy %", "Log loss", "Calibration error %", "Seconds"], rows)


if __name__ == "__main__":
    main()
