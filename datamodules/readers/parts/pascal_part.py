"""PASCAL-Part: one MATLAB file for each image, with a mask for each object and each of its parts."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.matlab import read_mat_variable
from datamodules.readers.parts.merging import merge_images
from datamodules.readers.parts.pairing import ImagePairing
from datamodules.readers.parts.shapes import ImageAnnotation, Shape, create_annotations
from datamodules.readers.parts.split_lists import apply_split_lists
from datamodules.readers.records import Annotations, Record
from partwise.errors import wrap_read_errors
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads
from partwise.scenes import Part

INSTANCE_NUMBER_PATTERN = re.compile(r"_\d+$")  # `wheel_1` and `wheel_2` are both a `wheel`.


def _load_object_structs(source: Path) -> Any:
    return read_mat_variable(source, "anno")[0, 0]["objects"].ravel()


def _load_mask(source: Path, object_index: int, _image_size: Size) -> NDArray[np.bool_]:
    with wrap_read_errors(source, "PASCAL-Part file"):
        return np.asarray(_load_object_structs(source)[object_index]["mask"], bool)


def _parse_part(part_struct: Any) -> Part:
    name = INSTANCE_NUMBER_PATTERN.sub("", part_struct["part_name"].item())
    return Part(name, tuple(box_ops.from_mask(part_struct["mask"]).tolist()))


def _read_image(source: Path, image_path: Path) -> ImageAnnotation:
    shapes = []
    annotated_size = None
    with wrap_read_errors(source, "PASCAL-Part file"):
        for object_index, object_struct in enumerate(_load_object_structs(source)):
            part_structs = object_struct["parts"].ravel()
            parts = tuple(_parse_part(part_struct) for part_struct in part_structs if part_struct["mask"].any())
            if not parts:
                continue
            mask = object_struct["mask"]
            annotated_size = mask.shape[::-1]
            named_box = Part(object_struct["class"].item(), tuple(box_ops.from_mask(mask).tolist()))
            shapes.append(Shape(named_box, parts, partial(_load_mask, source, object_index)))
    return ImageAnnotation(Record(image_path, source, (), annotated_size=annotated_size), shapes)


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read the objects of `object_class`. Images without one are omitted."""
    mat_paths = directory.find_files(".mat")
    if not mat_paths:
        return None
    pairing = ImagePairing(directory)
    annotation_directories = {path.parent for path in mat_paths if pairing.has_image_stem(path)}
    image_by_source = pairing.locate_images([path for path in mat_paths if path.parent in annotation_directories])
    if not image_by_source:
        return None

    images = []
    for image in map_in_threads(lambda paths: _read_image(*paths), image_by_source.items()):
        if image.shapes:
            images.append(image)
        else:
            directory.mark_skipped(image.record.source, "has no object with annotated parts")
    images = apply_split_lists(directory, images, require_annotations=False)
    return create_annotations(directory, merge_images(directory, images), object_class, "pascal-part")
