"""LabelMe's JSON, one file for each image, which AnyLabeling and X-AnyLabeling also write."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.masks import create_mask_loader
from datamodules.readers.parts.merging import merge_images
from datamodules.readers.parts.pairing import ImagePairing, group_by_parent
from datamodules.readers.parts.shapes import ImageAnnotation, Shape, create_annotations
from datamodules.readers.parts.split_lists import apply_split_lists
from datamodules.readers.records import Annotations, Record
from partwise.errors import wrap_read_errors
from partwise.io.box_formats import enclose_points
from partwise.io.coco import get_annotated_size, normalize_name
from partwise.io.files import read_json
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part, get_part_boxes

POINT_TYPES = ("point", "points")
LINE_TYPES = ("line", "linestrip")
REGION_TYPES = ("polygon", "mask")  # An instance can consist of several of these, with one `group_id`.
RESERVED_LABELS = ("__ignore__", "_background_")


class _Drawing(NamedTuple):
    """An entry of `shapes`. `polygons` are in COCO's form."""

    part: Part
    shape_type: str
    group_id: object
    polygons: list[list[float]]


class _LabelFile(NamedTuple):
    """A parsed file, without its `imageData`."""

    image_name: str
    has_image_data: bool
    annotated_size: Size | None
    drawings: list[_Drawing]


def _enclose_shape(shape_type: str, points: NDArray[np.float64]) -> Boxes:
    """Return the (4,) box of a shape with (N, 2) `points`, or (N, 4) empty boxes if each point is a part."""
    if shape_type in POINT_TYPES:
        return np.tile(points, 2)
    if shape_type == "circle":
        center, rim_point = points
        return box_ops.from_centers(center, 2 * math.dist(center, rim_point))
    box = enclose_points(points)
    if shape_type == "mask":  # Its points are its first and last pixels.
        return box + np.array([0, 0, 1, 1])
    if shape_type in LINE_TYPES:  # A horizontal or vertical line would have no area.
        return box_ops.from_centers(box_ops.box_center(box), box_ops.box_size(box).clip(min=1))
    return box


def _parse_drawings(shape: dict[str, Any]) -> list[_Drawing]:
    if shape["label"] in (None, ""):
        raise ValueError(f"the shape at {shape['points']} has no label")
    name = normalize_name(shape["label"])
    shape_type = shape.get("shape_type") or "polygon"
    points = np.array(shape["points"], np.float64).reshape(-1, 2)
    if len(points) == 0 or not np.isfinite(points).all():
        raise ValueError(f"the points of a '{name}' must be finite numbers, got {shape['points']}")
    boxes = _enclose_shape(shape_type, points).reshape(-1, 4).tolist()
    polygons = [points.ravel().tolist()] if shape_type == "polygon" else []
    is_difficult = bool(shape.get("difficult"))
    return [
        _Drawing(Part(name, tuple(box), is_difficult), shape_type, shape.get("group_id"), polygons) for box in boxes
    ]


def _read_label_file(path: Path, directory: DatasetDirectory) -> _LabelFile | None:
    document = directory.parse_file(path, read_json)
    if not isinstance(document, dict) or not {"shapes", "imagePath"} <= document.keys():
        return None
    with wrap_read_errors(path, "LabelMe file"):
        shapes = [shape for shape in document["shapes"] if shape["label"] not in RESERVED_LABELS]
        return _LabelFile(
            image_name=str(document["imagePath"]),
            has_image_data=bool(document.get("imageData")),
            annotated_size=get_annotated_size(
                {"width": document.get("imageWidth"), "height": document.get("imageHeight")}
            ),
            drawings=[drawing for shape in shapes for drawing in _parse_drawings(shape)],
        )


def _create_shape(drawings: Sequence[_Drawing], source: Path, parts: tuple[Part, ...] | None = None) -> Shape:
    """Return the shape that encloses `drawings`, which have one label."""
    part = drawings[0].part
    if len(drawings) > 1:
        box = box_ops.get_enclosing_box(get_part_boxes([drawing.part for drawing in drawings]))
        part = part._replace(box=tuple(box.tolist()))
    polygons = [polygon for drawing in drawings for polygon in drawing.polygons]
    return Shape(part, parts, create_mask_loader(polygons, source))


def _find_group_class(drawings: Sequence[_Drawing], object_class: str | None) -> str | None:
    """Return the label of the group's object: `object_class`, or that of the only box among points."""
    if object_class is not None:
        return object_class if any(drawing.part.name == object_class for drawing in drawings) else None
    box_names = [drawing.part.name for drawing in drawings if drawing.shape_type not in POINT_TYPES]
    return box_names[0] if len(box_names) == 1 and len(drawings) > 1 else None


def _create_image(record: Record, drawings: Sequence[_Drawing], object_class: str | None) -> ImageAnnotation:
    """Convert each `group_id` to one instance if it has one label, and to an object with parts if it has several."""
    groups = defaultdict(list)
    for index, drawing in enumerate(drawings):
        groups[index if drawing.group_id is None else str(drawing.group_id)].append(drawing)

    shapes = []
    unnamed_objects = []
    for group in groups.values():
        has_one_label = len({drawing.part.name for drawing in group}) == 1
        group_class = _find_group_class(group, object_class)
        if has_one_label and all(drawing.shape_type in REGION_TYPES for drawing in group):
            shapes.append(_create_shape(group, record.source))
        elif not has_one_label and group_class is not None:
            outlines = [drawing for drawing in group if drawing.part.name == group_class]
            parts = tuple(drawing.part for drawing in group if drawing.part.name != group_class)
            shapes.append(_create_shape(outlines, record.source, parts))
        elif not has_one_label and object_class is None:
            unnamed_objects.append(replace(record, parts=tuple(drawing.part for drawing in group)))
        else:
            shapes += [_create_shape([drawing], record.source) for drawing in group]
    return ImageAnnotation(record, shapes, unnamed_objects=unnamed_objects)


def _find_nearby_image(path: Path, label_file: _LabelFile, pairing: ImagePairing, images: set[Path]) -> Path | None:
    """Return the image if no search is needed. The stem has priority, since renaming leaves `imagePath` outdated."""
    named_path = Path(os.path.normpath(path.parent / label_file.image_name.replace("\\", "/")))
    adjacent_images = pairing.find_adjacent_images(path)
    if named_path in images and (named_path.stem == path.stem or not adjacent_images):
        return named_path
    if len(adjacent_images) == 1:
        return adjacent_images[0]
    if label_file.has_image_data and not pairing.has_image_stem(named_path):
        return path  # `open_image` decodes the embedded image.
    return None


def _locate_images(label_files: dict[Path, _LabelFile], directory: DatasetDirectory) -> dict[Path, Path]:
    pairing = ImagePairing(directory)
    images = set(directory.image_files)
    nearby_images = {path: _find_nearby_image(path, file, pairing, images) for path, file in label_files.items()}
    image_by_source = {path: image for path, image in nearby_images.items() if image is not None}
    for parent, paths in group_by_parent([path for path in label_files if path not in image_by_source]).items():
        names = [label_files[path].image_name for path in paths]
        image_paths = directory.locate_images(names, paths[0], directory.infer_split(parent))
        image_by_source.update(zip(paths, image_paths, strict=True))
    return image_by_source


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read every shape except those of `object_class` as a part: a point as a point, and any other by its box."""
    parsed_files = {path: _read_label_file(path, directory) for path in directory.find_files(".json")}
    label_files = {path: label_file for path, label_file in parsed_files.items() if label_file is not None}
    if not label_files:
        return None
    image_by_source = _locate_images(label_files, directory)
    images = []
    for path, label_file in label_files.items():
        record = Record(image_by_source[path], path, (), annotated_size=label_file.annotated_size)
        images.append(_create_image(record, label_file.drawings, object_class))
    images = apply_split_lists(directory, images, require_annotations=False)
    annotations = create_annotations(directory, merge_images(directory, images), object_class, "labelme")
    shape_types = {drawing.shape_type for label_file in label_files.values() for drawing in label_file.drawings}
    return replace(annotations, has_point_parts=not shape_types.isdisjoint(POINT_TYPES))
