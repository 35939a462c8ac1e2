import base64
import json

import pytest

from datamodules import PartData
from datamodules.readers import read_annotations
from partwise import InputError
from tests.datamodules.box_datasets import get_named_boxes, read_named_boxes, read_split_images, write_file
from tests.helpers import make_noise_image, save_image


def create_shape(label, shape_type, points, group_id=None):
    return {"label": label, "shape_type": shape_type, "points": points, "group_id": group_id}


DOOR = create_shape("door", "rectangle", [[24, 16], [4, 6]])


def write_labelme(path, shapes, **fields):
    document = {"shapes": shapes, "imagePath": f"{path.stem}.png", "imageWidth": 64, "imageHeight": 48}
    write_file(path, json.dumps(document | fields))


def write_dataset(root, shapes):
    save_image(root / "a.png")
    write_labelme(root / "a.json", shapes)


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_box"),
    [
        ("rectangle", [[24, 16], [4, 6]], (4, 6, 24, 16)),
        (None, [[4, 6], [24, 8], [9, 16]], (4, 6, 24, 16)),
        ("oriented_rectangle", [[12, 10], [14, 12], [12, 14], [10, 12]], (10, 10, 14, 14)),
        ("circle", [[20, 20], [23, 24]], (15, 15, 25, 25)),
        ("line", [[4, 6], [24, 6]], (4, 5.5, 24, 6.5)),
        ("linestrip", [[4, 6], [24, 8], [9, 16]], (4, 6, 24, 16)),
        ("mask", [[4, 6], [23, 15]], (4, 6, 24, 16)),
        ("point", [[4, 6]], (4, 6, 4, 6)),
    ],
)
def test_labelme_reader_encloses_each_shape_type(tmp_path, shape_type, points, expected_box):
    write_dataset(tmp_path, [create_shape("door", shape_type, points)])

    assert read_named_boxes(tmp_path) == [[("door", *expected_box)]]


def test_labelme_reader_joins_the_polygons_of_one_instance(tmp_path):
    polygons = [[[4, 6], [9, 6], [9, 9]], [[20, 10], [24, 10], [24, 16]]]
    write_dataset(tmp_path, [create_shape("door", "polygon", points, group_id=0) for points in polygons])

    assert read_named_boxes(tmp_path) == [[("door", 4, 6, 24, 16)]]


def test_labelme_reader_makes_an_object_of_each_group_with_several_labels(tmp_path):
    labels = ("door", "wheel", "wheel")
    write_dataset(tmp_path, [DOOR | {"label": label, "group_id": group} for label in labels for group in (1, 2)])

    assert read_named_boxes(tmp_path) == [[(label, 4, 6, 24, 16) for label in labels]] * 2


@pytest.mark.parametrize("object_class", [None, "car"])
def test_labelme_group_has_priority_over_overlap(tmp_path, object_class):
    cars = [create_shape("car", "rectangle", [[30 * index, 0], [30 * index + 30, 48]], index) for index in (0, 1)]
    lamps = [create_shape("lamp", "point", [[x, 5]], index) for index, x in enumerate((40, 10))]
    write_dataset(tmp_path, cars + lamps)

    records = read_annotations(tmp_path, object_class=object_class).splits["all"]

    assert [(record.object_box[0], record.parts[0].box[0]) for record in records] == [(0, 40), (30, 10)]


def test_only_points_become_squares_beside_boxes(tmp_path):
    write_dataset(tmp_path, [DOOR, create_shape("lamp", "point", [[30, 28.4]])])

    [sample] = PartData(tmp_path, levels=[0], test_fraction=1).test_samples

    assert get_named_boxes(sample.parts) == [("door", 4, 6, 24, 16), ("lamp", 25, 23.4, 35, 33.4)]


@pytest.mark.parametrize(
    ("image_name", "image_path"),
    [("photos/x.png", "..\\photos\\x.png"), ("json/a.png", "renamed.png"), ("photos/x.png", "D:\\cars\\x.png")],
)
def test_labelme_reader_finds_moved_and_renamed_images(tmp_path, image_name, image_path):
    save_image(tmp_path / image_name)
    write_labelme(tmp_path / "json" / "a.json", [DOOR], imagePath=image_path)

    assert read_split_images(tmp_path) == {"all": [image_name]}


def test_labelme_reader_decodes_the_embedded_image_if_the_file_is_absent(tmp_path):
    image_data = base64.b64encode(save_image(tmp_path / "a.png").read_bytes()).decode()
    write_labelme(tmp_path / "data" / "a.json", [DOOR], imageData=image_data)

    [sample] = PartData(tmp_path / "data", levels=[0], test_fraction=1).test_samples

    assert sample.load_image().tobytes() == make_noise_image(0).tobytes()


@pytest.mark.parametrize(("fields", "message"), [({"label": None}, "no label"), ({"points": [[None, 1]]}, "finite")])
def test_labelme_reader_names_the_file_and_cause_of_a_bad_shape(tmp_path, fields, message):
    write_dataset(tmp_path, [DOOR | fields])

    with pytest.raises(InputError, match=f"a.json.*{message}"):
        read_annotations(tmp_path)


def test_labelme_reader_rejects_a_missing_image(tmp_path):
    write_labelme(tmp_path / "a.json", [DOOR])

    with pytest.raises(InputError, match="image is missing"):
        read_annotations(tmp_path)
