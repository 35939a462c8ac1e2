"""The ways in which tables and lists refer to image files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.labels.class_names import create_class_key
from partwise.io.files import split_path
from partwise.io.images import IMAGE_SUFFIXES

INTEGER_PATTERN = re.compile(r"(\d{1,18})(?:[.,]0+)?")
# Label Studio writes `/data/upload/3/1f2e3d4c-name.jpg` and `/data/local-files/?d=photos/name.jpg`.
UPLOAD_PREFIX_PATTERN = re.compile(r".*/upload/\d+/[0-9a-f]{8}-")
LOCAL_FILES_PREFIX_PATTERN = re.compile(r".*/local-files/\?d=")
URL_PATTERN = re.compile(r"(https?://[^?]*)(?:\?.*)?")


def has_image_suffix(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES


def _get_file_key(name: str) -> str:
    return create_class_key(name.replace("\\", "/").rpartition("/")[2])


class ImageNames:
    """Matches the names in a table or list to the images below `directory`."""

    def __init__(self, directory: DatasetDirectory) -> None:
        self._directory = directory
        self._paths_by_file_name: dict[str, list[Path]] = {}
        self._paths_by_stem: dict[str, list[Path]] = {}
        for path in directory.image_files:
            file_key = _get_file_key(path.name)
            self._paths_by_file_name.setdefault(file_key, []).append(path)
            self._paths_by_stem.setdefault(file_key.rpartition(".")[0], []).append(path)
        self._stems_by_number: dict[int, list[str]] = defaultdict(list)
        for stem in self._paths_by_stem:
            if stem.isdecimal():
                self._stems_by_number[int(stem)].append(stem)

    def _find_paths(self, name: str) -> list[Path]:
        """Return the images with the file name, or the stem, that `name` ends in."""
        paths_by_key = self._paths_by_file_name if has_image_suffix(name) else self._paths_by_stem
        return paths_by_key.get(_get_file_key(name), [])

    def _normalize(self, name: str) -> str:
        """Return the path that `name` stands for, which may be a URL or a number that a spreadsheet has reformatted."""
        if LOCAL_FILES_PREFIX_PATTERN.match(name):
            return unquote(LOCAL_FILES_PREFIX_PATTERN.sub("", name))
        url_match = URL_PATTERN.fullmatch(name)
        if url_match is not None:
            name = unquote(url_match[1])
        if self._find_paths(name):
            return name
        if UPLOAD_PREFIX_PATTERN.match(name):
            return unquote(name) if self._find_paths(unquote(name)) else unquote(UPLOAD_PREFIX_PATTERN.sub("", name))
        integer_match = INTEGER_PATTERN.fullmatch(name)
        stems = [] if integer_match is None else self._stems_by_number.get(int(integer_match[1]), [])
        return stems[0] if len(stems) == 1 else name

    def __contains__(self, name: str) -> bool:
        return bool(self._find_paths(self._normalize(name)))

    def add_directory_names(self, names: Sequence[str], columns: Iterable[Sequence[str]]) -> Sequence[str]:
        """Prefix `names` with one of `columns` if they are ambiguous, and that column has their directories' names."""
        if any(len(split_path(name)) > 1 for name in names):
            return names
        normalized_names = {name: self._normalize(name) for name in set(names)}
        paths_by_name = {name: self._find_paths(normalized) for name, normalized in normalized_names.items()}
        if all(len(paths) < 2 for paths in paths_by_name.values()):
            return names
        pairs = {(_get_file_key(path.parent.name), name) for name, paths in paths_by_name.items() for path in paths}
        for cells in columns:
            if all((_get_file_key(cell), name) in pairs for cell, name in zip(cells, names, strict=True)):
                return [f"{cell}/{normalized_names[name]}" for cell, name in zip(cells, names, strict=True)]
        return names

    def _locate_in_split(self, names: Sequence[str], source: Path, split: str | None) -> dict[str, Path]:
        unique_names = list(dict.fromkeys(names))
        normalized_names = map(self._normalize, unique_names)
        patterns = [name if has_image_suffix(name) else f"{name}.*" for name in normalized_names]
        return dict(zip(unique_names, self._directory.locate_images(patterns, source, split), strict=True))

    def _locate_unique_names(self, names: Sequence[str]) -> list[Path] | None:
        """Return the images if each of `names` is a file name or an id that exactly one image has."""
        paths = []
        for name in names:
            matches = self._find_paths(self._normalize(name))
            if len(matches) != 1 or len(split_path(name)) > 1:
                return None
            paths += matches
        return paths

    def locate(self, names: Sequence[str], source: Path, splits: Sequence[str] | None = None) -> list[Path]:
        """Return the image for each of `names`, which may repeat.

        Args:
            names: Paths or ids.
            source: The table or list that has them.
            splits: The split of each, if `source` has several. Their directories may use the same file names.
        """
        source_split = self._directory.infer_split(source)
        # A file without a split may name images in any directories, including those of different splits.
        unique_paths = self._locate_unique_names(names) if source_split is None else None
        if unique_paths is not None:
            return unique_paths
        source_splits = [source_split] * len(names)
        keys = list(zip(source_splits if splits is None else splits, names, strict=True))
        names_by_split = defaultdict(list)
        for split, name in keys:
            names_by_split[split].append(name)
        paths = {split: self._locate_in_split(names, source, split) for split, names in names_by_split.items()}
        return [paths[split][name] for split, name in keys]
