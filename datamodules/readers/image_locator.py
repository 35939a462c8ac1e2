"""Resolution of the image names in annotation files to the files of a dataset."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from partwise.errors import InputError
from partwise.io.files import split_path

IMAGE_DIRECTORY_NAMES = ("images", "jpegimages", "data")
ALL_COMPONENTS = 1000  # A component count that exceeds the length of any path.

PathKey = tuple[str, ...]  # The case-folded components of a relative path.


class _NameResolution(NamedTuple):
    """A name stands for its last `component_count` path components, relative to `base_directory`."""

    base_directory: Path
    component_count: int


def _create_path_key(name: str) -> PathKey:
    return tuple(component.casefold() for component in split_path(name))


class ImageLocator:
    """Finds the images that annotations refer to.

    Args:
        root: The dataset directory.
        image_paths: The images below it.
        infer_split: Returns the split of a directory.
    """

    def __init__(self, root: Path, image_paths: Sequence[Path], infer_split: Callable[[Path], str | None]) -> None:
        self.root = root
        self.infer_split = infer_split
        # Each image is indexed both with its suffix and with `.*` instead.
        self._images_by_directory: dict[Path, dict[PathKey, list[Path]]] = {}
        paths_by_parent = defaultdict(list)
        for path in image_paths:
            paths_by_parent[path.parent].append(path)
        for parent, paths in paths_by_parent.items():
            self._index_images(parent, paths)

    def _index_images(self, parent: Path, paths: Sequence[Path]) -> None:
        """Add `paths`, which are in `parent`, under each of their ancestors."""
        file_names = [_create_path_key(path.name)[-1] for path in paths]
        depth = len(parent.parts) - len(self.root.parts)
        for base_directory in [parent, *parent.parents][: depth + 1]:
            directory_key = _create_path_key(parent.relative_to(base_directory).as_posix())
            images_by_key = self._images_by_directory.setdefault(base_directory, {})
            for path, file_name in zip(paths, file_names, strict=True):
                wildcard_name = file_name.rpartition(".")[0] + ".*"
                images_by_key.setdefault((*directory_key, file_name), []).append(path)
                images_by_key.setdefault((*directory_key, wildcard_name), []).append(path)

    @cached_property
    def _base_directories_by_key(self) -> dict[PathKey, list[Path]]:
        base_directories = defaultdict(list)
        for base_directory, images_by_key in self._images_by_directory.items():
            for key in images_by_key:
                base_directories[key].append(base_directory)
        return dict(base_directories)

    def _find_images(self, base_directory: Path, key: PathKey) -> list[Path]:
        return self._images_by_directory.get(base_directory, {}).get(key, [])

    def locate_images(self, names: Sequence[str], source: Path, split: str | None) -> list[Path]:
        """Return the image file for each of `names`. `DatasetDirectory.locate_images` describes the arguments."""
        if not names:
            return []
        keys = [_create_path_key(name) for name in names]
        resolution = self._select_resolution(keys, source, split)
        file_name_counts = Counter(key[-1:] for key in keys)
        return [
            self._locate_image(name, key, resolution, source, has_unique_file_name=file_name_counts[key[-1:]] == 1)
            for name, key in zip(names, keys, strict=True)
        ]

    def _locate_image(
        self, name: str, key: PathKey, resolution: _NameResolution, source: Path, has_unique_file_name: bool
    ) -> Path:
        base_directory, component_count = resolution
        matches = self._find_images(base_directory, key[-component_count:])
        if not matches and has_unique_file_name:
            # The file may have been moved to another directory of its split.
            split = self.infer_split(base_directory)
            parents = self._base_directories_by_key.get(key[-1:], [])
            split_parents = [parent for parent in parents if self.infer_split(parent) == split]
            matches = [path for parent in split_parents for path in self._find_images(parent, key[-1:])]
        if len(matches) > 1:
            case_sensitive_matches = [path for path in matches if split_path(path.name) == split_path(name)[-1:]]
            matches = case_sensitive_matches or matches

        if len(matches) > 1:
            raise InputError(f"{source}: '{name}' could be {matches[0]} or {matches[1]}")
        if not matches:
            expected_path = base_directory.joinpath(*split_path(name)[-component_count:])
            raise InputError(f"{expected_path}: the image is missing; {source} names it")
        return matches[0]

    @cached_property
    def _base_directories_by_ancestor(self) -> dict[Path, list[Path]]:
        base_directories = defaultdict(list)
        for base_directory in self._images_by_directory:
            for ancestor in (base_directory, *base_directory.parents):
                base_directories[ancestor].append(base_directory)
        return dict(base_directories)

    def _count_nearby_matches(
        self, keys: Sequence[PathKey], source: Path, split: str | None
    ) -> Counter[_NameResolution]:
        """Return what `_count_matches` does, but only for directories near `source` that are in `split` and have all.

        Those rank first. Ranking all directories takes quadratic time if many have the same names, as video frames do.
        """
        match_counts: Counter[_NameResolution] = Counter()
        for ancestor in source.parents[:2]:
            for directory in self._base_directories_by_ancestor.get(ancestor, []):
                if all(self._find_images(directory, key) for key in keys) and self.infer_split(directory) == split:
                    match_counts[_NameResolution(directory, ALL_COMPONENTS)] = len(set(keys))
            if match_counts:
                break
        return match_counts

    def _count_matches(self, keys: Sequence[PathKey]) -> Counter[_NameResolution]:
        """Return the number of distinct names for which each resolution finds an image."""
        match_counts: Counter[_NameResolution] = Counter()
        max_key_length = max(map(len, keys), default=0)
        for component_count in [*range(1, max_key_length), ALL_COMPONENTS]:
            directory_counts: Counter[Path] = Counter()
            for trailing_key in {key[-component_count:] for key in keys}:
                directory_counts.update(self._base_directories_by_key.get(trailing_key, []))
            for directory, match_count in directory_counts.items():
                match_counts[_NameResolution(directory, component_count)] = match_count
        return match_counts

    def _select_resolution(self, keys: Sequence[PathKey], source: Path, split: str | None) -> _NameResolution:
        match_counts = self._count_nearby_matches(keys, source, split) or self._count_matches(keys)
        if not match_counts:
            return _NameResolution(self.root, ALL_COMPONENTS)
        max_match_count = max(match_counts.values())
        source_ancestors = set(source.parents)
        source_stem = source.stem.casefold()

        def compute_priority(resolution: _NameResolution) -> tuple[int, ...]:
            directory = resolution.base_directory
            directory_split = self.infer_split(directory)
            is_compatible_with_split = split is None or directory_split in (split, None)
            # The split's own directory is preferred even if some of its images are missing.
            is_split_directory = split is not None and directory_split == split
            has_enough_matches = 2 * match_counts[resolution] >= max_match_count
            shared_ancestor_count = len({directory, *directory.parents} & source_ancestors)
            # Such as `fold1/` for `instances_fold1.json`
            is_named_after_source = directory != self.root and source_stem.endswith(directory.name.casefold())
            return (
                is_compatible_with_split,
                is_split_directory and has_enough_matches,
                match_counts[resolution],
                resolution.component_count,
                shared_ancestor_count,
                is_named_after_source,
                directory.name.lower() in IMAGE_DIRECTORY_NAMES,
                -len(directory.parts),
            )

        best, *alternatives = sorted(match_counts, key=compute_priority, reverse=True)
        is_tied = bool(alternatives) and compute_priority(alternatives[0]) == compute_priority(best)
        if is_tied and match_counts[best] == len(set(keys)):
            raise InputError(
                f"{source}: its images could be those in {best.base_directory} "
                f"or those in {alternatives[0].base_directory}"
            )
        return best
