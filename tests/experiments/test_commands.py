"""The commands that use a trained detector, the help texts, and the errors for invalid settings."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from experiments import catalog
from tests.experiments.run_files import load_metrics
from tests.helpers import COMMAND, ON_CPU, load_json, save_image, write_coco


def test_predict_then_score_reproduces_the_test_metrics(cli, deepvoting_run, vehicle_dataset, tmp_path):
    ground_truth_path = vehicle_dataset / "annotations" / "test.json"
    predictions_path = tmp_path / "predictions.json"
    options = ["--out", tmp_path, "--threshold=0.9", "--device=cpu"]

    assert cli("predict", deepvoting_run, vehicle_dataset / "test", *options)[0] == 0
    scores = json.loads(cli("score", ground_truth_path, predictions_path, "--json")[1])

    expected_metrics = load_metrics(deepvoting_run)
    assert scores["mAP"] == pytest.approx(expected_metrics["test/L0/mAP"], abs=1e-4)
    assert scores["AP"]["door"] == pytest.approx(expected_metrics["test/L0/AP/door"], abs=1e-4)
    assert len(list((tmp_path / "pictures").iterdir())) == 7


def test_predict_separates_equal_file_names_and_skips_its_own_output(cli, deepvoting_run, tmp_path):
    file_names = ["a/1.jpg", "a/1.png", "b/1.jpg"]
    for seed, file_name in enumerate(file_names):
        save_image(tmp_path / file_name, seed)

    for _ in range(2):
        assert "3 images" in cli("predict", deepvoting_run, tmp_path, "--out", tmp_path / "out")[1]

    records = load_json(tmp_path / "out" / "predictions.json")
    assert sorted({record["file_name"] for record in records}) == file_names
    assert len(list((tmp_path / "out" / "pictures").rglob("*.jpg"))) == 3


def test_predict_names_a_missing_image_model_or_device(cli, deepvoting_run, vehicle_dataset, tmp_path):
    def get_error(*arguments):
        return cli("predict", *arguments, "--out", tmp_path)[2]

    assert "absent.jpg: this image is missing" in get_error(deepvoting_run, tmp_path / "absent.jpg")
    assert "holds no image" in get_error(deepvoting_run, tmp_path)
    assert "no trained model" in get_error(tmp_path, vehicle_dataset / "test")
    assert "device" in get_error(deepvoting_run, vehicle_dataset / "test", "--device=cuda:99")


def test_test_command_applies_test_time_settings_and_keeps_the_result(cli, deepvoting_run, tmp_path):
    run_directory = shutil.copytree(deepvoting_run, tmp_path / "run")
    original_result = load_json(run_directory / "result.json")

    def compute_map(*settings):
        stdout = cli("test", run_directory, "--json", "--data.levels=[3]", ON_CPU, *settings)[1]
        return json.loads(stdout)["metrics"]["test/L3/mAP"]

    default_map = compute_map()

    assert default_map == pytest.approx(original_result["metrics"]["test/L3/mAP"])
    assert compute_map("--model.true_scale", "true") != default_map
    assert compute_map("--model.max_per_part=1") != default_map
    assert load_json(run_directory / "result.json") == original_result
    assert len(list((run_directory / "tests").iterdir())) == 3
    assert "model.kernel_size is fixed by training" in cli("test", run_directory, "--model.kernel_size=5")[2]


def test_occlude_writes_the_images_that_test_scores(cli, deepvoting_run, vehicle_dataset, tmp_path):
    assert cli("occlude", "--data.root", vehicle_dataset, "--out", tmp_path)[0] == 0

    level_directory = tmp_path / "L2"
    coco = COCO(level_directory / "annotations" / "test.json")
    assert len(coco.imgs) == 7
    for annotation in coco.anns.values():
        image_record = coco.imgs[annotation["image_id"]]
        left, top, width, height = np.round(annotation["bbox"]).astype(int)
        mask = np.asarray(Image.open(level_directory / image_record["occluder_mask"])) > 0
        assert mask[top : top + height, left : left + width].mean() == pytest.approx(annotation["hidden"], abs=0.1)
        assert 0.4 <= image_record["occluded_ratio"] < 0.6

    settings = ["--data.root", level_directory, "--data.levels=[0]", ON_CPU]
    stdout = cli("test", deepvoting_run, *settings, "--json", "--out", tmp_path / "test")[1]
    assert json.loads(stdout)["metrics"]["test/L0/mAP"] == pytest.approx(load_metrics(deepvoting_run)["test/L2/mAP"])


def test_occlude_keeps_files_that_it_did_not_write(cli, vehicle_dataset, tmp_path):
    user_image_path = save_image(tmp_path / "L1" / "test" / "mine.png")

    assert cli("occlude", "--data.root", vehicle_dataset, "--out", tmp_path)[0] == 1

    assert user_image_path.exists()


def test_score_prints_class_names_without_interpreting_markup(cli, tmp_path):
    class_name = "[/bold] :car: \x1b[2J"
    ground_truth_path = write_coco(tmp_path / "truth.json", {"a.jpg": [(class_name, [0, 0, 5, 5])]})
    (tmp_path / "empty.json").write_text("[]")

    stdout = cli("score", ground_truth_path, tmp_path / "empty.json")[1]

    assert "[/bold] :car:" in stdout
    assert "\x1b" not in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["deepvoting", "--model.kernal_size=3"], "unknown key 'model.kernal_size'. Did you mean 'model.kernel_size'?"),
        (["deepvoting", "--data.occluder", "x"], "Did you mean 'data.occluders'?"),
        (["deepvoting", "--trainer.max_epoch", "3"], "Did you mean 'trainer.max_epochs'?"),
        (["deepvoting", "--model.dice=all"], "model.dice must be of type Literal['batch', 'image'], got 'all'"),
        (["deepvoting", "--model=Deepvoting"], "unknown model class 'Deepvoting'. Did you mean 'DeepVoting'?"),
        (["deepvoting", "--model=absent.Model"], "cannot import the model class 'absent.Model'"),
        (["deepvoting", "--data.levels=[4]"], "0 to 3"),
        (["deepvoting", "--trainer.accelerator=cuda", "--trainer.devices=99"], "trainer: "),
        (["deepvoting", "--data.root=absent"], "absent: no such"),
        (["deepvoting", "--ckpt_path=last.ckpt"], "unknown key 'ckpt_path'"),
        (["deepvoting", "surplus"], "unexpected argument 'surplus'"),
        (["vt", "--model.kernal_size=3"], "Did you mean 'model.kernel_size'?"),
        (["deepvoting", "--data=SyntheticVehicles"], "unknown key 'data.root'"),
        (["deep-voting"], "Did you mean 'deepvoting'?"),
    ],
)
def test_invalid_setting_is_reported_in_one_line(cli, vehicle_dataset, tmp_path, arguments, expected_message):
    exit_code, _, stderr = cli("train", "--data.root", vehicle_dataset, "--out", tmp_path, *arguments)

    assert (exit_code, stderr.count("\n")) == (1, 1)
    assert expected_message in stderr


@pytest.mark.parametrize(
    ("recipe_text", "expected_message"),
    [
        ("model: {class_path: DeepVoting, init_args: {dropuot: 0}}\ndata: PartData", "Did you mean 'model.dropout'?"),
        ("model: DeepVoting\ndata: PartData\ntrainer: {max_epoch: 1}", "Did you mean 'trainer.max_epochs'?"),
        ("model: DeepVoting\ndata: PartData\ntrainers: {max_epochs: 1}", "unknown key 'trainers"),
        ("\ufeffmodel: DeepVoting\r\ndata: PartData\r\n", "data.root is required"),
        ("data: SyntheticVehicles", "model.class_path is required"),
        ("model:\n\tclass_path: DeepVoting", "line 2"),
        ("model: DeepVoting\ndata: PartData\nmodel: KVC", "'model' is set twice, in lines 1 and 3"),
        ("trainer: {<<: &a {<<: {max_epochs: 1}, max_epochs: 2}}\nmodel: KVC\ndata: PartData", "data.root is required"),
        ("model: KVC\ndata: SyntheticBodies\ntrainer:\n  # max_epochs: 3", "KVC learns from annotated parts"),
        ("", "a recipe is a YAML mapping"),
    ],
)
def test_invalid_recipe_file_is_explained(cli, tmp_path, recipe_text, expected_message):
    (tmp_path / "recipe.yaml").write_text(recipe_text, encoding="utf-8")

    exit_code, _, stderr = cli("train", tmp_path / "recipe.yaml", "--out", tmp_path / "run")

    assert exit_code == 1
    assert expected_message in stderr


def test_recipe_help_lists_settings_with_the_recipes_defaults(cli):
    exit_code, stdout, _ = cli("train", "faster-rcnn-fpn", "--help")

    assert exit_code == 0
    assert all(option in stdout for option in ("--out", "--data.root", "--trainer.max_epochs", "--optimizer"))
    backbone_help = " ".join(stdout.partition("--model.backbone ")[2].partition("--model.")[0].split())
    assert "timm" in backbone_help
    assert "default: resnet18.tv_in1k" in backbone_help
    assert "--model.num_concepts" not in stdout


@pytest.mark.parametrize("recipe", catalog.list_recipes())
def test_recipe_help_works_for_every_recipe(cli, recipe):
    exit_code, stdout, _ = cli("train", recipe, "--help")

    assert exit_code == 0
    assert "--model.backbone " in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_texts"),
    [
        (["list"], ["deepvoting-plus", "synthetic", "VehicleOcclusion"]),
        (["--help"], ["train", "export"]),
        (["train", "--help"], ["--out", "--import"]),
    ],
)
def test_list_and_help_do_not_import_torch(arguments, expected_texts):
    command = [sys.executable, "-X", "importtime", *COMMAND, *arguments]

    finished = subprocess.run(command, capture_output=True, text=True, check=True)

    assert all(text in finished.stdout for text in expected_texts)
    assert "argparse" in finished.stderr
    assert "torch" not in finished.stderr
