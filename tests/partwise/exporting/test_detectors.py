import json

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import partwise
from partwise.exporting import export
from tests.helpers import make_noise_image
from tests.partwise.detection.builders import make_shape_image
from tests.stored.archives import disable_bfloat16

COMMON_OUTPUTS = ["boxes", "scores", "labels"]


def run_onnx_and_torch(run_directory, images, onnx_path):
    """Export a model. Return the file's labels, and for each image its ONNX outputs and the predictor's result."""
    output_names = export(run_directory, onnx_path, images[0].size)
    session = onnxruntime.InferenceSession(onnx_path)
    outputs = [
        dict(zip(output_names, session.run(output_names, {"picture": np.asarray(image)}), strict=True))
        for image in images
    ]
    with disable_bfloat16():
        results = partwise.load(run_directory, "cpu")(images)

    weights = [tensor.raw_data for tensor in onnx.load(onnx_path).graph.initializer if len(tensor.raw_data) > 10_000]
    assert len(weights) == len(set(weights)), "the file has duplicate weights"
    assert b"detector.py" not in onnx_path.read_bytes(), "the file has source paths"
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    return labels, list(zip(outputs, results, strict=True))


def assert_detections_match(labels, outputs, detections):
    """Match two thirds of the strong detections. Where neighboring cells tie, NMS may keep either."""
    expected = detections.above(detections.ranking_scores[0] / 2)
    is_match = outputs["labels"] == np.array([labels.index(label) for label in expected.labels])[:, None]
    is_match &= np.isclose(outputs["scores"], expected.scores[:, None], rtol=0.03)
    is_match &= np.abs(outputs["boxes"] - expected.boxes[:, None]).max(axis=2) < 1
    assert is_match.any(axis=1).mean() >= 2 / 3
    assert outputs["scores"][0] == pytest.approx(detections.scores[0], rel=0.03)


def test_exported_two_stage_detector_follows_main_object(detect_run, tmp_path):
    occluded_image = make_shape_image((300, 200), [120, 10, 298, 190])
    occluded_image.paste((150, 140, 30), (100, 5, 185, 110))
    images = [make_shape_image((300, 200), [2, 20, 190, 190]), occluded_image]

    labels, pairs = run_onnx_and_torch(detect_run, images, tmp_path / "model.onnx")

    for outputs, detections in pairs:
        assert list(outputs) == [*COMMON_OUTPUTS, "confidences", "visible", "object"]
        assert_detections_match(labels, outputs, detections)
        np.testing.assert_allclose(outputs["object"], detections.objects[0], atol=1)
        nearest_indices = np.abs(outputs["boxes"] - detections.boxes[:3, None]).max(axis=2).argmin(axis=1)
        np.testing.assert_allclose(outputs["confidences"][nearest_indices], detections.confidences[:3], atol=0.03)
        assert outputs["visible"][nearest_indices].tolist() == detections.visible[:3].tolist()


def test_exported_deepvoting_rescales_each_image_by_its_object(deepvoting_run, vehicle_dataset, tmp_path):
    images = [Image.open(path).resize((320, 240)) for path in sorted((vehicle_dataset / "test").iterdir())[:4]]

    labels, pairs = run_onnx_and_torch(deepvoting_run, images, tmp_path / "model.onnx")

    for outputs, detections in pairs:
        assert list(outputs) == [*COMMON_OUTPUTS, "object_size"]
        assert_detections_match(labels, outputs, detections)
        assert outputs["object_size"] == pytest.approx(detections.object_size, rel=0.005)
    assert np.ptp([detections.object_size for _, detections in pairs]) > 16


@pytest.mark.parametrize(("name", "extra_outputs"), [("kvc", ["object_size"]), ("vt", ["object_size"]), ("rcnn", [])])
def test_exported_baseline_returns_same_best_detections(stored_archive, tmp_path, name, extra_outputs):
    image = make_shape_image((300, 200), [60, 20, 220, 180])

    _, [(outputs, detections)] = run_onnx_and_torch(stored_archive / name, [image], tmp_path / "model.onnx")

    assert list(outputs) == [*COMMON_OUTPUTS, *extra_outputs]
    np.testing.assert_allclose(outputs["scores"][:3], detections.scores[:3], rtol=0.03)
    assert np.abs(outputs["boxes"] - detections.boxes[0]).max(axis=1).min() < 1


def test_export_command_writes_scalenet_and_prints_its_signature(cli, stored_archive, tmp_path):
    onnx_path = tmp_path / "model.onnx"
    image = make_noise_image(0, (90, 120))
    cli("export", stored_archive / "scalenet", "--out", onnx_path, "--size", 64, 64)  # An earlier export is replaced.

    exit_code, stdout, _ = cli("export", stored_archive / "scalenet", "--out", onnx_path, "--size", *image.size)

    assert exit_code == 0
    assert "120 x 90 x 3" in stdout
    assert "object_size" in stdout
    actual = onnxruntime.InferenceSession(onnx_path).run(None, {"picture": np.asarray(image)})
    assert actual == pytest.approx(partwise.load(stored_archive / "scalenet", "cpu")(image), rel=0.005)
