"""Class names: their spelling, and the files that map class indices to names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.records import LabeledImageRecord, Labels
from partwise.errors import InputError
from partwise.io.coco import normalize_name
from partwise.io.images import IMAGE_SUFFIXES

NAMES_STEM_PATTERN = (
    r"_?classes|categories|names|synsets?|synset_words"
    r"|(?:class|category|label)(?:es|s)?[ _-]?(?:names?|list|map|ind|index)"
)
NAMES_FILE_PATTERN = re.compile(rf"(?:{NAMES_STEM_PATTERN}|(?:class[ _-]?)?labels?)\.txt|.*\.names", re.IGNORECASE)
NAMES_TABLE_PATTERN = re.compile(rf"(?:{NAMES_STEM_PATTERN})\.[ct]sv", re.IGNORECASE)
LABEL_FILE_PATTERN = re.compile("label|class|annotation|truth|^train$", re.IGNORECASE)
# A line is a name, or a name with its index before or after it.
INDEXED_NAME_PATTERNS = (
    re.compile(r"(?P<index>\d+)[\s,;:]+(?P<name>.+)"),
    re.compile(r"(?P<name>.+?)[\s,;:]+(?P<index>\d+)"),
)
UNSPLIT = "all"
UNLABELED_NAMES = ("unlabeled", "unlabelled")  # Roboflow exports images without a class under this name.


class LabeledImage(NamedTuple):
    """An image with its class names as the dataset spells them. `source` is the table or list that gives them."""

    path: Path
    labels: tuple[str, ...]
    split: str = UNSPLIT
    source: Path | None = None


def create_class_key(name: str) -> str:
    """Return the same string for names that differ only in letter case or in Unicode normalization."""
    return normalize_name(name).casefold()


def collect_class_keys(images: Iterable[LabeledImage]) -> set[str]:
    return {create_class_key(name) for name in {name for image in images for name in image.labels}}


def _get_sort_key(image: LabeledImage) -> tuple[list[str], str, tuple[str, ...]]:
    return sorted(map(create_class_key, image.labels)), create_class_key(image.path.stem), image.path.parts


def create_labels(images: Sequence[LabeledImage]) -> Labels:
    """Sort `images` into their splits, and merge class names that have the same key."""
    name_by_key: dict[str, str] = {}
    # The training split comes first, so that its spelling is used.
    for image in sorted(images, key=lambda image: image.split != "train"):
        for name in image.labels:
            if name.encode(errors="replace").decode() != name:
                raise InputError(f"{str(image.path)!a}: its class directory is not named in UTF-8; rename it")
            name_by_key.setdefault(create_class_key(name), normalize_name(name))

    splits = defaultdict(list)
    for image in sorted(images, key=_get_sort_key):
        names = {name_by_key[create_class_key(name)] for name in image.labels}
        splits[image.split].append(LabeledImageRecord(image.path, tuple(sorted(names))))
    return Labels(dict(splits))


def _parse_indexed_names(lines: Sequence[str]) -> dict[int, str] | None:
    """Return the name of each index, or None unless every line has a different index and a name."""
    for pattern in INDEXED_NAME_PATTERNS:
        matches = [match for match in map(pattern.fullmatch, lines) if match is not None]
        name_by_index = {int(match["index"]): match["name"].strip('"') for match in matches}
        # The numbers in names such as `Boeing 737` are not consecutive indices.
        if len(name_by_index) == len(lines) > 0 and max(name_by_index) <= len(lines):
            return name_by_index
    return None


def read_names_table(path: Path) -> dict[int, str] | None:
    """Return the names in a table such as `classes.csv` with a row for each class, or None for any other file."""
    if not NAMES_TABLE_PATTERN.fullmatch(path.name):
        return None
    lines = read_lines(path)
    if any(suffix in line.lower() for line in lines[-1:] for suffix in IMAGE_SUFFIXES):
        return None  # Roboflow's `_classes.csv` is a label table.
    name_by_index = _parse_indexed_names(lines) or _parse_indexed_names(lines[1:])
    # A table of image ids repeats its class names.
    return name_by_index if name_by_index and len(set(name_by_index.values())) == len(name_by_index) else None


def _parse_names_file(path: Path, indices: Collection[int]) -> dict[int, str]:
    """Return the name of each index. Lines without an index count from 0, or from 1 if `indices` end at their count."""
    lines = read_lines(path)
    name_by_index = read_names_table(path) or _parse_indexed_names(lines)
    if name_by_index is not None:
        return name_by_index
    is_one_based = min(indices) > 0 and max(indices) == len(lines)
    return dict(enumerate(lines, start=int(is_one_based)))


def _read_class_names(directory: DatasetDirectory, indices: Collection[int]) -> dict[int, str] | None:
    """Return the names of `indices` from a file such as `classes.txt`, or None if there is no such file."""
    paths = [
        path
        for path in directory.files
        if (NAMES_FILE_PATTERN.fullmatch(path.name) or read_names_table(path))
        and path not in directory.used_files
        and path not in directory.skip_reasons
    ]
    if not paths:
        return None
    name_by_index = _parse_names_file(paths[0], indices)
    for path in paths[1:]:
        if _parse_names_file(path, indices) != name_by_index:
            raise InputError(f"{paths[0]} and {path} give different names to the class indices; remove one")
    unnamed_indices = set(indices) - name_by_index.keys()
    if unnamed_indices:
        raise InputError(
            f"{paths[0]}: has {len(name_by_index)} class names, and none for the class index {min(unnamed_indices)}; "
            "add the name, or remove the file to use the indices as names"
        )
    index_by_key: dict[str, int] = {}
    for index, name in name_by_index.items():
        first_index = index_by_key.setdefault(create_class_key(name), index)
        if first_index != index:
            raise InputError(f"{paths[0]}: the class indices {first_index} and {index} are both '{name}'; rename one")
    directory.mark_used(*paths)
    return name_by_index


def _match_indices_to_directories(images: Sequence[LabeledImage]) -> dict[int, str] | None:
    """Return the directory name of each index, if the training images have exactly one directory for each."""
    if any(len(image.labels) != 1 for image in images):
        return None
    train_images = [image for image in images if image.split in ("train", UNSPLIT)]
    pairs = {(int(image.labels[0]), image.path.parent.name) for image in train_images}
    name_by_index = dict(pairs)
    index_by_name = {name: index for index, name in pairs}
    if not len(pairs) == len(name_by_index) == len(index_by_name) > 1:
        return None
    for image in images:
        index = int(image.labels[0])
        directory_index = index_by_name.get(image.path.parent.name, index)
        if directory_index != index:
            raise InputError(
                f"{image.source}: gives {image.path} the class index {index}, but the training images in "
                f"'{image.path.parent.name}' have {directory_index}; use the same indices in all splits"
            )
        if index not in name_by_index:
            return None
    return name_by_index


def resolve_class_indices(directory: DatasetDirectory, images: Sequence[LabeledImage]) -> list[LabeledImage]:
    """If all labels are integers, replace them by the names from a names file, or else from the class directories."""
    labels = {label for image in images for label in image.labels}
    if not labels or not all(label.isdecimal() for label in labels):
        return list(images)
    listed_names = _read_class_names(directory, {int(label) for label in labels})
    directory_names = _match_indices_to_directories(images)
    name_by_index = listed_names or directory_names
    if name_by_index is None:
        return list(images)
    if listed_names and directory_names:
        # A names file may list the class directories in another order than the indices have.
        listed_keys = set(map(create_class_key, listed_names.values()))
        if listed_keys.issuperset(map(create_class_key, directory_names.values())):
            name_by_index = directory_names
    return [image._replace(labels=tuple(name_by_index[int(label)] for label in image.labels)) for image in images]
