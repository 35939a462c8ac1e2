import os
import shutil
import unicodedata
from collections import Counter

import numpy as np
import pytest

from datamodules import CUB, MIT67, VOC, CategoryData, ClassFolders, WillowActions
from partwise import InputError
from partwise.scenes import get_signed_labels
from tests.helpers import make_noise_image, save_image, write_color_voc_dataset, write_voc_annotation


def write_images(root, *relative_paths):
    for seed, relative_path in enumerate(relative_paths):
        save_image(root / relative_path, seed)
    return root


def write_split_directories(root, image_count_by_split):
    """Write `SPLIT/a` and `SPLIT/b`, each with the split's number of images."""
    relative_paths = [
        f"{split}/{class_name}/{index}.png"
        for split, image_count in image_count_by_split.items()
        for class_name in "ab"
        for index in range(image_count)
    ]
    write_images(root, *relative_paths)


def load_labels_and_pixels(samples):
    return [(sample.labels, np.asarray(sample.load()).tobytes()) for sample in samples]


def count_labels(data):
    """Return the number of samples of each class in the training, validation and test splits."""
    splits = (data.train_samples, data.val_samples, data.test_samples)
    return [dict(Counter(name for sample in samples for name in sample.labels)) for samples in splits]


def test_class_folder_reader_ignores_file_formats_name_variants_and_unrelated_files(tmp_path):
    clean_root = tmp_path / "clean"
    messy_root = tmp_path / "messy" / "export" / "photos"
    directory_by_class = {"café": unicodedata.normalize("NFD", "café"), "it's a dog": "it's a dog "}
    suffixes_and_formats = [(".PNG", "PNG"), (".bmp", "BMP"), (".Tif", "TIFF"), (".jpg", "PNG")] * 2
    for class_index, (class_name, directory_name) in enumerate(directory_by_class.items()):
        for image_index, (suffix, image_format) in enumerate(suffixes_and_formats):
            seed = 10 * class_index + image_index
            save_image(clean_root / class_name / f"img{image_index}.png", seed)
            directory = messy_root / directory_name / ("2019" if image_index == 3 else "")
            directory.mkdir(parents=True, exist_ok=True)
            prefix = "IMG" if image_index % 2 else "img"
            make_noise_image(seed).save(directory / f"{prefix}{image_index}{suffix}", image_format)
    for name in (".DS_Store", "it's a dog /._img0.jpg", "it's a dog /Thumbs.db", "__MACOSX/a/b.jpg", "notes.txt"):
        (messy_root / name).parent.mkdir(parents=True, exist_ok=True)
        (messy_root / name).write_text("not an image")
    (messy_root / "empty").mkdir()
    write_images(messy_root, "cover.jpg", ".ipynb_checkpoints/a.png")
    write_images(messy_root, "runs/a/figures/gallery.jpg", "out/pictures/a.jpg.parts.jpg")
    (messy_root / "runs" / "a" / "data.json").write_text('{"fingerprint": "", "training_images": []}')

    expected = CategoryData(clean_root)
    actual = CategoryData(tmp_path / "messy")

    assert actual.categories == expected.categories == list(directory_by_class)
    assert not actual.multi_label
    assert load_labels_and_pixels(actual.train_samples) == load_labels_and_pixels(expected.train_samples)
    assert load_labels_and_pixels(actual.test_samples) == load_labels_and_pixels(expected.test_samples)
    assert count_labels(actual) == [dict.fromkeys(directory_by_class, 6), {}, dict.fromkeys(directory_by_class, 2)]


@pytest.mark.parametrize(
    ("train_template", "test_template"),
    [
        ("train/{}", "test/{}"),
        ("Training/{}", "Validation/{}"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("data/training_set/{}", "data/test_set/{}"),
        ("{}/train", "{}/test"),
    ],
)
def test_class_folder_reader_follows_split_directories(tmp_path, train_template, test_template):
    train_paths = [f"{train_template.format(name)}/{index}.png" for name in ("bus", "train") for index in range(3)]
    test_paths = [f"{test_template.format(name)}/0.png" for name in ("Bus", "train")]
    write_images(tmp_path, *train_paths, *test_paths)

    assert count_labels(ClassFolders(tmp_path)) == [{"bus": 3, "train": 3}, {}, {"bus": 1, "train": 1}]


@pytest.mark.parametrize("names", [("bus", "train"), ("bullet train", "steam train"), ("bus", "car", "test", "train")])
def test_class_folder_reader_accepts_classes_named_like_splits(tmp_path, names):
    write_images(tmp_path, *(f"{name}/{index}.png" for name in names for index in range(3)))

    assert CategoryData(tmp_path).categories == list(names)


@pytest.mark.parametrize(
    ("val_image_count", "arguments", "expected_counts"),
    [
        (2, {}, [10, 2, 1]),
        (2, {"test_on": "val"}, [10, 0, 2]),
        (0, {"val_fraction": 0.3}, [7, 3, 1]),
        (0, {"test_on": "val"}, [8, 0, 2]),
    ],
)
def test_category_data_assigns_splits(tmp_path, val_image_count, arguments, expected_counts):
    write_split_directories(tmp_path, {"train": 10, "val": val_image_count, "test": 1})

    label_counts = count_labels(CategoryData(tmp_path, **arguments))

    assert [split_counts.get("a", 0) for split_counts in label_counts] == expected_counts


def test_testing_on_val_never_uses_the_test_holdout(tmp_path):
    write_split_directories(tmp_path, {"train": 10})

    final_data = CategoryData(tmp_path / "train")
    tuning_data = CategoryData(tmp_path / "train", test_on="val")

    tuning_paths = {sample.path for sample in tuning_data.train_samples + tuning_data.test_samples}
    assert tuning_paths == {sample.path for sample in final_data.train_samples}


def test_category_data_removes_copy_of_test_image_from_training(tmp_path):
    write_split_directories(tmp_path, {"train": 2, "test": 2})
    shutil.copy(tmp_path / "test/a/0.png", tmp_path / "train/a/copy.png")

    assert [sample.path.name for sample in CategoryData(tmp_path).train_samples] == ["0.png", "1.png"] * 2


@pytest.mark.parametrize("line_template", ["{}/{}.png", "{}\\{}.PNG", "./Images/{}/{}.png 7", "{}/{}"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_list_reader_splits_class_directories(tmp_path, line_template, newline):
    class_names = ("bar", "kid's room")
    write_images(tmp_path / "Images", *(f"{name}/shot {index}.png" for name in class_names for index in range(4)))
    for list_name, image_indices in {"TrainImages.txt": (0, 1), "TestImages.txt": (2,)}.items():
        lines = [line_template.format(name, f"shot {index}") for name in class_names for index in image_indices]
        (tmp_path / list_name).write_text(newline.join(lines), "utf-8-sig", newline="")

    expected = [dict.fromkeys(class_names, 2), {}, dict.fromkeys(class_names, 1)]
    assert count_labels(CategoryData(tmp_path)) == expected
    assert count_labels(MIT67(tmp_path)) == expected

    (tmp_path / "Images" / "bar" / "shot 1.png").unlink()
    with pytest.raises(InputError, match=r"shot 1.*missing; .*TrainImages\.txt names it"):
        count_labels(MIT67(tmp_path))

    (tmp_path / "TestImages.txt").write_text(newline)
    with pytest.raises(InputError, match=r"TestImages\.txt: this list is empty"):
        count_labels(MIT67(tmp_path))


@pytest.mark.parametrize(
    ("relative_paths", "message"),
    [
        (["a/0.png", "a/1.png"], "two classes or more.*only 'a'"),
        (["train/0.png", "test/0.png"], "no directory for each class"),
        (["train/cat/0.png", "train/dog/0.png", "test/cats/0.png"], "'cats' has no training.*Did you mean 'cat'"),
        (["a/0.png", "b/0.png"], "no image to test on"),
        ([os.fsdecode(b"caf\xe9/0.png"), "b/0.png"], "not named in UTF-8"),
    ],
)
def test_category_data_rejects_untrainable_directory_with_cause(tmp_path, relative_paths, message):
    data = CategoryData(write_images(tmp_path, *relative_paths))

    with pytest.raises(InputError, match=message):
        data.train_dataloader()


def test_voc_trains_on_trainval_and_ignores_zero_flags(color_voc_dataset, tmp_path):
    root = shutil.copytree(color_voc_dataset, tmp_path / "VOC2007")
    list_path = root / "ImageSets/Main/red_train.txt"
    list_path.write_text(list_path.read_text().replace("train000 -1", "train000  0"), newline="\r\n")

    data = VOC(root)
    tuning_data = VOC(root, test_on="val")

    assert data.multi_label
    assert (len(data.train_samples), len(data.test_samples)) == (54, 21)
    assert (len(tuning_data.train_samples), len(tuning_data.test_samples)) == (36, 18)
    assert get_signed_labels(data.train_samples[:2], data.categories).tolist() == [[1, -1, 0], [-1, 1, 1]]
    assert [voc_object.name for voc_object in data.train_samples[1].objects] == ["green", "red"]

    list_path.write_text(list_path.read_text().replace("train001  1\n", ""))
    with pytest.raises(InputError, match=r"red_train\.txt: lacks 'train001'"):
        count_labels(VOC(root))


def test_voc_combines_separate_archives_and_selects_year(tmp_path):
    write_color_voc_dataset(tmp_path / "a/VOCdevkit/VOC2007", {"trainval": 6})
    write_color_voc_dataset(tmp_path / "b/VOCdevkit/VOC2007", {"test": 3})
    assert len(CategoryData(tmp_path).train_samples) == 6

    voc2012_root = write_color_voc_dataset(tmp_path / "a/VOCdevkit/VOC2012", {"train": 5, "val": 4})
    for class_name in ("blue", "green", "red"):
        (voc2012_root / "ImageSets/Main" / f"{class_name}_test.txt").write_text("withheld 0\n")

    with pytest.raises(InputError, match="two datasets"):
        count_labels(CategoryData(tmp_path))
    for year, expected_sizes in {2007: (6, 3), 2012: (5, 4)}.items():
        data = VOC(tmp_path, year)
        assert (len(data.train_samples), len(data.test_samples)) == expected_sizes


def test_willow_sample_is_one_person_box(tmp_path):
    people = [("person", (0, 0, 20, 40)), ("person", (30, 8, 70, 48))]
    list_directory = tmp_path / "ImageSets" / "Action"
    list_directory.mkdir(parents=True)
    for seed, split in enumerate(("trainval", "test")):
        image_id = f"action{seed}"
        save_image(tmp_path / "JPEGImages" / f"{image_id}.jpg", seed)
        write_voc_annotation(tmp_path / "Annotations" / f"{image_id}.xml", people)
        for action, (first_flag, second_flag) in {"Riding_Horse": (1, 0), "Running": (-1, 1)}.items():
            text = f"{image_id} 1 {first_flag}\r\n{image_id} 2 {second_flag}\r\n"
            (list_directory / f"{action}_{split}.txt").write_text(text)

    data = WillowActions(tmp_path)

    assert data.categories == CategoryData(tmp_path).categories == ["Riding_Horse", "Running"]
    assert not data.multi_label
    second_person = data.test_samples[1]
    assert get_signed_labels([second_person], data.categories).tolist() == [[-1, 1]]
    assert second_person.size == (34, 40)
    assert second_person.load().tobytes() == make_noise_image(1).crop((30, 8, 64, 48)).tobytes()

    write_voc_annotation(tmp_path / "Annotations" / "action0.xml", people[:1])
    with pytest.raises(InputError, match="lists name person 2"):
        count_labels(WillowActions(tmp_path))


@pytest.mark.parametrize(
    ("dataset_name", "data_class", "expected_sizes"),
    [("voc2007-small", VOC, (20, 280, 160)), ("mit67-small", MIT67, (6, 310, 57)), ("cub-small", CUB, (5, 150, 145))],
)
def test_category_data_detects_layout_of_real_dataset(real_data, dataset_name, data_class, expected_sizes):
    # One of the 311 training images of mit67-small is a resized copy of a test image.
    data = CategoryData(real_data / dataset_name)

    assert (len(data.categories), len(data.train_samples), len(data.test_samples)) == expected_sizes
    assert data.multi_label == (data_class is VOC)
    assert data_class(real_data / dataset_name).read() == data.read()


def test_real_voc_labels_match_object_boxes(real_data):
    for sample in VOC(real_data / "voc2007-small").test_samples:
        assert set(sample.labels) == {voc_object.name for voc_object in sample.objects if not voc_object.difficult}
        assert set(sample.ignored) == {voc_object.name for voc_object in sample.objects} - set(sample.labels)


def test_official_mit67_lists_give_67_classes(real_data, tmp_path):
    for list_path in (real_data / "formats" / "mit67-lists").iterdir():
        shutil.copy(list_path, tmp_path)
        for line in list_path.read_text().splitlines():
            image_path = tmp_path / "Images" / line
            image_path.parent.mkdir(parents=True, exist_ok=True)
            image_path.touch()

    splits = MIT67(tmp_path).read().splits

    assert (len(splits["train"]), len(splits["test"])) == (5360, 1340)
    assert len({record.labels for record in splits["train"]}) == 67
