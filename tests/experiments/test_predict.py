"""The ids in `predictions.json`, unreadable images, and the files that `predict` may replace."""

import json
import shutil

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from partwise.io.files import write_json
from tests.experiments.run_files import load_metrics
from tests.helpers import load_json, save_image


@pytest.fixture
def predict(cli, deepvoting_run, tmp_path):
    """A function that predicts into `tmp_path / "out"`."""
    return lambda *arguments: cli("predict", deepvoting_run, *arguments, "--out", tmp_path / "out", "--device=cpu")


@pytest.fixture
def ground_truth(vehicle_dataset):
    return load_json(vehicle_dataset / "annotations" / "test.json")


def read_file_names(output_directory):
    return sorted({record["file_name"] for record in load_json(output_directory / "predictions.json")})


def test_predict_with_annotations_gives_pycocotools_the_test_map(
    cli, predict, deepvoting_run, vehicle_dataset, ground_truth, tmp_path
):
    for image in ground_truth["images"]:
        image.update(id=900 - image["id"], file_name=f"C:\\export\\test\\{image['file_name']}")
    for category in ground_truth["categories"]:
        category.update(id=50 - category["id"], name=category["name"].upper())
    for annotation in ground_truth["annotations"]:
        annotation.update(image_id=900 - annotation["image_id"], category_id=50 - annotation["category_id"])
    ground_truth_path = tmp_path / "truth.json"
    write_json(ground_truth_path, ground_truth)
    predictions_path = tmp_path / "out" / "predictions.json"

    exit_code, stdout, stderr = predict(vehicle_dataset, "--annotations", ground_truth_path, "--no-pictures")

    assert exit_code == 0
    assert "7 images" in stdout
    assert "does not list: 'train/00001" in stderr  # The training images have the file names of the test images.
    coco = COCO(ground_truth_path)
    evaluator = COCOeval(coco, coco.loadRes(str(predictions_path)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    expected_map = load_metrics(deepvoting_run)["test/L0/mAP"]
    assert evaluator.stats[1] == pytest.approx(expected_map, abs=0.02)
    scores = json.loads(cli("score", ground_truth_path, predictions_path, "--json")[1])
    assert scores["mAP"] == pytest.approx(expected_map, abs=1e-4)


def test_predict_without_annotations_uses_relative_paths_as_ids(predict, tmp_path):
    paths = [save_image(tmp_path / name) for name in ("a/1.jpg", "b/1.jpg")]

    assert predict(*paths, tmp_path / "a", "--no-pictures")[0] == 0

    assert {record["image_id"] for record in load_json(tmp_path / "out" / "predictions.json")} == {"a/1.jpg", "b/1.jpg"}


def test_predict_omits_parts_that_the_annotations_lack(predict, tmp_path):
    document = {"images": [{"id": "x7", "file_name": "1.jpg"}], "categories": [{"id": 1, "name": "door"}]}
    write_json(tmp_path / "info.json", document)

    stderr = predict(save_image(tmp_path / "1.jpg"), "--annotations", tmp_path / "info.json")[2]

    records = load_json(tmp_path / "out" / "predictions.json")
    assert {(record["image_id"], record["category_id"], record["label"]) for record in records} == {("x7", 1, "door")}
    assert "Omitting the parts" in stderr


def test_predict_rejects_an_image_of_another_size_than_annotated(predict, vehicle_dataset, ground_truth, tmp_path):
    file_name = ground_truth["images"][0]["file_name"]
    option = f"--annotations={vehicle_dataset / 'annotations' / 'test.json'}"

    exit_code, _, stderr = predict(save_image(tmp_path / file_name), option)

    assert exit_code == 1
    assert "boxes are not comparable" in stderr


def test_predict_rejects_annotations_that_do_not_identify_the_images(predict, vehicle_dataset, tmp_path):
    option = f"--annotations={vehicle_dataset / 'annotations' / 'test.json'}"

    assert "match the same image" in predict(vehicle_dataset, option)[2]
    assert "lists none of the images ('a.jpg')" in predict(save_image(tmp_path / "a.jpg"), option)[2]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("run_fixture", ["deepvoting_run", "categorizer_run"])
def test_predict_names_all_damaged_images_and_predicts_the_rest(cli, request, run_fixture, tmp_path):
    photos = tmp_path / "photos"
    contents = save_image(photos / "b.jpg").read_bytes()
    save_image(photos / "d.png")
    damaged_contents = {"a.jpg": b"", "c.jpg": contents[: len(contents) // 2], "e.png": b"<html>"}
    for name, data in damaged_contents.items():
        (photos / name).write_bytes(data)

    exit_code, _, stderr = cli("predict", request.getfixturevalue(run_fixture), photos, "--out", tmp_path)

    assert exit_code == 1
    assert all(f"{photos / name}: " in stderr for name in damaged_contents)
    assert "3 of the 5 images" in stderr
    assert read_file_names(tmp_path) == ["b.jpg", "d.png"]
    assert sorted(path.name for path in (tmp_path / "pictures").iterdir()) == ["b.jpg.parts.jpg", "d.png.parts.jpg"]


def test_predict_skips_the_figures_of_a_run(predict, deepvoting_run, tmp_path):
    shutil.copytree(deepvoting_run, tmp_path / "runs" / "a")
    save_image(tmp_path / "a.jpg")

    assert predict(tmp_path, "--no-pictures")[0] == 0

    assert read_file_names(tmp_path / "out") == ["a.jpg"]


@pytest.mark.parametrize("name", ["predictions.json", "pictures/a.jpg.parts.jpg"])
@pytest.mark.parametrize("has_earlier_output", [False, True])
def test_predict_keeps_the_users_file_under_an_output_name(predict, tmp_path, name, has_earlier_output):
    image_path = save_image(tmp_path / "a.jpg")
    if has_earlier_output:
        predict(image_path)
    user_path = tmp_path / "out" / name
    write_json(user_path, [{"image_id": 1}])

    exit_code, _, stderr = predict(image_path)

    assert exit_code == 1
    assert str(user_path) in stderr
    assert load_json(user_path) == [{"image_id": 1}]


def test_predict_replaces_output_without_a_manifest(predict, tmp_path):
    predict(save_image(tmp_path / "a.jpg"))
    (tmp_path / "out" / ".partwise-predict").unlink()

    assert predict(tmp_path / "a.jpg", save_image(tmp_path / "b.jpg"))[0] == 0

    assert read_file_names(tmp_path / "out") == ["a.jpg", "b.jpg"]
