"""Boxes that annotation files give in another form: as points, rotated, or with corners in place of a size."""

import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from partwise.errors import InputError
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

IMAGE_BOUNDS_TOLERANCE = 1.05  # Boxes that end within this multiple of the image size are considered to fit it.
NUMBER_PATTERN = re.compile(r"-?\d+(\.\d*)?(e-\d+)?")
AREA_TOLERANCE = 0.02
MIN_POLYGON_IOU = 0.8
MIN_AGREEMENT = 0.9  # The fraction of a file's boxes that must support reading them as corners.
# With `xywh`, few boxes extend beyond their image.
SUSPICIOUS_OVERFLOW_FRACTION = 0.02
CONCLUSIVE_OVERFLOW_FRACTION = 0.5
MIN_CONCLUSIVE_OVERFLOW_COUNT = 5


def enclose_points(points: ArrayLike) -> Boxes:
    """Return the (4,) bounding box of (N, 2) or (2N,) coordinates."""
    coordinates = np.asarray(points, np.float64).reshape(-1, 2)
    return np.concatenate([coordinates.min(axis=0), coordinates.max(axis=0)])


def parse_angle(value: object) -> float:
    """Return the number in a `rotation` attribute, or 0 if it has none: users can define attributes of that name."""
    return float(str(value)) if NUMBER_PATTERN.fullmatch(str(value).strip()) else 0.0


def enclose_rotated_box(box: Boxes, angle_degrees: float) -> Boxes:
    """Return the (4,) bounding box of `box` after a rotation about its center."""
    cos = abs(math.cos(math.radians(angle_degrees)))
    sin = abs(math.sin(math.radians(angle_degrees)))
    size = box_ops.box_size(box) @ np.array([[cos, sin], [sin, cos]])
    return box_ops.from_centers(box_ops.box_center(box), size).round(6)  # The cosine of 90 degrees is not exactly 0.


def fits_image(boxes: Boxes, image_size: ArrayLike) -> NDArray[np.bool_]:
    """Return whether each of the (N, 4) `boxes` ends inside its image, whose size is (2,) or (N, 2)."""
    return np.asarray((boxes[:, 2:] <= IMAGE_BOUNDS_TOLERANCE * np.asarray(image_size)).all(axis=1))


def _agrees(votes: NDArray[np.bool_]) -> bool:
    return len(votes) > 0 and bool(votes.mean() >= MIN_AGREEMENT)


def may_be_corners(values: Boxes) -> bool:
    """Return whether (N, 4) `values` that should be `xywh` are also valid as `xyxy`, which is rare for real `xywh`."""
    return _agrees((values[:, 2:] >= values[:, :2]).all(axis=1))


def _find_overflowing_boxes(values: Boxes, image_sizes: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the boxes that fit their image only as corners."""
    return fits_image(values, image_sizes) & ~fits_image(box_ops.from_xywh(values), image_sizes)


def check_overflow(values: Boxes, image_sizes: NDArray[np.float64], path: Path) -> None:
    """Reject (N, 4) `xywh` values if their (N, 2) `image_sizes` suggest that they are corners."""
    is_overflowing = _find_overflowing_boxes(values, image_sizes)
    if may_be_corners(values) and is_overflowing.mean() >= SUSPICIOUS_OVERFLOW_FRACTION:
        raise InputError(
            f"{path}: {is_overflowing.sum()} of {len(values)} boxes exceed their images, but would fit if bbox held "
            "the corners x1, y1, x2, y2. COCO's bbox is x, y, width, height: convert the corners, or clip the boxes."
        )


def are_corners(
    values: Boxes,
    areas: NDArray[np.float64],
    image_sizes: NDArray[np.float64],
    compute_polygon_boxes: Callable[[], Boxes],
    path: Path,
) -> bool:
    """Return whether the `bbox` values of a COCO file are `xyxy`, or raise `InputError` if that is uncertain.

    Args:
        values: (N, 4) `bbox` of each annotation.
        areas: (N,) its `area`. In this and the next two arguments, NaN stands for a missing value.
        image_sizes: (N, 2) width and height of its image.
        compute_polygon_boxes: Returns the (N, 4) bounding box of its polygons.
        path: The file, for error messages.
    """
    if not may_be_corners(values):
        return False
    xywh_boxes = box_ops.from_xywh(values)

    polygon_boxes = compute_polygon_boxes()
    corner_ious = box_ops.box_iou(values, polygon_boxes)
    xywh_ious = box_ops.box_iou(xywh_boxes, polygon_boxes)
    is_informative = (np.maximum(corner_ious, xywh_ious) >= MIN_POLYGON_IOU) & (corner_ious != xywh_ious)
    if _agrees((corner_ious > xywh_ious)[is_informative]):
        return True

    matches_corner_area = np.isclose(areas, box_ops.box_area(values), rtol=AREA_TOLERANCE)
    matches_xywh_area = np.isclose(areas, box_ops.box_area(xywh_boxes), rtol=AREA_TOLERANCE)
    has_distinct_area = (areas > 0) & ~(matches_corner_area & matches_xywh_area)
    # A converter that mistakes corners for a size also derives wrong areas and polygons, so these do not prove `xywh`.
    supports_xywh = is_informative.any() or _agrees(matches_xywh_area[has_distinct_area])
    if not supports_xywh and _agrees(matches_corner_area[has_distinct_area]):
        return True

    is_overflowing = _find_overflowing_boxes(values, image_sizes)
    min_overflow_count = max(MIN_CONCLUSIVE_OVERFLOW_COUNT, CONCLUSIVE_OVERFLOW_FRACTION * len(values))
    if not supports_xywh and is_overflowing.sum() >= min_overflow_count:
        return True
    check_overflow(values, image_sizes, path)
    return False
