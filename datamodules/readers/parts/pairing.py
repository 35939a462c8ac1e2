"""The images of annotation files that have their image's stem, as those of VOC, YOLO and LabelMe do."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from datamodules.readers.directory import DatasetDirectory
from partwise.io.files import split_path

ANNOTATION_DIRECTORY_NAMES = ("labels", "annotations")
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def _create_directory_key(directory: Path) -> tuple[str, ...]:
    """Return a key that is equal for `labels/train` and `images/train`, and for `Annotations` and `JPEGImages`."""
    paired_names = (*ANNOTATION_DIRECTORY_NAMES, *IMAGE_DIRECTORY_NAMES)
    return tuple("*" if name.lower() in paired_names else name for name in directory.parts)


def group_by_parent(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    paths_by_parent = defaultdict(list)
    for path in paths:
        paths_by_parent[path.parent].append(path)
    return paths_by_parent


class ImagePairing:
    """Finds the image of each annotation file in `directory`."""

    def __init__(self, directory: DatasetDirectory) -> None:
        self.directory = directory
        self._image_names = {path.name.casefold() for path in directory.image_files}
        self._images_by_stem: dict[str, list[Path]] = defaultdict(list)
        self._images_by_key: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for parent, paths in group_by_parent(directory.image_files).items():
            directory_key = _create_directory_key(parent)
            for path in paths:
                self._images_by_key[*directory_key, path.stem].append(path)
                self._images_by_stem[path.stem.casefold()].append(path)

    def has_image_stem(self, path: Path) -> bool:
        """Return whether an image anywhere in the dataset has the stem of `path`, or the name in `a.jpg.txt`."""
        return path.stem.casefold() in self._images_by_stem or path.stem.casefold() in self._image_names

    def find_adjacent_images(self, path: Path) -> list[Path]:
        """Return the images with the stem of `path` in its directory, or in the corresponding image directory."""
        return self._images_by_key.get((*_create_directory_key(path.parent), path.stem), [])

    def _select_image_name(self, path: Path, declared_name: str) -> str:
        """Return the name to search for. The stem has priority, since renaming leaves `declared_name` outdated."""
        declared_path = Path(*split_path(declared_name)[-1:])
        is_declared_name_valid = declared_path.name.casefold() in self._image_names
        if is_declared_name_valid and declared_path.stem == path.stem:
            return declared_path.name
        if path.stem.casefold() in self._images_by_stem:
            return f"{path.stem}.*"
        if self.has_image_stem(path):
            return path.stem
        return declared_path.name if is_declared_name_valid else f"{path.stem}.*"

    def _search_images(
        self, paths: Sequence[Path], declared_names: Mapping[Path, str], split: str | None
    ) -> list[Path]:
        names = [self._select_image_name(path, declared_names.get(path, "")) for path in paths]
        # An error names this file, so it should be one whose image is missing.
        source = next((path for path in paths if not self.has_image_stem(path)), paths[0])
        return self.directory.locate_images(names, source, split)

    def locate_images(
        self, annotation_paths: Sequence[Path], declared_names: Mapping[Path, str] | None = None
    ) -> dict[Path, Path]:
        """Return the image of each annotation file, or raise `InputError` if it is missing or ambiguous.

        `declared_names` has the image name inside each file. It decides where the stem fits no image, or several.
        """
        image_by_annotation: dict[Path, Path] = {}
        for parent, paths in group_by_parent(annotation_paths).items():
            split = self.directory.infer_split(parent)
            candidates = [self.find_adjacent_images(path) for path in paths]
            if split is None and not any(candidates):  # The images may be divided among several directories.
                candidates = [self._images_by_stem.get(path.stem.casefold(), []) for path in paths]
            if all(len(matches) == 1 for matches in candidates):
                image_paths = [matches[0] for matches in candidates]
            else:
                image_paths = self._search_images(paths, declared_names or {}, split)
            image_by_annotation.update(zip(paths, image_paths, strict=True))
        return image_by_annotation
