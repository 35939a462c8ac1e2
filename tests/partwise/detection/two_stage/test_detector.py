"""The model is trained on random features, and differs with each processor's rounding, so the thresholds are loose."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms.functional import pil_to_tensor

import partwise
from partwise.detection.two_stage.detector import ObjectProposals
from partwise.ops import boxes as box_ops
from partwise.transforms.textures import generate_texture
from tests.helpers import draw_shape, load_json
from tests.partwise.detection.builders import make_shape_image


@pytest.fixture
def predictor(detect_run):
    return partwise.load(detect_run)


def match_detections(detections, parts):
    """Return the index of the first true positive of each of `parts`, or None."""
    indices = []
    for name, xywh_box in parts:
        ious = box_ops.box_iou(detections.boxes, box_ops.from_xywh(np.array(xywh_box)))
        matches = (index for index, label in enumerate(detections.labels) if label == name and ious[index] > 0.5)
        indices.append(next(matches, None))
    return indices


def mock_locator(monkeypatch, model, boxes, scores):
    def locate_objects(images, image_boxes):
        return ObjectProposals(image_boxes.new_tensor(boxes), image_boxes.new_tensor(scores), [0] * len(boxes))

    monkeypatch.setattr(model, "locate_objects", locate_objects)


def test_detector_learns_parts_with_and_without_occlusion(detect_run):
    metrics = load_json(detect_run / "result.json")["metrics"]
    assert metrics["test/L0/mAP"] > 0.9
    assert metrics["test/L2/mAP"] > 0.5
    assert metrics["test/L2/scale_error"] < 0.25


def test_detector_finds_objects_of_different_sizes_in_one_image(predictor):
    image = make_shape_image((1000, 700))
    object_boxes = np.array([[40, 60, 480, 470], [640, 80, 900, 300], [700, 480, 860, 630]])
    parts_by_object = [draw_shape(image, box) for box in object_boxes]

    [detections] = predictor(image)

    assert (box_ops.box_iou(object_boxes[:, None], detections.objects).max(axis=1) > 0.5).all()
    assert len(detections.objects) < 6
    for parts in parts_by_object:
        assert match_detections(detections.above(0.1), parts).count(None) <= 1
    assert (np.diff(detections.scores) <= 0).all()
    assert (np.diff(detections.confidences) <= 0).all()
    explanations = map(detections.explain, range(len(detections)))
    vote_sums = [explanation.bias + explanation.votes.sum() for explanation in explanations]
    np.testing.assert_allclose(vote_sums, detections.scores, atol=5e-3 if predictor.device.type == "cuda" else 1e-5)


def test_detector_marks_only_occluded_part_as_not_visible(predictor):
    visibilities = []
    for left, side in itertools.product((20, 40, 60), (90, 105, 120)):
        image = make_shape_image((200, 160))
        parts = draw_shape(image, [left, 20, left + side, 20 + side])
        # Each image has another texture, because the gate's response to a single color varies between runs.
        occluder_size = (15 + round(0.36 * side), 5 + round(0.56 * side))
        image.paste(generate_texture(np.random.default_rng([left, side]), occluder_size), (left - 15, 15))
        [detections] = predictor(image)
        indices = match_detections(detections, parts)
        visibilities.append([None if index is None else detections.visible[index] for index in indices])
    assert visibilities.count([False, True, True]) > len(visibilities) / 2


def test_detector_returns_no_confident_boxes_for_blank_image(predictor):
    [detections] = predictor(make_shape_image((200, 160)))
    assert len(detections.above()) == 0


def test_detector_reports_duplicate_object_once(predictor, monkeypatch):
    mock_locator(monkeypatch, predictor.model, [[50, 30, 160, 130], [54, 28, 164, 126]], scores=[0.9, 0.8])
    [detections] = predictor(make_shape_image((200, 160), [50, 20, 160, 130]))
    assert len(detections.objects) == 1


@pytest.mark.parametrize(
    ("image_size", "max_reframings", "is_refined"),
    [((900, 700), 2, True), ((900, 700), 0, False), ((200, 160), 2, False)],
)
def test_detector_refines_only_small_objects(predictor, monkeypatch, image_size, max_reframings, is_refined):
    object_box = np.array([50, 30, 160, 130])
    coarse_box = [20, 10, 190, 155]
    model = predictor.model
    model.config = replace(model.config, max_reframings=max_reframings)
    mock_locator(monkeypatch, model, [coarse_box], scores=[0.9])

    [detections] = predictor(make_shape_image(image_size, object_box))

    if is_refined:
        coarse_iou = box_ops.box_iou(np.array(coarse_box), object_box)
        assert box_ops.box_iou(detections.objects[0], object_box) > coarse_iou + 0.1
    else:
        assert detections.objects.tolist() == [coarse_box]


@torch.no_grad()
def test_detector_uses_given_object_boxes_of_each_image(detect_run):
    model = partwise.load(detect_run, "cpu").model
    boxes_by_image = [[[10.0, 20, 120, 130], [200, 30, 290, 120]], [[150.0, 20, 260, 130]]]
    images = [pil_to_tensor(make_shape_image((330, 150), *boxes)) for boxes in boxes_by_image]

    output = model(images, [torch.tensor(boxes) for boxes in boxes_by_image])

    assert output.object_boxes.tolist() == [*boxes_by_image[0], *boxes_by_image[1]]
    assert output.object_sizes.tolist() == [110, 110]
    object_indices = output.views.peaks[:, 0]
    assert object_indices.unique().tolist() == [0, 1, 2]
    assert torch.equal(output.image_indices, torch.tensor([0, 0, 1])[object_indices])


def test_predict_command_writes_confidence_and_visibility_and_matches_test_map(
    cli, detect_run, shape_dataset, tmp_path
):
    exit_code, _, _ = cli("predict", detect_run, shape_dataset / "test", "--out", tmp_path)

    assert exit_code == 0
    for row in load_json(tmp_path / "predictions.json"):
        assert 0 <= row["confidence"] <= 1
        assert row["visible"] in (True, False)
    expected_map = load_json(detect_run / "result.json")["metrics"]["test/L0/mAP"]
    _, stdout, _ = cli("score", shape_dataset / "test.json", tmp_path / "predictions.json")
    assert f"{100 * expected_map:.1f}" in stdout
