"""Text files that list the images of a split, such as VOC's `ImageSets/Main/train.txt` and Darknet's `valid.txt`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.parts.merging import CVAT_DEFAULT_SUBSET, PROVISIONAL_SPLITS, TRAINVAL, infer_file_split
from datamodules.readers.parts.shapes import ImageAnnotation
from partwise.errors import InputError
from partwise.io.files import split_path
from partwise.io.images import IMAGE_SUFFIXES

ENTRY_SUFFIXES = {*IMAGE_SUFFIXES, ".xml", ".json", ".txt", ".mat"}
FLAGGED_LINE_PATTERN = re.compile(r".+\s(-1|0|1)")  # A line of a VOC class list


def _create_key(name: str) -> tuple[str, ...]:
    """Return the case-folded components of a path, without the suffix of an image or annotation file."""
    stem, _, suffix = name.casefold().rpartition(".")
    return split_path(stem if f".{suffix}" in ENTRY_SUFFIXES else name.casefold())


class ListResolver:
    """Finds the entries of `images` that the lines of a list file name."""

    def __init__(self, directory: DatasetDirectory, images: Sequence[ImageAnnotation]) -> None:
        self._images = images
        self._root_depth = len(directory.root.parts)

    @cached_property
    def _indices_by_key(self) -> dict[tuple[str, ...], list[int]]:
        """Each entry under every trailing part of the paths of its image and its annotation file."""
        indices_by_key = defaultdict(list)
        for index, image in enumerate(self._images):
            paths = (image.record.image, image.record.source)
            keys = [_create_key("/".join(path.parts[self._root_depth :])) for path in paths]
            for trailing_key in {key[start:] for key in keys for start in range(len(key))}:
                indices_by_key[trailing_key].append(index)
        return indices_by_key

    def _find_indices(self, name: str) -> list[int]:
        key = _create_key(name)
        trailing_keys = (key[start:] for start in range(len(key)))
        return next((self._indices_by_key[key] for key in trailing_keys if key in self._indices_by_key), [])

    def has_entry(self, line: str) -> bool:
        return bool(self._find_indices(line))

    def resolve_line(self, line: str, list_path: Path) -> list[int]:
        """Return the indices of the entries for one image: the one that `line` names, or the nearest of several.

        A line is a stem or a path, possibly from another machine. The path of the annotation file may follow it.
        """
        indices = self._find_indices(line) or self._find_indices(line.split()[0])
        if len(indices) > 1:
            for ancestor in list_path.parents:
                near_indices = [index for index in indices if self._images[index].record.image.is_relative_to(ancestor)]
                if near_indices:
                    indices = near_indices
                    break
            first_path, *other_paths = dict.fromkeys(self._images[index].record.image for index in indices)
            if other_paths:
                raise InputError(f"{list_path}: '{line}' could be {first_path} or {other_paths[0]}; list their paths")
        return indices


def _is_voc_list(path: Path) -> bool:
    return path.parent.match("imagesets/main", case_sensitive=False) or path.parent.name.lower() == "imagesets"


def _find_list_candidates(directory: DatasetDirectory, annotation_paths: Iterable[Path]) -> list[Path]:
    """Return the text files whose location or name is that of a split list."""
    paths = sorted(set(directory.find_files(".txt")).difference(annotation_paths))
    if directory.has_explicit_splits:
        return [path for path in paths if path in directory.split_by_path]
    candidates = []
    for path in paths:
        if _is_voc_list(path):
            candidates.append(path)
        elif path.parent.parent.name.lower() == "imagesets":
            directory.mark_skipped(path, "a list for another task than detection")
        elif directory.infer_split(directory.root / path.name) is not None:
            candidates.append(path)
    return candidates


def _find_split_lists(
    directory: DatasetDirectory, images: Sequence[ImageAnnotation], resolver: ListResolver
) -> dict[Path, str | None]:
    """Return the split of each list file. It is None for a list in `ImageSets` with an unknown name."""
    split_by_list = {}
    for path in _find_list_candidates(directory, (image.record.source for image in images)):
        lines = read_lines(path)
        if lines and all(FLAGGED_LINE_PATTERN.fullmatch(line) and not resolver.has_entry(line) for line in lines):
            directory.mark_skipped(path, "a list of image-level labels")
        elif _is_voc_list(path) or any(resolver.resolve_line(line, path) for line in lines):
            split_by_list[path] = infer_file_split(directory, path)

    splits = set(split_by_list.values())
    if splits >= {TRAINVAL, "val", "test"} and "train" not in splits:  # VOC's protocol is to train on `trainval`.
        for path in [path for path, split in split_by_list.items() if split == "val"]:
            directory.mark_skipped(path, "the trainval list contains its images")
            del split_by_list[path]
    return split_by_list


def resolve_lists(
    directory: DatasetDirectory, resolver: ListResolver, list_paths: Iterable[Path], require_annotations: bool
) -> dict[Path, list[int]]:
    """Return the indices of the entries that each list names. With `require_annotations`, every line must have one."""
    indices_by_list: dict[Path, list[int]] = {}
    for list_path in list_paths:
        directory.mark_used(list_path)
        indices_by_list[list_path] = []
        for line in dict.fromkeys(read_lines(list_path)):
            indices = resolver.resolve_line(line, list_path)
            if not indices and require_annotations:
                raise InputError(f"{list_path}: lists '{line}', whose annotation file or image is missing")
            indices_by_list[list_path] += indices
    return indices_by_list


def assign_splits(
    directory: DatasetDirectory,
    images: Sequence[ImageAnnotation],
    indices_by_split: Mapping[str | None, Sequence[int]],
) -> list[ImageAnnotation]:
    """Return the listed `images` in list order, followed by the rest, which are for training if any list has a split.

    Args:
        directory: The dataset. Its directory names have priority for the images that are not listed.
        images: The entries, without splits.
        indices_by_split: The indices of the listed entries.
    """
    assigned_images = []
    assigned_indices: set[int] = set()
    for split in sorted(indices_by_split, key=lambda split: (split in PROVISIONAL_SPLITS, split is None)):
        for index in dict.fromkeys(indices_by_split[split]):
            if split is not None and not (split == TRAINVAL and index in assigned_indices):
                assigned_images.append(images[index]._replace(split=split))
                assigned_indices.add(index)

    has_splits = bool(assigned_indices) and not directory.has_explicit_splits
    unknown_split_indices = set(indices_by_split.get(None, ()))
    infer_split = cache(directory.infer_split)
    for index, image in enumerate(images):
        if index not in assigned_indices:
            source_directory = image.record.source.parent
            is_for_training = has_splits and index not in unknown_split_indices
            split = infer_split(source_directory) or (TRAINVAL if is_for_training else None)
            assigned_images.append(image._replace(split=split))
    return assigned_images


def read_split_lists(
    directory: DatasetDirectory, images: Sequence[ImageAnnotation], require_annotations: bool
) -> dict[str | None, list[int]]:
    """Return the indices of the `images` that the list files name, by split."""
    resolver = ListResolver(directory, images)
    split_by_list = _find_split_lists(directory, images, resolver)
    indices_by_split: dict[str | None, list[int]] = defaultdict(list)
    for list_path, indices in resolve_lists(directory, resolver, split_by_list, require_annotations).items():
        if split_by_list[list_path] is not None or list_path.stem != CVAT_DEFAULT_SUBSET:
            indices_by_split[split_by_list[list_path]] += indices
    return indices_by_split


def apply_split_lists(
    directory: DatasetDirectory, images: Sequence[ImageAnnotation], require_annotations: bool
) -> list[ImageAnnotation]:
    """Give `images`, which have one annotation file each, the splits of the list files or of their directories."""
    return assign_splits(directory, images, read_split_lists(directory, images, require_annotations))
