"""VOC's list files, one for each class and split: `ImageSets/Main` for objects and `ImageSets/Action` for people."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.directory import DatasetDirectory, read_lines
from datamodules.readers.parts.voc import read_objects
from datamodules.readers.records import LabeledImageRecord, Labels
from datamodules.readers.split_names import SPLIT_BY_KEYWORD, KeywordSplits
from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import normalize_name

YEAR_BY_DIRECTORY_NAME = {"voc2007": 2007, "voc2012": 2012}
POSITIVE_FLAG = 1
NEGATIVE_FLAG = -1
DIFFICULT_FLAG = 0  # The image has only difficult objects of the class.

_ListPaths = dict[str, Path]  # By class name
_SampleKey = tuple[str, ...]  # An image id, followed in an action list by a 1-based person number


class _ListEntry(NamedTuple):
    """What the lists of one split say about one sample."""

    key: _SampleKey
    flag_by_class: dict[str, int]
    image_path: Path
    annotation_path: Path

    def get_classes(self, flag: int) -> tuple[str, ...]:
        return tuple(name for name, class_flag in self.flag_by_class.items() if class_flag == flag)


def _is_in_task_directory(path: Path, task: str, year: int | None) -> bool:
    """Return whether `path` is in `ImageSets/TASK`, and not in the tree of another year."""
    parent = path.absolute().parent
    if not parent.match(f"imagesets/{task}", case_sensitive=False):
        return False
    directory_year = YEAR_BY_DIRECTORY_NAME.get(parent.parent.parent.name.lower())
    return year is None or directory_year in (None, year)


def _find_class_lists(directory: DatasetDirectory, task: str, year: int | None) -> dict[str, _ListPaths]:
    """Return the list files by split. The test lists may be in another tree, since they have their own archive."""
    lists_by_split: dict[str, _ListPaths] = defaultdict(dict)
    paths = [path for path in directory.find_files(".txt") if _is_in_task_directory(path, task, year)]
    keyword_splits = KeywordSplits(path.stem.rpartition("_")[2] for path in paths)
    for path in paths:
        class_name, _, keyword = path.stem.rpartition("_")
        if not class_name or keyword.lower() not in SPLIT_BY_KEYWORD:
            continue
        split = "trainval" if keyword.lower() == "trainval" else str(keyword_splits.infer_split([keyword]))
        first_path = lists_by_split[split].setdefault(normalize_name(class_name), path)
        if first_path.parent == path.parent and first_path != path:
            raise InputError(f"{first_path} and {path} both list the {split} split; remove one")
        if first_path != path:
            raise InputError(
                f"{first_path} and {path} belong to two datasets; "
                "set --data.root to the directory of one, or set --data.layout to voc2007 or voc2012"
            )

    trainval_lists = lists_by_split.pop("trainval", None)
    if trainval_lists and not ("train" in lists_by_split and "val" in lists_by_split):
        lists_by_split.pop("val", None)
        lists_by_split["train"] = trainval_lists
    used_paths = {path for list_paths in lists_by_split.values() for path in list_paths.values()}
    if used_paths:
        for path in set(paths) - used_paths:
            directory.mark_skipped(path, "not one of the class lists that give the splits")

    class_names = {name for list_paths in lists_by_split.values() for name in list_paths}
    for split, list_paths in lists_by_split.items():
        missing_classes = class_names - list_paths.keys()
        if missing_classes:
            list_directory = next(iter(list_paths.values())).parent
            raise InputError(f"{list_directory}: has no {split} list for '{min(missing_classes)}'")
    return lists_by_split


def _parse_class_flags(list_paths: _ListPaths, has_person_numbers: bool) -> dict[_SampleKey, dict[str, int]]:
    """Return each sample's flag for each class."""
    key_length = 2 if has_person_numbers else 1
    key_description = "an image id, a person number" if has_person_numbers else "an image id"
    flags_by_key: dict[_SampleKey, dict[str, int]] = defaultdict(dict)
    for class_name, path in list_paths.items():
        with wrap_read_errors(path, "class list"):
            for line in read_lines(path):
                *key, flag = line.rsplit(maxsplit=key_length)
                if len(key) != key_length or int(flag) not in (POSITIVE_FLAG, NEGATIVE_FLAG, DIFFICULT_FLAG):
                    raise ValueError(f"'{line}' is not {key_description} and 1, -1 or 0")
                flags_by_key[tuple(key)][class_name] = int(flag)
    return flags_by_key


def _read_entries(directory: DatasetDirectory, list_paths: _ListPaths, has_person_numbers: bool) -> list[_ListEntry]:
    """Return the entries of one split, or none if its labels are withheld, as in VOC 2012's test split."""
    flags_by_key = _parse_class_flags(list_paths, has_person_numbers)
    if not any(POSITIVE_FLAG in flag_by_class.values() for flag_by_class in flags_by_key.values()):
        return []
    source = next(iter(list_paths.values()))
    image_paths = directory.locate_images([f"{key[0]}.*" for key in flags_by_key], source, None)
    annotation_directory = source.parents[2] / "Annotations"
    return [
        _ListEntry(key, flag_by_class, image_path, annotation_directory / f"{key[0]}.xml")
        for (key, flag_by_class), image_path in zip(flags_by_key.items(), image_paths, strict=True)
    ]


def _create_image_record(entry: _ListEntry, list_paths: _ListPaths) -> LabeledImageRecord:
    missing_classes = list_paths.keys() - entry.flag_by_class.keys()
    if missing_classes:
        list_path = list_paths[min(missing_classes)]
        raise InputError(f"{list_path}: lacks '{entry.key[0]}', which the other classes' lists have")
    objects = read_objects(entry.annotation_path) if entry.annotation_path.exists() else ()
    labels = entry.get_classes(POSITIVE_FLAG)
    return LabeledImageRecord(entry.image_path, labels, ignored=entry.get_classes(DIFFICULT_FLAG), objects=objects)


def _create_person_record(entry: _ListEntry, _list_paths: _ListPaths) -> LabeledImageRecord:
    """Return the record of one person's box. Every action without the positive flag is a negative."""
    people = [voc_object for voc_object in read_objects(entry.annotation_path) if voc_object.name.lower() == "person"]
    person_number = entry.key[1]
    if not (person_number.isdecimal() and 1 <= int(person_number) <= len(people)):
        raise InputError(
            f"{entry.annotation_path}: has {len(people)} people, but the lists name person {person_number}"
        )
    person = people[int(person_number) - 1]
    return LabeledImageRecord(entry.image_path, entry.get_classes(POSITIVE_FLAG), window=person.box)


def _read_labels(
    directory: DatasetDirectory,
    task: str,
    year: int | None,
    create_record: Callable[[_ListEntry, _ListPaths], LabeledImageRecord],
) -> Labels | None:
    splits = {}
    for split, list_paths in _find_class_lists(directory, task, year).items():
        entries = _read_entries(directory, list_paths, has_person_numbers=task == "action")
        if entries:
            splits[split] = [create_record(entry, list_paths) for entry in entries]
            directory.mark_used(*list_paths.values(), *(entry.annotation_path for entry in entries))
        else:
            for path in list_paths.values():
                directory.mark_skipped(path, f"the {split} lists have no positive flag, so their labels are withheld")
    return Labels(splits, trains_on_val=True) if splits else None


def read_voc_labels(directory: DatasetDirectory, year: int | None = None) -> Labels | None:
    """Read the object classes of each image. `year` selects VOC 2007 or 2012 if `directory` has both."""
    return _read_labels(directory, "main", year, _create_image_record)


def read_action_labels(directory: DatasetDirectory) -> Labels | None:
    """Read the actions of each person, as Willow Actions stores them."""
    return _read_labels(directory, "action", None, _create_person_record)
