"""`partwise train` with a detector: its run directory, resuming, and the directories that it rejects."""

import json
import shutil
import subprocess
from functools import partial

import pytest
import torch
import yaml
from filelock import FileLock

from experiments import catalog
from experiments.sweeping.running import plan_sweep
from tests.experiments.run_files import (
    assert_equal_runs,
    expect_crash,
    get_train_arguments,
    load_metric_rows,
    load_weights,
)
from tests.helpers import BACKBONE, CATEGORY_RECIPES, COMMAND, DETECT_ARGS, get_model_arguments, load_json, save_image
from tests.processes import wait_until

DETECTOR_RECIPES = [name for name in catalog.list_recipes() if name not in CATEGORY_RECIPES]


@pytest.fixture
def get_arguments(vehicle_dataset):
    return partial(get_train_arguments, vehicle_dataset)


def test_train_learns_and_writes_a_complete_run_directory(deepvoting_run):
    result = load_json(deepvoting_run / "result.json")
    map_by_level = [result["metrics"][f"test/L{level}/mAP"] for level in range(4)]
    assert map_by_level[0] > 0.3  # With random features, it is near 0.5 and depends on the processor's rounding.
    assert min(map_by_level[:2]) > map_by_level[3]
    assert result["format"] == load_json(deepvoting_run / "data.json")["format"] == 2
    assert result["num_parts"] == 6
    assert {"versions", "hardware", "data_fingerprint", "seconds"} <= result.keys()

    rows = load_metric_rows(deepvoting_run)
    assert len(rows) == 40
    assert [row["epoch"] for row in rows if row["val/mAP"]] == ["20", "40"]
    assert float(rows[-1]["train/loss"]) < float(rows[0]["train/loss"]) / 2
    assert (deepvoting_run / "figures" / "detections.jpg").exists()


@pytest.mark.parametrize("recipe", DETECTOR_RECIPES)
def test_detector_recipe_runs_and_its_config_reproduces_it(cli, tmp_path, recipe):
    settings = ["--data=SyntheticVehicles", "--data.num_train=5", "--data.num_test=2", f"--model.backbone={BACKBONE}"]
    settings += {"detect": ["--model.num_views=10"], "faster-rcnn": ["--model.image_size=96"]}.get(recipe, [])
    settings += ["--trainer.max_steps=2", "--trainer.accelerator=cpu"]  # A GPU's gradients are not deterministic.

    exit_code, stdout, stderr = cli("train", recipe, "--out", tmp_path / "first", *settings)

    assert exit_code == 0, stderr
    assert "L3" in stdout
    assert "synthetic" in stdout
    assert cli("train", tmp_path / "first" / "config.yaml", "--out", tmp_path / "second")[0] == 0
    torch.testing.assert_close(load_weights(tmp_path / "second"), load_weights(tmp_path / "first"), atol=0, rtol=0)


@pytest.mark.parametrize("hook_name", ["on_train_batch_end", "on_validation_start", "on_test_start"])
def test_resumed_run_equals_uninterrupted_run(cli, get_arguments, tmp_path, hook_name):
    cli(*get_arguments(tmp_path / "uninterrupted"))
    with expect_crash(hook_name, lambda trainer: trainer.current_epoch >= 2):
        cli(*get_arguments(tmp_path / "resumed"))
    assert not (tmp_path / "resumed" / "result.json").exists()

    exit_code, _, stderr = cli(*get_arguments(tmp_path / "resumed"))

    assert exit_code == 0
    assert "epoch 2:" not in stderr
    assert_equal_runs(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_killed_run_is_unfinished_and_resumes(cli, get_arguments, tmp_path):
    arguments = get_arguments(tmp_path, "--trainer.max_epochs=12")
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as process:
        wait_until(lambda: (tmp_path / "checkpoints" / "last.ckpt").exists() or process.poll() is not None)
        process.kill()
    assert process.returncode != 0
    assert not (tmp_path / "result.json").exists()

    exit_code, _, stderr = cli(*arguments)

    assert exit_code == 0
    assert "Resuming" in stderr
    assert "epoch 1:" not in stderr
    assert len(load_metric_rows(tmp_path)) == 12


def test_raising_max_epochs_continues_a_finished_run(cli, get_arguments, tmp_path):
    cli(*get_arguments(tmp_path, "--trainer.max_epochs=2"))
    first_rows = load_metric_rows(tmp_path)
    first_result = load_json(tmp_path / "result.json")
    first_heatmaps = load_weights(tmp_path)["head.voting.heatmaps"].clone()

    exit_code, _, stderr = cli(*get_arguments(tmp_path, "--trainer.max_epochs=4"))

    assert exit_code == 0
    assert "epoch 2:" not in stderr
    rows = load_metric_rows(tmp_path)
    assert rows[:2] == first_rows
    assert [row["epoch"] for row in rows] == ["1", "2", "3", "4"]
    assert not torch.equal(load_weights(tmp_path)["head.voting.heatmaps"], first_heatmaps)
    assert load_json(tmp_path / "result.json")["metrics"] != first_result["metrics"]
    assert "finished already" in cli(*get_arguments(tmp_path, "--trainer.max_epochs=4"))[2]
    assert "trainer.max_epochs is 4 there and 3 here" in cli(*get_arguments(tmp_path, "--trainer.max_epochs=3"))[2]


def test_config_without_newer_keys_counts_as_the_same_run(cli, get_arguments, tmp_path):
    arguments = get_arguments(tmp_path, "--trainer.max_epochs=1")
    cli(*arguments)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    released_keys = ("seed_everything", "model", "data", "trainer", "wandb")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({key: config[key] for key in released_keys}))

    assert "finished already" in cli(*arguments)[2]
    assert "optimizer.class_path is None there" in cli(*arguments, "--optimizer=SGD")[2]
    assert "best_metric is None there" in cli(*arguments, "--best_metric=train/loss")[2]


def test_train_accepts_part_boxes_that_exceed_the_image(cli, shape_dataset, tmp_path):
    data_root = shutil.copytree(shape_dataset, tmp_path / "data")
    annotations = load_json(data_root / "train.json")
    for annotation in annotations["annotations"][::3]:
        annotation["bbox"] = [-1, -7.5, 60, 60]
    (data_root / "train.json").write_text(json.dumps(annotations))
    settings = [*get_model_arguments(DETECT_ARGS | {"num_views": 1}), "--trainer.max_steps=2", "--data.levels=[0]"]

    assert cli("train", "detect", "--data.root", data_root, "--out", tmp_path / "run", *settings)[0] == 0


def test_finished_run_is_kept_and_rejects_other_settings_or_data(cli, get_arguments, vehicle_dataset, tmp_path):
    data_root = shutil.copytree(vehicle_dataset, tmp_path / "cars: 2024 #1")
    arguments = get_arguments(tmp_path / "run", "--trainer.max_epochs=1", "--data.root", data_root)
    cli(*arguments)
    original_result = (tmp_path / "run" / "result.json").read_bytes()
    assert cli(*arguments)[0] == 0

    exit_code, _, stderr = cli(*arguments, "--model.dropout=0.1")
    assert exit_code == 1
    assert "model.dropout is 0.5 there and 0.1 here" in stderr

    image_path = min((data_root / "train").iterdir())
    image_path.write_bytes(image_path.read_bytes() + b"edited")
    assert "data has changed" in cli(*arguments)[2]
    assert (tmp_path / "run" / "result.json").read_bytes() == original_result


def test_train_rejects_a_locked_directory_or_one_with_foreign_files(cli, get_arguments, tmp_path):
    with FileLock(tmp_path / ".lock"):
        assert "another process" in cli(*get_arguments(tmp_path))[2]
    save_image(tmp_path / "figures" / "detections.jpg")
    assert "in the way" in cli(*get_arguments(tmp_path))[2]


def test_train_names_a_damaged_checkpoint(cli, get_arguments, tmp_path):
    arguments = get_arguments(tmp_path, "--trainer.max_epochs=1")
    cli(*arguments)
    (tmp_path / "result.json").unlink()
    checkpoint_path = tmp_path / "checkpoints" / "last.ckpt"
    contents = checkpoint_path.read_bytes()
    midpoint = len(contents) // 2
    checkpoint_path.write_bytes(contents[:midpoint] + b"x" * 500 + contents[midpoint + 500 :])

    exit_code, _, stderr = cli(*arguments)

    assert exit_code == 1
    assert "last.ckpt" in stderr
    assert "delete it" in stderr


def test_scale_run_is_copied_unchanged_into_the_detector(cli, get_arguments, vehicle_dataset, tmp_path):
    scale_run = tmp_path / "scale"
    settings = [f"--model.backbone={BACKBONE}", "--model.num_views=2", "--trainer.max_steps=2", "--data.levels=[0]"]
    cli("train", "scalenet", "--data.root", vehicle_dataset, "--out", scale_run, *settings)

    assert cli(*get_arguments(tmp_path / "run", "--trainer.max_epochs=1", "--model.scale_run", scale_run))[0] == 0

    scale_weights = load_weights(scale_run)
    detector_weights = load_weights(tmp_path / "run")
    torch.testing.assert_close({key: detector_weights[f"scale.{key}"] for key in scale_weights}, scale_weights)
    assert cli("predict", scale_run, vehicle_dataset / "test", "--out", tmp_path / "sizes")[0] == 0
    assert [record["object_size"] > 0 for record in load_json(tmp_path / "sizes" / "predictions.json")] == [True] * 7
    shutil.rmtree(scale_run)
    assert cli("test", tmp_path / "run")[0] == 0


def test_train_reports_each_broken_dataset_in_one_line_before_writing(cli, edge_case_dataset, tmp_path):
    expected_messages = {
        "truncated-jpeg": "train/train1.jpg: cannot read this image: image file is truncated",
        "zero-byte": "train/train1.jpg: the file is empty",
        "missing-image": "train/train1.jpg: the image is missing",
        "size-mismatch": "train/train1.jpg: its size is 256 x 256",
        "unknown-category": "annotations/train.json: annotation 1 refers to category 9999",
        "unknown-image-id": "annotations/train.json: annotation 1 refers to image -7",
        "nan-box": "annotations/train.json: annotation 1 has NaN",
        "json-cut-short": "annotations/train.json: the JSON is malformed or ends early",
    }
    for data_root in (edge_case_dataset / "broken").iterdir():
        exit_code, stdout, stderr = cli("train", "deepvoting", "--data.root", data_root, "--out", tmp_path / "run")
        assert (exit_code, stdout, stderr.count("\n")) == (1, "", 1)
        assert expected_messages[data_root.name] in stderr
    assert not (tmp_path / "run").exists()


def test_demo_compares_both_methods_and_labels_its_data_synthetic(cli, tmp_path):
    settings = [f"--model.backbone={BACKBONE}", "--trainer.max_epochs=1", "--sweep.seeds=[0]"]
    scheduler = plan_sweep(catalog.DEMO_PATH, tmp_path, settings)
    for trial in scheduler.trials:  # In this process instead of under Ray, which has its own tests
        assert cli(*trial.prepare_arguments(scheduler.directory))[0] == 0

    exit_code, stdout, _ = cli("demo", "--out", tmp_path, *settings)

    assert exit_code == 0
    assert all(text in stdout for text in ("synthetic", "DeepVoting+", "Shared parts", "L3"))
    assert stdout.strip().endswith(str(next(tmp_path.glob("*.html"))))
