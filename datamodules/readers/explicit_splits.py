"""Regrouping of a reader's records by the splits that the user named."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.records import LabeledImageRecord, Record
from partwise.errors import InputError


def _find_record_split_path(record: Record | LabeledImageRecord, directory: DatasetDirectory) -> Path | None:
    """Return the named path that contains the record's image or annotation file, and the deeper one if both do."""
    record_paths = [record.source, record.image] if isinstance(record, Record) else [record.image]
    if record_paths[0] in directory.split_by_path:
        return record_paths[0]
    split_paths = [directory.find_split_path(path) for path in record_paths]
    return max(filter(None, split_paths), key=lambda path: len(path.parts), default=None)


def regroup_records[R: (Record, LabeledImageRecord)](
    splits: Mapping[str, list[R]], directory: DatasetDirectory
) -> dict[str, list[R]]:
    """Return the records of `splits` under the splits of `directory.split_by_path`, without those that are in none."""
    split_paths = {
        split: [_find_record_split_path(record, directory) for record in records] for split, records in splits.items()
    }
    # A named path that contains no record is a list or a table, whose records the reader has assigned.
    list_paths = directory.split_by_path.keys() - {path for paths in split_paths.values() for path in paths}
    listed_splits = {directory.split_by_path[path] for path in list_paths}

    regrouped_splits: dict[str, list[R]] = defaultdict(list)
    for split, records in splits.items():
        for record, split_path in zip(records, split_paths[split], strict=True):
            if split in listed_splits:
                regrouped_splits[split].append(record)
            elif split_path is not None:
                regrouped_splits[directory.split_by_path[split_path]].append(record)
    return dict(regrouped_splits)


def check_named_splits_exist(splits: Mapping[str, object], directory: DatasetDirectory, layout: str) -> None:
    """Raise `InputError` if the user named a split that is not among `splits`."""
    for path, split in directory.split_by_path.items():
        if split not in splits:
            raise InputError(
                f"data.splits.{split}: {path} has no annotated image in the {layout} layout; "
                "name an annotation file, a list of images, or a directory"
            )
