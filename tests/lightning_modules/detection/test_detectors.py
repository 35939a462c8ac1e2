"""`Detect` and the baselines in a stock Trainer."""

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from lightning import seed_everything

import partwise
from lightning_modules import DVC, KVC, VT, Detect, FasterRCNN
from partwise import saving
from partwise.detection.faster_rcnn.detector import FasterRCNNDetector
from partwise.detection.faster_rcnn.network import FasterRCNNConfig
from partwise.detection.two_stage.calibration import PRIOR_WEIGHTS
from partwise.detection.two_stage.training_views import FullImageViews, ObjectCropViews
from partwise.inference.detection_predictor import DetectionPredictor
from partwise.scenes import get_object_instances
from tests.helpers import DETECT_ARGS
from tests.lightning_modules.detection.helpers import (
    CONCEPT_ARGS,
    FASTER_RCNN_ARGS,
    create_data,
    create_module,
    fit_module,
)

ACCELERATORS = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture
def data(shape_dataset):
    seed_everything(0, verbose=False)
    return create_data(shape_dataset)


def fit_and_test(module, data, output_directory, max_epochs, accelerator):
    """Return the test metrics and the first test image's detections, which the saved copies must reproduce."""
    trainer = fit_module(
        module,
        data,
        accelerator=accelerator,
        max_epochs=max_epochs,
        limit_val_batches=1.0,
        check_val_every_n_epoch=max_epochs,
    )
    trainer.save_checkpoint(output_directory / "last.ckpt")
    saving.save(module.model, output_directory / "model")

    image_path = data.test_samples[0].path
    [expected] = DetectionPredictor(module.eval().model)(image_path)
    restored = type(module).load_from_checkpoint(output_directory / "last.ckpt", "cpu", weights_only=True)
    for predictor in (DetectionPredictor(restored.eval().model), partwise.load(output_directory / "model", "cpu")):
        [actual] = predictor(image_path)
        np.testing.assert_array_equal(actual.ranking_scores, expected.ranking_scores)

    [metrics] = trainer.test(module, data, verbose=False)
    return metrics, expected


@pytest.mark.parametrize("accelerator", ACCELERATORS)
@pytest.mark.parametrize(
    ("module_class", "arguments", "min_map"), [(KVC, {}, 0.4), (DVC, {}, 0.1), (VT, {"num_supporting": 12}, 0.6)]
)
def test_concept_baseline_learns_and_explains_parts(data, tmp_path, module_class, arguments, min_map, accelerator):
    """On random features DVC's mAP ranges from 0 to 0.3 with the seed, so its bound holds for this seed only."""
    module = module_class(**CONCEPT_ARGS, **arguments, true_scale=True)

    metrics, detections = fit_and_test(module, data, tmp_path, 8, accelerator)

    assert metrics["test/L0/mAP"] > min_map
    explanation = detections.explain()
    assert explanation.votes.sum() == pytest.approx(detections.scores[0], abs=1e-4)
    assert explanation.figure().width > 500
    assert (len(explanation.get_cues()) > 1) == (module_class is VT)


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_faster_rcnn_learns_parts_and_reports_proposals(data, tmp_path, accelerator):
    module = FasterRCNN(**FASTER_RCNN_ARGS, lr=1e-3, backbone_lr=1e-3)

    metrics, detections = fit_and_test(module, data, tmp_path, 14, accelerator)

    assert metrics["test/L0/mAP"] > 0.4
    assert metrics["test/L0/proposal_recall"] > 0.3
    assert metrics["test/L0/mAP_true_proposals"] > 0.4
    with pytest.raises(partwise.InputError, match="only a voting model"):
        detections.explain()


def test_vgg_faster_rcnn_reuses_fully_connected_layers_and_trains(tmp_path):
    torch.manual_seed(0)
    vgg = timm.create_model("vgg11").eval()
    safetensors.torch.save_file(vgg.half().state_dict(), tmp_path / "vgg.safetensors")
    config = FasterRCNNConfig("vgg11", 96, num_regions=4, half_precision=False)
    model = FasterRCNNDetector({"a": 1}, config, tmp_path / "vgg.safetensors")

    regions = torch.randn(2, 512, 7, 7)
    expected = vgg.float().pre_logits(regions).flatten(1)
    torch.testing.assert_close(model.eval().network.roi_heads.box_head(regions), expected, atol=1e-4, rtol=1e-3)

    pixels = torch.randint(256, (1, 3, 96, 96), dtype=torch.uint8)
    target = {"boxes": torch.tensor([[0.0, 10, 60, 96]]), "labels": torch.tensor([1])}
    losses = model.train().compute_losses(pixels, [target])
    assert len(losses) == 4
    assert all(loss.isfinite() and loss.requires_grad for loss in losses.values())


@pytest.mark.parametrize("accelerator", ACCELERATORS)
def test_detect_calibrates_before_last_checkpoint_without_reading_test_occluders(tiny_dataset, tmp_path, accelerator):
    data = create_data(tiny_dataset, occluders=tmp_path / "missing")
    module = create_module("detect")

    fit_and_test(module, data, tmp_path, 1, accelerator)

    assert not np.allclose(module.model.calibration.weights.tolist(), PRIOR_WEIGHTS)


@pytest.mark.parametrize("occlusion", [0, 0.5])
def test_detect_occlusion_sets_fraction_of_occluded_views(data, occlusion, monkeypatch):
    module = Detect(**DETECT_ARGS, occlusion=occlusion)
    model = module.create_model(data)
    augmenter = module.create_augmenter(get_object_instances(data.train_samples))
    monkeypatch.setattr(augmenter, "render", lambda sample: sample)

    samples = [
        views.render_view(view_index, (4, 4))[0]
        for views in (ObjectCropViews(augmenter, model, 8, sigma=1), FullImageViews(augmenter, model, 4))
        for view_index in range(len(views.sizes))
    ]

    assert np.mean([bool(sample.occluders) for sample in samples]) == pytest.approx(occlusion, abs=0.2 * occlusion)
