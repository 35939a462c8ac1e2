"""CUB-200-2011: a species, a box and fifteen part points for each image."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.records import Annotations, LabeledImageRecord, Labels, Record, select_object_class
from partwise.errors import wrap_read_errors
from partwise.io.coco import normalize_name
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part

TASK_SPECIFIC_NAMES = ("attributes", "parts", "classes.txt", "image_class_labels.txt")


class _ImageEntry(NamedTuple):
    id: str
    path: Path
    box: Boxes
    split: str


def _read_table(path: Path) -> dict[str, str]:
    """Read a file in which each line is an id and a value."""
    table = {}
    with wrap_read_errors(path, "list of ids and values"):
        for line in read_lines(path):
            row_id, value = line.split(maxsplit=1)
            table[row_id] = value
    return table


def _parse_finite_numbers(fields: list[str]) -> list[float]:
    numbers = [float(field) for field in fields]
    if not np.isfinite(numbers).all():
        raise ValueError(f"NaN or infinity in '{' '.join(fields)}'")
    return numbers


def _parse_box(xywh_text: str) -> Boxes:
    return box_ops.from_xywh(np.reshape(_parse_finite_numbers(xywh_text.split()), 4))


def _read_image_entries(directory: DatasetDirectory, table_directory: Path) -> list[_ImageEntry]:
    images_path = table_directory / "images.txt"
    file_name_by_id = _read_table(images_path)

    boxes_path = table_directory / "bounding_boxes.txt"
    box_by_id = _read_table(boxes_path)
    with wrap_read_errors(boxes_path, "list of boxes"):
        boxes = [_parse_box(box_by_id[image_id]) for image_id in file_name_by_id]

    splits_path = table_directory / "train_test_split.txt"
    train_flag_by_id = _read_table(splits_path)
    with wrap_read_errors(splits_path, "list of splits"):
        splits = ["train" if int(train_flag_by_id[image_id]) else "test" for image_id in file_name_by_id]

    directory.mark_used(images_path, boxes_path, splits_path)
    image_paths = directory.locate_images(list(file_name_by_id.values()), images_path, None)
    return [_ImageEntry(*fields) for fields in zip(file_name_by_id, image_paths, boxes, splits, strict=True)]


def _mark_unused_tables(directory: DatasetDirectory, table_directory: Path, task: str) -> None:
    for name in TASK_SPECIFIC_NAMES:
        directory.mark_skipped(table_directory / name, f"a CUB table that {task} does not use")


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read the part points. Those that are marked as not visible have no position, and are omitted."""
    points_path = directory.find_file("part_locs.txt")
    if points_path is None:
        return None
    names_path = points_path.with_name("parts.txt")
    part_name_by_id = _read_table(names_path)
    directory.mark_used(points_path, names_path)
    _mark_unused_tables(directory, points_path.parent.parent, "part detection")

    parts_by_image_id = defaultdict(list)
    with wrap_read_errors(points_path, "list of part points"):
        for line in read_lines(points_path):
            image_id, part_id, *fields = line.split()
            x, y, is_visible = _parse_finite_numbers(fields)
            if is_visible:
                parts_by_image_id[image_id].append(Part(part_name_by_id[part_id], (x, y, x, y)))

    splits = defaultdict(list)
    for entry in _read_image_entries(directory, points_path.parent.parent):
        splits[entry.split].append(Record(entry.path, points_path, tuple(parts_by_image_id[entry.id]), entry.box))
    with wrap_read_errors(names_path, "list of parts"):
        category_ids: dict[str, int | str] = {name: int(part_id) for part_id, name in part_name_by_id.items()}
    object_class = select_object_class(object_class, ["bird"], directory.root)
    return Annotations(dict(splits), category_ids, object_class, has_point_parts=True, layout="cub")


def read_labels(directory: DatasetDirectory) -> Labels | None:
    """Read the species of each image."""
    labels_path = directory.find_file("image_class_labels.txt")
    if labels_path is None:
        return None
    classes_path = labels_path.with_name("classes.txt")
    class_name_by_id = _read_table(classes_path)
    class_id_by_image_id = _read_table(labels_path)
    directory.mark_used(labels_path, classes_path)
    _mark_unused_tables(directory, labels_path.parent, "categorization")

    splits = defaultdict(list)
    for entry in _read_image_entries(directory, labels_path.parent):
        with wrap_read_errors(labels_path, "list of species"):
            class_id = class_id_by_image_id[entry.id]
        with wrap_read_errors(classes_path, "list of names"):
            class_name = normalize_name(class_name_by_id[class_id])
        bird = Part(class_name, tuple(entry.box.tolist()))
        splits[entry.split].append(LabeledImageRecord(entry.path, (class_name,), objects=(bird,)))
    return Labels(dict(splits))
