"""What all detection modules do in a stock Trainer: reproducibility, caching, checkpoints and precision."""

import numpy as np
import pytest
import torch
from lightning import Callback, Trainer

import partwise
from partwise import InputError, saving
from partwise.backbones import Backbone
from tests.helpers import BACKBONE, QUIET_TRAINER_ARGS
from tests.lightning_modules.detection.helpers import (
    MODULE_FACTORIES,
    create_data,
    create_module,
    create_trainer,
    fit_module,
)


class FirstEpochCheckpoint(Callback):
    """Saves the first epoch's checkpoint. It also seeds every epoch, since a checkpoint has no generator state."""

    def __init__(self, path):
        self.path = path

    def on_train_epoch_start(self, trainer, module):
        torch.manual_seed(trainer.current_epoch)

    def on_train_epoch_end(self, trainer, module):
        if trainer.current_epoch == 0:
            trainer.save_checkpoint(self.path)


def train_state_dict(name, dataset, num_workers=0, **module_arguments):
    module = create_module(name, **module_arguments)
    fit_module(module, create_data(dataset, num_workers=num_workers), max_epochs=2)
    return module.state_dict()


@pytest.fixture
def backbone_batch_sizes(monkeypatch):
    """The size of every batch that passes a backbone, except the blank images that measure its output."""
    batch_sizes = []
    compute_activations = Backbone.compute_activations

    def record_batch_size(backbone, pixels):
        if pixels.any():
            batch_sizes.append(len(pixels))
        return compute_activations(backbone, pixels)

    monkeypatch.setattr(Backbone, "compute_activations", record_batch_size)
    return batch_sizes


@pytest.mark.parametrize("name", ["detect", "deepvoting", "faster_rcnn"])
def test_fit_is_identical_with_and_without_workers(name, tiny_dataset, tmp_path, monkeypatch):
    state_dicts = []
    for num_workers in (0, 2):
        monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path / f"cache-{num_workers}"))
        state_dicts.append(train_state_dict(name, tiny_dataset, num_workers))

    torch.testing.assert_close(state_dicts[1], state_dicts[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["detect", "kvc", "dvc", "faster_rcnn"])
def test_fit_resumed_with_workers_matches_uninterrupted_fit(name, tiny_dataset, tmp_path):
    checkpoint = FirstEpochCheckpoint(tmp_path / "first.ckpt")
    expected = create_module(name)
    fit_module(expected, create_data(tiny_dataset), max_epochs=3, callbacks=[checkpoint])

    actual = create_module(name)
    trainer = create_trainer(max_epochs=3, callbacks=[checkpoint])
    trainer.fit(actual, create_data(tiny_dataset, num_workers=2), ckpt_path=checkpoint.path)

    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["detect", "deepvoting", "kvc"])
def test_fit_is_identical_with_and_without_cache(name, tiny_dataset, empty_cache_directory, monkeypatch):
    compute_activations = Backbone.compute_activations

    def compute_each_image(backbone, pixels):
        """A convolution's rounding depends on the batch size, which the cache changes."""
        results = [compute_activations(backbone, image[None]) for image in pixels]
        return results[0]._replace(feature_map=torch.cat([result.feature_map for result in results]))

    monkeypatch.setattr(Backbone, "compute_activations", compute_each_image)
    actual = train_state_dict(name, tiny_dataset, cache=False)
    assert not list(empty_cache_directory.rglob("*.safetensors"))

    expected = train_state_dict(name, tiny_dataset)

    assert list(empty_cache_directory.rglob("*.safetensors"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "expected_views_per_object"), [("deepvoting_plus", 2), ("dvc", 2), ("scalenet_fc", 2)]
)
def test_frozen_backbone_processes_each_view_once(
    name, expected_views_per_object, tiny_data, empty_cache_directory, backbone_batch_sizes
):
    for _ in range(2):
        fit_module(create_module(name), tiny_data, max_epochs=2)

    assert sum(backbone_batch_sizes) == len(tiny_data.train_samples) * expected_views_per_object


def test_validation_reuses_cached_features_in_later_epochs(tiny_data, empty_cache_directory, backbone_batch_sizes):
    fit_module(create_module("deepvoting_plus"), tiny_data, max_epochs=3, limit_val_batches=1.0)

    # An image has one input for ScaleNet and one for the voting head.
    assert sum(backbone_batch_sizes) == 2 * (len(tiny_data.train_samples) + len(tiny_data.val_samples))


def test_fit_recomputes_damaged_cache_entry(tiny_dataset, empty_cache_directory, backbone_batch_sizes):
    expected = train_state_dict("deepvoting", tiny_dataset)
    entry_path = min(empty_cache_directory.rglob("*.safetensors"))
    entry_path.write_bytes(entry_path.read_bytes()[:-4] + b"\xff" * 4)  # Two float16 NaNs
    backbone_batch_sizes.clear()

    actual = train_state_dict("deepvoting", tiny_dataset)

    assert backbone_batch_sizes == [1]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["detect", "deepvoting", "vt", "scalenet_dense"])
def test_fit_and_test_accept_backbone_without_padding(name, tiny_data, empty_cache_directory, monkeypatch):
    compute_activations = Backbone.compute_activations

    def drop_border_cells(backbone, pixels):
        activations = compute_activations(backbone, pixels)
        return activations._replace(feature_map=activations.feature_map[:, 1:-1, 1:-1])

    monkeypatch.setattr(Backbone, "compute_activations", drop_border_cells)
    module = create_module(name)

    trainer = fit_module(module, tiny_data, max_steps=2)
    assert trainer.callback_metrics["train/loss"].isfinite()
    [metrics] = trainer.test(module, tiny_data, verbose=False)
    assert np.isfinite(metrics["test/L0/scale_error"])


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_default_trainer_fits_and_checkpoint_restores_module(name, tiny_data, tmp_path):
    """The Trainer selects its own accelerator, and runs its sanity check before `on_train_start`."""
    module = create_module(name)
    trainer = Trainer(**QUIET_TRAINER_ARGS, devices=1, max_epochs=1)
    trainer.fit(module, tiny_data)
    trainer.save_checkpoint(tmp_path / "last.ckpt")

    restored = type(module).load_from_checkpoint(tmp_path / "last.ckpt", "cpu", weights_only=True)

    assert any(key.startswith("val/L0/") for key in trainer.callback_metrics)
    assert restored.hparams == module.hparams
    torch.testing.assert_close(restored.state_dict(), module.state_dict(), rtol=0, atol=0)
    trainable_flags = {key: parameter.requires_grad for key, parameter in module.named_parameters()}
    assert {key: parameter.requires_grad for key, parameter in restored.named_parameters()} == trainable_flags


@pytest.mark.parametrize("fine_tune", [False, True])
def test_checkpoint_and_saved_model_load_without_pickle_or_local_weights(
    tiny_data, backbone_weights_path, tmp_path, fine_tune
):
    local_weights_path = tmp_path / "local.safetensors"
    local_weights_path.write_bytes(backbone_weights_path.read_bytes())
    numpy_arguments = {"backbone_lr": np.float64(1e-3), "max_per_part": np.int64(9)}
    module = create_module(
        "deepvoting_plus", backbone_weights=local_weights_path, fine_tune=fine_tune, **numpy_arguments
    )
    fit_module(module, tiny_data, max_steps=3).save_checkpoint(tmp_path / "last.ckpt")
    saving.save(module.model, tmp_path / "model")
    local_weights_path.unlink()

    pretrained_weight = Backbone(BACKBONE).model.conv1[0].weight
    assert torch.equal(module.model.backbone.model.conv1[0].weight, pretrained_weight) != fine_tune
    assert torch.equal(module.model.scale.backbone.model.conv1[0].weight, pretrained_weight)
    image, _ = tiny_data.test_dataset[0]
    restored = type(module).load_from_checkpoint(tmp_path / "last.ckpt", "cpu", weights_only=True)
    with torch.no_grad():
        expected_boxes = module.eval()([image]).boxes
        assert len(expected_boxes) > 0
        for model in (restored.eval(), partwise.load(tmp_path / "model", "cpu").model):
            torch.testing.assert_close(model([image]).boxes, expected_boxes, rtol=0, atol=0)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["deepvoting", "scalenet_dense"])
def test_fine_tuning_updates_backbone(name, accelerator, tiny_dataset):
    module = create_module(name, fine_tune=True, backbone_lr=1e-3)

    fit_module(module, create_data(tiny_dataset, num_workers=1), max_steps=2, accelerator=accelerator)

    pretrained_model = Backbone(BACKBONE).model
    assert not torch.equal(module.model.backbone.model.conv1[0].weight, pretrained_model.conv1[0].weight)
    assert torch.equal(module.model.backbone.model.bn1.running_mean, pretrained_model.bn1.running_mean)


@pytest.mark.parametrize(
    ("accelerator", "precision"),
    [
        ("cpu", "bf16-mixed"),
        pytest.param("cuda", "bf16-mixed", marks=pytest.mark.gpu),
        pytest.param("cuda", "16-mixed", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.parametrize(
    ("name", "metric_name", "tolerance"),
    [("deepvoting", "train/dice", {"abs": 0.03}), ("detect", "train/loss", {"rel": 0.05})],
)
def test_mixed_precision_loss_is_close_to_float32(name, metric_name, tolerance, accelerator, precision, tiny_data):
    losses = []
    for trainer_precision in ("32-true", precision):
        module = create_module(name, dropout=0)
        # The gradient scaler of float16 skips its first steps, so the weights must change little.
        trainer = fit_module(module, tiny_data, max_steps=2, accelerator=accelerator, precision=trainer_precision)
        losses.append(trainer.callback_metrics[metric_name].item())

    assert losses[1] == pytest.approx(losses[0], **tolerance)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_detect_fits_and_tests_on_cpu_with_bfloat16_instructions(precision, tiny_data, monkeypatch):
    monkeypatch.setattr("partwise.runtime.precision._cpu_supports_bfloat16", lambda: True)
    module = create_module("detect")

    trainer = fit_module(module, tiny_data, max_steps=1, precision=precision)
    [metrics] = trainer.test(module, tiny_data, verbose=False)

    assert np.isfinite(metrics["test/L0/scale_error"])


def test_untrained_module_rejects_test(tiny_data):
    with pytest.raises(InputError, match="untrained"):
        create_trainer().test(create_module("deepvoting"), tiny_data)


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("deepvoting", {"kernel_size": 14}, r"kernel_size must be odd.*got 14"),
        ("deepvoting", {"anchor": -1}, r"anchor must be 'mean' or a positive.*got -1"),
        ("detect", {"sigma": 0}, r"sigma must be positive, got 0"),
        ("vt", {"spatial_weight": 2}, r"spatial_weight must be in \[0, 1\], got 2"),
        ("faster_rcnn", {"occlusion": 2}, r"occlusion must be in \[0, 1\], got 2"),
    ],
)
def test_constructor_rejects_invalid_argument(name, arguments, message):
    with pytest.raises(InputError, match=message):
        create_module(name, **arguments)


@pytest.mark.parametrize(("name", "layer_name"), [("detect", "outlier_gate"), ("kvc", "head.concepts")])
def test_initialize_from_keeps_fitted_statistics(name, layer_name, tiny_dataset, tmp_path):
    source = create_module(name)
    fit_module(source, create_data(tiny_dataset), max_steps=1)
    saving.save(source.model, tmp_path / "model")
    module = create_module(name)
    module.initialize_from(tmp_path / "model")

    fit_module(module, create_data(tiny_dataset, val_fraction=0.4), max_steps=1)

    expected = source.model.get_submodule(layer_name).state_dict()
    torch.testing.assert_close(module.model.get_submodule(layer_name).state_dict(), expected, rtol=0, atol=0)
