import shutil

import pytest

from datamodules.readers import read_labels
from partwise import InputError
from tests.datamodules.label_helpers import create_files, read_rows


def create_tree(root, split_by_template, *other_paths, class_names=("cat", "dog")):
    """Create two images in each template's directory for each class, and return the expected rows."""
    expected = {
        f"{template.format(name)}/{index}.png": (split, name)
        for template, split in split_by_template.items()
        for name in class_names
        for index in range(2)
    }
    create_files(root, *expected, *other_paths)
    return expected


@pytest.mark.parametrize(
    ("split_by_template", "skipped_paths"),
    [
        ({"train_dataset/{}": "train", "test_dataset/{}": "test"}, []),
        ({"PetsTrain v2/{}": "train", "PetsEval v2/{}": "val"}, []),
        ({"1_train/{}": "train", "2_dev/{}": "val", "3_holdout/{}": "test"}, []),
        (
            {"seg_train/seg_train/{}": "train", "seg_test/seg_test/{}": "test"},
            ["seg_pred/seg_pred/1.png", "seg_pred/seg_pred/2.png"],
        ),
        ({"train/{}/images": "train", "val/images/{}": "val"}, ["test/images/1.png", "test/images/2.png"]),
        ({"train/{}": "train"}, ["test/1.png", "test/2.png"]),
        ({"train/{}": "train"}, ["test/unknown/1.png", "test/unknown/2.png"]),
        ({"train/{}": "train"}, ["test1/test1/1.png", "test1/test1/2.png"]),
        ({"train/{}": "all"}, ["unlabeled/1.png", "unlabeled/2.png"]),
        ({"train/{}": "train", "test/{}": "test"}, ["cat/cover.png", "train/cover.png", "cover.png"]),
        ({"train/{}": "train", "test/{}": "test"}, ["train/Unlabeled/1.png", "train/Unlabeled/2.png"]),
        ({"{}/train": "train", "{}/test": "test"}, ["cat/cover.png"]),
        ({"{}/train": "train", "{}/test": "test"}, ["cat/cover.png", "dog/cover.png", "docs/banner.png"]),
        ({"{}/train/2019": "train", "{}/test/images": "test"}, []),
        ({"{}": "train", "{}/test": "test"}, []),
        ({"{}": "train", "test/{}": "test"}, []),
        ({"pets/train/{}": "train", "pets/test/{}": "test"}, ["website/1.png", "website/2.png"]),
        ({"images/{}": "all"}, ["website/banner.png"]),
        ({"fold_0/{}": "all", "fold_1/{}": "all", "fold_2/{}": "all"}, []),
        ({"train/day1/{}": "train", "train/day2/{}": "train", "test/{}": "test"}, []),
        ({"{}/batch1": "all", "{}/batch2": "all"}, []),
        ({"{}/images": "all"}, []),
    ],
)
def test_class_folder_reader_finds_classes_and_splits(tmp_path, split_by_template, skipped_paths):
    expected = create_tree(tmp_path, split_by_template, *skipped_paths)

    assert read_rows(tmp_path) == expected
    assert set(read_labels(str(tmp_path)).skipped_files) == {tmp_path / path for path in skipped_paths}


@pytest.mark.parametrize("class_names", [("bus", "train"), ("bus", "test", "train"), ("dev board", "test tube", "bus")])
@pytest.mark.parametrize(
    "split_by_template",
    [{"{}": "all"}, {"train/{}": "train", "test/{}": "test"}, {"fold1/{}": "all", "fold2/{}": "all"}],
)
def test_class_folder_reader_keeps_classes_named_like_splits(tmp_path, class_names, split_by_template):
    expected = create_tree(tmp_path, split_by_template, class_names=class_names)

    assert read_rows(tmp_path) == expected


@pytest.mark.parametrize(
    ("templates", "other_paths", "message"),
    [
        (["lab/{}", "field/{}"], [], r"field, lab hold the same subdirectories \(cat, dog\).*--data.splits.train DIR"),
        (["lab/lab/{}", "field/images/{}"], [], "field, lab hold the same subdirectories"),
        (["train/lab/{}", "train/field/{}", "test/lab/{}"], [], "train: field, lab hold the same subdirectories"),
        (["train/{}", "field/{}"], [], "field, train hold the same subdirectories"),
        (["lab/{}"], ["field/cat/0.png", "field/cat/1.png"], "field, lab hold the same subdirectories"),
        (["train/{}", "test/{}", "extra/{}"], [], "extra: holds the same class directories as test, train"),
        (["fold0/train/{}", "fold0/val/{}", "fold1/train/{}", "fold1/val/{}"], [], "fold0, fold1 each have their own"),
        (["train_fold0/{}", "val_fold0/{}", "train_fold1/{}", "val_fold1/{}"], [], "each of several folds"),
        (["{}/train", "{}/test"], ["bird/0.png", "bird/1.png"], "bird: is in no split"),
        (["train/{}"], ["bus/0.png", "bus/1.png"], "either could be the classes"),
    ],
)
def test_class_folder_reader_rejects_ambiguous_tree(tmp_path, templates, other_paths, message):
    create_tree(tmp_path, dict.fromkeys(templates, "all"), *other_paths)

    with pytest.raises(InputError, match=message):
        read_rows(tmp_path)


@pytest.mark.parametrize(
    ("split_by_template", "splits"),
    [
        ({"lab/{}": "train", "field/field/{}": "test"}, {"train": "lab", "test": "field"}),
        ({"lab/{}": "train", "zoo/{}": "train", "train/{}": "test"}, {"train": ["lab", "zoo"], "test": "train"}),
        ({"{}/indoor": "train", "{}/outdoor": "train"}, {"train": "."}),
        ({"{}/a": "train", "{}/b": "test"}, {"train": ["cat/a", "dog/a"], "test": ["cat/b", "dog/b"]}),
        ({"a/{}": "train", "b/{}": "test"}, {"train": ["a/cat", "a/dog"], "test": ["b/cat", "b/dog"]}),
    ],
)
def test_class_folder_reader_follows_named_splits(tmp_path, split_by_template, splits):
    expected = create_tree(tmp_path, split_by_template)

    assert read_rows(tmp_path, splits=splits) == expected


def test_class_folder_reader_skips_nested_copy_of_dataset(tmp_path):
    root = tmp_path / "xray"
    expected = create_tree(root, {"train/{}": "train", "test/{}": "test"})
    shutil.move(shutil.copytree(root, tmp_path / "copy"), root / "xray")

    assert read_rows(root) == expected


def test_voc_class_lists_accept_any_split_keyword(tmp_path):
    create_files(tmp_path, "JPEGImages/a.jpg", "JPEGImages/b.jpg", "ImageSets/Main/training.txt")
    (tmp_path / "ImageSets/Main/train_training.txt").write_text("a 1\n")
    (tmp_path / "ImageSets/Main/train_validation.txt").write_text("b 1\n")

    assert read_rows(tmp_path) == {"JPEGImages/a.jpg": ("train", "train"), "JPEGImages/b.jpg": ("val", "train")}
