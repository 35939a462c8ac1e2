"""Geometry of `xyxy` boxes with continuous coordinates, in NumPy.

Boxes have the shape (..., 4), and leading dimensions broadcast. For pairwise results, pass (N, 1, 4) and (M, 4).
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Boxes = NDArray[np.float64]  # (..., 4)

MIN_UNION_AREA = 1e-12  # Gives two empty boxes an IoU of 0.


def as_boxes(values: ArrayLike) -> Boxes:
    """Convert `values`, which may be empty, to an (N, 4) float64 array."""
    return np.asarray(values, np.float64).reshape(-1, 4)


def from_xywh(boxes: Boxes) -> Boxes:
    """Convert COCO's (x, y, width, height) to `xyxy`."""
    top_left = boxes[..., :2]
    return np.concatenate([top_left, top_left + boxes[..., 2:]], axis=-1)


def to_xywh(boxes: Boxes) -> Boxes:
    """Convert `xyxy` to COCO's (x, y, width, height)."""
    return np.concatenate([boxes[..., :2], box_size(boxes)], axis=-1)


def from_inclusive(boxes: Boxes) -> Boxes:
    """Convert 1-based pixel indices that include the last pixel, as in VOC and MATLAB, to `xyxy`."""
    return boxes - np.array([1, 1, 0, 0])


def from_centers(center: NDArray[np.float64], size: NDArray[np.float64] | float) -> Boxes:
    """Return the boxes with (..., 2) `center` and `size`, which is (..., 2) or the side of a square."""
    return np.concatenate([center - size / 2, center + size / 2], axis=-1)


def from_mask(mask: NDArray[np.bool_]) -> Boxes:
    """Return the (4,) bounding box of a non-empty (H, W) `mask`."""
    column_indices = np.flatnonzero(mask.any(axis=0))
    row_indices = np.flatnonzero(mask.any(axis=1))
    return np.array([column_indices[0], row_indices[0], column_indices[-1] + 1, row_indices[-1] + 1], np.float64)


def sort_corners(boxes: Boxes) -> Boxes:
    """Swap coordinates where needed, so that x1 <= x2 and y1 <= y2."""
    top_left = np.minimum(boxes[..., :2], boxes[..., 2:])
    bottom_right = np.maximum(boxes[..., :2], boxes[..., 2:])
    return np.concatenate([top_left, bottom_right], axis=-1)


def box_size(boxes: Boxes) -> NDArray[np.float64]:
    """Return (..., 2) widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def box_center(boxes: Boxes) -> NDArray[np.float64]:
    """Return (..., 2) x and y coordinates."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def box_area(boxes: Boxes) -> NDArray[np.float64]:
    size = box_size(boxes)
    return size[..., 0] * size[..., 1]


def get_enclosing_box(boxes: Boxes) -> Boxes:
    """Return the smallest (4,) box that contains all (N, 4) `boxes`."""
    return np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])


def clip_boxes(boxes: Boxes, size: tuple[int, int]) -> Boxes:
    """Clip `boxes` to an image whose `size` is (width, height)."""
    width, height = size
    return boxes.clip(0, np.array([width, height, width, height]))


def flip_boxes(boxes: Boxes, width: float) -> Boxes:
    """Flip `boxes` horizontally in an image of `width` pixels."""
    swapped_boxes = boxes[..., [2, 1, 0, 3]]
    return swapped_boxes * np.array([-1, 1, -1, 1]) + np.array([width, 0, width, 0])


def to_pixel_bounds(box: Boxes) -> tuple[int, int, int, int]:
    """Round a (4,) `box` outward to integers."""
    return int(np.floor(box[0])), int(np.floor(box[1])), int(np.ceil(box[2])), int(np.ceil(box[3]))


def box_intersection(boxes1: Boxes, boxes2: Boxes) -> NDArray[np.float64]:
    """Return the elementwise area of intersection."""
    top_left = np.maximum(boxes1[..., :2], boxes2[..., :2])
    bottom_right = np.minimum(boxes1[..., 2:], boxes2[..., 2:])
    size = (bottom_right - top_left).clip(min=0)
    return size[..., 0] * size[..., 1]


def box_iou(boxes1: Boxes, boxes2: Boxes) -> NDArray[np.float64]:
    """Return the elementwise intersection over union."""
    intersection = box_intersection(boxes1, boxes2)
    union = box_area(boxes1) + box_area(boxes2) - intersection
    return intersection / np.maximum(union, MIN_UNION_AREA)
