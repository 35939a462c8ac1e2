"""Images with annotated objects and parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

OBJECT_SIZE = 224  # The short edge, in pixels, to which the paper rescales every object.
POINT_SIZE = 100.0  # The side of the paper's part boxes at that scale, which are squares around points.


class Part(NamedTuple):
    """One annotated semantic part.

    Attributes:
        name: Its class.
        box: `xyxy` in the EXIF-transposed image. It may extend beyond the image.
        difficult: Ignored in training and in scoring.
        occluded_fraction: The fraction of its box under pasted occluders; None if that is unknown.
        hidden: It is located, but not visible in the original image, as a COCO keypoint with the flag 1.
    """

    name: str
    box: tuple[float, ...]
    difficult: bool = False
    occluded_fraction: float | None = 0.0
    hidden: bool = False


def get_part_fingerprint_fields(parts: Sequence[Part]) -> list[tuple[Any, ...]]:
    """Return the fields of each part. `hidden` is omitted where it is false, as in the hashes that runs have stored."""
    return [tuple(part) if part.hidden else part[:-1] for part in parts]


def get_part_boxes(parts: Sequence[Part]) -> Boxes:
    """Return the (N, 4) boxes of `parts`."""
    return box_ops.as_boxes([part.box for part in parts])


@dataclass(frozen=True, eq=False)
class AnnotatedObject:
    """One object in an image.

    Attributes:
        box: (4,) `xyxy`, inside the image.
        parts: Its annotated parts.
        class_name: Its class, if the dataset names one.
        load_mask: Returns its (H, W) mask, if the dataset has one.
        occluded_fraction: The fraction of it under pasted occluders; None if that is unknown.
    """

    box: Boxes
    parts: tuple[Part, ...]
    class_name: str | None = None
    load_mask: Callable[[], NDArray[np.bool_]] | None = None
    occluded_fraction: float | None = 0.0

    @property
    def short_edge(self) -> float:
        """DeepVoting's measure of the object's scale, in pixels."""
        return float(box_ops.box_size(self.box).min())


class Occlusion(NamedTuple):
    """The occluders that were pasted on an image: their names, and a function that returns their (H, W) mask."""

    occluder_names: tuple[str, ...]
    load_mask: Callable[[], NDArray[np.bool_]]


@dataclass(frozen=True, eq=False)
class DetectionSample:
    """One image with all its objects. It is picklable, and its pixels stay on disk until `load_image` is called.

    Attributes:
        path: The image file.
        size: Its width and height after EXIF transposition.
        digest: The hash of the file's bytes.
        load_image: Returns the RGB image, with any occluders pasted on it.
        objects: Its annotated objects; none for a negative image.
        occlusion: The pasted occluders, if any.
        level: The occlusion level, from 0 to 3.
        id: Unique in a split. It lets metrics drop the repeats that pad a distributed run.
        thumbnail: That of its `ImageInfo`; empty for a generated image.
    """

    path: Path
    size: Size
    digest: str
    load_image: Callable[[], Image.Image]
    objects: tuple[AnnotatedObject, ...]
    occlusion: Occlusion | None = None
    level: int = 0
    id: int = 0
    thumbnail: bytes = b""

    @property
    def parts(self) -> tuple[Part, ...]:
        """The parts of all objects, in order."""
        return tuple(part for annotated_object in self.objects for part in annotated_object.parts)

    @property
    def image_box(self) -> Boxes:
        return np.array([0.0, 0.0, *self.size])

    @property
    def fingerprint_fields(self) -> tuple[Any, ...]:
        objects = [
            (annotated_object.box.tolist(), get_part_fingerprint_fields(annotated_object.parts))
            for annotated_object in self.objects
        ]
        occluder_names = None if self.occlusion is None else self.occlusion.occluder_names
        return self.digest, objects, self.level, occluder_names


@dataclass(frozen=True, eq=False)
class ObjectInstance:
    """One object of a sample, or a whole negative image. It is the unit from which training crops are made.

    Attributes:
        sample: The image.
        object_index: The position in `sample.objects`; None for a negative image.
        index: The position among all instances of the split. It seeds the instance's augmentations.
    """

    sample: DetectionSample
    object_index: int | None
    index: int

    @property
    def has_object(self) -> bool:
        return self.object_index is not None

    @property
    def box(self) -> Boxes:
        """The object's box, or the image's for a negative image."""
        return self.sample.image_box if self.object_index is None else self.sample.objects[self.object_index].box

    @property
    def short_edge(self) -> float:
        return float(box_ops.box_size(self.box).min())

    @property
    def parts(self) -> tuple[Part, ...]:
        return () if self.object_index is None else self.sample.objects[self.object_index].parts

    def get_parts_with_ignored_neighbors(self) -> tuple[Part, ...]:
        """Return the object's parts, followed by those of the image's other objects as difficult parts."""
        neighbor_parts = [
            part._replace(difficult=True)
            for object_index, annotated_object in enumerate(self.sample.objects)
            if object_index != self.object_index
            for part in annotated_object.parts
        ]
        return (*self.parts, *neighbor_parts)


def get_object_instances(samples: Sequence[DetectionSample]) -> list[ObjectInstance]:
    """Return one instance for each object of `samples`, and one for each negative image."""
    instances: list[ObjectInstance] = []
    for sample in samples:
        object_indices: Sequence[int | None] = range(len(sample.objects)) if sample.objects else [None]
        for object_index in object_indices:
            instances.append(ObjectInstance(sample, object_index, len(instances)))
    return instances
