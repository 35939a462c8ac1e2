"""VehicleSemanticPart and VehicleOcclusion, which annotate the ImageNet images of PASCAL3D+.

The three datasets are recognized by their contents, so their directories below the root may have any name.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.parts.matlab import read_mat_variable
from datamodules.readers.records import Annotations, Record, select_object_class
from partwise.errors import InputError, wrap_read_errors
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part

LEVEL_SUFFIXES = {1: "LEVELONE", 2: "LEVELFIVE", 3: "LEVELNINE"}

# The layout of a row of a part annotation.
COLUMN_COUNT = 9
IMAGE_BOX_COLUMNS = slice(4, 8)
PART_ID_COLUMN = 8


class _ClassDirectories(NamedTuple):
    """Where the files of one vehicle class are."""

    parts: Path
    images: Path
    objects: Path
    occluded_images_by_level: dict[int, Path]


def read_occluded_image(path: Path) -> Image.Image:
    """Decode the image in a VehicleOcclusion file."""
    import h5py  # It is slow to import, and most datasets do not need it.

    with wrap_read_errors(path, "VehicleOcclusion file"), h5py.File(path) as file:
        return Image.fromarray(np.ascontiguousarray(file["record/img"][()].T, np.uint8))


def _read_object_box(path: Path, object_number: int) -> Boxes:
    with wrap_read_errors(path, "PASCAL3D+ annotation"):
        objects = read_mat_variable(path, "record")[0, 0]["objects"].ravel()
        if object_number > len(objects):
            raise ValueError(f"it has no object {object_number}")
        return box_ops.from_inclusive(box_ops.as_boxes(objects[object_number - 1]["bbox"])[0])


def _read_parts(path: Path, object_number: int) -> tuple[Part, ...]:
    parts = []
    with wrap_read_errors(path, "VehicleSemanticPart annotation"):
        objects = read_mat_variable(path, "anno")
        if object_number > len(objects):
            raise ValueError(f"it has no object {object_number}")
        for part_id, rows in enumerate(objects[object_number - 1, 1].ravel(), 1):
            for row in rows:
                # The dataset's authors also skip rows with another length or with another part's id.
                if len(row) == COLUMN_COUNT and row[PART_ID_COLUMN] == part_id and np.isfinite(row).all():
                    box = box_ops.from_inclusive(row[IMAGE_BOX_COLUMNS].astype(float))
                    parts.append(Part(f"part-{part_id:02}", tuple(box.tolist())))
    return tuple(parts)


def _find_unique_path(paths: Sequence[Path], root: Path, *patterns: str) -> Path | None:
    """Return the path that matches the first of `patterns` that has a match."""
    for pattern in patterns:
        matches = [path for path in paths if path.match(pattern)]
        if len(matches) > 1:
            raise InputError(f"{root} contains both {matches[0]} and {matches[1]}; keep one copy of the dataset there")
        if matches:
            return matches[0]
    return None


def _require_unique_path(paths: Sequence[Path], root: Path, *patterns: str) -> Path:
    path = _find_unique_path(paths, root, *patterns)
    if path is None:
        raise InputError(f"{root}: found no {patterns[0]} below it, which VehicleSemanticPart needs")
    return path


def _find_class_directories(subdirectories: Sequence[Path], root: Path, object_class: str) -> _ClassDirectories:
    directories = _ClassDirectories(
        parts=_require_unique_path(subdirectories, root, f"{object_class}_imagenet/transfered"),
        images=_require_unique_path(subdirectories, root, f"Images/{object_class}_imagenet"),
        objects=_require_unique_path(subdirectories, root, f"Annotations/{object_class}_imagenet"),
        occluded_images_by_level={},
    )
    for level, suffix in LEVEL_SUFFIXES.items():
        level_directory = _find_unique_path(subdirectories, root, f"{object_class}{suffix}")
        if level_directory is not None:
            directories.occluded_images_by_level[level] = level_directory
    return directories


def _read_record(line: str, list_path: Path, directories: _ClassDirectories) -> Record:
    fields = line.split()
    if len(fields) != 2 or not fields[1].isdecimal() or int(fields[1]) < 1:
        raise InputError(f"{list_path}: '{line}' is not an image id and an object number from 1")
    image_id = fields[0]
    object_number = int(fields[1])
    source = directories.parts / f"{image_id}.mat"
    return Record(
        directories.images / f"{image_id}.JPEG",
        source,
        _read_parts(source, object_number),
        _read_object_box(directories.objects / f"{image_id}.mat", object_number),
        occluded_image_paths={
            level: level_directory / f"{image_id}_{object_number}.mat"
            for level, level_directory in directories.occluded_images_by_level.items()
        },
    )


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read one record for each line of a split's list, which gives an image id and a 1-based object number."""
    subdirectories = sorted({path.parent for path in directory.files})
    class_names = {path.parent.name.removesuffix("_imagenet") for path in subdirectories if path.name == "transfered"}
    if not class_names:
        return None
    object_class = select_object_class(object_class, class_names, directory.root)
    class_directories = _find_class_directories(subdirectories, directory.root, object_class)

    # PASCAL3D+ contains VOC 2012, whose class lists in `ImageSets` are also called `car_train.txt`.
    list_paths = [path for path in directory.find_files(".txt") if not path.match("ImageSets/*/*")]
    splits = {}
    for split in ("train", "test"):
        list_names = (f"{object_class}_{split}.txt", f"{object_class}_mergelist_rand_{split}.txt")
        list_path = _require_unique_path(list_paths, directory.root, *list_names)
        directory.mark_used(list_path)
        splits[split] = [_read_record(line, list_path, class_directories) for line in read_lines(list_path)]
    for record in (*splits["train"], *splits["test"]):
        directory.mark_used(class_directories.objects / record.source.name, *record.occluded_image_paths.values())
    directory.mark_skipped(directory.root, f"not in VehicleSemanticPart's lists for the class {object_class}")

    part_names = {part.name for records in splits.values() for record in records for part in record.parts}
    category_ids: dict[str, int | str] = {name: int(name.removeprefix("part-")) for name in part_names}
    return Annotations(splits, category_ids, object_class, is_benchmark=True, layout="vehicles")
