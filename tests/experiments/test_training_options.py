"""The settings `optimizer`, `lr_scheduler`, `best_metric` and `init_from`."""

import json
import shutil
from functools import partial

import pytest
import torch
import yaml

from datamodules import PartData
from lightning_modules import DeepVoting, DeepVotingPlus, Detect
from lightning_modules.report import Report
from partwise import saving
from partwise.errors import InputError
from tests.experiments.run_files import (
    assert_equal_runs,
    expect_crash,
    get_train_arguments,
    load_checkpoint,
    load_metric_rows,
    load_metrics,
    load_weights,
    write_tiny_dataset,
)
from tests.helpers import DEEPVOTING_ARGS, DETECT_ARGS, load_json

# The highest training loss is that of an early epoch, so this selects weights that differ from the last ones.
WORST_EPOCH_ARGUMENTS = ("--best_metric=train/loss", "--best_mode=max")


@pytest.fixture(scope="module")
def tiny_dataset(tmp_path_factory):
    return write_tiny_dataset(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def get_arguments(tiny_dataset, monkeypatch):
    monkeypatch.setattr(DeepVoting, "create_report", lambda _: Report())  # Drawing takes longer than the training.
    return partial(get_train_arguments, tiny_dataset)


def load_parameter_groups(run_directory):
    return load_checkpoint(run_directory)["optimizer_states"][0]["param_groups"]


def test_optimizer_lr_scales_all_groups_and_other_arguments_apply_to_each(cli, get_arguments, tmp_path):
    recipe = {
        "model": {"class_path": "lightning_modules.DeepVoting"},
        "data": {"class_path": "datamodules.PartData"},
        "optimizer": {"class_path": "torch.optim.SGD", "init_args": {"lr": 0.03, "weight_decay": 1e-4}},
        "lr_scheduler": {"class_path": "torch.optim.lr_scheduler.StepLR", "init_args": {"step_size": 1, "gamma": 0.5}},
    }
    recipe_path = tmp_path / "recipe.yaml"
    recipe_path.write_text(yaml.safe_dump(recipe))
    arguments = get_arguments(
        tmp_path / "run", "--optimizer.momentum=0.9", "--trainer.max_epochs=2", recipe=recipe_path
    )

    exit_code, _, stderr = cli(*arguments)

    assert exit_code == 0, stderr
    assert "model.weight_decay=0.01 is not used" in stderr
    groups = load_parameter_groups(tmp_path / "run")
    assert [group["initial_lr"] for group in groups] == pytest.approx([0.03, 0.003, 0.01, 0.03])
    assert groups[0]["lr"] == pytest.approx(0.03 * 0.5**2)
    assert {(group["momentum"], group["weight_decay"]) for group in groups} == {(0.9, 1e-4)}
    assert "optimizer.momentum is 0.9 there and 0.5 here" in cli(*arguments, "--optimizer.momentum=0.5")[2]
    assert "optimizer.lr is fixed by training" in cli("test", tmp_path / "run", "--optimizer.lr=1")[2]


def test_optimizer_without_lr_keeps_the_models_rates_and_decays(cli, get_arguments, tmp_path):
    settings = ["--optimizer=AdamW", "--optimizer.amsgrad=true", "--model.weight_decay=0.5", "--trainer.max_epochs=1"]

    assert cli(*get_arguments(tmp_path, *settings))[0] == 0

    groups = load_parameter_groups(tmp_path)
    assert [group["initial_lr"] for group in groups] == pytest.approx([3e-3, 3e-4, 1e-3, 3e-3])
    assert [group["weight_decay"] for group in groups] == [0.5, 0.5, 0.5, 0.01]
    assert all(group["amsgrad"] for group in groups)


def test_one_cycle_scheduler_spans_the_run_and_keeps_the_group_ratios(cli, get_arguments, tmp_path):
    arguments = get_arguments(tmp_path, "--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=0.03")

    assert cli(*arguments)[0] == 0

    checkpoint = load_checkpoint(tmp_path)
    [scheduler_state] = checkpoint["lr_schedulers"]
    assert scheduler_state["last_epoch"] == scheduler_state["total_steps"] == checkpoint["global_step"]
    assert [group["max_lr"] for group in load_parameter_groups(tmp_path)] == pytest.approx([0.03, 0.003, 0.01, 0.03])
    assert "OneCycleLR's length is fixed" in cli(*arguments, "--trainer.max_epochs=9")[2]


def test_scheduler_interval_step_steps_after_every_batch(cli, get_arguments, tmp_path):
    settings = ["--lr_scheduler=ExponentialLR", "--lr_scheduler.gamma=0.9", "--lr_scheduler_interval", "step"]

    assert cli(*get_arguments(tmp_path, *settings, "--trainer.max_epochs=1"))[0] == 0

    step_count = load_checkpoint(tmp_path)["global_step"]
    assert step_count > 1
    assert load_parameter_groups(tmp_path)[0]["lr"] == pytest.approx(3e-3 * 0.9**step_count)


def test_plateau_scheduler_follows_validations_and_resumes_exactly(cli, get_arguments, tmp_path):
    settings = ["--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val/mAP", "--lr_scheduler.patience=0"]
    settings += ["--lr_scheduler.threshold=2", "--lr_scheduler.threshold_mode=abs"]  # Only the first value improves.
    settings += ["--trainer.check_val_every_n_epoch=2", "--trainer.max_epochs=5"]
    cli(*get_arguments(tmp_path / "uninterrupted", *settings))
    with expect_crash("on_train_batch_end", lambda trainer: trainer.current_epoch == 4):
        cli(*get_arguments(tmp_path / "resumed", *settings))

    assert cli(*get_arguments(tmp_path / "resumed", *settings))[0] == 0

    [scheduler_state] = load_checkpoint(tmp_path / "resumed")["lr_schedulers"]
    assert (scheduler_state["mode"], scheduler_state["last_epoch"]) == ("max", 2)
    assert load_parameter_groups(tmp_path / "resumed")[0]["lr"] == pytest.approx(3e-4)
    assert_equal_runs(tmp_path / "resumed", tmp_path / "uninterrupted")


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        (["--optimizer.lr=0.1"], "optimizer.class_path is required"),
        (["--optimizer=SGD", "--optimizer.momentun=0.9"], "Did you mean 'optimizer.momentum'?"),
        (["--optimizer=SGD", "--optimizer.lr=-1"], "optimizer: Invalid learning rate"),
        (["--lr_scheduler=StepLR"], "lr_scheduler.step_size is required"),
        (["--lr_scheduler_interval=step"], "lr_scheduler_interval has no effect without lr_scheduler"),
        (
            ["--optimizer=AdamW", "--optimizer.lr=1", "--lr_scheduler=OneCycleLR", "--lr_scheduler.max_lr=1"],
            "optimizer.lr has no effect with OneCycleLR",
        ),
        (["--best_metric=val/mAP", "--best_mode=up"], "best_mode must be 'min' or 'max', got 'up'"),
        (["--best_metric=val/mAP", "--data.val_fraction=0"], "needs validation data"),
        (["--init_from=absent"], "holds no trained model"),
    ],
)
def test_invalid_training_option_is_rejected_before_writing(cli, get_arguments, tmp_path, settings, expected_message):
    exit_code, _, stderr = cli(*get_arguments(tmp_path / "run", *settings))

    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert expected_message in stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", ["--optimizer=SGD", "--lr_scheduler=ConstantLR", "--best_metric=val/mAP"])
def test_categorizer_rejects_gradient_training_options(cli, color_class_dataset, tmp_path, setting):
    exit_code, _, stderr = cli("train", "categorize", "--data.root", color_class_dataset, "--out", tmp_path, setting)

    assert exit_code == 1
    assert "is for models that are trained by gradient descent, and PartSharing is not" in stderr


def test_unknown_best_metric_gets_a_suggestion(cli, get_arguments, tmp_path):
    assert "Did you mean 'val/mAP'?" in cli(*get_arguments(tmp_path, "--best_metric=val/map"))[2]


@pytest.mark.parametrize("hook_name", ["on_train_batch_end", "on_test_start"])
def test_best_metric_selects_the_same_epoch_after_an_interruption(cli, get_arguments, tmp_path, hook_name):
    cli(*get_arguments(tmp_path / "uninterrupted", *WORST_EPOCH_ARGUMENTS))
    with expect_crash(hook_name, lambda trainer: trainer.current_epoch >= 3):
        cli(*get_arguments(tmp_path / "resumed", *WORST_EPOCH_ARGUMENTS))

    assert cli(*get_arguments(tmp_path / "resumed", *WORST_EPOCH_ARGUMENTS))[0] == 0

    assert_equal_runs(tmp_path / "resumed", tmp_path / "uninterrupted")
    selected_row = max(load_metric_rows(tmp_path / "resumed"), key=lambda row: float(row["train/loss"]))
    assert load_json(tmp_path / "resumed" / "result.json")["best_epoch"] == int(selected_row["epoch"]) < 4
    assert load_metrics(tmp_path / "resumed")["val/mAP"] == float(selected_row["val/mAP"])
    last_heatmaps = load_checkpoint(tmp_path / "resumed")["state_dict"]["model.head.voting.heatmaps"]
    assert not torch.equal(load_weights(tmp_path / "resumed")["head.voting.heatmaps"], last_heatmaps)


def test_monitored_model_checkpoint_is_finalized_and_saved(cli, get_arguments, tmp_path, monkeypatch):
    finalized_heatmaps = []

    def record_heatmaps(module):
        finalized_heatmaps.append(module.model.head.voting.heatmaps.detach().clone())

    monkeypatch.setattr(DeepVoting, "finalize_model", record_heatmaps)
    init_args = {"monitor": "train/loss", "mode": "max", "filename": "worst"}
    callbacks = [{"class_path": "ModelCheckpoint", "init_args": init_args}]

    assert cli(*get_arguments(tmp_path, f"--trainer.callbacks={json.dumps(callbacks)}"))[0] == 0

    selected_checkpoint = load_checkpoint(tmp_path, "worst")
    assert selected_checkpoint["epoch"] < load_checkpoint(tmp_path)["epoch"] == 3
    expected_heatmaps = selected_checkpoint["state_dict"]["model.head.voting.heatmaps"]
    assert torch.equal(load_weights(tmp_path)["head.voting.heatmaps"], expected_heatmaps)
    assert torch.equal(finalized_heatmaps[-1], expected_heatmaps)


def test_init_from_starts_with_a_trained_loss_and_resumes_without_the_source(
    cli, vehicle_dataset, deepvoting_run, tmp_path
):
    source_run = shutil.copytree(deepvoting_run, tmp_path / "source")
    arguments = get_train_arguments(
        vehicle_dataset, tmp_path / "run", "--init_from", source_run, recipe="deepvoting-plus"
    )
    with expect_crash("on_train_batch_end", lambda trainer: trainer.current_epoch == 1):
        cli(*arguments)
    shutil.rmtree(source_run)

    assert cli(*arguments)[0] == 0

    untrained_loss = float(load_metric_rows(deepvoting_run)[0]["train/loss"])
    assert float(load_metric_rows(tmp_path / "run")[0]["train/loss"]) < 0.6 * untrained_loss


def test_initialize_from_copies_every_tensor_for_the_same_parts(detect_run, shape_dataset):
    module = Detect(**DETECT_ARGS)
    module.initialize_from(detect_run)

    module.initialize_model(PartData(shape_dataset))

    assert module.has_initial_weights
    source_model = saving.load_model(detect_run)
    torch.testing.assert_close(module.model.state_dict(), source_model.state_dict(), atol=0, rtol=0)
    assert saving.get_model_spec(module.model) == saving.get_model_spec(source_model)


def test_initialize_from_skips_part_dependent_tensors_for_other_parts(detect_run, shape_dataset, tmp_path):
    data_root = shutil.copytree(shape_dataset, tmp_path / "data")
    for annotation_path in data_root.glob("*.json"):  # Equal shapes must not be taken for equal parts.
        annotation_path.write_text(annotation_path.read_text().replace("grille", "bumper"))
    module = Detect(**DETECT_ARGS)
    module.initialize_model(PartData(data_root))
    initial_state = module.copy_weights()

    module.initialize_from(detect_run)

    assert not module.has_initial_weights
    source_state = load_weights(detect_run)
    for key, tensor in module.model.head.state_dict().items():
        depends_on_parts = key.startswith(("voting.", "regression.", "local_regression."))
        expected = initial_state[f"model.head.{key}"] if depends_on_parts else source_state[f"head.{key}"]
        assert torch.equal(tensor, expected), key


@pytest.mark.parametrize(
    ("module_class", "arguments", "expected_message"),
    [
        (DeepVotingPlus, DEEPVOTING_ARGS | {"layer": "layer1"}, "use the same model.backbone and model.layer"),
        (DeepVotingPlus, DEEPVOTING_ARGS | {"num_concepts": 7}, "has the shape"),
        (Detect, DETECT_ARGS, "its model is a DeepVotingDetector"),
    ],
)
def test_initialize_from_rejects_another_architecture(
    deepvoting_run, vehicle_dataset, module_class, arguments, expected_message
):
    module = module_class(**arguments)
    module.initialize_model(PartData(vehicle_dataset))

    with pytest.raises(InputError, match=f"cannot start from .*{expected_message}"):
        module.initialize_from(deepvoting_run)
