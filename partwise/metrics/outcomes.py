"""The per-sample outcomes of a validation or test pass, and the metrics that follow from them. Torch is not needed."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from partwise.metrics.rankings import GROUND_TRUTH, compute_resampled_aps
from partwise.metrics.voc_ap import FloatArray, IntArray

SCALE_TOLERANCE = 0.1
NUM_CALIBRATION_BINS = 10


class Outcomes(NamedTuple):
    """What a model got right and wrong in each of S samples. A sample is an image at one level, or a window of one.

    Attributes:
        class_names: The name of each label.
        sample_ids: (S,) sorted.
        sample_scores: (S,) how well the model did on each sample alone, from 0 to 1; NaN without ground truth.
        rankings: The ranking behind each mean AP, by a key such as `L2/mAP_visible`.
        tables: The rows behind the other metrics, by a key such as `L2/scale_ratios`. Column 0 is the sample id.
        predictions: Rows of sample id, label, score and, for a detector, an `xyxy` box. They are only for display.
    """

    class_names: list[str]
    sample_ids: IntArray
    sample_scores: FloatArray
    rankings: dict[str, IntArray]
    tables: dict[str, FloatArray]
    predictions: FloatArray


class ResampledMetric(NamedTuple):
    """A metric's (R,) `values`, NaN where it is undefined, and the ids of the samples that have its ground truth."""

    values: FloatArray
    sample_ids: IntArray


def _divide(numerators: FloatArray, denominators: FloatArray) -> FloatArray:
    return numerators / np.where(denominators > 0, denominators, np.nan)


def _average_classes(aps: FloatArray) -> FloatArray:
    """Return the (R,) means of (C, R) `aps` over the classes that have ground truth."""
    return _divide(np.nansum(aps, axis=0), np.isfinite(aps).sum(axis=0).astype(float))


def _compute_ap_metrics(outcomes: Outcomes, key: str, counts: FloatArray) -> Iterator[tuple[str, ResampledMetric]]:
    ranking = outcomes.rankings[key]
    sample_ids, labels, _ = ranking[ranking[:, 2] == GROUND_TRUTH].T
    if not len(labels):
        return
    aps = compute_resampled_aps(ranking, outcomes.sample_ids, counts, len(outcomes.class_names))
    yield key, ResampledMetric(_average_classes(aps.all_point), sample_ids)
    if key.endswith("mAP"):
        prefix = key.removesuffix("mAP")
        yield f"{prefix}mAP_11point", ResampledMetric(_average_classes(aps.eleven_point), sample_ids)
        for label in np.unique(labels):
            class_metric = ResampledMetric(aps.all_point[label], sample_ids[labels == label])
            yield f"{prefix}AP/{outcomes.class_names[label]}", class_metric


def _compute_means(values: FloatArray, row_counts: FloatArray) -> FloatArray:
    return _divide(values @ row_counts, row_counts.sum(axis=0))


def _compute_medians(values: FloatArray, row_counts: FloatArray) -> FloatArray:
    resamples = (np.repeat(values, column) for column in row_counts.T.astype(np.intp))
    return np.array([np.median(resample) if len(resample) else np.nan for resample in resamples])


def _compute_calibration_errors(rows: FloatArray, row_counts: FloatArray) -> FloatArray:
    """Return the expected calibration errors: the mean difference between confidence and precision in each bin."""
    confidences, is_true_positive = rows.T
    bin_indices = (confidences * NUM_CALIBRATION_BINS).astype(int).clip(max=NUM_CALIBRATION_BINS - 1)
    residuals_by_bin = (bin_indices == np.arange(NUM_CALIBRATION_BINS)[:, None]) * (is_true_positive - confidences)
    return _divide(np.abs(residuals_by_bin @ row_counts).sum(axis=0), row_counts.sum(axis=0))


def _compute_table_metrics(outcomes: Outcomes, key: str, counts: FloatArray) -> Iterator[tuple[str, ResampledMetric]]:
    table = outcomes.tables[key]
    if not len(table):
        return
    sample_ids = table[:, 0].astype(np.int64)
    row_counts = counts[np.searchsorted(outcomes.sample_ids, sample_ids)]
    table_name = key.rpartition("/")[2]
    if table_name == "scale_ratios":
        errors = np.abs(table[:, 1] - 1)
        values_by_name = {
            "scale_within_10pct": _compute_means((errors <= SCALE_TOLERANCE).astype(float), row_counts),
            "scale_error": _compute_medians(errors, row_counts),
        }
    elif table_name == "confidences":
        values_by_name = {"calibration_error": _compute_calibration_errors(table[:, 1:], row_counts)}
    else:
        values_by_name = {table_name: _compute_means(table[:, 1], row_counts)}
    for name, values in values_by_name.items():
        yield key.removesuffix(table_name) + name, ResampledMetric(values, sample_ids)


def compute_resampled_metrics(outcomes: Outcomes, counts: FloatArray, stage: str) -> dict[str, ResampledMetric]:
    """Return each metric on R resamples, under keys such as `test/L2/mAP`. `test/mAP` is the mean over the levels.

    Args:
        outcomes: Of one pass.
        counts: (S, R) how often each resample contains each sample.
        stage: The prefix of the keys.
    """
    metrics: dict[str, ResampledMetric] = {}
    for key in outcomes.rankings:
        metrics.update(_compute_ap_metrics(outcomes, key, counts))
    for key in outcomes.tables:
        metrics.update(_compute_table_metrics(outcomes, key, counts))
    level_maps = [metrics[key] for key in outcomes.rankings if key.endswith("/mAP") and key in metrics]
    if level_maps:
        level_values, level_sample_ids = zip(*level_maps, strict=True)
        metrics["mAP"] = ResampledMetric(np.mean(level_values, axis=0), np.concatenate(level_sample_ids))
    return {f"{stage}/{key}": metric for key, metric in metrics.items()}


def compute_metrics(outcomes: Outcomes, stage: str = "test") -> dict[str, float]:
    """Return the metrics that a pass with these `outcomes` reports, as fractions."""
    metrics = compute_resampled_metrics(outcomes, np.ones((len(outcomes.sample_ids), 1)), stage)
    return {key: float(metric.values[0]) for key, metric in metrics.items()}
