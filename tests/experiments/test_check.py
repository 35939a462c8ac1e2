"""`partwise check`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from datamodules import CategoryData, PartData
from datamodules.readers import Annotations, Record
from partwise.scenes import Part
from partwise.visualization.text import get_palette_color
from tests.helpers import SHAPE_PARTS, load_json, save_image, write_coco


class TwoImageData(PartData):
    def read(self) -> Annotations:
        print("This must not corrupt the JSON")
        root = self.annotation_path.parent
        parts = (Part("wheel", (5, 6, 25, 26)),)
        splits = {split: [Record(root / f"{split}.png", self.annotation_path, parts)] for split in ("train", "test")}
        return Annotations(splits)

    @property
    def annotation_path(self):
        return Path(self.root, "boxes.csv")


@pytest.fixture
def check_json(cli):
    def run_check(recipe, root, *arguments):
        exit_code, stdout, stderr = cli("check", recipe, "--data.root", root, "--json", *arguments)
        assert exit_code == 0, stderr
        return json.loads(stdout)

    return run_check


def get_file_names(report, split):
    return [image["file_name"] for image in report["images"] if image["split"] == split]


def test_check_lists_each_image_once_in_its_training_split(check_json, shape_dataset):
    report = check_json("detect", shape_dataset, "--data.seed=3", "--data.val_levels=[1,2]")

    data = PartData(shape_dataset, seed=3, levels=[0])
    assert report["classes"] == sorted(SHAPE_PARTS)
    for split in ("train", "val", "test"):
        expected = [sample.path.relative_to(shape_dataset).as_posix() for sample in data.get_samples(split)]
        assert get_file_names(report, split) == expected
    [image] = [image for image in report["images"] if image["file_name"] == "test/0.png"]
    left, top, width, height = load_json(shape_dataset / "test.json")["annotations"][0]["bbox"]
    assert image["boxes"][0][0] == "left lamp"
    assert image["boxes"][0][1:] == pytest.approx([left, top, left + width, top + height], abs=0.01)


def test_check_accounts_for_every_file(check_json, color_class_dataset, tmp_path):
    root = shutil.copytree(color_class_dataset, tmp_path / "data")
    shutil.copy(root / "test/red/00.png", root / "train/red/leaked.png")
    hidden_names = ["train/red/._00.png", "__MACOSX/train/a.png", "train/.ipynb_checkpoints/a.png"]
    for name in hidden_names:
        save_image(root / name)
    (root / "notes.txt").write_text("Taken in May")

    report = check_json("categorize", root)

    reasons = {entry["file_name"]: entry["reason"] for entry in report["skipped"]}
    assert reasons.keys() == {"notes.txt", "train/red/leaked.png", *hidden_names}
    assert reasons["notes.txt"] == "not an image or annotation file"
    assert "copy" in reasons["train/red/leaked.png"]
    assert len(get_file_names(report, "train")) == len(CategoryData(root).train_samples)
    assert {"file_name": "test/red/00.png", "split": "test", "labels": ["red"]} in report["images"]


def test_check_reads_a_custom_data_module(check_json, tmp_path):
    for seed, name in enumerate(("train", "test", "unused")):
        save_image(tmp_path / f"{name}.png", seed)
    (tmp_path / "boxes.csv").touch()

    report = check_json("detect", tmp_path, "--data", "TwoImageData")

    assert report["images"][0] == {"file_name": "train.png", "split": "train", "boxes": [["wheel", 5, 6, 25, 26]]}
    assert report["skipped"] == [{"file_name": "unused.png", "reason": "no record of TwoImageData refers to it"}]


@pytest.mark.parametrize(
    "argument", ["--data.seed=0", "--data.sed=0", "--data.seed=x", "--data.val_fraction=2", "--model.sed=0"]
)
def test_check_reports_the_error_of_training(cli, shape_dataset, tmp_path, argument):
    root = shutil.copytree(shape_dataset, tmp_path / "data")
    (root / "test/3.png").write_bytes(b"damaged")

    exit_code, stdout, stderr = cli("check", "detect", "--data.root", root, argument, "--json")

    assert (exit_code, stdout) == (1, "")
    assert stderr == cli("train", "detect", "--data.root", root, argument, "--out", tmp_path / "run")[2]


def test_check_reports_missing_occluders(cli, shape_dataset, tmp_path):
    exit_code, _, stderr = cli("check", "detect", "--data.root", shape_dataset, "--data.occluders", tmp_path)

    assert exit_code == 1
    assert "found no test occluder" in stderr


def test_check_prints_counts_and_draws_boxes_on_a_sheet_that_is_not_data(cli, shape_dataset, tmp_path):
    root = shutil.copytree(shape_dataset, tmp_path / "data")
    arguments = ["check", "detect", "--data.root", root, "--out", root / "sheet.png"]

    rows = [line.split() for line in cli(*arguments)[1].splitlines()]

    assert ["Layout:", "coco"] in rows
    assert [row[-2:] for row in rows if row[:2] == ["Held", "out"]] == [["images:", "val"]]
    assert ["grille", "36", "4", "10"] in rows
    pixels = np.asarray(Image.open(root / "sheet.png"))
    assert all((pixels == get_palette_color(index)).all(axis=2).any() for index in range(len(SHAPE_PARTS)))
    assert "written by `partwise check`" in cli(*arguments)[1]


def test_check_does_not_overwrite_a_photo(cli, shape_dataset, tmp_path):
    photo_path = save_image(tmp_path / "photo.png")
    expected = photo_path.read_bytes()

    assert cli("check", "detect", "--data.root", shape_dataset, "--out", photo_path)[0] == 1
    assert photo_path.read_bytes() == expected


def test_check_imports_no_torch_and_skips_its_redirected_output(shape_dataset, tmp_path):
    root = shutil.copytree(shape_dataset, tmp_path / "data")
    program = "import sys; from experiments.cli import main; sys.exit(main(sys.argv[1:]) or 'torch' in sys.modules)"
    arguments = ["check", "detect", "--data.root", root, "--json", "--out", tmp_path / "sheet.jpg"]

    with (root / "report.json").open("w") as report_file:
        subprocess.run([sys.executable, "-c", program, *arguments], stdout=report_file, check=True)

    assert [entry["file_name"] for entry in load_json(root / "report.json")["skipped"]] == ["report.json"]


@pytest.mark.parametrize("arguments", [[], ["--trainer.max_epochs=1"]], ids=["data parser", "recipe parser"])
def test_check_accepts_splits_that_look_like_numbers(check_json, tmp_path, arguments):
    for seed, name in enumerate(("2023", "2024", "01")):
        save_image(tmp_path / name / "a.png", seed)
        write_coco(tmp_path / name / "annotations.json", {"a.png": [("wheel", [5, 5, 20, 20])]})
    splits = ["--data.splits.train", "[2023, 2024]", "--data.splits.test", "01", "--data.val_fraction=0"]

    report = check_json("detect", tmp_path, *splits, *arguments)

    assert get_file_names(report, "train") == ["2023/a.png", "2024/a.png"]
    assert get_file_names(report, "test") == ["01/a.png"]
