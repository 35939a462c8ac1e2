import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from datamodules import CategoryData, PartData
from datamodules.copies.file_names import find_name_groups
from datamodules.copies.thumbnails import find_thumbnail_pairs
from datamodules.report import create_report
from partwise import InputError
from tests.helpers import write_coco

ROWS = [("door", [4, 6, 20, 10])]
EDITS = {
    "reencoded": lambda image: image,
    "resized": lambda image: image.resize((128, 128)),
    "flipped": ImageOps.mirror,
    "rotated": lambda image: image.rotate(90, expand=True),
    "darkened": lambda image: ImageEnhance.Brightness(image).enhance(0.8),
}


def make_texture(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
    return Image.fromarray(pixels).resize((203, 151), Image.Resampling.BICUBIC)


def write_images(root, images_by_name):
    for name, image in images_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)


def write_part_dataset(root, images_by_name):
    write_images(root, images_by_name)
    for split in {Path(name).parts[0] for name in images_by_name}:
        names = [name for name in images_by_name if name.startswith(f"{split}/")]
        write_coco(root / f"{split}.json", dict.fromkeys(names, ROWS))
    return PartData(root, levels=[0])


def get_stems(samples):
    return {sample.path.stem for sample in samples}


def get_roboflow_name(source_index, copy_index):
    digest = hashlib.md5(f"{source_index} {copy_index}".encode()).hexdigest()
    return f"photo{source_index}_jpg.rf.{digest}.jpg"


def assert_sources_are_disjoint(data, source_count):
    sources = [
        {stem.split("_")[0] for stem in get_stems(data.get_samples(split))} for split in ("train", "val", "test")
    ]
    assert all(sources)
    assert sum(map(len, sources)) == source_count


@pytest.mark.parametrize(
    ("names", "expected_groups"),
    [
        ([f"train/{get_roboflow_name(1, 0)}", f"test/{get_roboflow_name(1, 1)}", get_roboflow_name(11, 0)], [[0, 1]]),
        (["a_jpg.rf.nyqzEbdOchC61Ouswtpa.jpg", "a_jpg.rf.Xu5PeNM2Sr9rOugwLfPV.jpg", "a.rf.antenna.jpg"], [[0, 1]]),
        (["a/7.jpg", "a/7_flip.jpg", "a/7_rot90_blur.png", "a/7 - Copy.jpg", "a/8.jpg"], [[0, 1, 2, 3]]),
        (["a/7.jpg", "a/aug_7.jpg", "a/aug_2_7.jpg", "a/2.jpg"], [[0, 1, 2]]),
        (["a/7_aug1.jpg", "a/7_aug_2.jpg", "b/7_aug1.jpg"], [[0, 1]]),
        (["test/7.jpg", "train/7_flipped.jpg"], [[0, 1]]),
        (["train/7.jpg", "train/7_flipped.jpg", "test/7.jpg"], [[0, 1]]),
        (["cat (1).jpg", "cat (2).jpg", "cat.jpg", "cat_rottweiler.jpg", "field_crop_1.jpg", "field_crop_2.jpg"], []),
    ],
)
def test_find_name_groups_links_only_derived_names(names, expected_groups):
    assert find_name_groups([Path(name) for name in names]) == expected_groups


def test_part_data_holds_out_roboflow_copies_together(tmp_path):
    images = {
        f"train/{get_roboflow_name(source_index, copy_index)}": make_texture(3 * source_index + copy_index)
        for source_index in range(10)
        for copy_index in range(3)
    }

    data = write_part_dataset(tmp_path, images)

    assert_sources_are_disjoint(data, 10)
    assert len(data.test_samples) == 6


def test_category_data_holds_out_edited_copies_together(tmp_path):
    images = {
        f"class{source_index % 2}/photo{source_index}_{edit_index}.jpg": edit(make_texture(source_index))
        for source_index in range(12)
        for edit_index, edit in enumerate(EDITS.values())
    }
    write_images(tmp_path, images)

    assert_sources_are_disjoint(CategoryData(tmp_path, val_fraction=0.2), 12)


@pytest.mark.parametrize("edit_name", EDITS)
def test_part_data_removes_edited_copy_of_test_image_from_training(tmp_path, edit_name):
    images = {f"train/{index}.png": make_texture(index) for index in range(5)}
    images["train/other.jpg"] = EDITS[edit_name](make_texture(100))
    images["test/0.png"] = make_texture(100)

    data = write_part_dataset(tmp_path, images)

    assert get_stems(data.train_samples + data.val_samples) == set("01234")
    assert len(data.test_samples) == 1


def test_part_data_keeps_images_of_a_fixed_camera(tmp_path):
    images = {}
    for index in range(12):
        image = make_texture(0)
        if index < 4:
            ImageDraw.Draw(image).rectangle((40 * index, 60, 40 * index + 20, 80), "white")
        else:
            image.putpixel((index, 0), (0, 0, 0))
        images[f"{'test' if index % 4 == 0 else 'train'}/{index}.png"] = image

    data = write_part_dataset(tmp_path, images)

    assert len(data.train_samples + data.val_samples) == 9


@pytest.mark.parametrize(("gray_level_change", "expected_count"), [(12, 5), (0, 4)])
def test_part_data_keeps_similar_image_with_another_small_object(tmp_path, gray_level_change, expected_count):
    pixels = np.array(make_texture(0).convert("L").point(lambda value: 0.9 * value))
    write_images(tmp_path, {f"train/{index}.png": make_texture(index) for index in range(1, 5)})
    write_images(tmp_path, {"test/0.png": Image.fromarray(pixels)})
    pixels[60:75, 60:75] += gray_level_change
    write_images(tmp_path, {"train/0.bmp": Image.fromarray(pixels)})
    write_coco(tmp_path / "train.json", {path.name: ROWS for path in sorted((tmp_path / "train").iterdir())})
    write_coco(tmp_path / "test.json", {"test/0.png": [("window", [60, 60, 15, 15])]})

    assert len(PartData(tmp_path, val_fraction=0).train_samples) == expected_count


def test_find_thumbnail_pairs_gives_the_same_pairs_with_a_tree(monkeypatch):
    images = [edit(make_texture(seed)) for seed in range(8) for edit in (EDITS["flipped"], EDITS["darkened"])]
    thumbnails = [image.convert("L").resize((32, 32)).tobytes() for image in images]
    expected_pairs = [[index, index + 1] for index in range(0, 16, 2)]

    assert find_thumbnail_pairs(thumbnails, [0] * 16).tolist() == expected_pairs
    monkeypatch.setattr("datamodules.copies.thumbnails.MAX_EXHAUSTIVE_SEARCH_SIZE", 0)
    assert find_thumbnail_pairs(thumbnails, [0] * 16).tolist() == expected_pairs


def test_category_data_links_roboflow_crops_that_lost_a_label(tmp_path):
    rows_by_split = {"train": {(0, 0): "1,0", (1, 0): "1,0", (2, 0): "0,1"}, "test": {(0, 1): "1,1"}}
    for split, rows in rows_by_split.items():
        write_images(tmp_path / split, {get_roboflow_name(*key): make_texture(key) for key in rows})
        lines = [f"{get_roboflow_name(*key)},{flags}" for key, flags in rows.items()]
        (tmp_path / split / "_classes.csv").write_text("\n".join(["filename,cat,dog", *lines]))

    assert {stem[:6] for stem in get_stems(CategoryData(tmp_path).train_samples)} == {"photo1", "photo2"}


def test_single_image_stops_training_with_the_cause_but_can_be_checked(tmp_path):
    data = write_part_dataset(tmp_path, {"all/0.png": make_texture(0)})

    with pytest.raises(InputError, match="needs two or more that are not copies of each other, and there are 1 "):
        data.setup("test")
    assert [len(samples) for samples in create_report(data).samples.values()] == [1, 0, 0]


def test_category_data_rejects_category_whose_only_image_is_a_test_image(tmp_path):
    write_images(tmp_path, {"train/a/0.png": make_texture(0), "train/b/0.png": make_texture(1)})
    write_images(tmp_path, {"test/a/0.png": make_texture(2), "test/b/0.png": make_texture(1)})

    with pytest.raises(InputError, match="every training image of 'b' is a copy"):
        CategoryData(tmp_path).setup("fit")


def test_part_data_rejects_training_without_a_training_split(tmp_path):
    data = write_part_dataset(tmp_path, {"test/0.png": make_texture(0)})

    with pytest.raises(InputError, match=r"has no training split.*--data\.splits\.train"):
        data.setup("fit")


def test_part_data_does_not_test_on_copies_of_training_images(tmp_path):
    training_data = write_part_dataset(tmp_path / "a", {f"all/{index}.png": make_texture(index) for index in range(5)})
    digests = {sample.digest for sample in training_data.train_samples}
    first_path, second_path = (sample.path for sample in training_data.train_samples[:2])
    images = {"test/new.png": make_texture(9), "test/same.png": make_texture(9), "test/1.jpg": Image.open(first_path)}
    data = write_part_dataset(tmp_path / "b", images)
    shutil.copy(second_path, tmp_path / "b/test/same.png")

    data.training_images = training_data.find_training_images(digests)

    assert get_stems(data.test_samples) == {"new"}


def test_real_images_are_copies_only_where_they_show_one_photograph(real_data):
    data = PartData(real_data / "car-parts", levels=[0])

    assert len(data.train_samples + data.val_samples) == 400
    assert len({"train33", "train67"} & get_stems(data.val_samples)) != 1
