"""Lookups below a dataset directory: its files and splits, and the images that annotations refer to."""

import os
import re
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from datamodules.readers.image_locator import ImageLocator
from datamodules.readers.split_names import KeywordSplits, SplitPaths, resolve_split_paths
from partwise.errors import InputError, wrap_read_errors
from partwise.io.cache_root import get_cache_root
from partwise.io.files import list_files, read_bytes
from partwise.io.images import IMAGE_SUFFIXES
from partwise.io.outputs import find_output_files

STDOUT_DESCRIPTOR = 1
# Where a stock Trainer's loggers write a model's figures.
LOGGER_PATH_PATTERN = re.compile(r"/(lightning_logs/version_\d+|wandb/((offline-)?run-\d[^/]*|latest-run))/")
# Its predictions have the format of YOLO's labels, beside copies of the images.
ULTRALYTICS_PATH_PATTERN = re.compile(r"/runs/(detect|segment|pose|obb|classify)/(train|val|predict|track|exp)-?\d*/")
# A damaged annotation file has one of these keys, or does not both start and end as a document does.
ANNOTATION_KEY_PATTERN = re.compile(rb"""<annotation|\b(images|annotations|categories|shapes|names|nc)["']?\s*:""")
DOCUMENT_PATTERN = re.compile(rb"\s*[{\[<].*[}\]>]\s*", re.DOTALL)


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-empty lines of a text file."""
    with wrap_read_errors(path, "list"):
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _find_stdout_files(paths: Sequence[Path]) -> list[Path]:
    """Return the JSON file to which stdout is redirected, which is still empty, as in `check --json > report.json`."""
    try:
        stdout_status = os.fstat(STDOUT_DESCRIPTOR)
    except OSError:  # It is closed.
        return []
    if not stat.S_ISREG(stdout_status.st_mode):
        return []
    json_paths = (path for path in paths if path.name.endswith(".json") and path.exists())
    return [path for path in json_paths if os.path.samestat(path.stat(), stdout_status)]


def _describe_output_files(root: Path, paths: Sequence[Path]) -> dict[Path, str]:
    """Return those of `paths` that Partwise wrote, each with the reason for skipping it."""
    reasons = {path: f"written by `partwise {command}`" for path, command in find_output_files(root, paths).items()}
    reasons |= dict.fromkeys(_find_stdout_files(paths), "the output of this command")
    cache_root = get_cache_root().resolve()
    if root.resolve() in cache_root.parents:
        cache_directory = root / cache_root.relative_to(root.resolve())
        reasons |= {path: "in Partwise's cache" for path in paths if path.is_relative_to(cache_directory)}
    root_depth = len(root.parts)
    for path in paths:
        relative_path = "/".join(("", *path.parts[root_depth:]))
        if LOGGER_PATH_PATTERN.search(relative_path):
            reasons.setdefault(path, "written by a Trainer's logger")
        elif ULTRALYTICS_PATH_PATTERN.search(relative_path):
            reasons.setdefault(path, "written by Ultralytics")
    return reasons


class DatasetDirectory:
    """A dataset's `root` and the files below it, which are listed once.

    Args:
        root: The dataset directory.
        splits: Maps `train`, `val` and `test` to files or directories relative to `root`.

    Attributes:
        files: The sorted files below `root`, except hidden files and `output_files`.
        output_files: The files below `root` that Partwise wrote, each with the reason for skipping it.
        split_by_path: The split of each file or directory in `splits`.
        used_files: The arguments of `mark_used`.
        skip_reasons: The arguments of `mark_skipped`.
    """

    def __init__(self, root: str | Path, splits: SplitPaths | None = None) -> None:
        self.root = Path(root).expanduser()
        if not self.root.is_dir():
            raise InputError(f"{self.root}: no such directory")
        self.split_by_path = resolve_split_paths(self.root, splits or {})
        paths = list_files(self.root)
        self.output_files = _describe_output_files(self.root, paths)
        self.files = [path for path in paths if path not in self.output_files]
        self.clear_marks()

    def clear_marks(self) -> None:
        """Start new `used_files` and `skip_reasons`, for the next reader."""
        self.used_files: set[Path] = set()
        self.skip_reasons: dict[Path, str] = {}

    def mark_used(self, *paths: Path) -> None:
        """Record that a reader has read `paths`. The `image` and `source` of its records need no mark."""
        self.used_files.update(paths)

    def mark_skipped(self, path: Path, reason: str) -> None:
        """Record that a reader omits the file, or every file in the directory, at `path`, and that nothing is lost."""
        self.skip_reasons[path] = reason

    def parse_file[T](self, path: Path, parse: Callable[[Path], T]) -> T | None:
        """Return `parse(path)`, or None for a malformed file that is not annotations, such as JSON with comments."""
        try:
            return parse(path)
        except InputError:
            content = read_bytes(path)
            is_complete = path.suffix.lower() in (".yaml", ".yml") or DOCUMENT_PATTERN.fullmatch(content)
            if not is_complete or ANNOTATION_KEY_PATTERN.search(content.replace(b"\0", b"")):
                raise
            return None

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[Path]]:
        files_by_suffix = defaultdict(list)
        for path in self.files:
            files_by_suffix[path.suffix.lower()].append(path)
        return files_by_suffix

    @cached_property
    def image_files(self) -> list[Path]:
        """Those of `files` that have an image suffix."""
        return [path for path in self.files if path.suffix.lower() in IMAGE_SUFFIXES]

    def find_files(self, suffix: str) -> list[Path]:
        """Return the files with the lowercase `suffix`, in any letter case."""
        return list(self._files_by_suffix.get(suffix, []))

    def find_file(self, name: str) -> Path | None:
        """Return the first file called `name`."""
        return next((path for path in self.find_files(Path(name).suffix.lower()) if path.name == name), None)

    @property
    def has_explicit_splits(self) -> bool:
        """Whether the user named the splits. What is in none of them is then omitted."""
        return bool(self.split_by_path)

    @cached_property
    def _keyword_splits(self) -> KeywordSplits:
        root_depth = len(self.root.parts)
        directory_names = {name for path in self.files for name in path.parts[root_depth:-1]}
        file_names = {path.name for path in self.files if path.suffix.lower() not in IMAGE_SUFFIXES}
        return KeywordSplits(directory_names | file_names)

    def find_split_path(self, path: Path) -> Path | None:
        """Return `path` or its nearest ancestor that is in `split_by_path`."""
        return next((ancestor for ancestor in (path, *path.parents) if ancestor in self.split_by_path), None)

    def infer_split(self, path: Path) -> str | None:
        """Return the split that the user named for `path` or its nearest ancestor, or else that of its keywords."""
        if not self.has_explicit_splits:
            return self._keyword_splits.infer_split(path.parts[len(self.root.parts) :])
        split_path = self.find_split_path(path)
        return None if split_path is None else self.split_by_path[split_path]

    @cached_property
    def _image_locator(self) -> ImageLocator:
        return ImageLocator(self.root, self.image_files, self.infer_split)

    def locate_images(self, names: Sequence[str], source: Path, split: str | None) -> list[Path]:
        """Return the image file for each of `names`.

        Exporters write paths from other machines, so leading components may be dropped. All names share one base
        directory, so that a missing image is reported instead of being replaced by another file of the same name.

        Args:
            names: Paths from an annotation file. One that ends in `.*` matches any suffix.
            source: That annotation file.
            split: Its split, whose directories are preferred.
        """
        return self._image_locator.locate_images(names, source, split)
