"""Finding the images and categories of a COCO annotation file by their names."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from partwise.errors import InputError
from partwise.io.coco import CocoFile, decode_file_name, normalize_name
from partwise.io.files import split_path
from partwise.io.images import IMAGE_SUFFIXES

MAX_LISTED_NAMES = 5
MIN_MISSPELLING_SIMILARITY = 0.8
WORD_SEPARATOR_TABLE = str.maketrans("", "", " _-")

PathKey = tuple[str, ...]


class ImageMatch(NamedTuple):
    """The images that a file name fits best.

    Attributes:
        image_indices: Indices into the `images` table. There are several if the name is ambiguous.
        quality: Higher for a better fit, when several file names fit one image.
    """

    image_indices: list[int]
    quality: tuple[int, int]


def format_names(names: Sequence[str]) -> str:
    """Return the first few of `names` in quotes, and the number of the others."""
    listed_names = ", ".join(f"'{name}'" for name in names[:MAX_LISTED_NAMES])
    omitted_count = len(names) - MAX_LISTED_NAMES
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names


def _split_ignoring_case(file_name: str) -> PathKey:
    return split_path(file_name.casefold())


def _split_ignoring_extension(file_name: str) -> PathKey:
    suffix = PurePosixPath(file_name).suffix
    return _split_ignoring_case(file_name.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else file_name)


class _PathIndex:
    """Finds the paths that share the most trailing components with a query, since exports differ in their root."""

    def __init__(self, keys: Sequence[PathKey]) -> None:
        self._names_with_depth = {(name, depth) for key in keys for depth, name in enumerate(reversed(key))}
        self._indices_by_key = defaultdict(list)
        self._indices_by_suffix = defaultdict(list)
        for index, key in enumerate(keys):
            self._indices_by_key[key].append(index)
            for start in range(len(key)):
                self._indices_by_suffix[key[start:]].append(index)

    def find(self, query: PathKey) -> tuple[list[int], int]:
        """Return the indices of the best paths, which may be none, and the number of components that they share."""
        for start in range(len(query)):
            suffix = query[start:]
            if suffix in self._indices_by_key:
                return self._indices_by_key[suffix], len(suffix)
            if suffix in self._indices_by_suffix:
                # If b/2.jpg is listed, then b/1.jpg is not a moved copy of a/1.jpg.
                is_other_directory = start > 0 and (query[start - 1], len(suffix)) in self._names_with_depth
                return ([], 0) if is_other_directory else (self._indices_by_suffix[suffix], len(suffix))
        return [], 0


def match_file_names(file_names: Iterable[str], coco_file: CocoFile) -> dict[str, ImageMatch]:
    """Return the match of each of `file_names` that has one.

    A name without an exact match is compared ignoring letter case, and then ignoring the image format's extension.
    """
    annotated_names = [decode_file_name(str(image.get("file_name", ""))) for image in coco_file.images]
    unmatched_names = list(dict.fromkeys(file_names))
    matches = {}
    for tolerance, create_key in enumerate((split_path, _split_ignoring_case, _split_ignoring_extension)):
        if not unmatched_names:
            break
        path_index = _PathIndex([create_key(name) for name in annotated_names])
        for file_name in unmatched_names:
            image_indices, shared_count = path_index.find(create_key(decode_file_name(file_name)))
            if image_indices:
                matches[file_name] = ImageMatch(image_indices, (shared_count, -tolerance))
        unmatched_names = [name for name in unmatched_names if name not in matches]
    return matches


def assign_images(matches: dict[str, ImageMatch], coco_file: CocoFile, source: str) -> dict[str, int]:
    """Return the image index by file name. Of several names that fit one image, only the best is returned.

    Args:
        matches: The result of `match_file_names`.
        coco_file: The annotations.
        source: The origin of the file names, for error messages.

    Raises:
        InputError: If a name fits several images, or several names fit one image equally well.
    """
    best_name_by_index: dict[int, str] = {}
    outranked_groups = set()  # Frames of many videos share a name, so each group of images is examined once.
    for file_name, match in sorted(matches.items(), key=lambda item: item[1].quality, reverse=True):
        group = (match.image_indices[0], match.quality)
        if group in outranked_groups:
            continue
        rival_names = [best_name_by_index.get(image_index) for image_index in match.image_indices]
        if all(name is not None and matches[name].quality > match.quality for name in rival_names):
            outranked_groups.add(group)
            continue
        if len(match.image_indices) > 1:
            candidates = format_names([coco_file.images[index]["file_name"] for index in match.image_indices])
            raise InputError(
                f"{source}: '{file_name}' matches {len(match.image_indices)} images of {coco_file.path} "
                f"({candidates}); predict on a directory whose subdirectories are named as there"
            )
        if rival_names[0] is not None:
            raise InputError(
                f"{source}: '{file_name}' and '{rival_names[0]}' match the same image of {coco_file.path}; "
                "predict only on the images that it annotates"
            )
        best_name_by_index[match.image_indices[0]] = file_name
    return {file_name: image_index for image_index, file_name in best_name_by_index.items()}


def _fold_label(label: str) -> str:
    return normalize_name(label).casefold().translate(WORD_SEPARATOR_TABLE)


def _check_misspellings(unknown_labels: Iterable[str], unmatched_names: Iterable[str], source: str, path: str) -> None:
    """Raise `InputError` if an unknown label resembles a category that no label matches, whose AP would be 0."""
    name_by_folded_name = {_fold_label(name): name for name in unmatched_names}
    for label in unknown_labels:
        similar_names = get_close_matches(_fold_label(label), name_by_folded_name, 1, MIN_MISSPELLING_SIMILARITY)
        if similar_names:
            raise InputError(
                f"{source}: the label '{label}' is not a category of {path}, and nothing has the label "
                f"'{name_by_folded_name[similar_names[0]]}'. Rename that category if they are the same, or else add "
                f"'{label}' to the categories."
            )


def match_labels(labels: Collection[str], coco_file: CocoFile, source: str) -> dict[str, int]:
    """Return the category index of each of `labels` that names a category.

    A label without an exact match is compared ignoring letter case, spaces, hyphens and underscores. Of categories
    with equal names, as in Roboflow's exports, the one with the most annotations is returned.

    Args:
        labels: Distinct class names.
        coco_file: The annotations.
        source: The origin of the labels, for error messages.

    Raises:
        InputError: If a label is ambiguous or looks like a misspelled category, or if none matches.
    """
    annotation_counts = np.bincount(coco_file.category_indices, minlength=len(coco_file.categories))
    ascending_indices = annotation_counts.argsort(kind="stable").tolist()
    index_by_name = {coco_file.category_names[index]: index for index in ascending_indices}
    annotated_names = {name for name, index in index_by_name.items() if annotation_counts[index] > 0}
    names_by_folded_name = defaultdict(list)
    for name in index_by_name:
        names_by_folded_name[_fold_label(name)].append(name)

    name_by_label = {}
    for label in labels:
        names = names_by_folded_name[_fold_label(label)]
        names = [name for name in names if name in annotated_names] or names
        if normalize_name(label) in names:
            name_by_label[label] = normalize_name(label)
        elif len(names) == 1:
            name_by_label[label] = names[0]
        elif names:
            raise InputError(
                f"{source}: the label '{label}' fits the categories {format_names(names)} of {coco_file.path}; "
                "give those one name, or spell the label like one of them"
            )

    unknown_labels = [label for label in labels if label not in name_by_label]
    if unknown_labels and not name_by_label:
        raise InputError(
            f"{source}: none of its labels ({format_names(unknown_labels)}) is a category of {coco_file.path} "
            f"({format_names(coco_file.category_names)}); rename the categories to match"
        )
    _check_misspellings(unknown_labels, annotated_names - set(name_by_label.values()), source, str(coco_file.path))
    return {label: index_by_name[name] for label, name in name_by_label.items()}
