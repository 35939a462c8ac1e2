"""The results of the readers: annotations as their files give them, before any image is opened."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from partwise.errors import InputError, format_suggestion
from partwise.io.coco import check_box_count
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part, get_part_boxes

MaskLoader = Callable[[Size], NDArray[np.bool_]]

INTERSECTION_DECIMALS = 6  # Intersections that differ only by rounding errors count as a tie.


@dataclass(frozen=True)
class Record:
    """One object in an image, or an image without objects. All records of an image are combined into one sample.

    Attributes:
        image: The image file.
        source: The annotation file, for messages.
        parts: The object's parts.
        object_box: (4,) `xyxy` box, if the dataset has one.
        load_mask: Maps the image size to the object's (H, W) mask, if the dataset has one. It must be picklable.
        annotated_size: The image's width and height according to the annotations.
        occluded_image_paths: The files in which the dataset stores this object occluded, by level.
    """

    image: Path
    source: Path
    parts: tuple[Part, ...]
    object_box: Boxes | None = None
    load_mask: MaskLoader | None = None
    annotated_size: Size | None = None
    occluded_image_paths: dict[int, Path] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_box_count(len(self.parts), self.image.name, self.source)


@dataclass(frozen=True)
class Annotations:
    """A dataset with part annotations.

    Attributes:
        splits: The records under `train`, `val` and `test`, or under `all` if the dataset has no splits.
        category_ids: The dataset's id of each part name, if it has ids.
        object_class: The class of the objects, if it is known.
        has_point_parts: The parts are points, given as boxes of size zero.
        is_benchmark: Accept the dataset as published, even if a box is outside its image or an image in two splits.
        layout: The name of the built-in reader that returned it, if any.
        skipped_files: The reason for each file below the root that is not used.
    """

    splits: dict[str, list[Record]]
    category_ids: dict[str, int | str] = field(default_factory=dict)
    object_class: str | None = None
    has_point_parts: bool = False
    is_benchmark: bool = False
    layout: str | None = None
    skipped_files: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)


@dataclass(frozen=True)
class LabeledImageRecord:
    """An image and its categories. `CategorizationSample` describes the fields. `window` may exceed the image."""

    image: Path
    labels: tuple[str, ...]
    ignored: tuple[str, ...] = ()
    objects: tuple[Part, ...] = ()
    window: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Labels:
    """A dataset with image-level labels.

    Attributes:
        splits: The records under `train`, `val` and `test`, or under `all` if the dataset has no splits.
        trains_on_val: The dataset's protocol is to train on `train` and `val` together.
        layout: The name of the built-in reader that returned it, if any.
        skipped_files: The reason for each file below the root that is not used.
    """

    splits: dict[str, list[LabeledImageRecord]]
    trains_on_val: bool = False
    layout: str | None = None
    skipped_files: dict[Path, str] = field(default_factory=dict, compare=False, repr=False)


def select_object_class(requested_class: str | None, available_classes: Collection[str], root: Path) -> str:
    """Return `requested_class`, or the only available class if it is None. A model is trained for one class."""
    if requested_class is None and len(available_classes) == 1:
        return next(iter(available_classes))
    if requested_class is not None and requested_class in available_classes:
        return requested_class
    problem = "contains several classes" if requested_class is None else f"has no class '{requested_class}'"
    choices = ", ".join(sorted(available_classes))
    suggestion = format_suggestion(requested_class or "", available_classes)
    raise InputError(f"{root} {problem}; set --data.object_class to one of: {choices}.{suggestion}")


def group_record_indices(records: Sequence[Record]) -> list[list[int]]:
    """Return the indices of each image's records, with the images in order of first occurrence."""
    indices_by_image: dict[Path, list[int]] = {}
    for index, record in enumerate(records):
        indices_by_image.setdefault(record.image, []).append(index)
    return list(indices_by_image.values())


def _find_largest_intersections(part_boxes: Boxes, object_boxes: Boxes) -> NDArray[np.int64]:
    """Return, for each of the (N, 4) `part_boxes`, the first of the (K, 4) `object_boxes` that it intersects most."""
    object_indices = np.zeros(len(part_boxes), np.int64)
    lefts, tops, rights, bottoms = np.ascontiguousarray(object_boxes.T)
    for part_index, (left, top, right, bottom) in enumerate(part_boxes.tolist()):
        # In a crowded image, most objects are far from the part.
        candidates = np.flatnonzero((lefts < right) & (rights > left) & (tops < bottom) & (bottoms > top))
        intersections = box_ops.box_intersection(part_boxes[part_index], object_boxes[candidates])
        intersections = intersections.round(INTERSECTION_DECIMALS)
        if intersections.any():
            object_indices[part_index] = candidates[intersections.argmax()]
    return object_indices


def split_into_objects(
    image_record: Record, object_class: str | None, mask_loaders: Sequence[MaskLoader | None] = ()
) -> list[Record]:
    """Convert an image's flat list of boxes into one record for each object.

    Each part is assigned to the object that it intersects most, and to the smaller object on a tie.

    Args:
        image_record: Holds every box of the image as a part.
        object_class: The name of the boxes that are objects. If there is no such box, the result is `image_record`.
        mask_loaders: One for each of those boxes, or empty.
    """
    object_boxes = get_part_boxes([part for part in image_record.parts if part.name == object_class])
    if len(object_boxes) == 0:
        return [image_record]

    indices_by_area = np.argsort(box_ops.box_area(object_boxes), kind="stable")
    image_parts = [part for part in image_record.parts if part.name != object_class]
    sorted_indices = _find_largest_intersections(get_part_boxes(image_parts), object_boxes[indices_by_area])
    parts_by_object: list[list[Part]] = [[] for _ in object_boxes]
    for part, object_index in zip(image_parts, indices_by_area[sorted_indices].tolist(), strict=True):
        parts_by_object[object_index].append(part)

    records = []
    for object_index, parts in enumerate(parts_by_object):
        load_mask = mask_loaders[object_index] if mask_loaders else None
        records.append(
            replace(image_record, parts=tuple(parts), object_box=object_boxes[object_index], load_mask=load_mask)
        )
    return records
