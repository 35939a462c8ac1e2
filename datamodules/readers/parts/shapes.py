"""The form in which the readers of box formats describe an image, and its conversion to records."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.records import Annotations, MaskLoader, Record, select_object_class, split_into_objects
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part


class Shape(NamedTuple):
    """One annotated box.

    Attributes:
        part: Its class and box.
        parts: Its keypoints or nested parts, if it is an object that declares its own. None for a plain box, which is
            an object only if it has the object class.
        load_mask: Returns its mask, if it has one.
    """

    part: Part
    parts: tuple[Part, ...] | None = None
    load_mask: MaskLoader | None = None


class ImageAnnotation(NamedTuple):
    """What one file says about one image.

    Attributes:
        record: Has the image, the file and the annotated size, but no parts.
        shapes: The boxes.
        split: `train`, `val` or `test`; `trainval` for training unless another file gives a split; None if unknown.
        unnamed_objects: Objects without a class, to which the file has assigned their parts.
    """

    record: Record
    shapes: Sequence[Shape]
    split: str | None = None
    unnamed_objects: Sequence[Record] = ()


def _create_records(image: ImageAnnotation, object_class: str | None) -> list[Record]:
    """Return a record for each object of `object_class`. One that declares no part is omitted: it may have some."""
    if not image.shapes:
        return list(image.unnamed_objects) or [image.record]
    objects = [shape for shape in image.shapes if shape.part.name == object_class]
    boxes = tuple(shape.part for shape in image.shapes if shape.parts is None or shape.part.name == object_class)
    records = list(image.unnamed_objects)
    if not objects:
        return [*records, replace(image.record, parts=boxes)] if boxes else records

    mask_loaders = [shape.load_mask for shape in objects]
    object_records = split_into_objects(replace(image.record, parts=boxes), object_class, mask_loaders)
    for shape, record in zip(objects, object_records, strict=True):
        if shape.parts:
            records.append(replace(record, parts=shape.parts + record.parts, object_box=_get_valid_box(record)))
        elif shape.parts is None or record.parts:
            records.append(record)
    return records


def _get_valid_box(record: Record) -> Boxes | None:
    """Return the object's box, or None for the empty one that some tools write around keypoints."""
    is_valid = record.object_box is not None and box_ops.box_size(record.object_box).min() >= 1
    return record.object_box if is_valid else None


def create_annotations(
    directory: DatasetDirectory,
    images_by_split: Mapping[str, Sequence[ImageAnnotation]],
    object_class: str | None,
    layout: str,
) -> Annotations:
    """Select the object class, and convert the result of `merge_images` to records."""
    shapes = [shape for images in images_by_split.values() for image in images for shape in image.shapes]
    classes_with_parts = {shape.part.name for shape in shapes if shape.parts}
    if classes_with_parts or object_class is not None:
        available_classes = classes_with_parts or {shape.part.name for shape in shapes}
        object_class = select_object_class(object_class, available_classes, directory.root)

    splits: dict[str, list[Record]] = {split: [] for split in images_by_split}
    for split, images in images_by_split.items():
        for image in images:
            records = _create_records(image, object_class)
            splits[split] += records
            if not records:
                directory.mark_skipped(image.record.image, f"has no '{object_class}' with annotated parts")
    return Annotations(splits, object_class=object_class, layout=layout)
