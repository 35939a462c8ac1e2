"""Text files with an image on each line: `path` as MIT67 has them, or `path class_index` as Caffe does."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.labels.class_names import LABEL_FILE_PATTERN, create_class_key
from datamodules.readers.labels.image_names import ImageNames, has_image_suffix
from datamodules.readers.labels.label_cells import normalize_cell
from datamodules.readers.labels.label_entries import Entry, combine_entries, infer_entry_splits, infer_file_split
from datamodules.readers.records import Labels
from datamodules.readers.split_names import SPLIT_BY_KEYWORD, KeywordSplits
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import split_path
from partwise.io.images import IMAGE_SUFFIXES

SUFFIX_PATTERN = "|".join(map(re.escape, sorted(IMAGE_SUFFIXES)))
PATH_AND_VALUE_PATTERN = re.compile(rf"[\"']?(.+?(?:{SUFFIX_PATTERN}))[\"']?(?:[\s,;]+(.*))?", re.IGNORECASE)
INDEX_AND_PATH_PATTERN = re.compile(r"(\d+)[\s,;]+(.+)")
SEPARATOR_PATTERN = re.compile(r"[\s,;]+")
NUMBERS_PATTERN = re.compile(r"[-\d.]+(?:[\s,;]+[-\d.]+)+")
CREDITS_FILE_PATTERN = re.compile("credit|licen[cs]e|attribution|readme|caption")
SAMPLE_CHARACTER_COUNT = 4096
MIN_LINE_COUNT_FOR_REPEATS = 10  # Class indices repeat within this many lines, and line numbers do not.


class _Line(NamedTuple):
    name: str
    value: str  # What follows the name


def _parse_line(line: str, image_names: ImageNames) -> _Line:
    """Split `line` after the image's path, which may contain spaces and may lack its suffix."""
    match = PATH_AND_VALUE_PATTERN.fullmatch(line)
    if match is not None:
        return _Line(match[1], (match[2] or "").strip("\"' \t,;"))
    if line not in image_names:
        for separator in reversed(list(SEPARATOR_PATTERN.finditer(line))):
            if line[: separator.start()] in image_names:
                return _Line(line[: separator.start()], line[separator.end() :])
    return _Line(line, "")


def _parse_lines(lines: list[str], directory: DatasetDirectory, image_names: ImageNames) -> list[_Line]:
    """Parse `lines`, without comments and a header."""
    parsed_lines = [_parse_line(line, image_names) for line in lines]
    parsed_lines = [line for line in parsed_lines if not line.name.startswith("#") or line.name in image_names]
    if any(has_image_suffix(line.name) for line in parsed_lines):
        while not has_image_suffix(parsed_lines[0].name) and parsed_lines[0].name not in image_names:
            del parsed_lines[0]

    matches = [INDEX_AND_PATH_PATTERN.fullmatch(line.name) for line in parsed_lines if not line.value]
    if matches and len(matches) == len(parsed_lines) and all(matches):
        # The index comes first, unless it is part of a name such as `01 cats`.
        first_component = split_path(parsed_lines[0].name)[0]
        if first_component not in image_names and not any(first_component in path.parts for path in directory.files):
            return [_Line(match[2], match[1]) for match in matches if match is not None]
    return parsed_lines


def _parse_label(line: _Line, path: Path) -> str:
    """Return the class index or name. Tiny ImageNet follows it with a box."""
    label, _, remainder = line.value.partition("\t")
    if NUMBERS_PATTERN.fullmatch(line.value) or (remainder and not NUMBERS_PATTERN.fullmatch(remainder)):
        raise InputError(
            f"{path}: '{line.name}' is followed by several values ('{line.value}'), and not by one class; "
            "keep one, or save the list as a CSV file with a header for each column"
        )
    return normalize_cell(label.strip())


def _is_image_list(path: Path, directory: DatasetDirectory, image_names: ImageNames) -> bool:
    """Return whether `path` is named for a split and nothing else, or starts with images and their split or class."""
    stem = path.stem.casefold()
    if stem in image_names and stem not in SPLIT_BY_KEYWORD:
        return False  # It holds one image's caption or boxes.
    if CREDITS_FILE_PATTERN.search(stem):
        return False
    if path in directory.split_by_path or KeywordSplits([]).infer_split([path.name]) is not None:
        return True
    # Any text file gets here, whatever its encoding.
    with wrap_read_errors(path, "list"), path.open(encoding="utf-8-sig", errors="replace") as file:
        sample_lines = file.read(SAMPLE_CHARACTER_COUNT).splitlines()
    sample_lines = [line.strip() for line in sample_lines if line.strip()]
    lines = _parse_lines(sample_lines, directory, image_names)
    # The index in a names file's `0 cat` also matches `0.jpg`.
    image_lines = [
        line for line in lines if line.name in image_names and (line.value.isdecimal() or not line.name.isdecimal())
    ]
    if infer_file_split(directory, path) is not None:
        return 2 * len(image_lines) > len(sample_lines)
    values = [line.value for line in image_lines if line.value and not NUMBERS_PATTERN.fullmatch(line.value)]
    # Descriptions do not repeat.
    are_values_classes = len(set(values)) < len(values) or all(value.isdecimal() for value in values)
    return 2 * len(values) > len(sample_lines) and are_values_classes


def _find_text_files(directory: DatasetDirectory) -> list[Path]:
    return directory.find_files(".txt") + directory.find_files(".list")


def _find_lists(directory: DatasetDirectory, image_names: ImageNames) -> list[Path]:
    paths = [path for path in _find_text_files(directory) if _is_image_list(path, directory, image_names)]
    splits = [directory.infer_split(path) for path in paths]
    if splits.count("train") > 1 and "val" in splits and not directory.has_explicit_splits:
        for path in paths:
            if "trainval" in re.sub("[ _-]", "", path.stem.lower()):
                directory.mark_skipped(path, "repeats the train and val lists")
    return [path for path in paths if path not in directory.skip_reasons]


def _check_values_are_classes(path: Path, image_paths: Sequence[Path], values: Sequence[str]) -> None:
    """Raise `InputError` if a list, whose name says nothing, has text that could be metadata of class directories."""
    directory_keys = {create_class_key(image_path.parent.name) for image_path in image_paths}
    value_keys = set(map(create_class_key, values))
    if len(directory_keys) > 1 and directory_keys.isdisjoint(value_keys) and not "".join(value_keys).isdecimal():
        raise InputError(
            f"{path}: the classes could be its values, such as '{values[0]}', or the images' directories; "
            "rename it to labels.txt, or take the classes from the directory names with --data.layout folders"
        )


def _read_list(path: Path, directory: DatasetDirectory, image_names: ImageNames) -> list[Entry]:
    lines = _parse_lines(read_lines(path), directory, image_names)
    if not lines:
        raise InputError(f"{path}: this list is empty")
    image_paths = image_names.locate([line.name for line in lines], path)
    labels = [_parse_label(line, path) for line in lines]
    if any(labels) and not all(labels):
        raise InputError(f"{path}: '{lines[labels.index('')].name}' has no class, though other lines have one")
    directory.mark_used(path)

    splits = infer_entry_splits(directory, path, image_paths, labels)
    if directory.infer_split(path) is None and not LABEL_FILE_PATTERN.search(path.stem):
        _check_values_are_classes(path, image_paths, labels)
    labels_by_key: dict[tuple[Path, str | None], dict[str, None]] = {}
    for image_path, split, label in zip(image_paths, splits, labels, strict=True):
        labels_by_key.setdefault((image_path, split), {})[label] = None
    return [
        Entry(image_path, tuple(names) if all(names) else None, split, path)
        for (image_path, split), names in labels_by_key.items()
    ]


def read_entries(directory: DatasetDirectory, image_names: ImageNames) -> list[Entry]:
    """Return the entries of all lists below `directory`."""
    entries = [
        entry for path in _find_lists(directory, image_names) for entry in _read_list(path, directory, image_names)
    ]
    train_labels = [entry.labels for entry in entries if entry.labels and entry.split in ("train", None)]
    is_constant = len(set(train_labels)) == 1
    are_line_numbers = len(set(train_labels)) == len(train_labels) >= MIN_LINE_COUNT_FOR_REPEATS
    if (is_constant or are_line_numbers) and all(labels[0].isdecimal() for labels in train_labels):
        # These numbers give no classes, so the directories must.
        return [entry._replace(labels=None) for entry in entries if entry.split is not None]
    return entries


def read_labels(directory: DatasetDirectory) -> Labels | None:
    """Read lists such as `train.txt`. Where they have only paths, the classes come from the directory names."""
    entries = read_entries(directory, ImageNames(directory)) if _find_text_files(directory) else []
    return combine_entries(directory, entries) if entries else None
