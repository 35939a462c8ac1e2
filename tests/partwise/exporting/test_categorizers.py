import json

import numpy as np
import onnx
import onnxruntime
import pytest

import partwise
from partwise.exporting import export
from tests.helpers import BACKBONE, CLASS_COLORS, make_color_class_image
from tests.stored.archives import disable_bfloat16

IMAGE_SIZE = (200, 120)


@pytest.mark.parametrize("model_name", ["categorize", "trees"])
def test_exported_categorizer_matches_predictor(stored_archive, tmp_path, model_name):
    onnx_path = tmp_path / "model.onnx"
    images = [make_color_class_image(7, [color])[0].resize(IMAGE_SIZE) for color in CLASS_COLORS]
    with disable_bfloat16():
        predictions = partwise.load(stored_archive / model_name, "cpu")(images)

    assert export(stored_archive / model_name, onnx_path, IMAGE_SIZE) == ("scores",)

    session = onnxruntime.InferenceSession(onnx_path)
    labels = json.loads(session.get_modelmeta().custom_metadata_map["labels"])
    for image, prediction in zip(images, predictions, strict=True):
        [scores] = session.run(None, {"picture": np.asarray(image)})
        assert dict(zip(labels, scores, strict=True)) == pytest.approx(prediction.scores, abs=0.05)
    weights = [tensor.raw_data for tensor in onnx.load(onnx_path).graph.initializer if len(tensor.raw_data) > 10_000]
    assert len(weights) == len(set(weights))
    assert b"categorizer.py" not in onnx_path.read_bytes()  # Stack traces would reveal local paths.


def test_export_command_rejects_warped_features(cli, color_class_dataset, tmp_path):
    settings = [f"--model.backbone={BACKBONE}", "--model.features=warped", "--model.image_size=96"]
    assert (
        cli("train", "linear-probe", "--data.root", color_class_dataset, "--out", tmp_path / "run", *settings)[0] == 0
    )

    exit_code, _, stderr = cli("export", tmp_path / "run", "--out", tmp_path / "model.onnx")

    assert exit_code == 1
    assert "pooled features" in stderr
    assert not (tmp_path / "model.onnx").exists()
