"""Accounting for the files that a reader has not used: each is skipped for a reason, or stops the run."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from datamodules.readers.accounting.annotation_formats import (
    ANNOTATION_SUFFIXES,
    AnnotationFile,
    identify_label_annotations,
    identify_part_annotations,
)
from datamodules.readers.accounting.comparison import find_uncovered_image
from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.records import Annotations, Labels, Record
from partwise.errors import InputError
from partwise.io.images import IMAGE_SUFFIXES, open_image

# The benchmarks' archives contain files of these layouts too. PASCAL-Part is extracted into VOC.
BUNDLED_LAYOUTS = {
    "pascal-part": ("voc",),
    "voc2007": ("lists",),
    "voc2012": ("lists",),
    "voc": ("lists",),
    "willow": ("lists",),
    "cub": ("lists",),
}
UNSUPPORTED_IMAGE_SUFFIXES = {".dcm", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".jxl", ".exr"}
UNSUPPORTED_IMAGE_REASON = "an image in an unsupported format, or without a suffix"
OTHER_FILE_REASON = "not an image or annotation file"
UNNAMED_SPLIT_REASON = "in none of the splits that data.splits names"

log = logging.getLogger("partwise")


def get_record_files(dataset: Annotations | Labels) -> set[Path]:
    """Return the images and annotation files that the records of `dataset` refer to."""
    paths = set()
    for records in dataset.splits.values():
        for record in records:
            paths.add(record.image)
            if isinstance(record, Record):
                paths.update((record.source, *record.occluded_image_paths.values()))
    return paths


def _is_unsupported_image(path: Path) -> bool:
    if path.suffix:
        return path.suffix.lower() in UNSUPPORTED_IMAGE_SUFFIXES
    with suppress(InputError), open_image(path):
        return True
    return False


def _format_files(paths: Sequence[Path]) -> str:
    return str(paths[0]) if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"


@dataclass
class Inventory[D: (Annotations, Labels)]:
    """Accounts for every file of a dataset.

    Attributes:
        directory: The dataset's files, with the marks of the reader.
        dataset: The reader's result.
        layout: The reader's name.
        read_layout: Runs the reader of another layout. None if the user chose `layout`, and thereby skips the others.
    """

    directory: DatasetDirectory
    dataset: D
    layout: str
    read_layout: Callable[[str], D | None] | None

    @cached_property
    def _image_stems(self) -> set[str]:
        return {path.stem.casefold() for path in self.directory.image_files}

    def _identify_file(self, path: Path) -> AnnotationFile | None:
        identify = identify_part_annotations if isinstance(self.dataset, Annotations) else identify_label_annotations
        return identify(path, self._image_stems)

    def _find_marked_reason(self, path: Path) -> str | None:
        reasons = self.directory.skip_reasons
        return reasons.get(path) or next((reasons[parent] for parent in path.parents if parent in reasons), None)

    def _is_outside_named_splits(self, path: Path) -> bool:
        return self.directory.has_explicit_splits and self.directory.infer_split(path) is None

    def _describe_unannotated_file(self, path: Path) -> str:
        suffix = path.suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            return UNNAMED_SPLIT_REASON if self._is_outside_named_splits(path) else "no annotation in use names it"
        has_image = path.stem.casefold() in self._image_stems
        if _is_unsupported_image(path):
            # In class directories every image is a labeled sample, unless it is the raw version of another.
            is_labeled = self.layout == "folders" and path.parent != self.directory.root
            if is_labeled and not has_image and not self._is_outside_named_splits(path):
                raise InputError(
                    f"{path}: is {UNSUPPORTED_IMAGE_REASON}, and would be dropped; "
                    "save it as .jpg or .png, or move it out of data.root"
                )
            return UNSUPPORTED_IMAGE_REASON
        is_list = "imagesets" in map(str.lower, path.parts)
        if suffix in ANNOTATION_SUFFIXES and (suffix != ".txt" or has_image or is_list):
            return f"has no annotations that the {self.layout} layout reads"
        return OTHER_FILE_REASON

    def _check_is_duplicate(self, other_layout: str, paths: Sequence[Path], other_dataset: D) -> None:
        image_path = find_uncovered_image(other_dataset, self.dataset)
        if image_path is not None:
            raise InputError(
                f"{self.directory.root}: the layout is ambiguous. It has {self.layout} annotations, and {other_layout} "
                f"annotations in {_format_files(paths)}, which differ from them for {image_path}. "
                f"Set --data.layout to {self.layout} or {other_layout} to skip the others, or convert all to one format"
            )

    def _read_other_layout(self, other_layout: str, paths: Sequence[Path]) -> D | None:
        assert self.read_layout is not None
        try:
            return self.read_layout(other_layout)
        except InputError as error:
            raise InputError(
                f"{self.directory.root}: the layout is ambiguous. It has {self.layout} annotations, and {other_layout} "
                f"annotations in {_format_files(paths)}, which cannot be read ({error}). "
                f"Set --data.layout {self.layout} to skip those"
            ) from error

    def _check_names_no_skipped_image(self, files: Mapping[Path, AnnotationFile], image_names: Collection[str]) -> None:
        for path, file in files.items():
            dropped_names = [name for name in file.image_names if name in image_names]
            if dropped_names:
                raise InputError(
                    f"{path}: annotates images that would be skipped, such as "
                    f"{min(dropped_names)}, in a form that cannot be read with the {self.layout} layout. "
                    f"Convert it to that layout, or set --data.layout {self.layout} to skip it"
                )

    def _account_for_annotations(
        self, layout: str | None, files: Mapping[Path, AnnotationFile], skipped_image_names: Collection[str]
    ) -> str:
        """Return the reason for skipping the unused `files` of one `layout`, or raise `InputError` if there is none."""
        paths = list(files)
        has_parts = isinstance(self.dataset, Annotations)
        if layout == self.layout and has_parts:
            raise InputError(
                f"{_format_files(paths)}: these {layout} annotations are in no split, and would be dropped. "
                "Name the files or directories of each split with --data.splits.train and --data.splits.test, "
                "or move them out of data.root"
            )
        if self.read_layout is None or layout in BUNDLED_LAYOUTS.get(self.layout, ()):
            return f"not part of the {self.layout} layout"

        if layout is not None and layout != self.layout:
            other_dataset = self._read_other_layout(layout, paths)
            if other_dataset is not None:
                self._check_is_duplicate(layout, paths, other_dataset)
                return f"repeats the {self.layout} annotations in the {layout} layout"
        self._check_names_no_skipped_image(files, skipped_image_names)
        return f"in a form that the {self.layout} layout does not read"

    def find_skipped_files(self) -> dict[Path, str]:
        """Return the reason for each file that is not used.

        Raises:
            InputError: An unused file has annotations that the dataset lacks.
        """
        used_files = get_record_files(self.dataset) | self.directory.used_files
        reasons = dict(self.directory.output_files)
        files_by_layout: dict[str | None, dict[Path, AnnotationFile]] = defaultdict(dict)
        for path in self.directory.files:
            if path in used_files:
                continue
            marked_reason = self._find_marked_reason(path)
            annotation_file = None if marked_reason else self._identify_file(path)
            if annotation_file is None:
                reasons[path] = marked_reason or self._describe_unannotated_file(path)
            elif self._is_outside_named_splits(path):
                reasons[path] = UNNAMED_SPLIT_REASON
            else:
                files_by_layout[annotation_file.layout][path] = annotation_file

        # This comes last, since another reader replaces the directory's marks.
        if files_by_layout:
            used_names = {path.name.casefold() for path in used_files}
            skipped_image_names = {path.name.casefold() for path in self.directory.image_files} - used_names
            for layout, files in files_by_layout.items():
                reasons |= dict.fromkeys(files, self._account_for_annotations(layout, files, skipped_image_names))
        return reasons


def log_skipped_images(skipped_files: Mapping[Path, str], directory: DatasetDirectory) -> None:
    """Log one line if any image other than Partwise's own output is skipped."""
    paths = [path for path in directory.image_files if path in skipped_files]
    if paths:
        log.warning(
            "Skipped %s of %s images, such as %s: %s. `partwise check` lists them",
            f"{len(paths):,}",
            f"{len(directory.image_files):,}",
            paths[0],
            skipped_files[paths[0]],
        )
