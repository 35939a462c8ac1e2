import json
import shutil

import numpy as np
import pytest

from datamodules import PartData
from datamodules.copies import TrainingImages
from datamodules.readers import Annotations, Record
from partwise import InputError
from partwise.scenes import Part
from tests.helpers import load_json, save_image, write_coco

DOOR_XYWH = [4, 6, 20, 10]


def create_dataset(root, splits=("train", "test"), image_count=5, rows=(("door", DOOR_XYWH),)):
    """Write a COCO dataset in which every image has the annotations `rows`, and return its DataModule."""
    file_names = [f"{index}.png" for index in range(image_count)]
    for split_index, split in enumerate(splits):
        for image_index, file_name in enumerate(file_names):
            save_image(root / split / file_name, seed=100 * split_index + image_index)
        write_coco(root / "annotations" / f"{split}.json", dict.fromkeys(file_names, rows), width=64, height=48)
    return PartData(root, levels=[0])


def get_digests(samples):
    return {sample.digest for sample in samples}


def get_directory_names(samples):
    return {sample.path.parent.name for sample in samples}


def load_annotations_and_thumbnails(data):
    samples = [sample for sample in data.train_samples + data.test_samples if sample.path.name != "wall.jpg"]
    annotations = [(sample.size, sample.parts) for sample in samples]
    thumbnails = np.array([sample.load_image().resize((32, 32)) for sample in samples], float)
    return annotations, thumbnails


def test_coco_reader_gives_the_same_samples_for_every_exporter(edge_case_dataset):
    clean_data = PartData(edge_case_dataset / "coco" / "clean", levels=[0], val_fraction=0)
    expected_annotations, expected_thumbnails = load_annotations_and_thumbnails(clean_data)
    case_directories = sorted((edge_case_dataset / "coco").iterdir())
    assert len(expected_annotations) == 18
    assert len(case_directories) >= 20

    for directory in case_directories:
        data = PartData(directory, levels=[0], val_fraction=0)
        annotations, thumbnails = load_annotations_and_thumbnails(data)

        assert annotations == expected_annotations, directory.name
        assert list(data.category_ids) == list(clean_data.category_ids), directory.name
        assert np.abs(thumbnails - expected_thumbnails).mean() < 1, directory.name


def test_coco_reader_keeps_unannotated_image_as_negative(edge_case_dataset):
    data = PartData(edge_case_dataset / "coco" / "unlabelled-image", val_fraction=0)

    assert data.train_samples[-1].objects == ()


def test_part_data_reads_car_parts_and_validates_on_training_images(real_data):
    data = PartData(real_data / "car-parts", levels=[0])

    assert [len(data.train_samples), len(data.val_samples), len(data.test_samples)] == [360, 40, 100]
    assert sum(len(sample.parts) for sample in data.train_samples + data.val_samples) == 3278
    assert len(data.category_ids) == 18
    assert get_directory_names(data.val_samples) == {"train"}
    assert get_digests(data.val_samples).isdisjoint(get_digests(data.train_samples))


@pytest.mark.parametrize(
    ("splits", "expected_directories"),
    [
        (("train", "test"), ("train", "train", "test")),
        (("train", "valid"), ("train", "train", "valid")),
        (("train2017", "val2017", "test2017"), ("train2017", "val2017", "test2017")),
    ],
)
def test_part_data_assigns_splits_despite_equal_file_names(tmp_path, splits, expected_directories):
    data = create_dataset(tmp_path, splits)

    for split, expected_directory in zip(("train", "val", "test"), expected_directories, strict=True):
        assert get_directory_names(data.get_samples(split)) == {expected_directory}


def test_part_data_splits_unsplit_dataset_and_never_tests_on_training_images(tmp_path):
    data = create_dataset(tmp_path, ["photos"], image_count=20)
    training_hashes = get_digests(data.train_samples + data.val_samples)

    assert [len(data.train_samples), len(data.val_samples), len(data.test_samples)] == [14, 2, 4]
    assert len(training_hashes | get_digests(data.test_samples)) == 20

    extended_data = create_dataset(tmp_path, ["photos"], image_count=25)
    extended_data.training_images = TrainingImages(training_hashes)

    assert len(extended_data.test_samples) == 9
    assert get_digests(extended_data.test_samples).isdisjoint(training_hashes)


def test_object_box_defaults_to_clipped_union_of_parts(tmp_path):
    sample = create_dataset(tmp_path, rows=[("door", DOOR_XYWH), ("wheel", [50, 30, 15, 10])]).test_samples[0]

    assert sample.objects[0].box.tolist() == [4, 6, 64, 40]
    assert sample.parts[1].box == (50, 30, 65, 40)


def test_object_class_gives_one_sample_per_image_with_all_objects(tmp_path):
    triangle = {"segmentation": [[0, 0, 30, 0, 0, 40]]}
    rows = [("car", [0, 0, 30, 40], triangle), ("car", [32, 0, 30, 40]), ("door", DOOR_XYWH), ("lamp", [40, 5, 8, 8])]
    create_dataset(tmp_path, rows=rows)

    samples = PartData(tmp_path, object_class="car", levels=[0, 1]).test_samples

    assert [sample.id for sample in samples] == list(range(10))
    first_car, second_car = samples[0].objects
    assert first_car.class_name == "car"
    assert first_car.parts == (Part("door", (4, 6, 24, 16)),)
    assert first_car.load_mask().sum() == pytest.approx(600, abs=20)
    assert second_car.parts == (Part("lamp", (40, 5, 48, 13)),)
    assert second_car.box.tolist() == [32, 0, 62, 40]


def test_custom_reader_records_are_grouped_by_image_in_any_order(tmp_path):
    first_path = save_image(tmp_path / "a.png", seed=0)
    second_path = save_image(tmp_path / "b.png", seed=1)
    rows = [(first_path, "door"), (second_path, "lamp"), (first_path, "wheel")]

    class CustomData(PartData):
        def read(self):
            return Annotations({"test": [Record(path, tmp_path, (Part(name, (4, 6, 24, 16)),)) for path, name in rows]})

    samples = CustomData(tmp_path, levels=[0]).test_samples

    assert [[part.name for part in sample.parts] for sample in samples] == [["door", "wheel"], ["lamp"]]
    assert len(samples[0].objects) == 2


def test_coco_reader_sorts_reversed_corners_and_skips_empty_boxes(tmp_path):
    sample = create_dataset(tmp_path, rows=[("door", [24, 16, -20, -10]), ("door", [5, 5, 0, 0])]).test_samples[0]

    assert [part.box for part in sample.parts] == [(4, 6, 24, 16)]


def edit_train_file(root, table_name, edit_table):
    path = root / "annotations" / "train.json"
    document = load_json(path)
    edit_table(document[table_name])
    path.write_text(json.dumps(document))


def set_first_bbox(root, bbox):
    edit_train_file(root, "annotations", lambda rows: rows[0].update(bbox=bbox))


@pytest.mark.parametrize(
    ("corrupt_dataset", "message"),
    [
        (lambda root: (root / "train" / "2.png").unlink(), r"train/2.png: the image is missing"),
        (lambda root: shutil.rmtree(root / "train"), "both for training and"),
        (lambda root: save_image(root / "train" / "1.png", size=(32, 24)), "32 x 24.*64 x 48"),
        (lambda root: edit_train_file(root, "images", lambda rows: rows[1].update(id=1)), "two images have the id 1"),
        (lambda root: set_first_bbox(root, [0.1, 0.1, 0.5, 0.5]), "fractions"),
        (lambda root: set_first_bbox(root, [90, 90, 5, 5]), "lies outside 0.png"),
        (lambda root: edit_train_file(root, "annotations", lambda rows: rows[0].pop("bbox")), "1 has no bbox"),
        (lambda root: edit_train_file(root, "annotations", list.clear), "no annotated part for training"),
        (lambda root: shutil.rmtree(root / "annotations"), "found no annotations"),
    ],
)
def test_part_data_rejects_corrupt_dataset_with_cause(tmp_path, corrupt_dataset, message):
    data = create_dataset(tmp_path)
    corrupt_dataset(tmp_path)

    with pytest.raises(InputError, match=message):
        data.train_dataloader()


def test_object_class_matches_in_any_unicode_normalization(tmp_path):
    save_image(tmp_path / "a.png")
    write_coco(tmp_path / "a.json", {"a.png": [("coup\u00e9", [0, 0, 40, 40]), ("door", [5, 5, 9, 9])]})

    assert list(PartData(tmp_path, object_class="coupe\u0301").category_ids) == ["door"]
