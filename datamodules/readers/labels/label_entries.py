"""Combination of the entries of label tables and lists with each other, and with class directories beside them."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.labels import class_folders
from datamodules.readers.labels.class_names import (
    UNSPLIT,
    LabeledImage,
    collect_class_keys,
    create_class_key,
    create_labels,
    resolve_class_indices,
)
from datamodules.readers.labels.image_tree import build_image_tree
from datamodules.readers.records import Labels
from partwise.errors import InputError

WITHHELD_LABELS = ("-1",)
PLACEHOLDER_LABELS = ("0",)  # Caffe's ImageNet test list has this index on every line.
MIN_PLACEHOLDER_COUNT = 5
SELECT_SPLITS_REMEDY = "name the files to use with --data.splits.train FILE --data.splits.test FILE"


class Entry(NamedTuple):
    """What the table or list `source` says about one image. `labels` and `split` are None if it does not give them."""

    path: Path
    labels: tuple[str, ...] | None
    split: str | None
    source: Path


def infer_file_split(directory: DatasetDirectory, path: Path) -> str | None:
    """Return the split that `data.splits` gives to the file `path` itself, or else that its own name gives."""
    if directory.has_explicit_splits:
        return directory.split_by_path.get(path)
    return directory.infer_split(directory.root / path.name) or directory.infer_split(directory.root / path.stem)


def infer_entry_splits(
    directory: DatasetDirectory,
    source: Path,
    image_paths: Sequence[Path],
    class_names: Sequence[str],
    row_splits: Sequence[str] | None = None,
) -> list[str | None]:
    """Return each image's split: from `data.splits`, `row_splits`, the name of `source`, or the directories.

    Args:
        directory: The dataset.
        source: A table or list.
        image_paths: Its images.
        class_names: The class of each image, or empty. A directory of that name, even `train`, is no split.
        row_splits: The values of a split column, if there is one.
    """
    file_split = infer_file_split(directory, source)
    if directory.has_explicit_splits:
        return [file_split or directory.infer_split(path) or directory.infer_split(source) for path in image_paths]
    if row_splits is not None:
        return list(row_splits)
    if file_split is not None:
        return [file_split] * len(image_paths)

    @cache
    def infer_directory_split(parent: Path, class_name: str) -> str | None:
        is_class_directory = create_class_key(parent.name) == create_class_key(class_name)
        return directory.infer_split(parent.parent if is_class_directory else parent) or directory.infer_split(source)

    names = class_names or [""] * len(image_paths)
    splits = [infer_directory_split(path.parent, name) for path, name in zip(image_paths, names, strict=True)]
    if None not in splits:
        return splits
    # Beside a test directory, the other images are for training. Alone, a directory `train` may be a class.
    has_evaluation_split = not set(splits) <= {None, "train"}
    return [split or "train" if has_evaluation_split else None for split in splits]


def _remove_withheld_labels(entries: Sequence[Entry]) -> list[Entry]:
    """Drop the placeholder labels of a test split whose true labels are not published."""
    train_labels = {entry.labels for entry in entries if entry.split != "test" and entry.labels is not None}
    test_entries = [entry for entry in entries if entry.split == "test" and entry.labels is not None]
    test_labels = {entry.labels for entry in test_entries}
    if test_labels == {WITHHELD_LABELS} and WITHHELD_LABELS not in train_labels:
        return [entry._replace(labels=None) if entry.split == "test" else entry for entry in entries]
    if test_labels == {PLACEHOLDER_LABELS} and len(test_entries) >= MIN_PLACEHOLDER_COUNT and len(train_labels) > 1:
        raise InputError(
            f"{test_entries[0].source}: every test image has the class 0, which is a placeholder for unpublished "
            "labels; remove these lines or this file, or write -1"
        )
    return list(entries)


def _collect_labels(directory: DatasetDirectory, entries: Sequence[Entry]) -> dict[Path, LabeledImage]:
    """Return the labels of each image that has some, with class indices replaced by names."""
    images = [
        LabeledImage(entry.path, entry.labels, entry.split or UNSPLIT, entry.source)
        for entry in entries
        if entry.labels is not None
    ]
    image_by_path: dict[Path, LabeledImage] = {}
    for image in resolve_class_indices(directory, images):
        first_image = image_by_path.setdefault(image.path, image)
        if first_image is not image and collect_class_keys([first_image]) != collect_class_keys([image]):
            raise InputError(
                f"{first_image.source} labels {image.path} as {list(first_image.labels)}, and {image.source} as "
                f"{list(image.labels)}; correct one, or move it out of --data.root"
            )
    return image_by_path


def _check_no_alternative_splits(entries: Sequence[Entry]) -> None:
    """Raise `InputError` if the files divide the same images in several ways, as those of cross-validation do."""
    sources_by_split: dict[str | None, dict[Path, None]] = defaultdict(dict)
    for entry in entries:
        sources_by_split[entry.split][entry.source] = None
    if len({entry.path for entry in entries}) == len({(entry.path, entry.split) for entry in entries}):
        return
    for split, sources in sources_by_split.items():
        if len(sources) > 1:
            first_source, second_source, *_ = sources
            raise InputError(f"{first_source} and {second_source} both list the {split} split; {SELECT_SPLITS_REMEDY}")


def _assign_splits(directory: DatasetDirectory, entries: Sequence[Entry]) -> list[Entry]:
    """Return one entry for each image and split, including the unsplit entries that are training data."""
    split_entries = [entry for entry in entries if entry.split is not None]
    _check_no_alternative_splits(split_entries)
    split_paths = {entry.path for entry in split_entries}
    unsplit_entries = [entry for entry in entries if entry.path not in split_paths]
    if directory.has_explicit_splits:
        unsplit_entries = []
    if not any(entry.split == "train" for entry in split_entries):
        split = "train" if split_entries else UNSPLIT
        split_entries += [entry._replace(split=split) for entry in unsplit_entries]
    else:
        # Lists may select some images of a table that labels them all.
        shared_sources = {entry.source for entry in entries if entry.path in split_paths}
        for entry in unsplit_entries:
            if entry.source not in shared_sources:
                raise InputError(
                    f"{entry.source}: labels images such as {entry.path.name} that are in no split, though other "
                    f"files have splits; {SELECT_SPLITS_REMEDY}"
                )
    return list({(entry.path, entry.split): entry for entry in split_entries}.values())


def _label_listed_images(
    directory: DatasetDirectory, entries: Sequence[Entry], class_keys: set[str]
) -> list[LabeledImage]:
    """Take the classes of `entries`, which have none, from their directories. `class_keys` are those of the others."""
    paths_by_split = defaultdict(list)
    for entry in entries:
        paths_by_split[entry.split or UNSPLIT].append(entry.path)
    trees = []
    for split, paths in paths_by_split.items():
        common_directory = Path(os.path.commonpath({path.parent for path in paths}))
        # An evaluation split may have only one class, whose directory is then the common one.
        base_directory = common_directory if split == "train" else common_directory.parent
        trees.append((build_image_tree(base_directory, paths), split))
        if split == "train" and not directory.has_explicit_splits:
            class_folders.check_children_are_classes(trees[-1][0], directory.root)
    images = class_folders.read_splits(trees, class_keys)
    return images if not class_keys or class_keys & collect_class_keys(images) else []


def _label_unlisted_images(
    directory: DatasetDirectory, images: Sequence[LabeledImage], paths: Sequence[Path]
) -> list[LabeledImage]:
    """Label those of `paths` that are in the class directories of a split that `images` lack."""
    splits = {image.split for image in images}
    if splits.isdisjoint(("train", UNSPLIT)):
        unlisted_images = class_folders.label_by_directories(directory, paths) if paths else []
        return [
            image._replace(split="train") if image.split == UNSPLIT else image
            for image in unlisted_images
            if image.split not in splits
        ]
    class_keys = collect_class_keys(images)
    class_directories = {
        parent for parent in {path.parent for path in paths} if create_class_key(parent.name) in class_keys
    }
    split_by_directory = {parent: directory.infer_split(parent.parent) for parent in class_directories}
    return [
        LabeledImage(path, (path.parent.name,), split)
        for path in paths
        if (split := split_by_directory.get(path.parent)) in ("val", "test") and split not in splits
    ]


def _check_table_is_complete(images: Sequence[LabeledImage], omitted_paths: Sequence[Path]) -> None:
    """Raise `InputError` if a table covers only a part of what could be class directories."""
    class_keys = collect_class_keys(images)
    directories = {image.path.parent for image in images}
    paths = [path for path in omitted_paths if create_class_key(path.parent.name) in class_keys]
    neighbor_paths = [path for path in omitted_paths if path.parent in directories]
    if len({path.parent.name for path in omitted_paths}) > 1 and len(neighbor_paths) > len(images):
        paths = neighbor_paths
    if len(paths) > 1:
        raise InputError(
            f"{images[0].source}: omits {len(paths)} images in what could be class directories, such as {paths[0]}; "
            "add them, pass --data.layout folders to read only the directory names, "
            "or pass --data.label_column NAME to read only the table"
        )


def combine_entries(directory: DatasetDirectory, entries: Sequence[Entry], may_omit_images: bool = True) -> Labels:
    """Return the dataset that `entries` describe, and mark the images that it omits.

    Args:
        directory: The dataset.
        entries: Those of all its tables and lists.
        may_omit_images: Whether entries without splits may cover only some images of the class directories.
    """
    entries = _remove_withheld_labels(entries)
    image_by_path = _collect_labels(directory, entries)
    split_entries = _assign_splits(directory, entries)
    images = [
        image_by_path[entry.path]._replace(split=entry.split or UNSPLIT)
        for entry in split_entries
        if entry.path in image_by_path
    ]
    listed_paths = {entry.path for entry in split_entries}
    unlisted_paths = [
        path for path in directory.image_files if path not in listed_paths and path not in directory.skip_reasons
    ]
    unlabeled_entries = [entry for entry in split_entries if entry.path not in image_by_path]
    images += _label_listed_images(directory, unlabeled_entries, collect_class_keys(images))

    unlisted_images = _label_unlisted_images(directory, images, unlisted_paths)
    used_paths = {image.path for image in images + unlisted_images}
    omitted_paths = [path for path in unlisted_paths if path not in used_paths]
    if not may_omit_images and all(image.split == UNSPLIT for image in images):
        _check_table_is_complete(images, omitted_paths)
    if unlisted_images:
        images = [image._replace(split="train") if image.split == UNSPLIT else image for image in images]

    for path in omitted_paths:
        directory.mark_skipped(path, "no label table or list in use names it")
    for entry in unlabeled_entries:
        if entry.path not in used_paths:
            directory.mark_skipped(entry.path, f"has no label in {entry.source.name}, and no class directory")
    return create_labels(images + unlisted_images)
