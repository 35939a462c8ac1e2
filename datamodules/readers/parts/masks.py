"""Loaders of object masks, from polygons and from COCO's run-length encodings."""

import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from datamodules.readers.records import MaskLoader
from partwise.errors import wrap_read_errors
from partwise.io.coco import select_polygons
from partwise.io.images import Size


def _decode_mask(segmentation: Any, source: Path, image_size: Size) -> NDArray[np.bool_]:
    """Return the (H, W) mask of a list of polygons, or of a compressed or uncompressed run-length encoding."""
    width, height = image_size
    with (
        wrap_read_errors(source, "COCO file's mask"),
        warnings.catch_warnings(action="ignore", category=DeprecationWarning),
    ):
        if isinstance(segmentation, list):
            encoded_mask = coco_mask.merge(coco_mask.frPyObjects(segmentation, height, width))
        elif isinstance(segmentation["counts"], list):
            encoded_mask = coco_mask.frPyObjects(segmentation, *segmentation["size"])
        else:
            encoded_mask = segmentation
        if tuple(encoded_mask["size"]) != (height, width):
            raise ValueError(f"its size is {encoded_mask['size']} and its image's is {[height, width]}")
        return np.asarray(coco_mask.decode(encoded_mask), bool)


def create_mask_loader(segmentation: Any, source: Path) -> MaskLoader | None:
    """Return a loader for a COCO `segmentation`, or None if it is missing or has only degenerate polygons."""
    if isinstance(segmentation, list):
        segmentation = select_polygons(segmentation)
    return partial(_decode_mask, segmentation, source) if segmentation else None
