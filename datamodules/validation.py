"""Validation of records against their images, and their conversion to samples."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

from datamodules.orientation import orient_records
from datamodules.readers import Annotations, LabeledImageRecord, Record
from partwise.errors import InputError
from partwise.io.box_formats import check_overflow
from partwise.io.coco import check_box_count
from partwise.io.images import ImageInfo, Size, inspect_image, read_image
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.threads import map_in_threads
from partwise.scenes import (
    OBJECT_SIZE,
    POINT_SIZE,
    AnnotatedObject,
    CategorizationSample,
    DetectionSample,
    Part,
    get_part_boxes,
)

MAX_NORMALIZED_COORDINATE = 1.01

log = logging.getLogger("partwise")


def _inspect_images(records: Sequence[Record] | Sequence[LabeledImageRecord]) -> dict[Path, ImageInfo]:
    """Decode every image once, so that a damaged one is reported before any long computation."""
    paths = list(dict.fromkeys(record.image for record in records))
    return dict(zip(paths, map_in_threads(inspect_image, paths, "Checking images"), strict=True))


def _validate_annotated_size(record: Record, info: ImageInfo) -> None:
    if record.annotated_size is None or record.annotated_size in (info.size, info.geometry.stored_size):
        return
    width, height = info.size
    annotated_width, annotated_height = record.annotated_size
    raise InputError(
        f"{record.image}: its size is {width} x {height}, "
        f"but {record.source} annotates a size of {annotated_width} x {annotated_height}; "
        "restore the image that was annotated, or correct the annotation"
    )


def _validate_coordinates(records: Sequence[Record], info: ImageInfo) -> None:
    """Reject the `records` of one image if they were annotated on another version of it."""
    for record in records:
        _validate_annotated_size(record, info)
    parts = [part for record in records for part in record.parts]
    if not parts:
        return
    image_path = records[0].image
    source = records[0].source
    check_box_count(len(parts), image_path.name, source)

    max_corner = box_ops.get_enclosing_box(get_part_boxes(parts))[2:]
    if (max_corner <= MAX_NORMALIZED_COORDINATE).all():
        raise InputError(f"{source}: the boxes of {image_path.name} are fractions; they must be in pixels")


def _validate_box_format(records: Sequence[Record], info_by_path: Mapping[Path, ImageInfo]) -> None:
    """Look for corners in COCO files that state no image sizes, which the reader needs for that."""
    rows_by_source: dict[Path, list[tuple[float, ...]]] = defaultdict(list)
    for record in records:
        if record.annotated_size is None:
            rows_by_source[record.source] += [(*part.box, *info_by_path[record.image].size) for part in record.parts]
    for source, rows in rows_by_source.items():
        boxes, image_sizes = np.hsplit(np.reshape(rows, (-1, 6)), [4])
        check_overflow(box_ops.to_xywh(boxes), image_sizes, source)


def _is_point(part: Part, annotations: Annotations) -> bool:
    return annotations.has_point_parts and part.box[:2] == part.box[2:]


def _select_valid_parts(record: Record, image_size: Size, annotations: Annotations) -> tuple[Part, ...]:
    """Return the points and the parts that have an area, and reject boxes outside the image."""
    image_width, image_height = image_size
    valid_parts = []
    for part in record.parts:
        left, top, right, bottom = part.box
        is_outside = right <= 0 or bottom <= 0 or left >= image_width or top >= image_height
        if _is_point(part, annotations):
            valid_parts.append(part)
        elif right <= left or bottom <= top:
            log.warning("%s: skipped a '%s' with zero area in %s", record.source, part.name, record.image.name)
        elif is_outside and not annotations.is_benchmark:
            raise InputError(f"{record.source}: a '{part.name}' at {part.box} lies outside {record.image.name}")
        else:
            valid_parts.append(part)
    return tuple(valid_parts)


def _replace_box_with_square(part: Part, side_pixels: float) -> Part:
    left, top, right, bottom = part.box
    center_x = (left + right) / 2
    center_y = (top + bottom) / 2
    half_side = side_pixels / 2
    return part._replace(box=(center_x - half_side, center_y - half_side, center_x + half_side, center_y + half_side))


def _infer_object_box(parts: Sequence[Part], image_size: Size, annotations: Annotations) -> Boxes:
    """Return the union of `parts`, or the whole image if they are points that span no area."""
    box = box_ops.get_enclosing_box(get_part_boxes(parts))
    if annotations.has_point_parts and box_ops.box_size(box).min() < 1:
        return np.array([0.0, 0.0, *image_size])
    return box


def _build_object(
    record: Record, image_size: Size, annotations: Annotations, part_size: float | None
) -> AnnotatedObject | None:
    """Return the object of `record`, or None if it has neither a box nor a valid part."""
    parts = _select_valid_parts(record, image_size, annotations)
    if record.object_box is None and not parts:
        return None
    box = _infer_object_box(parts, image_size, annotations) if record.object_box is None else record.object_box
    box = box_ops.clip_boxes(box, image_size)
    short_edge = float(box_ops.box_size(box).min())
    if not short_edge >= 1:
        raise InputError(f"{record.source}: an object's box contains no pixel of {record.image.name}")

    side_pixels = (part_size or POINT_SIZE) * short_edge / OBJECT_SIZE
    parts = tuple(
        _replace_box_with_square(part, side_pixels) if part_size or _is_point(part, annotations) else part
        for part in parts
    )
    load_mask = None if record.load_mask is None else partial(record.load_mask, image_size)
    return AnnotatedObject(box, parts, annotations.object_class, load_mask)


def build_detection_sample(
    records: Sequence[Record], image_size: Size, digest: str, annotations: Annotations, part_size: float | None
) -> DetectionSample:
    """Return the sample that holds the objects of `records`, which all belong to one image."""
    candidates = [_build_object(record, image_size, annotations, part_size) for record in records]
    objects = tuple(candidate for candidate in candidates if candidate is not None)
    image_path = records[0].image
    return DetectionSample(image_path, image_size, digest, partial(read_image, image_path), objects)


def build_detection_samples(
    records: Sequence[Record], annotations: Annotations, part_size: float | None
) -> list[DetectionSample]:
    """Validate `records`, and return one sample for each image, in order of first occurrence.

    Args:
        records: The records of one split.
        annotations: The dataset that they belong to.
        part_size: If set, the side of the square that replaces each part's box, at the scale `OBJECT_SIZE`.
    """
    info_by_path = _inspect_images(records)
    if annotations.layout == "coco":
        _validate_box_format(records, info_by_path)
    geometry_by_path = {path: info.geometry for path, info in info_by_path.items()}
    samples = []
    for image_records in orient_records(records, geometry_by_path, chain(*annotations.splits.values())):
        info = info_by_path[image_records[0].image]
        _validate_coordinates(image_records, info)
        sample = build_detection_sample(image_records, info.size, info.digest, annotations, part_size)
        samples.append(replace(sample, thumbnail=info.thumbnail))
    return samples


def _build_categorization_sample(record: LabeledImageRecord, info: ImageInfo) -> CategorizationSample:
    size = info.size
    window = None
    if record.window is not None:
        window = box_ops.to_pixel_bounds(box_ops.clip_boxes(np.array(record.window), info.size))
        left, top, right, bottom = window
        size = (right - left, bottom - top)
        if min(size) < 1:
            raise InputError(f"{record.image}: the box {record.window} contains none of its pixels")
    return CategorizationSample(
        record.image, size, info.digest, record.labels, record.ignored, record.objects, window, thumbnail=info.thumbnail
    )


def build_categorization_samples(records: Sequence[LabeledImageRecord]) -> list[CategorizationSample]:
    """Validate `records`, and return one sample for each."""
    info_by_path = _inspect_images(records)
    return [_build_categorization_sample(record, info_by_path[record.image]) for record in records]
