import numpy as np
import pytest
import torch

from partwise.inference.detections import Detections
from partwise.metrics.detection_evaluator import DetectionEvaluator

BOXES = np.array([[0.0, 0, 20, 20], [300, 0, 320, 20], [600, 0, 620, 20]])


def create_evaluator(model_part_names=("a",)):
    return DetectionEvaluator(["a"], model_part_names, torch.device("cpu"))


def create_annotations(boxes=BOXES, **fields):
    """Return an image at level 2 whose `boxes` are parts of one object with a short edge of 224 pixels."""
    target = {
        "boxes": boxes,
        "labels": np.ones(len(boxes), np.int64),
        "difficult": np.zeros(len(boxes), bool),
        "occluded_fractions": np.zeros(len(boxes)),
        "object_indices": np.zeros(len(boxes), np.int64),
        "object_boxes": [[0.0, 0, 900, 224]],
        "image_id": 0,
        "level": 2,
    }
    return DetectionEvaluator.read_target({key: torch.tensor(value) for key, value in (target | fields).items()})


def create_detections(boxes, **fields):
    """Return detections of the part `a`, with descending scores."""
    return Detections(boxes, np.linspace(0.9, 0.5, len(boxes)), ("a",) * len(boxes), **fields)


def get_level_metrics(evaluator):
    return {key.removeprefix("test/L2/"): value for key, value in evaluator.compute("test").items()}


def evaluate_image(annotations, detections):
    evaluator = create_evaluator()
    evaluator.add_detections(annotations, detections)
    return get_level_metrics(evaluator)


def shift_horizontally(boxes, offsets):
    return boxes + np.outer(offsets, [1, 0, 1, 0])


def test_visibility_group_ignores_other_groups_and_counts_false_positives():
    detections = create_detections(np.vstack([BOXES[0], BOXES[0] + 100, BOXES[1]]))

    metrics = evaluate_image(create_annotations(occluded_fractions=[0.0, 0.5, 1.0]), detections)

    assert [metrics[f"mAP_{group}"] for group in ("visible", "partly_hidden", "fully_hidden")] == [1, 0.5, 0]


def test_unknown_occlusion_gives_no_visibility_metrics():
    detections = create_detections(BOXES, visible=np.ones(3, bool))

    metrics = evaluate_image(create_annotations(occluded_fractions=[np.nan] * 3), detections)

    assert not [key for key in metrics if "hidden" in key or "visib" in key]


def test_map_100px_depends_only_on_centers():
    metrics = evaluate_image(create_annotations(), create_detections(shift_horizontally(BOXES, [0, 30, 35])))

    assert metrics["mAP"] == pytest.approx(1 / 3)
    assert metrics["mAP_100px"] == pytest.approx(2 / 3)  # The IoU of the squares is 0.5 at an offset of 33 pixels.


@pytest.mark.parametrize(("offsets", "expected_map"), [([15, 60], 1), ([15, 70], 0.5), ([18, 60], 0.25)])
def test_map_100px_tolerance_is_proportional_to_each_object_size(offsets, expected_map):
    boxes = BOXES[[0, 2]]
    object_boxes = [[0.0, 0, 200, 112], [400, 0, 900, 448]]  # They tolerate offsets of 16.7 and 66.7 pixels.
    annotations = create_annotations(boxes, object_indices=[0, 1], object_boxes=object_boxes)

    metrics = evaluate_image(annotations, create_detections(shift_horizontally(boxes, offsets)))

    assert metrics["mAP_100px"] == pytest.approx(expected_map)


def test_calibration_error_and_visibility_accuracy_match_hand_computation():
    confidences = np.array([0.95, 0.95, 0.55, 0.55])
    detections = create_detections(
        np.vstack([BOXES, BOXES[0] + 100]), confidences=confidences, visible=np.ones(4, bool)
    )

    metrics = evaluate_image(create_annotations(occluded_fractions=[0.0, 0.2, 0.8]), detections)

    assert metrics["calibration_error"] == pytest.approx(0.05)
    assert metrics["visibility_accuracy"] == pytest.approx(2 / 3)


def test_proposal_recall_is_fraction_of_parts_that_a_proposal_matches():
    evaluator = create_evaluator()
    evaluator.add_detections(create_annotations(), create_detections(BOXES[:1]))
    evaluator.add_proposals(create_annotations(), BOXES + np.array([[1], [2], [9]]), create_detections(BOXES))

    metrics = get_level_metrics(evaluator)

    assert metrics["mAP"] == pytest.approx(1 / 3)
    assert metrics["proposal_recall"] == pytest.approx(2 / 3)
    assert metrics["mAP_true_proposals"] == 1


def test_negative_image_adds_only_false_positives():
    no_boxes = np.zeros((0, 4))
    negative_image = create_annotations(no_boxes, object_boxes=no_boxes, image_id=1)
    evaluator = create_evaluator()
    evaluator.add_detections(create_annotations(), create_detections(BOXES))
    evaluator.add_detections(negative_image, Detections(BOXES[:1], np.ones(1), ("a",), visible=np.ones(1, bool)))
    evaluator.add_object_sizes(negative_image, 100.0)

    metrics = get_level_metrics(evaluator)

    assert metrics["mAP"] == metrics["mAP_100px"] == pytest.approx(3 / 4)
    assert "scale_error" not in metrics


def test_image_without_detections_scores_zero():
    detections = create_detections(np.zeros((0, 4)), confidences=np.zeros(0), visible=np.zeros(0, bool))

    metrics = evaluate_image(create_annotations(), detections)

    assert metrics["mAP"] == metrics["mAP_100px"] == 0


def test_part_missing_from_data_is_not_scored():
    evaluator = create_evaluator(model_part_names=["b", "a"])
    evaluator.add_detections(create_annotations(BOXES[:1]), Detections(BOXES[[1, 0]], np.ones(2), ("b", "a")))

    metrics = get_level_metrics(evaluator)

    assert metrics["mAP"] == 1
    assert "AP/b" not in metrics


def test_repeated_image_counts_once():
    evaluator = create_evaluator()
    for _ in range(2):  # A distributed sampler repeats images to give every rank the same number.
        evaluator.add_detections(create_annotations(), create_detections(BOXES))
    evaluator.add_detections(create_annotations(image_id=1), create_detections(BOXES[:0]))

    assert get_level_metrics(evaluator)["mAP"] == 0.5


def test_scale_metrics_count_each_object():
    object_boxes = [[0.0, 0, 300, 100], [0, 0, 300, 200], [0, 0, 105, 300]]
    evaluator = create_evaluator()
    evaluator.add_object_sizes(create_annotations(object_boxes=object_boxes), 105.0)

    metrics = get_level_metrics(evaluator)

    assert metrics["scale_within_10pct"] == pytest.approx(2 / 3)
    assert metrics["scale_error"] == pytest.approx(0.05)


def test_overall_map_is_mean_over_levels():
    evaluator = create_evaluator()
    evaluator.add_detections(create_annotations(level=0), create_detections(BOXES))
    evaluator.add_detections(create_annotations(level=3, image_id=1), create_detections(BOXES[:1]))

    assert evaluator.compute("val")["val/mAP"] == pytest.approx(2 / 3)
