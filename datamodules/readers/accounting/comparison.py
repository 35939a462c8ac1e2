"""Comparison of two readers' results, for a dataset that holds its annotations in two formats."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamodules.readers.records import Annotations, Labels, Record
from partwise.scenes import Part, get_part_boxes

BOX_TOLERANCE_PIXELS = 2  # Converters round, and disagree on whether VOC's coordinates start at 1.


class _ImageAnnotations(NamedTuple):
    splits: set[str]
    labels: set[str]
    parts: list[Part]


def _group_by_image(dataset: Annotations | Labels) -> dict[Path, _ImageAnnotations]:
    annotations_by_image: dict[Path, _ImageAnnotations] = defaultdict(lambda: _ImageAnnotations(set(), set(), []))
    for split, records in dataset.splits.items():
        for record in records:
            annotations = annotations_by_image[record.image]
            if len(dataset.splits) > 1:  # A lone split does not divide the images.
                annotations.splits.add(split)
            if isinstance(record, Record):
                annotations.parts.extend(record.parts)
            else:
                annotations.labels.update(record.labels)
    return annotations_by_image


def _have_same_boxes(parts: Sequence[Part], other_parts: Sequence[Part]) -> bool:
    if len(parts) != len(other_parts):
        return False
    # Sorting each coordinate separately gives an order that rounding cannot change.
    coordinates = np.sort(get_part_boxes(parts), axis=0)
    other_coordinates = np.sort(get_part_boxes(other_parts), axis=0)
    return np.allclose(coordinates, other_coordinates, rtol=0, atol=BOX_TOLERANCE_PIXELS)


def _have_same_parts(parts: Sequence[Part], other_parts: Sequence[Part]) -> bool:
    names = {part.name for part in parts}
    if all(name.removeprefix("keypoint-").isdecimal() for name in names):  # Indices without a list of names
        return _have_same_boxes(parts, other_parts)
    return len(parts) == len(other_parts) and all(
        _have_same_boxes(
            [part for part in parts if part.name == name], [part for part in other_parts if part.name == name]
        )
        for name in names
    )


def find_uncovered_image(dataset: Annotations | Labels, reference: Annotations | Labels) -> Path | None:
    """Return an image for which `dataset` has a split, labels or parts that differ from those in `reference`."""
    reference_annotations = _group_by_image(reference)
    for image_path, annotations in _group_by_image(dataset).items():
        expected = reference_annotations[image_path]
        has_same_split = annotations.splits <= expected.splits
        has_same_labels = not annotations.labels or annotations.labels == expected.labels
        has_same_parts = not annotations.parts or _have_same_parts(annotations.parts, expected.parts)
        if not (has_same_split and has_same_labels and has_same_parts):
            return image_path
    return None
