"""Boxes that are rotated, given as corners, or drawn before the EXIF orientation was applied; and keypoints."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from datamodules import PartData
from datamodules.readers import read_annotations
from partwise import InputError
from partwise.scenes import compute_data_fingerprint
from tests.datamodules.box_datasets import get_named_boxes, read_named_boxes, write_file
from tests.helpers import load_json, make_detection_sample, save_image, write_coco, write_voc_annotation

CORNERS = [30, 20, 60, 40]
STORED_SIZE = {"width": 64, "height": 48}


def load_samples(root, **arguments):
    return PartData(root, levels=[0], test_fraction=1, **arguments).test_samples


def write_rows(root, rows, **image_fields):
    save_image(root / "a.png")
    return write_coco(root / "annotations.json", {"a.png": rows}, **image_fields)


@pytest.mark.parametrize(
    ("angle", "expected_box"),
    [(0.0, (10, 20, 30, 30)), (90, (15, 15, 25, 35)), (315.0, (9.39, 14.39, 30.61, 35.61)), ("left", (10, 20, 30, 30))],
)
def test_readers_enclose_cvat_rotated_rectangles(tmp_path, angle, expected_box):
    write_rows(tmp_path / "coco", [("door", [10, 20, 20, 10], {"attributes": {"rotation": angle}, "segmentation": []})])
    xml_path = save_image(tmp_path / "voc" / "a.png").with_suffix(".xml")
    write_voc_annotation(xml_path, [("door", (10, 20, 30, 30))])
    attributes = f"<attributes><attribute><name>rotation</name><value>{angle}</value></attribute></attributes>"
    write_file(xml_path, xml_path.read_text().replace("</object>", f"{attributes}</object>"))

    assert read_named_boxes(tmp_path / "coco") == [[("door", *expected_box)]]
    assert read_named_boxes(tmp_path / "voc") == [[("door", *expected_box)]]


@pytest.mark.parametrize(
    ("fields", "box_count"),
    [({"area": 600}, 1), ({"segmentation": [[30, 20, 60, 25, 50, 40]], "area": 250}, 1), ({}, 5)],
    ids=["area", "polygon", "bounds"],
)
def test_coco_reader_recognizes_corners(tmp_path, fields, box_count):
    write_rows(tmp_path, [("door", CORNERS, fields)] * box_count, **STORED_SIZE)

    assert read_named_boxes(tmp_path) == [[("door", *CORNERS)] * box_count]


@pytest.mark.parametrize(
    ("fields", "box_count", "image_fields"), [({}, 1, STORED_SIZE), ({"area": 2400}, 5, STORED_SIZE), ({}, 5, {})]
)
def test_coco_boxes_that_may_be_corners_are_rejected(tmp_path, fields, box_count, image_fields):
    write_rows(tmp_path, [("door", CORNERS, fields)] * box_count, **image_fields)

    with pytest.raises(InputError, match=r"annotations.json: .* exceed their images.*x, y, width, height"):
        load_samples(tmp_path)


def test_coco_reader_derives_a_missing_bbox_from_polygons(tmp_path):
    write_rows(tmp_path, [("door", [], {"segmentation": [[30, 20, 60, 25, 50, 40]]})])

    assert read_named_boxes(tmp_path) == [[("door", *CORNERS)]]


def save_rotated_image(path, orientation, stored_box):
    """Save 64 x 48 pixels with a white box, and return the position in which Pillow displays that box."""
    image = Image.new("RGB", (64, 48))
    image.paste("white", stored_box)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)
    with Image.open(path) as saved_image:
        return ImageOps.exif_transpose(saved_image).getbbox()


def to_xywh(box):
    left, top, right, bottom = box
    return [left, top, right - left, bottom - top]


def write_annotation(layout, image_path, box, size):
    width, height = size
    if layout == "coco":
        write_coco(
            image_path.with_suffix(".json"), {image_path.name: [("door", to_xywh(box))]}, width=width, height=height
        )
    elif layout == "labelme":
        shape = {"label": "door", "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        document = {"shapes": [shape], "imagePath": image_path.name, "imageWidth": width, "imageHeight": height}
        write_file(image_path.with_suffix(".json"), json.dumps(document))
    else:
        xml_path = image_path.with_suffix(".xml")
        write_voc_annotation(xml_path, [("door", box)])
        size_element = f"<size><width>{width}</width><height>{height}</height></size>"
        write_file(xml_path, xml_path.read_text().replace("<object>", f"{size_element}<object>"))


@pytest.mark.parametrize("layout", ["coco", "voc", "labelme"])
@pytest.mark.parametrize("is_stored_frame", [True, False])
def test_boxes_land_on_their_pixels_in_every_orientation(tmp_path, layout, is_stored_frame):
    stored_box = (20, 4, 30, 18)
    expected_boxes = []
    for orientation in range(1, 9):
        path = tmp_path / f"{orientation}.png"
        upright_box = save_rotated_image(path, orientation, stored_box)
        size = (64, 48) if is_stored_frame or orientation < 5 else (48, 64)
        write_annotation(layout, path, stored_box if is_stored_frame else upright_box, size)
        expected_boxes.append(upright_box)

    assert [sample.parts[0].box for sample in load_samples(tmp_path)] == expected_boxes


def test_object_boxes_and_masks_follow_the_orientation(tmp_path):
    upright_box = save_rotated_image(tmp_path / "a.png", 6, (20, 4, 30, 18))
    car = ("car", [20, 4, 10, 14], {"segmentation": [[20, 4, 30, 4, 30, 18, 20, 18]]})
    write_coco(tmp_path / "a.json", {"a.png": [car, ("door", [22, 6, 4, 4])]}, **STORED_SIZE)

    [sample] = load_samples(tmp_path, object_class="car")

    assert tuple(sample.objects[0].box) == upright_box
    np.testing.assert_array_equal(sample.objects[0].load_mask(), np.asarray(sample.load_image())[..., 0] > 0)


@pytest.mark.parametrize(
    "stored_boxes",
    [[(52, 4, 62, 18), (20, 4, 30, 18)], [(20 + shift, 4, 30 + shift, 18) for shift in range(4)]],
    ids=["bounds", "content"],
)
def test_upright_boxes_overrule_a_size_from_the_file_header(tmp_path, stored_boxes):
    upright_boxes = [save_rotated_image(tmp_path / f"{index}.png", 6, box) for index, box in enumerate(stored_boxes)]
    for index, box in enumerate(upright_boxes):
        write_annotation("voc", tmp_path / f"{index}.png", box, (64, 48))

    assert [sample.parts[0].box for sample in load_samples(tmp_path)] == upright_boxes


def test_boxes_that_match_the_stored_pixels_follow_a_half_turn(tmp_path):
    stored_boxes = [(20 + shift, 4, 30 + shift, 18) for shift in range(4)]
    upright_boxes = [save_rotated_image(tmp_path / f"{index}.png", 3, box) for index, box in enumerate(stored_boxes)]
    for index, box in enumerate(stored_boxes):
        write_annotation("voc", tmp_path / f"{index}.png", box, (64, 48))

    assert [sample.parts[0].box for sample in load_samples(tmp_path)] == upright_boxes


def test_contradictory_evidence_about_the_orientation_is_rejected(tmp_path):
    for index, box in enumerate([(52, 4, 62, 18), (4, 52, 18, 62), (20, 4, 30, 18)]):
        save_rotated_image(tmp_path / f"{index}.png", 6, (0, 0, 1, 1))
        write_annotation("voc", tmp_path / f"{index}.png", box, (64, 48))

    with pytest.raises(InputError, match=r"2.png: cannot tell .* EXIF"):
        load_samples(tmp_path)


def write_keypoints(root, keypoint_lists):
    path = write_rows(root, [("car", [2, 2, 60, 44.8], {"keypoints": keypoints}) for keypoints in keypoint_lists])
    document = load_json(path)
    document["categories"][0]["keypoints"] = ["lamp", "mirror", "hub"]
    write_file(path, json.dumps(document))


def test_coco_keypoints_are_squares_with_their_visibility(tmp_path):
    write_keypoints(tmp_path, [[20, 20, 2, 0, 0, 0, 40, 30, 1], [0] * 9])

    [sample] = load_samples(tmp_path)

    [car] = sample.objects
    assert car.class_name == "car"
    assert get_named_boxes(car.parts) == [("lamp", 10, 10, 30, 30), ("hub", 30, 20, 50, 40)]
    assert [part.hidden for part in car.parts] == [False, True]


def test_coco_reader_rejects_a_wrong_keypoint_count(tmp_path):
    write_keypoints(tmp_path, [[20, 20, 2]])

    with pytest.raises(InputError, match="annotation 1 must be 9 finite numbers"):
        read_annotations(tmp_path)


def test_coco_reader_reads_real_person_keypoints(real_data, tmp_path):
    (tmp_path / "test.json").symlink_to(real_data / "person-keypoints" / "test.json")
    for image in load_json(tmp_path / "test.json")["images"]:
        (tmp_path / image["file_name"]).touch()

    records = read_annotations(tmp_path).splits["test"]

    assert len(records) == 5431
    assert Counter(part.hidden for record in records for part in record.parts) == {False: 49_973, True: 7_675}


def test_fingerprint_depends_on_hidden_parts():
    sample = make_detection_sample()
    [annotated_object] = sample.objects
    hidden_object = replace(annotated_object, parts=(annotated_object.parts[0]._replace(hidden=True),))

    assert compute_data_fingerprint([replace(sample, objects=(hidden_object,))]) != compute_data_fingerprint([sample])
