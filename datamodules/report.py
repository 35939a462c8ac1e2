"""What a DataModule reads from its root: the samples of each split, and every file that it skips."""

import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from datamodules.part_source import PartSource
from datamodules.readers import Annotations, Labels
from datamodules.readers.accounting.annotation_formats import ANNOTATION_SUFFIXES
from datamodules.readers.accounting.inventory import OTHER_FILE_REASON, get_record_files
from datamodules.readers.directory import DatasetDirectory
from datamodules.splitting import EmptyHoldoutError, Split
from partwise.errors import InputError
from partwise.io.files import is_ignored_file
from partwise.io.images import IMAGE_SUFFIXES
from partwise.scenes import CategorizationSample, DetectionSample

Sample = DetectionSample | CategorizationSample

HIDDEN_FILE_REASON = "a hidden or system file, or in such a directory"
UNLISTED_DIRECTORY_NAMES = (".git", ".venv")  # Each is reported as one entry.

log = logging.getLogger("partwise")


@dataclass(frozen=True)
class DatasetReport:
    """The data that a run would use.

    Attributes:
        root: The dataset directory.
        layout: The name of the built-in reader, or None if the DataModule reads the files itself.
        classes: The part names or the categories.
        samples: The unoccluded samples of each split.
        held_out_splits: The splits that are drawn from the dataset's training or unsplit images.
        skipped_files: The reason for each file below `root` that is not used.
    """

    root: Path
    layout: str | None
    classes: list[str]
    samples: dict[str, list[Sample]]
    held_out_splits: list[str]
    skipped_files: dict[Path, str]

    def get_file_name(self, path: Path) -> str:
        """Return `path` relative to `root`, with forward slashes."""
        return os.path.relpath(path, self.root).replace(os.sep, "/")


def _iterate_hidden_files(root: Path) -> Iterator[Path]:
    """Yield the files that readers ignore by name. Of an ignored directory, only images and annotation files count."""
    for parent, directory_names, file_names in root.walk():
        yield from (parent / name for name in directory_names if name in UNLISTED_DIRECTORY_NAMES)
        directory_names[:] = [name for name in directory_names if name not in UNLISTED_DIRECTORY_NAMES]
        if any(map(is_ignored_file, parent.parts[len(root.parts) :])):
            paths = (parent / name for name in file_names)
            yield from (path for path in paths if path.suffix.lower() in (*IMAGE_SUFFIXES, *ANNOTATION_SUFFIXES))
        else:
            yield from (parent / name for name in file_names if is_ignored_file(name))


def _describe_unread_files(root: Path, record_files: Collection[Path], class_name: str) -> dict[Path, str]:
    """Return the reason for each file that is not among the `record_files` of a DataModule with its own `read`."""
    directory = DatasetDirectory(root)
    reasons = {path: reason for path, reason in directory.output_files.items() if path not in record_files}
    for path in directory.files:
        if path not in record_files:
            is_data_file = path.suffix.lower() in (*IMAGE_SUFFIXES, *ANNOTATION_SUFFIXES)
            reasons[path] = f"no record of {class_name} refers to it" if is_data_file else OTHER_FILE_REASON
    return reasons


def _find_skipped_files(
    data: Any, dataset: Annotations | Labels, root: Path, sample_paths: Collection[Path], is_subclass: bool
) -> dict[Path, str]:
    """Complete the reader's `skipped_files` with the hidden files, and with the images that became no sample."""
    record_files = get_record_files(dataset)
    reasons = {}
    if is_subclass and root.is_dir():
        unread_files = _describe_unread_files(root, record_files, type(data).__name__)
        # A built-in reader has accounted for the other files, but the subclass may have removed records.
        reasons = {
            path: reason
            for path, reason in unread_files.items()
            if dataset.layout is None or path.suffix.lower() in IMAGE_SUFFIXES
        }
    reasons |= {path: reason for path, reason in dataset.skipped_files.items() if path not in record_files}

    for records in dataset.splits.values():
        for record in records:
            if record.image not in sample_paths:
                reasons[record.image] = "in a split that this run does not use, or a copy of an image in another split"
    reasons |= {path: HIDDEN_FILE_REASON for path in _iterate_hidden_files(root) if path not in record_files}
    return dict(sorted(reasons.items(), key=lambda item: item[0].parts))


def _read_unoccluded_samples(data: PartSource) -> dict[str, list[Sample]]:
    """Return the samples at level 0. Placing occluders is slow, but the files that the levels need are validated."""
    if data.occluders is not None and max(data.val_levels) > 0:
        data.load_occluders("val")
    if data.occluders is not None and max(data.levels) > 0:
        data.load_occluders("test")
    data.val_levels = [0]
    data.levels = sorted({0, *data.levels}) if data.uses_stored_occlusion() else [0]
    samples: dict[str, list[Sample]] = {split: [] for split in get_args(Split)}
    try:
        for split in get_args(Split):
            samples[split] += [sample for sample in data.get_samples(split) if sample.level == 0]
    except EmptyHoldoutError as error:  # The first annotated image is worth checking before the others are drawn.
        log.warning("`partwise train` would stop: %s", error)
    return samples


def _find_held_out_splits(dataset: Annotations | Labels, samples: dict[str, list[Sample]]) -> list[str]:
    training_paths = {record.image for split in ("train", "all") for record in dataset.splits.get(split, [])}
    return [
        split
        for split in ("val", "test")
        if samples[split] and all(sample.path in training_paths for sample in samples[split])
    ]


def create_report(data: Any) -> DatasetReport:
    """Read and validate all samples of `data`, a new `PartSource` or `CategoryData`, whose levels are reset."""
    if not hasattr(type(data), "annotations"):
        raise InputError(f"data must be a subclass of PartData or CategoryData, got {type(data).__name__}")
    if isinstance(data, PartSource):
        samples = _read_unoccluded_samples(data)
        classes = data.part_names
    else:
        samples = {split: data.get_samples(split) for split in get_args(Split)}
        classes = data.categories

    dataset = data.annotations
    held_out_splits = _find_held_out_splits(dataset, samples)
    root = Path(data.root).expanduser()
    sample_paths = {sample.path for split_samples in samples.values() for sample in split_samples}
    is_subclass = not type(data).__module__.startswith("datamodules.")
    skipped_files = _find_skipped_files(data, dataset, root, sample_paths, is_subclass)
    return DatasetReport(root, dataset.layout, list(classes), samples, held_out_splits, skipped_files)
