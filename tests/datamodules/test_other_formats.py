import numpy as np
import pytest
from scipy.io import loadmat

from datamodules import PartData
from datamodules.readers import read_annotations
from partwise import InputError
from partwise.scenes import Part
from tests.helpers import save_image


def format_element(tag, name, corners, children=""):
    """Return a VOC `<object>` or `<part>`, with `children` before its `<bndbox>`."""
    named_corners = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    bndbox = "".join(f"<{corner}>{value}</{corner}>" for corner, value in named_corners)
    return f"<{tag}><name>{name}</name>{children}<bndbox>{bndbox}</bndbox></{tag}>"


def write_xml(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    size = "<size><width>0</width><height>0</height></size>"
    path.write_text(f"<annotation><filename>renamed.jpg</filename>{size}{body}</annotation>", encoding="utf-8-sig")


def test_voc_reader_reads_nested_parts_and_follows_split_lists(tmp_path):
    head = format_element("part", "head", (11.5, 3, 20, 12))
    person = format_element("object", "person", (9, 1, 30, 48), head)
    dog = format_element("object", "dog", (1, 1, 9, 9))
    for seed, stem in enumerate("abc"):
        save_image(tmp_path / "JPEGImages" / f"{stem}.jpg", seed)
        write_xml(tmp_path / "Annotations" / f"{stem}.xml", dog + person)
    list_directory = tmp_path / "ImageSets" / "Main"
    list_directory.mkdir(parents=True)
    (list_directory / "trainval.txt").write_bytes(b"a\r\nc\r\n\r\n")
    (list_directory / "test.txt").write_text("b")

    data = PartData(tmp_path, levels=[0])

    [sample] = data.test_samples
    [annotated_object] = sample.objects
    assert sample.path.name == "b.jpg"
    assert len(data.train_samples + data.val_samples) == 2
    assert annotated_object.box.tolist() == [8, 0, 30, 48]
    assert annotated_object.parts == (Part("head", (10.5, 2, 20, 12)),)


def test_voc_reader_treats_flat_objects_as_parts(tmp_path):
    door = format_element("object", " door ", (1, 1, 10, 10))
    difficult_side = format_element("object", "côté", (31, 21, 40, 30), "<difficult>1</difficult>")
    for seed, split in enumerate(("train", "test")):
        save_image(tmp_path / split / "a.PNG", seed)
        write_xml(tmp_path / split / "a.xml", door + difficult_side)

    [sample] = PartData(tmp_path, levels=[0]).test_samples

    assert sample.parts == (Part("door", (0, 0, 10, 10)), Part("côté", (30, 20, 40, 30), difficult=True))
    assert sample.path == tmp_path / "test" / "a.PNG"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("<object>", "mismatched tag"),
        ("<object><name>door</name></object>", "has no <bndbox/xmin>"),
        (format_element("object", "door", ("nan", 1, 5, 5)), "NaN"),
        (format_element("object", "door", ("1,5", 1, 5, 5)), "1,5"),
    ],
)
def test_voc_reader_names_corrupt_file_and_cause(tmp_path, body, message):
    save_image(tmp_path / "a.png")
    write_xml(tmp_path / "a.xml", body)

    with pytest.raises(InputError, match=f"a.xml.*{message}"):
        read_annotations(tmp_path)


def test_voc_reader_reads_real_files_with_their_splits(real_data):
    splits = read_annotations(real_data / "voc2007-small").splits

    assert len(splits["train"]) + len(splits["val"]) == 280
    assert len(splits["test"]) == 160
    record_by_name = {record.image.name: record for records in splits.values() for record in records}
    assert record_by_name["000032.jpg"].parts[0] == Part("aeroplane", (103, 77, 375, 183))


def test_pascal_part_reader_derives_boxes_from_masks(real_data):
    root = real_data / "formats" / "pascal-part"
    with pytest.raises(InputError, match=r"several classes.*person"):
        read_annotations(root)

    record = read_annotations(root, object_class="person").splits["all"][0]

    mat_objects = loadmat(record.source, squeeze_me=True, struct_as_record=False)["anno"].objects
    mat_person = next(entry for entry in np.atleast_1d(mat_objects) if getattr(entry, "class") == "person")
    rows, columns = np.nonzero(mat_person.parts[0].mask)
    expected_box = (columns.min(), rows.min(), columns.max() + 1, rows.max() + 1)
    assert record.parts[0] == Part(mat_person.parts[0].part_name, expected_box)


def test_pascal_part_occlusion_is_measured_on_object_masks(real_data):
    data = PartData(real_data / "formats" / "pascal-part", object_class="person", levels=[3], test_fraction=1)

    for sample in data.test_samples:
        occlusion_mask = sample.occlusion.load_mask()
        for person in sample.objects:
            assert 0.6 <= occlusion_mask[person.load_mask()].mean() < 0.8


def test_cub_reader_turns_points_into_scaled_squares(real_data):
    data = PartData(real_data / "cub-small", levels=[0])

    assert len(data.train_samples + data.val_samples) == 150
    assert len(data.test_samples) == 145
    assert len(data.category_ids) == 15
    [bird] = data.test_samples[0].objects
    half_side = 50 * 282 / 224
    assert bird.box.tolist() == [107, 34, 497, 316]
    assert bird.parts[0].name == "back"
    assert bird.parts[0].box == pytest.approx((418 - half_side, 161 - half_side, 418 + half_side, 161 + half_side))
