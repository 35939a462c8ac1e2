"""The commands with a categorizer."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import partwise
from tests.experiments.run_files import assert_equal_runs, expect_crash, load_metric_rows, load_metrics
from tests.helpers import (
    CATEGORY_RECIPES,
    CLASS_COLORS,
    ON_CPU,
    PART_SHARING_ARGS,
    REPRESENTATION_ARGS,
    compute_naive_iou,
    get_model_arguments,
    load_json,
    make_color_class_image,
    write_color_class_dataset,
)

TREE_HEAD_ARGS = PART_SHARING_ARGS | {
    "refit": False,
    "fusion": "bootstrap",
    "global_rounds": 30,
    "rounds": 200,
    "max_depth": 1,
}
SMALL_ARGS_BY_RECIPE = {
    "no-spare-parts": {"max_regions": 8, "rounds": 9, "global_rounds": 3},
    "categorize-xgboost": {"rounds": 9},
    "categorize": {"rounds": 9},
    "bag-of-parts": {"budget": 30},
}


@pytest.fixture
def train(cli):
    def run_training(data_root, run_directory, model_args=PART_SHARING_ARGS, *settings, recipe="categorize"):
        model_settings = get_model_arguments(model_args)
        return cli("train", recipe, "--data.root", data_root, "--out", run_directory, *model_settings, *settings)

    return run_training


def test_run_directory_has_scores_curves_and_analyses(categorizer_run):
    result = load_json(categorizer_run / "result.json")
    analysis = load_json(categorizer_run / "analysis.json")
    assert result["metrics"].keys() == {"test/mAP", "test/mAP_11point", *(f"test/AP/{name}" for name in CLASS_COLORS)}
    assert result["metrics"]["test/mAP"] > 0.95
    assert result["num_parts"] == len(analysis["parts"]) == 12

    rows = load_metric_rows(categorizer_run)
    assert [int(row["step"]) for row in rows] == list(range(1, 21))
    assert float(rows[-1]["train/error"]) == 0
    assert 3 <= float(rows[-1]["train/num_parts"]) <= 12

    fraction_by_part_type = {part_type: sum(histogram) for part_type, histogram in analysis["box_agreement"].items()}
    assert sum(fraction_by_part_type.values()) == pytest.approx(1)
    assert fraction_by_part_type["own"] > 0.6
    figure_names = {path.name for path in (categorizer_run / "figures").iterdir()}
    assert figure_names == {"curves.png", "sharing.png", "box_agreement.png", "gallery.jpg"}


@pytest.mark.parametrize("recipe", CATEGORY_RECIPES)
def test_categorizer_recipe_runs_and_its_config_reproduces_it(cli, train, color_voc_dataset, tmp_path, recipe):
    model_args = REPRESENTATION_ARGS | SMALL_ARGS_BY_RECIPE.get(recipe, {})

    exit_code, stdout, stderr = train(color_voc_dataset, tmp_path / "first", model_args, recipe=recipe)

    assert exit_code == 0, stderr
    assert "11-point" in stdout
    assert load_metrics(tmp_path / "first")["test/mAP"] > 0.85
    assert cli("train", tmp_path / "first" / "config.yaml", "--out", tmp_path / "second")[0] == 0
    assert_equal_runs(tmp_path / "second", tmp_path / "first")


@pytest.mark.parametrize("hook_name", ["on_train_batch_end", "on_test_start"])
def test_resumed_run_equals_uninterrupted_run(train, color_voc_dataset, tmp_path, hook_name):
    settings = (TREE_HEAD_ARGS, "--data.val_fraction=0.2")
    train(color_voc_dataset, tmp_path / "uninterrupted", *settings)
    with expect_crash(hook_name, lambda trainer: trainer.global_step > 150):
        train(color_voc_dataset, tmp_path / "resumed", *settings)

    exit_code, _, stderr = train(color_voc_dataset, tmp_path / "resumed", *settings)

    assert exit_code == 0
    assert "epoch 1:" not in stderr
    assert_equal_runs(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert [row["step"] for row in load_metric_rows(tmp_path / "resumed") if row["val/mAP"]] == ["100", "200", "230"]


@pytest.mark.parametrize("model_args", [PART_SHARING_ARGS, TREE_HEAD_ARGS])
def test_copied_model_explains_predictions_without_the_training_data(
    train, color_class_dataset, tmp_path, monkeypatch, model_args
):
    train(shutil.copytree(color_class_dataset, tmp_path / "data"), tmp_path / "run", model_args)
    predictor = partwise.load(shutil.copytree(tmp_path / "run" / "model", tmp_path / "copy"), "cpu")
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(tmp_path / "run")
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path / "cache"))
    image, boxes = make_color_class_image(99, ["green"])

    [prediction] = predictor(image.resize((4 * image.width, 4 * image.height)))

    assert prediction.label == "green"
    assert prediction.labels == ("green",)
    assert not (tmp_path / "cache").exists()
    for category in CLASS_COLORS:
        explanation = prediction.explain(category)
        term_sum = explanation.bias + explanation.whole_image + explanation.contributions.sum()
        assert term_sum == pytest.approx(prediction.scores[category], abs=1e-4)

    top_region = prediction.explain().regions()[0]
    assert top_region.contribution > 0
    assert compute_naive_iou(top_region.box, 4 * np.array(boxes["green"])) > 0.1
    part_bank = predictor.model.parts
    assert part_bank.sources[top_region.part].labels == ["green"]
    color_distances = np.abs(
        np.asarray(part_bank.get_thumbnail(top_region.part)) - np.array(CLASS_COLORS["green"])
    ).sum(2)
    assert (color_distances < 60).mean() > 0.1
    with pytest.raises(partwise.InputError, match="Did you mean 'green'"):
        prediction.explain("greene")


def test_predict_writes_one_record_per_image_whose_terms_sum_to_the_score(
    cli, categorizer_run, color_voc_dataset, tmp_path
):
    image_paths = sorted((color_voc_dataset / "JPEGImages").glob("test*"))[:5]
    arguments = ["predict", categorizer_run, *image_paths, "--device=cpu"]

    assert cli(*arguments, "--out", tmp_path / "plain")[0] == 0
    assert cli(*arguments, "--out", tmp_path / "explained", "--explain")[0] == 0

    plain_records = load_json(tmp_path / "plain" / "predictions.json")
    explained_records = load_json(tmp_path / "explained" / "predictions.json")
    predictions = partwise.load(categorizer_run, "cpu")(image_paths)
    assert [record["file_name"] for record in plain_records] == [path.name for path in image_paths]
    assert [sorted(record["labels"]) for record in plain_records[:2]] == [["blue"], ["green", "red"]]
    for record, explained_record, prediction in zip(plain_records, explained_records, predictions, strict=True):
        assert record["scores"] == explained_record["scores"] == prediction.scores
        assert record["label"] == prediction.label
        assert [explanation["category"] for explanation in explained_record["explanations"]] == record["labels"]
        for explanation in explained_record["explanations"]:
            terms = [explanation[key] for key in ("other_regions", "absent_parts", "whole_image", "bias")]
            terms += [region["contribution"] for region in explanation["regions"]]
            assert sum(terms) == pytest.approx(record["scores"][explanation["category"]], abs=1e-4)
    for directory_name in ("plain", "explained"):
        assert len(list((tmp_path / directory_name / "pictures").iterdir())) == 5


def test_predict_explains_images_of_extreme_sizes(cli, categorizer_run, tmp_path):
    for image_index, size in enumerate([(1, 1), (3, 2000), (3000, 40)]):
        Image.new("RGB", size, "red").save(tmp_path / f"{image_index}.png")

    assert cli("predict", categorizer_run, tmp_path, "--out", tmp_path / "out", "--explain")[0] == 0

    assert len(load_json(tmp_path / "out" / "predictions.json")) == 3


def test_prediction_imports_neither_lightning_nor_scikit_learn(categorizer_run, color_class_dataset):
    script = """
import sys, partwise
partwise.load(sys.argv[1])(sys.argv[2])[0].explain().figure()
assert not {"lightning", "sklearn"} & sys.modules.keys()
"""
    image_path = color_class_dataset / "test" / "red" / "00.png"

    assert subprocess.run([sys.executable, "-c", script, categorizer_run, image_path]).returncode == 0


def test_test_command_reproduces_the_metrics_and_validates_other_data(cli, train, color_class_dataset, tmp_path):
    run_directory = tmp_path / "run"
    train(color_class_dataset, run_directory)
    assert json.loads(cli("test", run_directory, "--json", ON_CPU)[1])["metrics"] == load_metrics(run_directory)

    # The first 24 images of each class equal training images.
    other_root = write_color_class_dataset(tmp_path / "other", {"new": 26})
    assert "testing on 6 of 78" in cli("test", run_directory, "--data.root", other_root)[2]

    (other_root / "new" / "red").rename(other_root / "new" / "reds")
    assert "no category 'reds'. Did you mean 'red'?" in cli("test", run_directory, "--data.root", other_root)[2]
    assert "fixed by training" in cli("test", run_directory, "--model.budget=3")[2]


def test_class_names_are_not_interpreted_in_tables_or_figures(cli, train, color_class_dataset, tmp_path):
    data_root = shutil.copytree(color_class_dataset / "train", tmp_path / "data")
    class_names = ["$\\frac{", "[bold]=1+1", "猫 L0"]
    for color_name, class_name in zip(CLASS_COLORS, class_names, strict=True):
        (data_root / color_name).rename(data_root / class_name)

    exit_code, stdout, _ = train(data_root, tmp_path / "run")

    assert exit_code == 0
    assert all(text in stdout for text in (*class_names, "Accuracy"))
    image_path = data_root / class_names[2] / "00.png"
    assert cli("predict", tmp_path / "run", image_path, "--out", tmp_path / "out", "--explain")[0] == 0
    assert load_json(tmp_path / "out" / "predictions.json")[0]["label"] == class_names[2]


def test_truncated_image_is_named_before_any_feature_is_computed(train, color_class_dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path / "cache"))
    data_root = shutil.copytree(color_class_dataset, tmp_path / "data")
    last_image_path = data_root / "test" / "red" / "06.png"
    last_image_path.write_bytes(last_image_path.read_bytes()[:300])

    exit_code, _, stderr = train(data_root, tmp_path / "run")

    assert exit_code == 1
    assert str(last_image_path) in stderr
    assert not (tmp_path / "run").exists()
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_detector_rejects_image_level_labels(cli, color_class_dataset, tmp_path):
    stderr = cli("train", "scalenet", "--data=CategoryData", "--data.root", color_class_dataset, "--out", tmp_path)[2]

    assert "annotated parts, which CategoryData" in stderr


def test_insufficient_cache_space_is_reported_before_the_feature_pass(
    train, color_class_dataset, tmp_path, monkeypatch
):
    monkeypatch.setenv("PARTWISE_CACHE", str(tmp_path / "cache"))
    nearly_full_usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full_usage)

    exit_code, _, stderr = train(color_class_dataset, tmp_path / "run")

    assert exit_code == 1
    assert all(text in stderr for text in ("needs 1.", "MB more", "PARTWISE_CACHE"))
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_model_without_parts_trains_tests_and_predicts_with_a_named_datamodule(cli, train, color_voc_dataset, tmp_path):
    run_directory = tmp_path / "run"
    data_settings = ("--data=VOC", "--data.year=2007")

    assert train(color_voc_dataset, run_directory, REPRESENTATION_ARGS, *data_settings, recipe="linear-probe")[0] == 0

    assert "with 0 parts" in cli("test", run_directory)[1]
    # VOC's protocol trains on `val` too.
    assert "training or validation images" in cli("test", run_directory, "--data.test_on=val")[2]
    cli("predict", run_directory, color_voc_dataset / "JPEGImages" / "test000.jpg", "--out", tmp_path, "--explain")
    explanation = load_json(tmp_path / "predictions.json")[0]["explanations"][0]
    assert explanation["regions"] == []
    assert explanation["bias"] + explanation["whole_image"] == pytest.approx(explanation["score"], abs=1e-4)
