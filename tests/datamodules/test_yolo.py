import numpy as np
import pytest
from PIL import ExifTags, Image

from datamodules import PartData
from datamodules.readers import read_annotations
from partwise import InputError
from tests.datamodules.box_datasets import get_named_boxes, read_named_boxes, read_split_images, write_file
from tests.helpers import make_noise_image, save_image

DOOR_ROW = "0 0.25 0.5 0.25 0.5\n"
DOOR_BOX = (8, 12, 24, 36)
SPLIT_IMAGES = {"train": ["images/a/0.png", "images/a/1.png"], "val": ["images/b/0.png"]}


def write_dataset(root, config, rows=DOOR_ROW, image_names=("images/a/0.png", "images/a/1.png", "images/b/0.png")):
    for seed, name in enumerate(image_names):
        save_image(root / name, seed)
        write_file((root / name.replace("images", "labels")).with_suffix(".txt"), rows)
    if config is not None:
        write_file(root / "data.yaml", config)


def write_single_image(root, rows, config="names: [door, wheel]"):
    write_dataset(root, config, rows, ["images/0.png"])


@pytest.mark.parametrize(
    "rows",
    [
        DOOR_ROW,
        "\ufeff0.0\t0.25 0.5  2.5e-1 0.5 \r\n\r\n",
        DOOR_ROW * 2,
        DOOR_ROW.replace(".", ","),
        "0 0.25 0.5 0.25 0.5 0.93",
        "0 0.125 0.25 0.375 0.25 0.25 0.75",
        "0 0.25 0.25 0.375 0.5 0.25 0.75 0.125 0.5",
    ],
    ids=["box", "typed", "repeated", "decimal-commas", "confidence", "polygon", "oriented"],
)
def test_yolo_reader_converts_each_kind_of_row_to_pixels(tmp_path, rows):
    write_single_image(tmp_path, rows)

    assert read_named_boxes(tmp_path) == [[("door", *DOOR_BOX)]]


@pytest.mark.parametrize(
    ("file_name", "text", "expected_name"),
    [
        ("data.yaml", "names:\n  1: wheel\n  0: no\n", "no"),
        ("cars.yml", "nc: 2\nnames: [007, wheel]\ndownload: touch downloaded\n", "007"),
        ("labels/classes.txt", "front door\r\nwheel\r\n", "front door"),
        ("obj.names", "door\n", "door"),
        ("README.txt", "No names", "0"),
    ],
)
def test_yolo_reader_finds_class_names(tmp_path, file_name, text, expected_name):
    write_single_image(tmp_path, DOOR_ROW, config=None)
    write_file(tmp_path / file_name, text)

    assert read_named_boxes(tmp_path) == [[(expected_name, *DOOR_BOX)]]


@pytest.mark.parametrize(
    "entries",
    [
        "path: ../datasets/cars\ntrain: images/a\nval: images/b\ntest:\n",
        "train: ../images/a\nval: ../images/b\ntest: ../test/images\n",
        "train: C:\\Users\\Ana\\images\\a\nval: [/content/cars/images/b/]\n",
        "train: first.txt\nval: ./second.txt\ntest: second.txt\n",
    ],
)
def test_yolo_reader_follows_the_splits_of_data_yaml(tmp_path, entries):
    write_dataset(tmp_path, f"{entries}names: [door]")
    write_file(tmp_path / "first.txt", "./images/a/0.png\n/home/ana/images/a/1.png\n")
    write_file(tmp_path / "second.txt", "data\\images\\b\\0.png")

    assert read_split_images(tmp_path) == SPLIT_IMAGES


def test_yolo_reader_ignores_a_val_entry_that_repeats_train(tmp_path):
    write_dataset(tmp_path, "train: images\nval: images\nnames: [door]")

    assert list(read_split_images(tmp_path)) == ["train"]


def test_yolo_reader_follows_darknet_lists(tmp_path):
    write_dataset(tmp_path, None, image_names=["obj/0.png", "obj/1.png"])
    save_image(tmp_path / "obj" / "unlisted.png")
    write_file(tmp_path / "train.txt", "data/obj/0.png\n")
    write_file(tmp_path / "valid.txt", "data/obj/1.png\n")

    assert read_split_images(tmp_path) == {"train": ["obj/0.png"], "val": ["obj/1.png"]}


@pytest.mark.parametrize("entries", ["", "train: images\n"])
def test_yolo_reader_keeps_background_images_as_negatives(tmp_path, entries):
    write_single_image(tmp_path, DOOR_ROW, f"{entries}names: [door]")
    for name in ("images/empty.png", "images/unlabeled.png", "logo.png"):
        save_image(tmp_path / name)
    write_file(tmp_path / "labels" / "empty.txt", "")

    annotations = read_annotations(tmp_path)

    [records] = annotations.splits.values()
    assert {record.image.stem: len(record.parts) for record in records} == {"0": 1, "empty": 0, "unlabeled": 0}
    assert list(annotations.skipped_files) == [tmp_path / "logo.png"]


def test_yolo_reader_uses_the_names_of_each_merged_export(tmp_path):
    write_single_image(tmp_path / "first", DOOR_ROW)
    write_single_image(tmp_path / "second", DOOR_ROW, "names: [wheel, door]")

    assert read_named_boxes(tmp_path) == [[("door", *DOOR_BOX)], [("wheel", *DOOR_BOX)]]


@pytest.mark.parametrize(
    ("config", "keypoints", "expected_points"),
    [
        (
            "kpt_shape: [3, 3]\nkpt_names:\n  0: [lamp, mirror, hub]",
            "0.25 0.5 2 0 0 0 0.125 0.25 1",
            [("lamp", 16, 24, False), ("hub", 8, 12, True)],
        ),
        ("kpt_shape: [2, 2]", "0 0 0.25 0.5", [("keypoint-02", 16, 24, False)]),
        ("", "0.25 0.5 2 0 0 0", [("keypoint-01", 16, 24, False)]),
    ],
)
def test_yolo_reader_reads_keypoints_as_parts_of_their_object(tmp_path, config, keypoints, expected_points):
    write_single_image(tmp_path, f"{DOOR_ROW.strip()} {keypoints}", f"names: [car]\n{config}")

    annotations = read_annotations(tmp_path)

    [record] = annotations.splits["all"]
    assert (annotations.object_class, annotations.has_point_parts) == ("car", True)
    assert tuple(record.object_box) == DOOR_BOX
    assert [(part.name, *part.box[:2], part.hidden) for part in record.parts] == expected_points


def test_yolo_fractions_refer_to_the_upright_image(tmp_path):
    write_single_image(tmp_path, DOOR_ROW)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_noise_image(0, (48, 64)).save(tmp_path / "images" / "0.png", exif=exif)

    [sample] = PartData(tmp_path, levels=[0], test_fraction=1).test_samples

    assert get_named_boxes(sample.parts) == [("door", *DOOR_BOX)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "names 2 classes"),
        ("0 16 24 16 24", "fractions"),
        ("0 nan 0.5 0.1 0.1", "fractions"),
        ("0 0.5 0.5 0.1", "width and height"),
        ("0 0.5 0.5 0.1 0.1 door", "only numbers"),
    ],
)
def test_yolo_reader_names_the_file_and_cause_of_a_bad_row(tmp_path, row, message):
    write_single_image(tmp_path, DOOR_ROW + row)

    with pytest.raises(InputError, match=f"0.txt.*{message}"):
        read_annotations(tmp_path)


@pytest.mark.parametrize("file_name", ["data.yaml", "classes.txt"])
def test_yolo_reader_rejects_an_empty_file_of_names(tmp_path, file_name):
    write_single_image(tmp_path, DOOR_ROW, config=None)
    write_file(tmp_path / file_name, "")

    with pytest.raises(InputError, match=f"{file_name}: .*class name"):
        read_annotations(tmp_path)


def test_yolo_reader_rejects_a_label_file_without_image(tmp_path):
    write_dataset(tmp_path, "names: [door]")
    (tmp_path / "images" / "a" / "1.png").unlink()

    with pytest.raises(InputError, match="image is missing"):
        read_annotations(tmp_path)


def test_yolo_reader_infers_poses_without_flags(tmp_path):
    write_single_image(tmp_path, "0 0.5 0.5 0.5 0.5 0.25 0.25 0 0 0.75 0.5 0.5 0.75", config=None)

    assert read_named_boxes(tmp_path) == [
        [("keypoint-01", 16, 12, 16, 12), ("keypoint-03", 48, 24, 48, 24), ("keypoint-04", 32, 36, 32, 36)]
    ]


@pytest.mark.parametrize("radius", [0.02, 0.1, 0.15, 0.3])
@pytest.mark.parametrize("vertex_count", [5, 8, 30])
def test_yolo_reader_keeps_polygons_with_equally_many_vertices(tmp_path, radius, vertex_count):
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    vertices = 0.5 + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    write_single_image(tmp_path, " ".join(map(str, [0, *vertices.ravel()])))

    [[(name, *box)]] = read_named_boxes(tmp_path)

    assert name == "door"
    assert box[2] == pytest.approx(64 * (0.5 + radius))


def test_yolo_reader_names_dota_rows(tmp_path):
    write_single_image(tmp_path, "1 1 9 1 9 9 1 9 door 0")

    with pytest.raises(InputError, match=r"'1 1 9 1 9 9 1 9 door 0'.*DOTA"):
        read_annotations(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("metrics.json", '{"loss": 1}\n{"loss": 2}\n'),
        ("layout.xml", "<a><b></a>"),
        ("ci.yml", "a: 1\n---\nb: 2"),
        ("runs/detect/predict2/labels/0.txt", "1 0.5 0.5 0.1 0.1"),
    ],
)
def test_yolo_reader_skips_files_of_other_tools(tmp_path, file_name, text):
    write_single_image(tmp_path, DOOR_ROW)
    path = write_file(tmp_path / file_name, text)

    assert read_named_boxes(tmp_path) == [[("door", *DOOR_BOX)]]
    assert path in read_annotations(tmp_path).skipped_files


@pytest.mark.parametrize("text", ["", '{"info": {"year": 20', '{"images": [],}', "version https://git-lfs"])
def test_yolo_reader_stops_at_json_that_may_be_damaged_annotations(tmp_path, text):
    write_single_image(tmp_path, DOOR_ROW)
    write_file(tmp_path / "batch2.json", text)

    with pytest.raises(InputError, match=r"batch2\.json"):
        read_annotations(tmp_path)


def test_yolo_reader_names_the_label_file_whose_image_is_missing(tmp_path):
    write_single_image(tmp_path, DOOR_ROW)
    write_file(tmp_path / "labels/1.txt", DOOR_ROW)

    with pytest.raises(InputError, match=r"is missing; .*1\.txt names it"):
        read_annotations(tmp_path)
