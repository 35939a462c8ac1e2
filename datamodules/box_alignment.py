"""A comparison of two candidate positions of an image's boxes, by how well they match its content."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partwise.io.images import read_image
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

GRID_SIZE = 128  # Images are compared at this width and height.
MAX_BOX_COUNT = 100
EDGE_WEIGHT = 3  # The weight of the gradient magnitude relative to the color
SURROUND_SCALE = 1.5
MAX_P_VALUE = 0.005


def _compute_contrast(pixels: NDArray[np.float32], box: Boxes) -> float:
    """Return how much the mean of (H, W, C) `pixels` in `box` differs from that of the enlarged box."""
    surround = box_ops.from_centers(box_ops.box_center(box), SURROUND_SCALE * box_ops.box_size(box) + 2)
    means = []
    for region in (box, surround):
        left, top, right, bottom = box_ops.to_pixel_bounds(region.clip(0, GRID_SIZE))
        if right <= left or bottom <= top:
            return 0.0
        means.append(pixels[top:bottom, left:right].mean(axis=(0, 1)))
    return float(np.linalg.norm(means[0] - means[1]))


def compute_contrast_gain(path: Path, boxes: Boxes, alternative_boxes: Boxes) -> float:
    """Return by how much the (N, 4) `alternative_boxes` stand out more from their surroundings, from -1 to 1."""
    image = read_image(path)
    colors = np.asarray(image.resize((GRID_SIZE, GRID_SIZE), reducing_gap=2), np.float32)
    edges = np.hypot(*np.gradient(colors, axis=(0, 1)))
    pixels = np.dstack([colors, EDGE_WEIGHT * edges])
    scale = GRID_SIZE / np.tile(image.size, 2)
    contrast, alternative_contrast = (
        sum(_compute_contrast(pixels, box) for box in candidate[:MAX_BOX_COUNT] * scale)
        for candidate in (boxes, alternative_boxes)
    )
    return (alternative_contrast - contrast) / (alternative_contrast + contrast or 1)


def is_significant_gain(gains: Sequence[float]) -> bool:
    """Return whether the mean of the images' `gains` is positive, by a one-sided t-test."""
    from scipy import special  # It is slow to import, and most datasets do not need it.

    if len(gains) < 3:
        return False
    standard_error = np.std(gains, ddof=1) / math.sqrt(len(gains))
    return bool(np.mean(gains) > special.stdtrit(len(gains) - 1, 1 - MAX_P_VALUE) * standard_error)
