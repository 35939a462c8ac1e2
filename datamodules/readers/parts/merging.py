"""Combination of several annotation files: a split for every image, and one entry for an image that they repeat."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.shapes import ImageAnnotation, Shape
from partwise.errors import InputError

TRAINVAL = "trainval"
PROVISIONAL_SPLITS = (None, TRAINVAL)
CVAT_DEFAULT_SUBSET = "default"  # It holds the tasks that were not assigned to a subset.


def infer_file_split(directory: DatasetDirectory, path: Path) -> str | None:
    """Return the split of an annotation or list file, as `ImageAnnotation.split` describes it."""
    split = directory.infer_split(path)
    is_trainval = TRAINVAL in path.stem.lower().replace("_", "").replace("-", "")
    return TRAINVAL if split == "train" and is_trainval and not directory.has_explicit_splits else split


def _group_by_class(shapes: Sequence[Shape]) -> dict[str, Counter[object]]:
    shapes_by_class: dict[str, Counter[object]] = defaultdict(Counter)
    for shape in shapes:
        shapes_by_class[shape.part.name][shape.part.box, shape.parts] += 1
    return shapes_by_class


def _merge_pair(first: ImageAnnotation, second: ImageAnnotation) -> ImageAnnotation:
    """Return the union of two entries for one image, which must agree on every class that both have."""
    first_shapes = _group_by_class(first.shapes)
    second_shapes = _group_by_class(second.shapes)
    conflicts = [f"'{name}'" for name, shapes in second_shapes.items() if first_shapes.get(name, shapes) != shapes]
    first_objects, second_objects = ([record.parts for record in image.unnamed_objects] for image in (first, second))
    if first_objects and second_objects and first_objects != second_objects:
        conflicts.append("its objects")
    if conflicts:
        sources = " and ".join(map(str, dict.fromkeys([first.record.source, second.record.source])))
        raise InputError(
            f"{sources}: {first.record.image} is annotated more than once, with different boxes or keypoints for "
            f"{conflicts[0]}. Remove one version, or name the files to read with --data.splits.train"
        )
    new_shapes = [shape for shape in second.shapes if shape.part.name not in first_shapes]
    unnamed_objects = first.unnamed_objects or second.unnamed_objects
    return first._replace(shapes=[*first.shapes, *new_shapes], unnamed_objects=unnamed_objects)


def _infer_image_splits(directory: DatasetDirectory, images: Sequence[ImageAnnotation]) -> dict[Path, str]:
    """Return the split of each image whose own annotation file names none, where other files or directories do."""
    split_by_image = {image.record.image: str(image.split) for image in images if image.split not in PROVISIONAL_SPLITS}
    remaining_paths = {image.record.image for image in images if image.split is None} - split_by_image.keys()
    split_by_parent = {parent: directory.infer_split(parent) for parent in {path.parent for path in remaining_paths}}
    directory_splits = set(split_by_parent.values()) - {None}
    if split_by_image or directory_splits > {"train"}:  # A lone `train` may be a kind of vehicle.
        for path in remaining_paths:
            split = split_by_parent[path.parent]
            if split is not None:
                split_by_image[path] = split
    return split_by_image


def _select_default_split(image: ImageAnnotation, named_splits: set[str | None]) -> str:
    """Return the split of an image for which no file or directory gives one."""
    if image.split is None and not named_splits:
        return "all"
    is_cvat_default = image.record.source.stem.lower().endswith(CVAT_DEFAULT_SUBSET)
    has_training_split = bool(named_splits & {"train", TRAINVAL})
    if image.split is None and has_training_split and "test" not in named_splits and not is_cvat_default:
        raise InputError(
            f"{image.record.source}: is in no split, though other annotations are, and could be for training or for "
            "testing. Put train or test in its name or its directory's, or set --data.splits.train and "
            "--data.splits.test"
        )
    return "train"


def merge_images(directory: DatasetDirectory, images: Sequence[ImageAnnotation]) -> dict[str, list[ImageAnnotation]]:
    """Return the images of each split, each once, in order of first occurrence.

    Images without a split are for training, unless the dataset lacks a test split that they might be. If no image has
    a split, or the user has named the splits, they are returned as `all`.
    """
    split_by_image = _infer_image_splits(directory, images)
    named_splits = {*split_by_image.values(), *(image.split for image in images)} - {None}

    images_by_split: dict[str, dict[Path, ImageAnnotation]] = defaultdict(dict)
    # The files that name a split determine the order of its images.
    for image in sorted(images, key=lambda image: image.split in PROVISIONAL_SPLITS):
        path = image.record.image
        split = split_by_image.get(path) if image.split in PROVISIONAL_SPLITS else image.split
        if split is None:
            split = "all" if directory.has_explicit_splits else _select_default_split(image, named_splits)
        split_images = images_by_split[split]
        split_images[path] = _merge_pair(split_images[path], image) if path in split_images else image
        directory.mark_used(image.record.source)
    return {split: list(split_images.values()) for split, split_images in images_by_split.items()}
