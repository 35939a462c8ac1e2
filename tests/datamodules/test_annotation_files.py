"""Datasets whose annotations are spread over several files."""

import json

import pytest

from datamodules.readers import read_annotations
from partwise import InputError
from tests.datamodules.box_datasets import read_named_boxes, read_split_images, write_file
from tests.helpers import save_image, write_coco, write_voc_annotation

DOOR = ("door", [4, 6, 20, 10])
WHEEL = ("wheel", [30, 20, 10, 10])


def write_coco_files(root, stems_by_file):
    """Write COCO files that annotate a door in each of their images, which are named by the letters of a string."""
    for file_name, stems in stems_by_file.items():
        for stem in stems:
            save_image(root / "images" / f"{stem}.png", ord(stem))
        write_coco(root / file_name, {f"{stem}.png": [DOOR] for stem in stems})


def write_voc_files(root, stems, lines_by_list):
    for stem in stems:
        save_image(root / "JPEGImages" / f"{stem}.png", ord(stem))
        write_voc_annotation(root / "Annotations" / f"{stem}.xml", [("door", (4, 6, 24, 16))])
    for list_name, lines in lines_by_list.items():
        write_file(root / list_name, "\n".join(lines))


def read_split_stems(root):
    return {split: "".join(name[-5] for name in names) for split, names in read_split_images(root).items()}


def test_coco_reader_reads_batches_whose_ids_and_file_names_collide(tmp_path):
    for seed, (directory, row) in enumerate([(tmp_path, DOOR), (tmp_path / "batch2", WHEEL)]):
        save_image(directory / "images" / "0.png", seed)
        write_coco(directory / "annotations.json", {"0.png": [row]})

    assert read_split_images(tmp_path) == {"all": ["batch2/images/0.png", "images/0.png"]}
    assert read_named_boxes(tmp_path) == [[("door", 4, 6, 24, 16)], [("wheel", 30, 20, 40, 30)]]


@pytest.mark.parametrize(
    ("stems_by_file", "expected_stems"),
    [
        ({"crash-test-cars.json": "ab"}, {"all": "ab"}),
        ({"train.json": "ab", "eval.json": "c"}, {"train": "ab", "val": "c"}),
        ({"train_1.json": "ab", "train_2.json": "bc", "test.json": "d"}, {"train": "abc", "test": "d"}),
        ({"all.json": "abc", "train.json": "ab", "val.json": "c"}, {"train": "ab", "val": "c"}),
        ({"trainval.json": "abc", "train.json": "a", "val.json": "c"}, {"train": "ab", "val": "c"}),
        ({"extra.json": "a", "train.json": "b", "test.json": "c"}, {"train": "ab", "test": "c"}),
        ({"instances_default.json": "a", "instances_Train.json": "b"}, {"train": "ab"}),
    ],
)
def test_coco_reader_gives_each_image_one_split(tmp_path, stems_by_file, expected_stems):
    write_coco_files(tmp_path, stems_by_file)

    assert read_split_stems(tmp_path) == expected_stems
    part_counts = [len(record.parts) for records in read_annotations(tmp_path).splits.values() for record in records]
    assert part_counts == [1] * len("".join(expected_stems.values()))


def test_coco_reader_rejects_a_file_that_may_be_the_test_split(tmp_path):
    write_coco_files(tmp_path, {"train.json": "ab", "unseen.json": "c"})

    with pytest.raises(InputError, match=r"unseen.json: is in no split.*data.splits.test"):
        read_annotations(tmp_path)
    named_splits = read_split_images(tmp_path, splits={"train": "train.json", "test": "unseen.json"})
    assert named_splits["test"] == ["images/c.png"]


def test_coco_reader_takes_splits_from_image_directories(tmp_path):
    names = ["train/a.png", "test/b.png"]
    for name in names:
        save_image(tmp_path / name)
    write_coco(tmp_path / "annotations.json", {name: [DOOR] for name in names})

    assert read_split_stems(tmp_path) == {"train": "a", "test": "b"}


def test_coco_reader_joins_files_with_different_classes_of_one_image(tmp_path):
    write_coco_files(tmp_path, {"doors.json": "a"})
    write_coco(tmp_path / "wheels.json", {"a.png": [WHEEL, DOOR]})

    assert read_named_boxes(tmp_path) == [[("door", 4, 6, 24, 16), ("wheel", 30, 20, 40, 30)]]


def test_coco_reader_rejects_two_versions_of_one_image(tmp_path):
    write_coco_files(tmp_path, {"first.json": "a"})
    write_coco(tmp_path / "second.json", {"a.png": [("door", [5, 6, 20, 10])]})

    with pytest.raises(InputError, match=r"first.json and .*second.json: .*a.png is annotated more than once"):
        read_annotations(tmp_path)


def test_coco_reader_decodes_label_studio_urls(tmp_path):
    save_image(tmp_path / "photos" / "côté 1.png")
    write_coco(tmp_path / "result.json", {"/data/local-files/?d=photos%5Cc%C3%B4t%C3%A9%201.png": [DOOR]})

    assert read_split_images(tmp_path) == {"all": ["photos/côté 1.png"]}


@pytest.mark.parametrize(
    ("lines_by_list", "expected_stems"),
    [
        ({"ImageSets/Main/train.txt": "ab", "ImageSets/Main/validation.txt": "c"}, {"train": "ab", "val": "c"}),
        ({"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "c"}, {"train": "ab", "val": "c"}),
        ({"ImageSets/Main/trainval.txt": "abc", "ImageSets/Main/val.txt": "c"}, {"train": "ab", "val": "c"}),
        ({"ImageSets/Main/default.txt": "abc"}, {"all": "abc"}),
        (
            {"ImageSets/Main/test.txt": "c", "ImageSets/Main/car_val.txt": ["a  1", "b -1"]},
            {"train": "ab", "test": "c"},
        ),
        ({"train.txt": ["a.png", "b.png"], "test.txt": ["JPEGImages/c.png x/c.xml"]}, {"train": "ab", "test": "c"}),
    ],
)
def test_voc_reader_follows_lists_and_trains_on_unlisted_files(tmp_path, lines_by_list, expected_stems):
    write_voc_files(tmp_path, "abc", lines_by_list)

    assert read_split_stems(tmp_path) == expected_stems


def test_voc_reader_applies_lists_to_their_own_dataset(tmp_path):
    for year, stems in (("2007", "ab"), ("2012", "ba")):
        lines_by_list = {"ImageSets/Main/train.txt": stems[0], "ImageSets/Main/test.txt": stems[1]}
        write_voc_files(tmp_path / year, stems, lines_by_list)

    assert read_split_images(tmp_path)["test"] == ["2007/JPEGImages/b.png", "2012/JPEGImages/a.png"]


def test_voc_reader_decodes_the_declared_encoding(tmp_path):
    write_voc_files(tmp_path, "a", {})
    path = tmp_path / "Annotations" / "a.xml"
    write_file(path, '<?xml version="1.0" encoding="gb2312"?>' + path.read_text().replace("door", "车门"), "gb2312")

    assert read_named_boxes(tmp_path) == [[("车门", 4, 6, 24, 16)]]


@pytest.mark.parametrize(
    ("file_name", "fields"),
    [
        ("captions.json", {"category_id": 0, "caption": "a door"}),
        ("panoptic.json", {"segments_info": [{"category_id": 1, "bbox": [0, 0, 5, 5]}]}),
        ("labels_default.json", {"category_id": 1}),
    ],
)
def test_coco_reader_skips_files_of_other_tasks(tmp_path, file_name, fields):
    save_image(tmp_path / "a.png")
    document = json.loads(write_coco(tmp_path / "instances.json", {"a.png": [("door", [1, 2, 9, 9])]}).read_text())
    (tmp_path / file_name).write_text(json.dumps(document | {"annotations": [{"image_id": 1} | fields]}))

    annotations = read_annotations(tmp_path)

    assert [len(record.parts) for record in annotations.splits["all"]] == [1]
    assert "another task" in annotations.skipped_files[tmp_path / file_name]


@pytest.mark.parametrize(
    ("xml_name", "declared_name", "expected_name"),
    [
        ("001.xml", "C:\\photos\\b.jpg", "b.jpg"),
        ("a.xml", "a.png", "a.png"),
        ("b.xml", "a.png", "b.jpg"),
        ("b.jpg.xml", "", "b.jpg"),
    ],
)
def test_voc_reader_finds_image_by_stem_or_declared_name(tmp_path, xml_name, declared_name, expected_name):
    for name in ("a.jpg", "a.png", "b.jpg"):
        save_image(tmp_path / name)
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    (tmp_path / xml_name).write_text(
        f"<annotation><filename>{declared_name}</filename><size><width>Unspecified</width></size>"
        f"<object><name>door</name>{box}</object></annotation>"
    )

    assert read_split_images(tmp_path) == {"all": [expected_name]}
