"""A run's stored outcomes on each test image, and the images on which runs differ most."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from partwise.errors import wrap_read_errors
from partwise.io.files import write_atomically
from partwise.metrics.outcomes import Outcomes

OUTCOMES_FILE_NAME = "outcomes.npz"
MIN_SCORE_DIFFERENCE = 1e-6  # Scores are stored in float32.

SampleKey = tuple[str, int]  # The `key` and the `level` of a `SampleRecord`


class SampleRecord(NamedTuple):
    """One test sample.

    Attributes:
        key: With `level`, identifies the sample in all runs. It derives from the image's bytes, not from its path.
        file_name: Relative to `data.root`.
        level: The occlusion level; 0 for a categorizer.
        source_id: Equal for the levels, windows and copies of one image.
    """

    key: str
    file_name: str
    level: int
    source_id: str


class StoredPrediction(NamedTuple):
    """A confident or correct detection with its `xyxy` box, or one of a categorizer's top categories."""

    label: str
    score: float
    box: tuple[float, ...] | None


class ImageOutcome(NamedTuple):
    """A run's result on one `SampleRecord`. `score` is from 0 to 1, or NaN for an image without ground truth."""

    key: str
    file_name: str
    level: int
    score: float
    predictions: list[StoredPrediction]


class ImageDifference(NamedTuple):
    """The mean scores of two groups of runs on one `SampleRecord`."""

    key: str
    file_name: str
    level: int
    score_a: float
    score_b: float


def write_outcomes(run_directory: Path, outcomes: Outcomes, records: Sequence[SampleRecord]) -> None:
    """Store a test's `outcomes`, with the record of each of its samples."""
    predictions = outcomes.predictions.copy()
    predictions[:, 3:] = predictions[:, 3:].round()  # Whole pixels compress to half the size.
    arrays: dict[str, Any] = {
        "class_names": np.array(outcomes.class_names, str),
        "sample_ids": outcomes.sample_ids,
        "sample_scores": outcomes.sample_scores.astype(np.float32),
        "predictions": predictions.astype(np.float32, order="F"),  # Columns compress better than rows.
    }
    arrays |= dict(zip(SampleRecord._fields, zip(*records, strict=True), strict=True))
    arrays |= {f"rankings/{key}": ranking.astype(np.int32, order="F") for key, ranking in outcomes.rankings.items()}
    arrays |= {f"tables/{key}": np.asfortranarray(table) for key, table in outcomes.tables.items()}
    with write_atomically(run_directory / OUTCOMES_FILE_NAME) as temporary_path, temporary_path.open("wb") as file:
        np.savez_compressed(file, **{name: array for name, array in arrays.items() if len(array)})


@contextmanager
def _open_outcomes(run_directory: Path) -> Iterator[Mapping[str, Any]]:
    path = run_directory / OUTCOMES_FILE_NAME
    with wrap_read_errors(path, "file of test outcomes"), path.open("rb") as file, np.load(file) as arrays:
        yield arrays


def _read_section(arrays: Mapping[str, Any], prefix: str, dtype: type) -> dict[str, Any]:
    return {name.removeprefix(prefix): arrays[name].astype(dtype) for name in arrays if name.startswith(prefix)}


def read_outcomes(run_directory: Path) -> Outcomes:
    """Return the outcomes of a run's test. `partwise.metrics.outcomes.compute_metrics` gives its metrics from them."""
    with _open_outcomes(run_directory) as arrays:
        return Outcomes(
            arrays["class_names"].tolist(),
            arrays["sample_ids"],
            arrays["sample_scores"].astype(float),
            _read_section(arrays, "rankings/", np.int64),
            _read_section(arrays, "tables/", float),
            arrays.get("predictions", np.empty((0, 3))).astype(float),
        )


def has_outcomes(run_directory: Path) -> bool:
    return (run_directory / OUTCOMES_FILE_NAME).exists()


def _read_columns(run_directory: Path, *names: str) -> Iterator[tuple[Any, ...]]:
    """Return the values of the arrays `names` for each sample; none for a run without outcomes."""
    if not has_outcomes(run_directory):
        return iter(())
    with _open_outcomes(run_directory) as arrays:
        return zip(*(arrays[name].tolist() for name in names), strict=True)


def read_image_scores(run_directory: Path) -> dict[SampleKey, float]:
    """Return the score of each test sample that has ground truth."""
    rows = _read_columns(run_directory, "key", "level", "sample_scores")
    return {(key, level): score for key, level, score in rows if not math.isnan(score)}


def read_test_images(run_directory: Path) -> list[ImageOutcome]:
    """Return a run's score and predictions on each test sample; none for a run without outcomes."""
    if not has_outcomes(run_directory):
        return []
    predictions_by_sample = defaultdict(list)
    with _open_outcomes(run_directory) as arrays:
        class_names = arrays["class_names"].tolist()
        for sample_id, label, score, *box in arrays.get("predictions", np.empty(0)).tolist():
            prediction = StoredPrediction(class_names[int(label)], score, tuple(box) or None)
            predictions_by_sample[int(sample_id)].append(prediction)
    rows = _read_columns(run_directory, "sample_ids", "key", "file_name", "level", "sample_scores")
    return [
        ImageOutcome(key, file_name, level, score, predictions_by_sample[sample_id])
        for sample_id, key, file_name, level, score in rows
    ]


def _read_mean_scores(run_directories: Sequence[Path]) -> dict[SampleKey, float]:
    scores_by_sample = defaultdict(list)
    for run_directory in run_directories:
        for sample_key, score in read_image_scores(run_directory).items():
            scores_by_sample[sample_key].append(score)
    return {sample_key: fmean(scores) for sample_key, scores in scores_by_sample.items()}


def find_differing_images(
    directories_a: Sequence[Path], directories_b: Sequence[Path], level: int | None = None, count: int = 12
) -> list[ImageDifference]:
    """Return the `count` test samples of both groups of runs whose mean scores differ most, largest first.

    Args:
        directories_a: The runs of one group, such as the seeds of a method.
        directories_b: Those of the other.
        level: An occlusion level, or None for all.
        count: Fewer are returned if the scores of the other samples are equal.
    """
    scores_a = _read_mean_scores(directories_a)
    scores_b = _read_mean_scores(directories_b)
    file_names = dict(row for directory in directories_a for row in _read_columns(directory, "key", "file_name"))
    differences = [
        ImageDifference(key, file_names[key], sample_level, score_a, scores_b[key, sample_level])
        for (key, sample_level), score_a in scores_a.items()
        if level in (None, sample_level)
        and abs(score_a - scores_b.get((key, sample_level), score_a)) > MIN_SCORE_DIFFERENCE
    ]
    differences.sort(key=lambda difference: -abs(difference.score_a - difference.score_b))
    return differences[:count]
