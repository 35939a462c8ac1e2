"""The split of a path: from its keywords, or as `data.splits` names it."""

import pytest

from datamodules.readers import DatasetDirectory, read_annotations, read_labels
from datamodules.readers.split_names import KeywordSplits
from partwise.errors import InputError
from tests.helpers import save_image, write_coco, write_voc_annotation

WHEEL = ("wheel", [5, 5, 20, 20])


def get_image_names(dataset, root):
    return {
        split: sorted(record.image.relative_to(root).as_posix() for record in records)
        for split, records in dataset.splits.items()
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"train.json": "train", "eval.json": "val"},
        {"train.json": "train", "dev.json": "val", "eval.json": "test"},
        {"train.json": "train", "eval.json": "val", "test.json": "test"},
        {"training.txt": "train", "validation.txt": "val", "holdout.txt": "test"},
        {"carsTrain.json": "train", "carsVal.json": "val", "CARS_TEST.json": "test"},
        {"trainset": "train", "testset": "test", "TestImages.txt": "test", "valid_dataset": "val"},
        {"train_val.json": "train", "image_info_test-dev2017.json": "test"},
        {"annotations/instances_test2017.json": "test"},
        {"crash-test-cars.json": None, "train.py": None},
        {"crash-test-cars/annotations.json": None, "crash-test-cars/images": None},
        {"latest.json": None, "contest": None, "medieval.json": None, "trains": None},
        {"train/crash-test-cars.json": "train", "val/crash-test-cars.json": "val"},
        {"train_crash-test.json": "train", "val_crash-test.json": "val"},
        {"crash-test/train.json": "train", "crash-test/val.json": "val", "crash-test/extra.json": None},
        {"cars_train_v2.json": "train", "final_test.json": "test"},
    ],
    ids=lambda expected: ",".join(expected),
)
def test_keyword_splits_distinguish_split_names_from_titles(expected):
    splits = KeywordSplits({name for path in expected for name in path.split("/")})

    assert {path: splits.infer_split(path.split("/")) for path in expected} == expected


def test_lone_file_with_keyword_in_its_title_is_unsplit(tmp_path):
    save_image(tmp_path / "a.png")
    write_coco(tmp_path / "crash-test-cars.json", {"a.png": [WHEEL]})

    assert get_image_names(read_annotations(tmp_path), tmp_path) == {"all": ["a.png"]}


def test_explicit_splits_select_coco_files_and_their_directories(tmp_path):
    for fold in ("fold1", "fold2", "fold3", "test"):
        save_image(tmp_path / fold / "a.png")
        write_coco(tmp_path / "annotations" / f"{fold}.json", {"a.png": [WHEEL]})

    splits = {"train": ["annotations/fold1.json", "./annotations/test.json"], "test": "annotations/fold2.json"}
    annotations = read_annotations(tmp_path, splits=splits)

    assert get_image_names(annotations, tmp_path) == {"train": ["fold1/a.png", "test/a.png"], "test": ["fold2/a.png"]}
    assert set(annotations.skipped_files) == {tmp_path / "annotations/fold3.json", tmp_path / "fold3/a.png"}


def test_explicit_splits_divide_one_coco_file_by_image_directory(tmp_path):
    names = ["day1/a.png", "day2/a.png", "day3/a.png"]
    for name in names:
        save_image(tmp_path / name)
    write_coco(tmp_path / "annotations.json", {name: [WHEEL] for name in names})

    annotations = read_annotations(tmp_path, splits={"train": "day1", "test": str(tmp_path / "day2")})

    assert get_image_names(annotations, tmp_path) == {"train": ["day1/a.png"], "test": ["day2/a.png"]}
    assert "data.splits" in annotations.skipped_files[tmp_path / "day3/a.png"]


def test_explicit_split_inside_another_has_priority(tmp_path):
    for name in ("a", "night/b"):
        save_image(tmp_path / f"{name}.png")
        write_voc_annotation(tmp_path / f"{name}.xml", [("wheel", (5, 5, 25, 25))])

    annotations = read_annotations(tmp_path, splits={"train": ".", "test": "night"})

    assert get_image_names(annotations, tmp_path) == {"train": ["a.png"], "test": ["night/b.png"]}


def test_explicit_splits_select_class_directories(tmp_path):
    for name in ("a/cat/1.png", "a/dog/2.png", "b/cat/3.png", "c/cat/4.png"):
        save_image(tmp_path / name)

    labels = read_labels(tmp_path, splits={"train": "a", "test": "b"})

    assert get_image_names(labels, tmp_path) == {"train": ["a/cat/1.png", "a/dog/2.png"], "test": ["b/cat/3.png"]}
    assert [record.labels for record in labels.splits["test"]] == [("cat",)]


@pytest.mark.parametrize(
    ("splits", "message"),
    [
        ({"training": "fold1"}, "must be train, val or test, got 'training'"),
        ({"train": "fold_1"}, "does not exist.*Did you mean 'fold1'"),
        ({"train": ".."}, "must be below data.root"),
        ({"train": "fold1", "test": "fold1/"}, "for both train and test"),
    ],
)
def test_invalid_explicit_splits_are_rejected(tmp_path, splits, message):
    (tmp_path / "fold1").mkdir()

    with pytest.raises(InputError, match=message):
        DatasetDirectory(tmp_path, splits)


def test_explicit_split_without_annotations_is_rejected(tmp_path):
    save_image(tmp_path / "a/1.png")
    save_image(tmp_path / "b/2.png")
    write_coco(tmp_path / "a/annotations.json", {"1.png": [WHEEL]})

    with pytest.raises(InputError, match=r"data\.splits\.test: .* has no annotated image"):
        read_annotations(tmp_path, splits={"train": "a", "test": "b"})
