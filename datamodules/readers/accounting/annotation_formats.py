"""Recognition of annotation files by their content, for the files that a reader has not used."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.labels.label_tables import OUTPUT_FILE_PATTERN
from partwise.io.files import MAX_ANNOTATION_BYTES
from partwise.io.images import IMAGE_SUFFIXES

TEXT_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".csv", ".tsv")
ANNOTATION_SUFFIXES = (*TEXT_SUFFIXES, ".mat", ".xlsx", ".yaml", ".yml", ".names")
SAMPLE_BYTES = 10**7
LABEL_LAYOUT_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".txt": "lists"}

# By layout, a suffix and the patterns that a file with at least one annotation contains.
PART_SIGNATURES = {
    "coco": (
        ".json",
        (r'"images"\s*:', r'"categories"\s*:', r'"image_id"\s*:', r'"(bbox|segmentation|keypoints)"\s*:'),
    ),
    "labelme": (".json", (r'"shapes"\s*:', r'"imagePath"\s*:', r'"points"\s*:')),
    "voc": (".xml", (r"<annotation[\s>]", r"<object[\s>]")),
    "yolo": (".txt", (r"\A\s*\d+(\.0*)?([ \t]+-?[01]?\.?\d+(e-?\d+)?){4}",)),
}
# Fields of the box formats that have no reader, such as CVAT's XML, Label Studio's JSON, VIA, CreateML and CSV.
BOX_FIELD_PATTERN = re.compile(
    r"\b(x_?min|xtl|x1|bbox|rectanglelabels|polygonlabels|shape_attributes|coordinates|box2d)\b", re.IGNORECASE
)
# Boxes with a score are a detector's results. The pattern matches a JSON key, or a column in the first line.
SCORE_FIELD_PATTERN = re.compile(r'"(score|confidence)"\s*:\s*\d|\A[^\n{]*\b(score|confidence)\b', re.IGNORECASE)
IMAGE_SUFFIX_PATTERN = "|".join(re.escape(suffix) for suffix in sorted(IMAGE_SUFFIXES))
FIELD_SEPARATOR_PATTERN = re.compile(r'[\r\n\t,;"<>/\\]')
IMAGE_NAME_PATTERN = re.compile(rf".*(?:{IMAGE_SUFFIX_PATTERN})\b")


class AnnotationFile(NamedTuple):
    """What a file annotates.

    Attributes:
        layout: The layout whose reader would read it, or None if its format is not supported.
        image_names: The case-folded file names of the images that it mentions. Empty for a layout of part annotations.
    """

    layout: str | None
    image_names: Collection[str] = ()


def _read_text(path: Path) -> str:
    """Return the text of a file. Patterns need only its ASCII characters, to which UTF-16 adds NUL bytes."""
    if not path.is_file():  # A broken symbolic link
        return ""
    # The tables of a JSON file may be in any order. Other files show their format at the start.
    max_bytes = MAX_ANNOTATION_BYTES if path.suffix.lower() == ".json" else SAMPLE_BYTES
    with path.open("rb") as file:
        content = file.read(min(path.stat().st_size, max_bytes))
    return content.replace(b"\0", b"").decode("utf-8-sig", errors="ignore")


def _find_image_names(text: str) -> set[str]:
    matches = map(IMAGE_NAME_PATTERN.match, FIELD_SEPARATOR_PATTERN.split(text.casefold()))
    return {match[0].strip() for match in matches if match is not None}


def _is_pascal_part_file(path: Path) -> bool:
    from scipy.io import matlab  # Its import is slow.

    try:
        return any(name == "anno" for name, *_ in matlab.whosmat(path))
    except matlab.MatReadError, NotImplementedError, ValueError, OSError:
        return False


def identify_part_annotations(path: Path, image_stems: Collection[str]) -> AnnotationFile | None:
    """Return the format of a file with boxes, or None for any other file.

    Args:
        path: A file that is not an image.
        image_stems: The case-folded stems of the dataset's images.
    """
    suffix = path.suffix.lower()
    has_image = path.stem.casefold() in image_stems
    if suffix == ".mat":
        return AnnotationFile("pascal-part") if has_image and _is_pascal_part_file(path) else None
    if suffix not in TEXT_SUFFIXES:
        return None
    text = _read_text(path)
    for layout, (layout_suffix, patterns) in PART_SIGNATURES.items():
        is_candidate = suffix == layout_suffix and (has_image or layout != "yolo")
        if is_candidate and all(re.search(pattern, text) for pattern in patterns):
            return AnnotationFile(layout)
    if BOX_FIELD_PATTERN.search(text) is None or SCORE_FIELD_PATTERN.search(text) is not None:
        return None
    return AnnotationFile(None, _find_image_names(text))


def find_unsupported_box_file(paths: Collection[Path], image_paths: Collection[Path]) -> Path | None:
    """Return the first of `paths` that gives boxes for some of `image_paths` in a format without a reader."""
    image_names = {path.name.casefold() for path in image_paths}
    for path in paths:
        file = identify_part_annotations(path, image_stems=())
        if file is not None and not image_names.isdisjoint(file.image_names):
            return path
    return None


def identify_label_annotations(path: Path, image_stems: Collection[str]) -> AnnotationFile | None:
    """Return the format of a list or table that names some of the dataset's images, or None for any other file."""
    layout = LABEL_LAYOUT_BY_SUFFIX.get(path.suffix.lower())
    if layout is None or OUTPUT_FILE_PATTERN.search(path.stem):
        return None
    image_names = {name for name in _find_image_names(_read_text(path)) if name.rpartition(".")[0] in image_stems}
    return AnnotationFile(layout, image_names) if image_names else None
