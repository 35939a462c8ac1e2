"""Metrics on resamples, against those of a test set in which the images are really repeated."""

import numpy as np
import pytest
import torch
from sklearn.metrics import label_ranking_average_precision_score

from partwise.inference.detections import Detections
from partwise.metrics import voc_ap
from partwise.metrics.categorization_evaluator import create_categorization_outcomes
from partwise.metrics.detection_evaluator import DetectionEvaluator, ImageAnnotations
from partwise.metrics.outcomes import compute_resampled_metrics
from tests.helpers import compute_naive_ap

PART_NAMES = ["a", "b", "c"]
IMAGE_COUNT = 8


def create_image(rng):
    """Return an image's annotations, with up to four parts, and detections that match some of them."""
    part_count = rng.integers(5)
    slot_boxes = np.array([[30.0 * index, 0, 30 * index + 20, 20] for index in range(6)])
    slot_labels = rng.integers(len(PART_NAMES), size=len(slot_boxes))
    truth = voc_ap.GroundTruth(slot_boxes[:part_count], slot_labels[:part_count], rng.random(part_count) < 0.2)
    object_boxes = np.array([[0.0, 0, 200, 100]])
    annotations = ImageAnnotations(0, 1, truth, rng.random(part_count), np.zeros(part_count, int), object_boxes)
    slots = rng.integers(len(slot_boxes), size=7)
    scores = np.sort(rng.random(len(slots)))[::-1]
    labels = tuple(PART_NAMES[label] for label in slot_labels[slots])
    return annotations, Detections(slot_boxes[slots], scores, labels, rng.normal(100, 15), scores, scores > 0.5)


def evaluate_images(images):
    evaluator = DetectionEvaluator(PART_NAMES, PART_NAMES, torch.device("cpu"))
    for image_index, (annotations, detections) in enumerate(images):
        annotations = annotations._replace(image_id=3 * image_index + 1)
        evaluator.add_detections(annotations, detections)
        evaluator.add_object_sizes(annotations, detections.object_size)
    return evaluator.compute("test"), evaluator.outcomes


def compute_naive_map(images, eleven_point=False):
    aps = []
    for label, name in enumerate(PART_NAMES):
        detected, true = [], []
        for image_id, (annotations, detections) in enumerate(images):
            rows = zip(detections.boxes, detections.scores, detections.labels, strict=True)
            detected += [(image_id, box, score) for box, score, row_name in rows if row_name == name]
            true_rows = zip(*annotations.ground_truth, strict=True)
            true += [(image_id, box, difficult) for box, group, difficult in true_rows if group == label]
        if not all(difficult for _, _, difficult in true):
            aps.append(compute_naive_ap(detected, true, eleven_point))
    return np.mean(aps) if aps else np.nan


@pytest.mark.parametrize("seed", range(5))
def test_resampled_detection_metrics_equal_those_of_repeated_images(seed):
    rng = np.random.default_rng(seed)
    images = [create_image(rng) for _ in range(IMAGE_COUNT)]
    counts = rng.multinomial(IMAGE_COUNT, np.full(IMAGE_COUNT, 1 / IMAGE_COUNT), size=4)
    _, outcomes = evaluate_images(images)

    resampled_metrics = compute_resampled_metrics(outcomes, counts.T.astype(float), "test")

    for resample_index, image_counts in enumerate(counts):
        repeated_images = [images[index] for index in np.repeat(range(IMAGE_COUNT), image_counts)]
        actual = {key: metric.values[resample_index] for key, metric in resampled_metrics.items()}
        expected, _ = evaluate_images(repeated_images)
        assert {key: value for key, value in actual.items() if not np.isnan(value)} == pytest.approx(expected)
        assert actual["test/L1/mAP"] == pytest.approx(compute_naive_map(repeated_images))
        assert actual["test/L1/mAP_11point"] == pytest.approx(compute_naive_map(repeated_images, eleven_point=True))
    np.testing.assert_allclose(outcomes.sample_scores, [compute_naive_map([image]) for image in images], atol=1e-9)


def test_sample_score_of_a_scale_model_is_one_minus_its_error():
    annotations, _ = create_image(np.random.default_rng(0))
    evaluator = DetectionEvaluator(PART_NAMES, (), torch.device("cpu"))
    for image_id, object_size in enumerate([90.0, 125.0, 300.0]):
        evaluator.add_object_sizes(annotations._replace(image_id=image_id), object_size)

    evaluator.compute("test")

    assert evaluator.outcomes.sample_scores == pytest.approx([0.9, 0.75, 0])


def test_sample_score_of_a_single_label_is_its_reciprocal_rank():
    rng = np.random.default_rng(0)
    scores = rng.integers(4, size=(30, 3)).astype(float)
    is_positive = np.eye(3, dtype=bool)[rng.integers(3, size=30)]

    outcomes = create_categorization_outcomes(PART_NAMES, False, np.arange(30), scores, 2.0 * is_positive - 1)

    rows = zip(is_positive, scores, strict=True)
    expected = [label_ranking_average_precision_score([labels], [row]) for labels, row in rows]
    assert outcomes.sample_scores == pytest.approx(expected)
