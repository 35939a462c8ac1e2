import sys

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image, ImageDraw

import partwise
from boosting import PartBudgetClassifier
from boosting.samplers import SAMPLERS
from datamodules import CategoryData, PartData
from lightning_modules import BagOfParts, LinearProbe, PartSharing, PartTypes
from partwise import InputError, saving
from partwise.categorization.representation.backbone_extractors import PooledRegionExtractor
from partwise.categorization.representation.regions import GridRegions
from partwise.categorization.representation.representation import Representation
from partwise.exporting import export
from partwise.inference.category_predictor import CategoryPredictor
from tests.helpers import PART_SHARING_ARGS, QUIET_TRAINER_ARGS, REPRESENTATION_ARGS

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*no optimizer",
    "ignore:Total length of `list`",
    "ignore:Using ModelCheckpoint with manual",
    "ignore:Be aware that",
    "ignore:.*ended before the epoch ended",
)
POOL_ARGS = REPRESENTATION_ARGS | {"num_candidates": 600}
# These candidates are too few to separate the categories early, so every round changes the model.
SMALL_POOL_ARGS = PART_SHARING_ARGS | {"num_candidates": 40, "budget": 6, "max_depth": 1, "refit": False}


def fit_module(module, root, seed=0, checkpoint_path=None, val_fraction=0.0, **trainer_args):
    seed_everything(seed, verbose=False)
    trainer = Trainer(**{"accelerator": "cpu", "max_epochs": -1} | QUIET_TRAINER_ARGS | trainer_args)
    trainer.fit(module, CategoryData(root, val_fraction=val_fraction), ckpt_path=checkpoint_path, weights_only=True)
    return trainer


def compute_test_metrics(trainer, module, root):
    return trainer.test(module, CategoryData(root), verbose=False)[0]


def write_checkpoint(module, root, directory, step):
    """Train `module` for one step more than `step`, and return the path of its checkpoint at `step`."""
    callback = ModelCheckpoint(directory, "interrupted", every_n_train_steps=step)
    fit_module(module, root, max_steps=step + 1, callbacks=[callback], enable_checkpointing=True)
    return directory / "interrupted.ckpt"


@pytest.mark.parametrize(
    ("module_class", "init_args"),
    [
        (PartSharing, PART_SHARING_ARGS),
        (PartSharing, PART_SHARING_ARGS | {"refit": False}),
        (PartSharing, PART_SHARING_ARGS | {"refit": False, "engine": "xgboost", "refinements": 1}),
        (PartSharing, PART_SHARING_ARGS | {"refit": False, "fusion": "bootstrap", "global_rounds": 5}),
        (PartSharing, PART_SHARING_ARGS | {"refit": False, "budget": 0, "global_rounds": 30}),
        (LinearProbe, REPRESENTATION_ARGS),
        (BagOfParts, POOL_ARGS | {"budget": 12, "kernel": "linear"}),
        (BagOfParts, POOL_ARGS | {"budget": 12, "kernel": "chi2", "fusion": "early"}),
        (PartTypes, POOL_ARGS),
    ],
)
@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_module_learns_planted_signal_in_stock_trainer(color_voc_dataset, module_class, init_args, accelerator):
    module = module_class(**init_args)
    trainer = fit_module(module, color_voc_dataset, accelerator=accelerator, devices=1)
    metrics = compute_test_metrics(trainer, module, color_voc_dataset)
    assert metrics["test/mAP"] > 0.85  # Chance is 0.5.
    assert "test/accuracy" not in metrics
    assert len(module.model.parts) <= init_args.get("budget", 600)


@pytest.mark.gpu
@pytest.mark.parametrize("refit", [True, False])
def test_model_trained_on_gpu_predicts_same_labels_on_cpu(color_class_dataset, refit):
    module = PartSharing(**PART_SHARING_ARGS | {"half_precision": True, "refit": refit})
    trainer = fit_module(module, color_class_dataset, accelerator="cuda", devices=1)
    assert compute_test_metrics(trainer, module, color_class_dataset)["test/accuracy"] > 0.9
    paths = sorted((color_class_dataset / "test").rglob("*.png"))
    predictor = CategoryPredictor(module.model)
    gpu_labels = [prediction.label for prediction in predictor.to("cuda")(paths)]
    cpu_labels = [prediction.label for prediction in predictor.to("cpu")(paths)]
    assert gpu_labels == cpu_labels


def test_hog_features_separate_shapes(tmp_path):
    rng = np.random.default_rng(0)
    for shape in ("ellipse", "rectangle"):
        (tmp_path / shape).mkdir()
        for image_index in range(15):
            image = Image.fromarray(rng.integers(100, 130, (96, 96, 3), np.uint8))
            corner = rng.integers(2, 46, 2)
            getattr(ImageDraw.Draw(image), shape)([*corner, *corner + 48], "white")
            image.save(tmp_path / shape / f"{image_index}.png")
    part_sharing = PartSharing(**PART_SHARING_ARGS | {"features": "hog", "refinements": 2, "global_weight": 0})
    for module in (part_sharing, LinearProbe(features="hog")):
        assert compute_test_metrics(fit_module(module, tmp_path), module, tmp_path)["test/accuracy"] == 1


@pytest.mark.parametrize("fusion", ["bootstrap", "late"])
def test_part_sharing_fusion_grows_same_trees_as_estimator(color_voc_dataset, fusion):
    module = PartSharing(**SMALL_POOL_ARGS | {"fusion": fusion, "global_rounds": 4})
    trainer = fit_module(module, color_voc_dataset)
    features = module.booster.get_forest().feature
    global_count = module.num_global_columns
    assert trainer.global_step == 24
    assert features[:4].max() < global_count <= features[4:][features[4:] >= 0].min()

    # Each color is in half of the images, so the estimator's uniform weights equal the module's balanced weights.
    batch = module.create_training_batch(trainer.datamodule.train_samples)
    estimator = PartBudgetClassifier(
        6, 20, 1, n_global=global_count, global_rounds=4, fusion=fusion, calibration_share=0
    )
    estimator.fit(module.read_columns(batch, 0, global_count + 40).T.numpy(), (batch.signed_labels > 0).int().numpy())
    assert torch.equal(estimator.forest_.feature, features)


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("interrupted_step", [3, 13])
def test_part_sharing_resume_matches_uninterrupted_fit(color_voc_dataset, tmp_path, sampler, interrupted_step):
    init_args = SMALL_POOL_ARGS | {"sampler": sampler, "fusion": "bootstrap", "global_rounds": 5}
    init_args["refit"] = interrupted_step == 3
    uninterrupted = PartSharing(**init_args)
    fit_module(uninterrupted, color_voc_dataset)
    checkpoint_path = write_checkpoint(PartSharing(**init_args), color_voc_dataset, tmp_path, interrupted_step)

    resumed = PartSharing(**init_args)
    trainer = fit_module(resumed, color_voc_dataset, seed=7, checkpoint_path=checkpoint_path)

    assert trainer.global_step == 25
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)


def test_part_sharing_checkpoint_within_epoch_warns_of_outdated_model(color_voc_dataset, tmp_path):
    checkpoint_path = write_checkpoint(PartSharing(**SMALL_POOL_ARGS), color_voc_dataset, tmp_path, step=3)
    with pytest.warns(UserWarning, match="its model is from round 0"):
        PartSharing.load_from_checkpoint(checkpoint_path, weights_only=True)


@pytest.mark.parametrize(
    ("module_class", "init_args"),
    [(PartSharing, PART_SHARING_ARGS), (PartSharing, SMALL_POOL_ARGS), (LinearProbe, REPRESENTATION_ARGS)],
)
def test_stock_checkpoint_reproduces_predictions(
    color_class_dataset, tmp_path, backbone_weights_path, module_class, init_args
):
    backbone_weights = backbone_weights_path if init_args is SMALL_POOL_ARGS else None
    module = module_class(**init_args | {"backbone_weights": backbone_weights})
    trainer = fit_module(
        module, color_class_dataset, val_fraction=0.2, max_steps=7, default_root_dir=tmp_path, enable_checkpointing=True
    )
    loaded = module_class.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    expected = trainer.predict(module, CategoryData(color_class_dataset))[0]
    actual = trainer.predict(loaded, CategoryData(color_class_dataset))[0]
    assert actual == expected
    assert len(actual) == 21
    assert actual[0].explain().score == actual[0].scores[actual[0].label]


def test_validation_within_epoch_uses_latest_round(color_class_dataset):
    class RoundRecorder(Callback):
        def on_validation_end(self, trainer, module):
            validated_rounds.append(len(module.model.head.alpha))

    validated_rounds = []
    trainer_args = {"val_check_interval": 8, "num_sanity_val_steps": 0, "callbacks": [RoundRecorder()]}
    fit_module(PartSharing(**SMALL_POOL_ARGS), color_class_dataset, val_fraction=0.2, **trainer_args)
    assert validated_rounds == [8, 16, 20]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_validation_end"])
def test_part_sharing_stopped_by_callback_is_refitted(color_class_dataset, hook):
    def stop_at_step_3(trainer, *_):
        trainer.should_stop = trainer.global_step == 3

    callback = Callback()
    setattr(callback, hook, stop_at_step_3)
    module = PartSharing(**PART_SHARING_ARGS)
    trainer = fit_module(module, color_class_dataset, val_fraction=0.2, val_check_interval=3, callbacks=[callback])
    assert trainer.global_step == 3
    assert module.model.head.kind == "linear"
    assert compute_test_metrics(trainer, module, color_class_dataset)["test/accuracy"] > 0.9


@pytest.mark.parametrize("part_type", ["own", "other"])
def test_part_types_restricts_each_category_to_its_part_type(color_voc_dataset, part_type):
    module = PartTypes(part_type, **POOL_ARGS)
    fit_module(module, color_voc_dataset)
    model = module.model
    is_own = torch.tensor([[part.object_category == name for part in model.parts.sources] for name in model.categories])
    assert torch.equal(model.compute_importances() > 0, is_own if part_type == "own" else ~is_own)


def test_part_types_context_parts_overlap_no_object(color_voc_dataset):
    module = PartTypes("context", **POOL_ARGS)
    fit_module(module, color_voc_dataset)
    assert {origin.object_overlap for origin in module.model.parts.sources} == {0}


def test_feature_pass_resumes_is_shared_and_repairs_corrupt_entries(color_class_dataset, tmp_path, monkeypatch):
    def encode_and_count(self, images, boxes):
        if len(encoded_images) >= max_image_count:
            raise OSError("interrupted")
        encoded_images.extend(images)
        return encode(self, images, boxes)

    encode = PooledRegionExtractor.encode
    encoded_images = []
    max_image_count = 20
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path))
    monkeypatch.setattr(PooledRegionExtractor, "encode", encode_and_count)
    with pytest.raises(OSError, match="interrupted"):
        fit_module(PartSharing(**PART_SHARING_ARGS), color_class_dataset)

    max_image_count = np.inf
    first = PartSharing(**PART_SHARING_ARGS)
    fit_module(first, color_class_dataset)
    fit_module(LinearProbe(**REPRESENTATION_ARGS), color_class_dataset)
    fit_module(PartSharing(**PART_SHARING_ARGS | {"grid_scales": [0.3]}), color_class_dataset, seed=1)
    assert len(encoded_images) == 72

    for path in sorted(tmp_path.rglob("*.safetensors"))[::2]:
        path.write_bytes(path.read_bytes()[:-4] + b"junk")
    second = PartSharing(**PART_SHARING_ARGS)
    fit_module(second, color_class_dataset)
    torch.testing.assert_close(second.model.head.state_dict(), first.model.head.state_dict(), atol=1e-2, rtol=1e-2)


class RescaledExtractor(PooledRegionExtractor):
    """Multiplies the feature map by random channel scales, which are part of its state."""

    def __init__(self, stock_extractor):
        super().__init__(stock_extractor.backbone, stock_extractor.side_pixels, half_precision=False)
        self.register_buffer("channel_scales", torch.rand(self.feature_dim))

    def run_backbone(self, pixels):
        feature_maps, global_features = super().run_backbone(pixels)
        return (feature_maps * self.channel_scales).half(), F.normalize(global_features.float().square()).half()


class CustomPartSharing(PartSharing):
    def create_model(self, source):
        model = super().create_model(source)
        model.representation = Representation(GridRegions((0.4,)), RescaledExtractor(model.representation.extractor))
        return model


def test_subclass_trains_resumes_predicts_and_exports_as_itself(color_class_dataset, tmp_path):
    fit_module(PartSharing(**PART_SHARING_ARGS), color_class_dataset)  # The subclass must not reuse these features.
    module = CustomPartSharing(**PART_SHARING_ARGS)
    trainer = fit_module(module, color_class_dataset)
    assert compute_test_metrics(trainer, module, color_class_dataset)["test/accuracy"] > 0.9
    data = CategoryData(color_class_dataset)
    expected_scores = trainer.predict(module, data)[0][0].scores

    checkpoint_path = write_checkpoint(CustomPartSharing(**PART_SHARING_ARGS), color_class_dataset, tmp_path, step=5)
    resumed = CustomPartSharing(**PART_SHARING_ARGS)
    fit_module(resumed, color_class_dataset, seed=7, checkpoint_path=checkpoint_path)
    torch.testing.assert_close(resumed.state_dict(), module.state_dict(), rtol=0, atol=0)

    saving.save(module.model, tmp_path / "model")
    predictor = partwise.load(tmp_path / "model", "cpu")
    image = data.test_samples[0].load()
    assert isinstance(predictor.model.representation.extractor, RescaledExtractor)
    assert predictor(image)[0].scores == pytest.approx(expected_scores, abs=0.01)

    export(tmp_path / "model", tmp_path / "model.onnx", image.size)
    [onnx_scores] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"picture": np.asarray(image)})
    np.testing.assert_allclose(onnx_scores, list(expected_scores.values()), atol=0.05)


def test_subclass_that_overrides_representation_forward_is_rejected(color_class_dataset):
    class InvertedRepresentation(Representation):
        def forward(self, images, use_regions=True):
            return super().forward([255 - image for image in images], use_regions)

    class InvertedProbe(LinearProbe):
        def create_model(self, source):
            model = super().create_model(source)
            model.representation = InvertedRepresentation(model.representation.regions, model.representation.extractor)
            return model

    with pytest.raises(InputError, match=r"InvertedRepresentation overrides Representation\.forward"):
        fit_module(InvertedProbe(**REPRESENTATION_ARGS), color_class_dataset)


def test_sampler_import_path_is_used_in_training_and_not_imported_on_load(color_class_dataset, tmp_path, monkeypatch):
    (tmp_path / "custom_sampler.py").write_text(
        "from boosting.samplers import SAMPLERS\n"
        "calls = []\n"
        "def sample(progress):\n"
        "    calls.append(progress.round)\n"
        "    return SAMPLERS['tieu_viola'](progress)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    module = CustomPartSharing(**PART_SHARING_ARGS | {"sampler": "custom_sampler.sample"})
    fit_module(module, color_class_dataset)
    assert len(set(sys.modules.pop("custom_sampler").calls)) == PART_SHARING_ARGS["rounds"]

    saving.save(module.model, tmp_path / "model")
    partwise.load(tmp_path / "model", "cpu")
    assert "custom_sampler" not in sys.modules


def test_invalid_sampler_is_rejected_before_feature_pass(color_class_dataset, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="Did you mean 'uniform'"):
        PartSharing(sampler="unifrom")
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path))
    with pytest.raises(InputError, match="no_such_module"):
        fit_module(PartSharing(**PART_SHARING_ARGS | {"sampler": "no_such_module.sample"}), color_class_dataset)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_module_rejects_unsuitable_data(color_class_dataset, color_voc_dataset, vehicle_dataset):
    with pytest.raises(InputError, match="needs a DataModule with image-level labels"):
        Trainer(**QUIET_TRAINER_ARGS).fit(PartSharing(**PART_SHARING_ARGS), PartData(vehicle_dataset))
    with pytest.raises(InputError, match="this data has none"):
        fit_module(PartTypes(**POOL_ARGS), color_class_dataset)
    with pytest.raises(InputError, match="untrained"):
        compute_test_metrics(Trainer(**QUIET_TRAINER_ARGS), LinearProbe(**REPRESENTATION_ARGS), color_class_dataset)
    module = PartSharing(**PART_SHARING_ARGS)
    fit_module(module, color_class_dataset, max_steps=2)
    with pytest.raises(InputError, match="other data"):
        fit_module(module, color_voc_dataset)
