"""Small inputs that several detection test files use."""

import numpy as np
from PIL import Image

from partwise.detection.targets import PartAnnotations, build_part_targets
from tests.helpers import draw_shape

MAP_SHAPE = (10, 12)


def make_targets(boxes, labels, difficult=False):
    """Return the targets of two parts on a map of `MAP_SHAPE`, for `boxes` in cells."""
    annotations = PartAnnotations(
        np.array(boxes, float).reshape(-1, 4), np.array(labels, np.int64), np.full(len(labels), difficult)
    )
    return build_part_targets(annotations, num_parts=2, shape=MAP_SHAPE, sigma=1.0)


def make_shape_image(size, *object_boxes):
    """Return an image like those of `shape_dataset`, with one object in each of `object_boxes`."""
    image = Image.new("RGB", size, (20, 50, 30))
    for box in object_boxes:
        draw_shape(image, box)
    return image
