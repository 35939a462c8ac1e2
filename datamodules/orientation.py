"""Annotations of images with an EXIF orientation, which tools make either on the stored or on the upright pixels.

The annotated size tells which, if the orientation swaps the width and height. Some converters take the size from the
file header although the boxes are upright, so boxes that fit only one of the two have priority. An image that gives no
evidence follows the others of its annotation file, or else those of the dataset. If no box decides, the images'
content can still overrule the annotated size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datamodules.box_alignment import compute_contrast_gain, is_significant_gain
from datamodules.readers.records import MaskLoader, Record, group_record_indices
from partwise.errors import InputError
from partwise.io.box_formats import fits_image
from partwise.io.images import AXIS_SWAPPING_EXIF_ORIENTATIONS, ImageGeometry, Size, read_image_geometry
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.threads import map_in_threads
from partwise.scenes import get_part_boxes

Frame = Literal["stored", "upright"]

# These flips follow the swap of the axes, if there is one.
HORIZONTALLY_FLIPPING_ORIENTATIONS = (2, 3, 6, 7)
VERTICALLY_FLIPPING_ORIENTATIONS = (3, 4, 7, 8)
MAX_COMPARED_IMAGE_COUNT = 40
REMEDY = "Remove the tag from the images that were annotated without it, or annotate the rotated images."


def _transpose_boxes(boxes: Boxes, geometry: ImageGeometry) -> Boxes:
    """Map (..., 4) boxes from the stored pixels to the upright image."""
    width, height = geometry.size
    if geometry.orientation in AXIS_SWAPPING_EXIF_ORIENTATIONS:
        boxes = boxes[..., [1, 0, 3, 2]]
    if geometry.orientation in HORIZONTALLY_FLIPPING_ORIENTATIONS:
        boxes = box_ops.flip_boxes(boxes, width)
    if geometry.orientation in VERTICALLY_FLIPPING_ORIENTATIONS:
        boxes = boxes[..., [0, 3, 2, 1]] * np.array([1, -1, 1, -1]) + np.array([0, height, 0, height])
    return boxes


def _load_transposed_mask(load_mask: MaskLoader, orientation: int, image_size: Size) -> NDArray[np.bool_]:
    mask = load_mask(ImageGeometry(image_size, orientation).stored_size)
    if orientation in AXIS_SWAPPING_EXIF_ORIENTATIONS:
        mask = mask.T
    if orientation in HORIZONTALLY_FLIPPING_ORIENTATIONS:
        mask = np.fliplr(mask)
    if orientation in VERTICALLY_FLIPPING_ORIENTATIONS:
        mask = np.flipud(mask)
    return np.ascontiguousarray(mask)


def _transpose_record(record: Record, geometry: ImageGeometry) -> Record:
    boxes = _transpose_boxes(get_part_boxes(record.parts), geometry).tolist()
    parts = tuple(part._replace(box=tuple(box)) for part, box in zip(record.parts, boxes, strict=True))
    object_box = None if record.object_box is None else _transpose_boxes(record.object_box, geometry)
    load_mask = record.load_mask and partial(_load_transposed_mask, record.load_mask, geometry.orientation)
    return replace(record, parts=parts, object_box=object_box, load_mask=load_mask)


def _infer_frame_from_boxes(records: Sequence[Record], geometry: ImageGeometry) -> Frame | None:
    """Return the frame that the boxes of one image fit, or None if they fit both or neither."""
    object_boxes = [record.object_box for record in records if record.object_box is not None]
    part_boxes = get_part_boxes([part for record in records for part in record.parts])
    boxes = np.vstack([part_boxes, *object_boxes])
    fits_stored_image = fits_image(boxes, geometry.stored_size).all()
    if fits_stored_image == fits_image(boxes, geometry.size).all():
        return None
    return "stored" if fits_stored_image else "upright"


def _swaps_sides(geometry: ImageGeometry) -> bool:
    return geometry.size != geometry.stored_size


class _RotatedImage(NamedTuple):
    """An annotated image whose orientation is not 1."""

    path: Path
    source: Path
    geometry: ImageGeometry
    annotated_size: Size | None
    records: list[Record]


def _compute_stored_frame_gain(image: _RotatedImage) -> float:
    boxes = get_part_boxes([part for record in image.records for part in record.parts])
    return compute_contrast_gain(image.path, boxes, _transpose_boxes(boxes, image.geometry))


def _infer_frame_from_content(images: Sequence[_RotatedImage], default: Frame) -> Frame:
    """Return the frame in which the boxes match the content of `images` significantly better, or else `default`."""
    stride = math.ceil(len(images) / MAX_COMPARED_IMAGE_COUNT)
    gains = map_in_threads(_compute_stored_frame_gain, images[::stride])
    if is_significant_gain(gains):
        return "stored"
    return "upright" if is_significant_gain([-gain for gain in gains]) else default


def _propagate_frames(
    known_frames: Mapping[Path, Frame], images: Sequence[_RotatedImage], targets: Sequence[_RotatedImage]
) -> dict[Path, Frame]:
    """Give each of `targets` the known frame of the `images` in its annotation file, or else of all `images`."""
    examples_by_source: dict[Path | None, dict[Frame, Path]] = defaultdict(dict)
    for image in images:
        if image.path in known_frames:
            for source in (image.source, None):
                examples_by_source[source].setdefault(known_frames[image.path], image.path)

    frames = {}
    for target in targets:
        examples = examples_by_source[target.source] or examples_by_source[None]
        if len(examples) > 1:
            raise InputError(
                f"{target.path}: cannot tell whether {target.source} annotates it before or after its EXIF rotation, "
                f"since {examples['stored']} is annotated before and {examples['upright']} after. {REMEDY}"
            )
        [frames[target.path]] = examples
    return frames


def _infer_frames(images: Sequence[_RotatedImage]) -> dict[Path, Frame]:
    """Return the frame of each image, unless its annotated size is wrong."""
    symmetric_images = [image for image in images if not _swaps_sides(image.geometry)]
    swapped_images = [image for image in images if _swaps_sides(image.geometry)]
    frames: dict[Path, Frame] = {}
    undecided_images = []
    for image in swapped_images:
        if image.annotated_size == image.geometry.stored_size:
            frame = _infer_frame_from_boxes(image.records, image.geometry)
            if frame is None:
                undecided_images.append(image)
            else:
                frames[image.path] = frame

    if frames:
        frames |= _propagate_frames(frames, images, undecided_images)
    elif undecided_images:
        frame = _infer_frame_from_content(undecided_images + symmetric_images, default="stored")
        frames = {image.path: frame for image in undecided_images}
    frames |= {image.path: "upright" for image in swapped_images if image.annotated_size == image.geometry.size}

    if frames:
        frames |= _propagate_frames(frames, images, symmetric_images)
    elif symmetric_images:
        frame = _infer_frame_from_content(symmetric_images, default="upright")
        frames = {image.path: frame for image in symmetric_images}
    return frames


def _group_by_image(records: Sequence[Record]) -> list[list[Record]]:
    return [[records[index] for index in indices] for indices in group_record_indices(records)]


def _find_rotated_images(
    records: Iterable[Record], geometry_by_path: Mapping[Path, ImageGeometry]
) -> list[_RotatedImage]:
    """Return the rotated images that have parts and an annotated size. Those not in `geometry_by_path` are opened."""

    def create_image(image_records: list[Record]) -> _RotatedImage:
        record = image_records[0]
        geometry = geometry_by_path.get(record.image) or read_image_geometry(record.image)
        return _RotatedImage(record.image, record.source, geometry, record.annotated_size, image_records)

    records_by_image = _group_by_image([record for record in records if record.annotated_size and record.parts])
    return [image for image in map_in_threads(create_image, records_by_image) if image.geometry.orientation != 1]


def orient_records(
    records: Sequence[Record], geometry_by_path: Mapping[Path, ImageGeometry], dataset_records: Iterable[Record]
) -> list[list[Record]]:
    """Return the records of each image, in order of first occurrence, with coordinates in the upright image.

    Args:
        records: The records of one split.
        geometry_by_path: The geometry of their images.
        dataset_records: The records of all splits, so that every split is interpreted alike.
    """
    frames: dict[Path, Frame] = {}
    if any(record.annotated_size and geometry_by_path[record.image].orientation != 1 for record in records):
        frames = _infer_frames(_find_rotated_images(dataset_records, geometry_by_path))

    records_by_image = []
    for image_records in _group_by_image(records):
        image_path = image_records[0].image
        geometry = geometry_by_path[image_path]
        if frames.get(image_path) == "stored":
            image_records = [_transpose_record(record, geometry) for record in image_records]
        elif _swaps_sides(geometry) and _infer_frame_from_boxes(image_records, geometry) == "stored":
            source = image_records[0].source
            raise InputError(
                f"{image_path}: its EXIF tag rotates it, but the boxes in {source} fit the unrotated image. {REMEDY}"
            )
        records_by_image.append(image_records)
    return records_by_image
