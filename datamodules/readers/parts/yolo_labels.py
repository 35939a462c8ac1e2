"""The rows of a YOLO label file: a class index, then a box, a polygon or a pose in fractions of the image size."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from datamodules.readers.directory import read_lines
from datamodules.readers.parts.masks import create_mask_loader
from datamodules.readers.parts.shapes import Shape
from datamodules.readers.parts.yolo_config import YoloConfig
from partwise.errors import InputError
from partwise.io.images import Size
from partwise.scenes import Part
from partwise.scenes.keypoints import create_keypoint_names, create_keypoint_parts

Row = tuple[float, ...]

BOX_ROW_LENGTH = 5
SCORED_BOX_ROW_LENGTH = 6  # A confidence or a track id follows the box.
QUADRILATERAL_ROW_LENGTH = 9
MAX_KEYPOINT_OFFSET = 0.65  # From the center of the box, as a fraction of its size
MAX_INSPECTED_ROW_COUNT = 1000
VISIBILITY_FLAGS = {0, 1, 2}
VISIBLE_FLAG = 2
MAX_COORDINATE = 2  # Boxes may extend beyond the image, but coordinates in pixels exceed this.


def read_rows(path: Path) -> list[Row]:
    """Return the numbers in each line. A repeated line counts once, as in Ultralytics. Decimal commas are read."""
    rows = []
    for line in read_lines(path):
        if not line.startswith("#"):
            try:
                rows.append(tuple(map(float, line.replace(",", ".").split())))
            except ValueError as error:
                raise InputError(
                    f"{path}: cannot read the row '{line}': a YOLO row has only numbers, separated by spaces. "
                    "If this is another format, such as DOTA's, export it as YOLOv8, COCO or VOC"
                ) from error
    return list(dict.fromkeys(rows))


def _are_poses_without_flags(rows: Sequence[Row]) -> bool:
    """Return whether equally long `rows` are a box and keypoints, rather than polygons with equally many vertices."""
    if len(rows[0]) % 2 == 0 or len(rows[0]) <= QUADRILATERAL_ROW_LENGTH:
        return False
    contains_points = []
    rules_out_polygon = []
    for row in rows:
        center, size, *pairs = np.reshape(row[1:], (-1, 2))
        points = np.array([point for point in pairs if _is_located(*point)])
        if len(points) > 0:
            contains_points.append((np.abs(points - center) <= MAX_KEYPOINT_OFFSET * size).all())
            # A small polygon fits the box of its first two vertices too, but has no long first edge and fills little.
            extent = np.ptp(points, axis=0)
            rules_out_polygon.append(math.dist(center, size) > 2 * math.hypot(*extent) or (extent > 0.6 * size).any())
    return bool(contains_points) and bool(np.mean(contains_points) >= 0.8 and np.mean(rules_out_polygon) > 0.5)


def infer_keypoint_shape(rows: Iterable[Row]) -> tuple[int, int] | None:
    """Return the `kpt_shape` if all rows with more than a box are poses with equally many keypoints."""
    long_rows = [row for row in rows if len(row) > SCORED_BOX_ROW_LENGTH]
    lengths = {len(row) for row in long_rows}
    if len(lengths) != 1:
        return None
    value_count = lengths.pop() - BOX_ROW_LENGTH
    if value_count % 3 == 0 and all(VISIBILITY_FLAGS.issuperset(row[BOX_ROW_LENGTH + 2 :: 3]) for row in long_rows):
        return value_count // 3, 3
    return (value_count // 2, 2) if _are_poses_without_flags(long_rows[:MAX_INSPECTED_ROW_COUNT]) else None


def _is_located(x: float, y: float) -> bool:
    """Without flags, an absent keypoint is negative or at the origin."""
    return min(x, y) >= 0 and max(x, y) > 0


def _get_class_name(class_index: float, config: YoloConfig) -> str:
    if not class_index.is_integer() or class_index < 0:
        raise ValueError("it must start with a class index")
    if not config.class_names:
        return str(int(class_index))
    if class_index not in config.class_names:
        raise ValueError(f"{config.path} names {len(config.class_names)} classes, numbered from 0")
    return config.class_names[int(class_index)]


def _scale_coordinates(fractions: Sequence[float], image_size: Size) -> list[float]:
    """Convert alternating x and y from fractions to pixels."""
    if not all(abs(fraction) <= MAX_COORDINATE for fraction in fractions):
        raise ValueError("its coordinates must be fractions of the image's width and height")
    return [fraction * image_size[index % 2] for index, fraction in enumerate(fractions)]


def _parse_keypoints(row: Row, config: YoloConfig, image_size: Size) -> tuple[Part, ...] | None:
    if config.keypoint_shape is None:
        return None
    values = row[BOX_ROW_LENGTH:]
    if not values:
        return ()
    keypoint_count, value_count = config.keypoint_shape
    if len(values) not in (keypoint_count * value_count, keypoint_count * value_count + 1):
        expected_length = BOX_ROW_LENGTH + keypoint_count * value_count
        raise ValueError(f"with the kpt_shape of {config.path}, it must have {expected_length} numbers")

    keypoints = []
    for start in range(0, keypoint_count * value_count, value_count):
        x, y, *flags = values[start : start + value_count]
        flag = flags[0] if flags else VISIBLE_FLAG * _is_located(x, y)
        keypoints.append([*_scale_coordinates((x, y), image_size), flag] if flag > 0 else [0, 0, 0])
    # A class with fewer keypoints than `kpt_shape` is padded.
    names = config.keypoint_names.get(int(row[0]), [])
    return create_keypoint_parts([*names, *create_keypoint_names(keypoint_count)[len(names) :]], keypoints)


def _parse_row(row: Row, config: YoloConfig, image_size: Size, path: Path) -> Shape:
    name = _get_class_name(row[0], config)
    is_box = len(row) in (BOX_ROW_LENGTH, SCORED_BOX_ROW_LENGTH)
    if is_box or (config.keypoint_shape is not None and len(row) > BOX_ROW_LENGTH):
        center_x, center_y, width, height = _scale_coordinates(row[1:BOX_ROW_LENGTH], image_size)
        box = (center_x - width / 2, center_y - height / 2, center_x + width / 2, center_y + height / 2)
        return Shape(Part(name, box), _parse_keypoints(row, config, image_size))
    if len(row) < BOX_ROW_LENGTH or len(row) % 2 == 0:
        raise ValueError("the class index must be followed by x, y, width and height, or by the points of a polygon")
    polygon = _scale_coordinates(row[1:], image_size)
    xs = polygon[::2]
    ys = polygon[1::2]
    return Shape(Part(name, (min(xs), min(ys), max(xs), max(ys))), load_mask=create_mask_loader([polygon], path))


def parse_rows(rows: Sequence[Row], config: YoloConfig, image_size: Size, path: Path) -> list[Shape]:
    """Return the shapes of the label file `path`, in pixels. An oriented box is a polygon with four points."""
    shapes = []
    for row in rows:
        try:
            shapes.append(_parse_row(row, config, image_size, path))
        except ValueError as error:
            text = " ".join(f"{value:g}" for value in row)
            raise InputError(f"{path}: cannot read the row '{text}': {error}") from error
    return shapes
