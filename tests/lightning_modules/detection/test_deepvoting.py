"""DeepVoting, DeepVoting+ and ScaleNet in a stock Trainer."""

import numpy as np
import pytest
import torch
from lightning import seed_everything
from PIL import Image

from lightning_modules import DeepVoting, DeepVotingPlus, ScaleNet
from partwise import saving
from partwise.ops import boxes as box_ops
from partwise.scenes import get_object_instances
from tests.helpers import BACKBONE, DEEPVOTING_ARGS, write_coco
from tests.lightning_modules.detection.helpers import create_data, create_module, fit_module


@pytest.fixture
def data(vehicle_dataset):
    seed_everything(0, verbose=False)
    return create_data(vehicle_dataset, batch_size=6)


def write_noise_patch_dataset(root):
    """Write images that each have one square of noise, with a side from 30 to 90 pixels."""
    rng = np.random.default_rng(0)
    for split, image_count, size in (("train", 60, (120, 120)), ("test", 30, (160, 120))):
        (root / split).mkdir()
        boxes_by_image = {}
        for index in range(image_count):
            side = int(rng.integers(30, 90))
            left, top = rng.integers(0, np.subtract(size, side)).tolist()
            image = Image.new("RGB", size, "navy")
            image.paste(Image.fromarray(rng.integers(256, size=(side, side), dtype=np.uint8)), (left, top))
            image.save(root / split / f"{index}.png")
            boxes_by_image[f"{index}.png"] = [("patch", [left, top, side, side])]
        write_coco(root / f"{split}.json", boxes_by_image)


def create_first_object_crops(module, data):
    """Return the first training object and the crop of each of its views."""
    module.set_model(module.create_model(data))
    instances = get_object_instances(data.train_samples)[:1]
    return instances[0], module.create_views(instances).crops


def test_deepvoting_learns_parts_from_crops(data):
    module = DeepVoting(**DEEPVOTING_ARGS | {"scale_views": 1}, true_scale=True)

    [metrics] = fit_module(module, data, max_epochs=40).test(module, data, verbose=False)

    assert metrics["test/L0/mAP"] > 0.25  # With random features, and on whole images, which training never shows


@pytest.mark.parametrize("head", ["dense", "fc"])
def test_scalenet_learns_object_size(tmp_path, head):
    write_noise_patch_dataset(tmp_path)
    seed_everything(0, verbose=False)
    module = ScaleNet(BACKBONE, head=head, lr=1e-3)
    data = create_data(tmp_path, batch_size=6)

    [metrics] = fit_module(module, data, max_epochs=25).test(module, data, verbose=False)

    assert metrics["test/L0/scale_error"] < 0.12  # A constant prediction has an error of about 0.25.


@pytest.mark.parametrize("module_class", [DeepVoting, DeepVotingPlus])
def test_first_view_shows_object_or_whole_image_at_trained_scale(data, module_class):
    instance, crops = create_first_object_crops(module_class(backbone=BACKBONE), data)

    expected_window = instance.box if module_class is DeepVoting else instance.sample.image_box
    assert list(crops[0].window) == expected_window.tolist()
    assert instance.short_edge * crops[0].scale_factors[1] == pytest.approx(224, abs=8)


def test_later_views_vary_aspect_ratio_near_trained_scale(data):
    instance, crops = create_first_object_crops(DeepVotingPlus(backbone=BACKBONE, num_views=30), data)

    aspect_factors = np.array([crop.scale_factors[0] / crop.scale_factors[1] for crop in crops])
    short_edges = [box_ops.box_size(crop.to_output_coordinates(instance.box)).min() for crop in crops]
    assert aspect_factors[0] == pytest.approx(1, abs=0.05)
    assert aspect_factors.min() < 0.75
    assert aspect_factors.max() > 1.33
    np.testing.assert_allclose(short_edges, 224, rtol=0.15)


def test_anchors_default_to_mean_part_size(data):
    door_sizes = [
        box_ops.box_size(np.array(part.box)) * 224 / instance.short_edge
        for instance in get_object_instances(data.train_samples)
        for part in instance.parts
        if part.name == "door"
    ]

    model = DeepVoting(backbone=BACKBONE).create_model(data)

    np.testing.assert_allclose(model.anchors[0] * model.backbone.stride, np.mean(door_sizes, axis=0), rtol=1e-5)


def test_anchor_argument_sets_square_anchors(data):
    model = DeepVoting(backbone=BACKBONE, anchor=100).create_model(data)

    assert (model.anchors * model.backbone.stride == 100).all()


def test_scale_run_supplies_frozen_scalenet(tiny_data, tmp_path):
    scalenet = create_module("scalenet_fc")
    fit_module(scalenet, tiny_data, max_steps=1)
    saving.save(scalenet.model, tmp_path / "scale")
    module = create_module("deepvoting", scale_run=str(tmp_path / "scale"))

    trainer = fit_module(module, tiny_data, max_steps=2)

    assert "train/scale" not in trainer.callback_metrics
    torch.testing.assert_close(module.model.scale.state_dict(), scalenet.model.state_dict(), rtol=0, atol=0)


def test_predict_with_true_scale_uses_annotated_size_of_each_image(data):
    module = DeepVoting(**DEEPVOTING_ARGS, true_scale=True)

    batches = fit_module(module, data, max_steps=1).predict(module, data)

    object_sizes = [detections.object_size for batch in batches for detections in batch]
    assert object_sizes == pytest.approx([sample.objects[0].short_edge for sample in data.test_samples])
