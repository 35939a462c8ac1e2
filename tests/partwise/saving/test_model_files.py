import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import partwise
from partwise import saving
from partwise.saving.specs import FORMAT
from tests.helpers import load_json


@pytest.fixture
def model_directory(deepvoting_run, tmp_path):
    return shutil.copytree(deepvoting_run / "model", tmp_path / "copied")


@pytest.fixture
def image_path(vehicle_dataset):
    return min((vehicle_dataset / "test").iterdir())


@pytest.mark.parametrize("name", ["detect", "deepvoting", "kvc", "vt", "scalenet", "rcnn"])
def test_save_and_load_preserve_spec_and_weights(stored_archive, tmp_path, name):
    expected = saving.load_model(stored_archive / name)
    saving.save(expected, tmp_path)
    actual = saving.load_model(tmp_path)
    assert saving.get_model_spec(actual) == saving.get_model_spec(expected)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)


def test_copied_model_predicts_same_boxes_from_paths_and_pil_images(deepvoting_run, model_directory, image_path):
    [expected] = partwise.load(deepvoting_run, "cpu")(image_path)
    inputs = [str(image_path), Image.open(image_path), Image.open(image_path).convert("RGBA")]

    assert len(expected) > 0
    for detections in partwise.load(model_directory, "cpu")(inputs):
        assert detections.labels == expected.labels
        np.testing.assert_allclose(detections.boxes, expected.boxes, atol=0.05)


def test_load_uses_neither_lightning_nor_pickle(model_directory, image_path):
    script = f"""
import sys, torch, partwise
torch.load = None
sys.addaudithook(lambda event, _: sys.exit("unpickled") if event == "pickle.find_class" else None)
assert len(partwise.load({str(model_directory)!r})([{str(image_path)!r}])[0]) > 0
assert "lightning" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
    assert sorted(path.name for path in model_directory.iterdir()) == ["model.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("edit_spec", "message"),
    [
        (lambda spec: spec.update(format=FORMAT + 1), f"format {FORMAT + 1}"),
        (lambda spec: spec.update(weights_hash="0"), "damaged"),
        (lambda spec: spec["backbone"].update(hub_hash="0"), "not those that this model was trained on"),
        (lambda spec: spec.pop("parts"), "lacks 'parts'"),
    ],
)
def test_load_rejects_inconsistent_spec(model_directory, edit_spec, message):
    spec_path = model_directory / "model.json"
    spec = load_json(spec_path)
    edit_spec(spec)
    spec_path.write_text(json.dumps(spec))
    with pytest.raises(partwise.InputError, match=message):
        partwise.load(model_directory)
