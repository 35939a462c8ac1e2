"""YOLO datasets, as Ultralytics, Darknet, Roboflow, CVAT, Label Studio, LabelImg and makesense write them."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.merging import merge_images
from datamodules.readers.parts.pairing import ImagePairing, group_by_parent
from datamodules.readers.parts.shapes import ImageAnnotation, create_annotations
from datamodules.readers.parts.split_lists import ListResolver, assign_splits, read_split_lists, resolve_lists
from datamodules.readers.parts.yolo_config import YoloConfig, is_name_file, read_configs, resolve_entry, select_config
from datamodules.readers.parts.yolo_labels import infer_keypoint_shape, parse_rows, read_rows
from datamodules.readers.records import Annotations, Record
from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import check_box_count
from partwise.io.images import read_image_geometry
from partwise.runtime.threads import map_in_threads

# An optional byte order mark, a class index, and at least four numbers.
FIRST_ROW_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+-?[\d.,]+([eE][-+]?\d+)?){4}")
HEADER_BYTE_COUNT = 256
LABEL_DIRECTORY_NAME = "labels"


def _starts_with_row(path: Path) -> bool:
    with wrap_read_errors(path, "text file"), path.open("rb") as file:
        return FIRST_ROW_PATTERN.match(file.read(HEADER_BYTE_COUNT)) is not None


def _find_label_files(text_paths: Sequence[Path], pairing: ImagePairing) -> list[Path]:
    """Return the files that start with a row or are named like an image, in the directories that hold labels."""
    paths_with_rows = {path for path in text_paths if _starts_with_row(path)}
    label_directories = {path.parent for path in paths_with_rows if pairing.has_image_stem(path)}
    if paths_with_rows:
        label_directories |= {path.parent for path in text_paths if LABEL_DIRECTORY_NAME in path.parts[-3:]}
    return [
        path
        for path in text_paths
        if path.parent in label_directories and (path in paths_with_rows or pairing.has_image_stem(path))
    ]


def _read_images(
    image_by_label: Mapping[Path, Path], config_by_directory: Mapping[Path, YoloConfig]
) -> list[ImageAnnotation]:
    rows_by_label = {path: read_rows(path) for path in image_by_label}
    inferred_shape = infer_keypoint_shape(row for rows in rows_by_label.values() for row in rows)
    configs = {
        label_directory: replace(config, keypoint_shape=config.keypoint_shape or inferred_shape)
        for label_directory, config in config_by_directory.items()
    }

    def read_image(path: Path) -> ImageAnnotation:
        image_path = image_by_label[path]
        rows = rows_by_label[path]
        check_box_count(len(rows), image_path.name, path)
        # Ultralytics applies the EXIF orientation, so the fractions refer to the upright image.
        image_size = read_image_geometry(image_path).size
        return ImageAnnotation(Record(image_path, path, ()), parse_rows(rows, configs[path.parent], image_size, path))

    return map_in_threads(read_image, image_by_label)


def _find_entry_images(
    directory: DatasetDirectory, images: Sequence[ImageAnnotation], entry_paths: set[Path]
) -> dict[Path, list[int]]:
    """Return the indices of the `images` in each directory or list file of `entry_paths`."""
    list_paths = sorted(path for path in entry_paths if path.is_file())
    listed_indices = resolve_lists(directory, ListResolver(directory, images), list_paths, require_annotations=True)
    indices_by_entry = defaultdict(list, listed_indices)
    find_entries = cache(lambda parent: entry_paths.intersection((parent, *parent.parents)))
    for index, image in enumerate(images):
        for entry_path in find_entries(image.record.image.parent):
            indices_by_entry[entry_path].append(index)
    return indices_by_entry


def _resolve_config_splits(
    directory: DatasetDirectory, images: Sequence[ImageAnnotation], config: YoloConfig
) -> dict[str, list[int]]:
    """Return the indices of the `images` in each split of `config`, without a split that repeats an earlier one."""
    paths_by_split: dict[str, list[Path]] = {}
    for split in ("train", "val", "test"):
        paths_by_split[split] = []
        for entry in config.entries_by_split.get(split, []):
            path = resolve_entry(entry, config, directory)
            if path is not None:
                paths_by_split[split].append(path)
            elif entry.endswith(".txt") and split != "test":  # Exporters name splits that they do not write.
                raise InputError(f"{config.path}: its {split} list {Path(entry).name} is missing below data.root")

    indices_by_entry = _find_entry_images(directory, images, set(chain(*paths_by_split.values())))
    indices_by_split: dict[str, list[int]] = {}
    for split, paths in paths_by_split.items():
        indices = [index for path in paths for index in indices_by_entry[path]]
        # Ultralytics requires `val`, so a dataset without one repeats `train` there.
        if indices and set(indices) not in map(set, indices_by_split.values()):
            indices_by_split[split] = indices
    return indices_by_split


def _assign_splits(
    directory: DatasetDirectory, labeled_images: list[ImageAnnotation], configs: list[YoloConfig]
) -> list[ImageAnnotation]:
    """Add the background images, which have no label file, and give every image its split."""
    labeled_paths = {image.record.image for image in labeled_images}
    unlabeled_paths = [path for path in directory.image_files if path not in labeled_paths]
    images = labeled_images + [ImageAnnotation(Record(path, path, ()), ()) for path in unlabeled_paths]

    indices_by_split: dict[str | None, list[int]] = defaultdict(list)
    split_configs = [config for config in configs if config.entries_by_split and not directory.has_explicit_splits]
    for config in split_configs:
        for split, indices in _resolve_config_splits(directory, images, config).items():
            indices_by_split[split] += indices
    indices_by_split = indices_by_split or read_split_lists(directory, images, require_annotations=False)

    if indices_by_split:
        background_paths = {images[index].record.image for index in chain(*indices_by_split.values())}
    else:
        image_directories = {path.parent for path in labeled_paths}
        background_paths = {path for path in unlabeled_paths if path.parent in image_directories}
    used_paths = labeled_paths | background_paths
    return [image for image in assign_splits(directory, images, indices_by_split) if image.record.image in used_paths]


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read the keypoints of a pose dataset as parts. Otherwise every class except `object_class` is a part."""
    text_paths = [path for path in directory.find_files(".txt") if not is_name_file(path)]
    if not text_paths:
        return None
    pairing = ImagePairing(directory)
    label_paths = _find_label_files(text_paths, pairing)
    if not label_paths:
        return None

    all_configs = read_configs(directory)
    config_by_directory = {
        label_directory: select_config(all_configs, label_directory) or YoloConfig(label_directory, {})
        for label_directory in group_by_parent(label_paths)
    }
    configs = list({config.path: config for config in config_by_directory.values()}.values())
    directory.mark_used(*(config.path for config in configs))

    images = _read_images(pairing.locate_images(label_paths), config_by_directory)
    images = _assign_splits(directory, images, configs)
    annotations = create_annotations(directory, merge_images(directory, images), object_class, "yolo")
    has_keypoints = any(shape.parts for image in images for shape in image.shapes)
    category_ids: dict[str, int | str] = {
        name: index for config in reversed(configs) for index, name in config.class_names.items()
    }
    return replace(annotations, category_ids=category_ids, has_point_parts=has_keypoints)
