"""Parsing and validation of COCO annotation files."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import numpy as np
from numpy.typing import NDArray

from partwise.errors import InputError, wrap_read_errors
from partwise.io.box_formats import are_corners, enclose_points, enclose_rotated_box, parse_angle
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

CocoRecord = dict[str, Any]

MAX_BOXES_PER_IMAGE = 10_000
MIN_POLYGON_COORDINATE_COUNT = 6
LABEL_STUDIO_LOCAL_PREFIX = "/data/local-files/?d="
URL_PREFIXES = ("http://", "https://", "/data/upload/")


def check_box_count(num_boxes: int, image_name: object, annotation_path: Path) -> None:
    if num_boxes > MAX_BOXES_PER_IMAGE:
        raise InputError(
            f"{annotation_path}: {image_name} has {num_boxes:,} boxes, more than the limit of {MAX_BOXES_PER_IMAGE:,}"
        )


def is_coco(document: Any) -> bool:
    """Return whether a parsed JSON `document` has the three tables of a COCO annotation file."""
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()


def normalize_name(name: object) -> str:
    """Return a class name in Unicode NFC, without leading and trailing whitespace."""
    return unicodedata.normalize("NFC", str(name)).strip()


def normalize_id(value: object) -> str:
    """Return the same string for the ids 7, 7.0 and "7"."""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def decode_file_name(file_name: str) -> str:
    """Return the path in a `file_name`, which Label Studio can give as a URL."""
    if LABEL_STUDIO_LOCAL_PREFIX in file_name:
        return unquote(file_name.partition(LABEL_STUDIO_LOCAL_PREFIX)[2])
    return unquote(urlsplit(file_name).path) if file_name.startswith(URL_PREFIXES) else file_name


def describe_record(records: Sequence[CocoRecord], record_index: int, record_type: str) -> str:
    """Identify a record in an error message by its id, or else by its 1-based position."""
    record = records[record_index]
    if "id" in record:
        return f"{record_type} {record['id']}"
    return f"{record_type} number {record_index + 1}"


def _read_bbox_values(records: Sequence[CocoRecord], path: Path, record_type: str) -> Boxes:
    """Return the (N, 4) numbers in the `bbox` of each record."""
    for record_index, record in enumerate(records):
        bbox = record.get("bbox")
        if not isinstance(bbox, list) or len(bbox) != 4:
            description = describe_record(records, record_index, record_type)
            raise InputError(f"{path}: {description} has no bbox of four numbers")

    values = box_ops.as_boxes([record["bbox"] for record in records])
    is_invalid = ~np.isfinite(values).all(axis=1)
    if is_invalid.any():
        description = describe_record(records, int(is_invalid.argmax()), record_type)
        raise InputError(f"{path}: {description} has NaN or infinity in its box")
    return values


def read_boxes(records: Sequence[CocoRecord], path: Path, record_type: str) -> Boxes:
    """Return the `bbox` of each record as (N, 4) `xyxy`. A negative width or height swaps the corners.

    `path` and `record_type`, such as "annotation", are for error messages.
    """
    return box_ops.sort_corners(box_ops.from_xywh(_read_bbox_values(records, path, record_type)))


def select_polygons(segmentation: Any) -> list[list[float]]:
    """Return the polygons of a `segmentation` that have three points or more."""
    polygons = segmentation if isinstance(segmentation, list) else []
    return [
        polygon for polygon in polygons if isinstance(polygon, list) and len(polygon) >= MIN_POLYGON_COORDINATE_COUNT
    ]


def get_annotated_size(image: CocoRecord) -> tuple[int, int] | None:
    """Return the width and height in an entry of `images`, if it has them."""
    width = int(float(image.get("width") or 0))
    height = int(float(image.get("height") or 0))
    return (width, height) if width and height else None


def _enclose_polygons(annotation: CocoRecord) -> Boxes:
    """Return the (4,) bounding box of an annotation's polygons, or NaN if it has none."""
    polygons = select_polygons(annotation.get("segmentation"))
    return enclose_points(np.concatenate(polygons)) if polygons else np.full(4, np.nan)


def _add_missing_bbox(annotation: CocoRecord) -> CocoRecord:
    """Derive a missing `bbox` from the polygons. One that has only keypoints gets an empty box."""
    if annotation.get("bbox"):
        return annotation
    if select_polygons(annotation.get("segmentation")):
        return annotation | {"bbox": box_ops.to_xywh(_enclose_polygons(annotation)).tolist()}
    return annotation | {"bbox": [0, 0, 0, 0]} if annotation.get("keypoints") else annotation


def _read_rotation(annotation: CocoRecord) -> float:
    """Return the angle of CVAT's rotated rectangle, whose `bbox` is the unrotated one. FiftyOne flattens attributes."""
    attributes = annotation.get("attributes")
    return parse_angle((attributes if isinstance(attributes, dict) else annotation).get("rotation"))


def _read_annotation_boxes(annotations: Sequence[CocoRecord], image_sizes: NDArray[np.float64], path: Path) -> Boxes:
    """Return the (N, 4) `xyxy` box that encloses each annotation. `image_sizes` is (N, 2), and NaN where unknown."""
    values = _read_bbox_values([_add_missing_bbox(annotation) for annotation in annotations], path, "annotation")
    areas = np.array([annotation.get("area") or np.nan for annotation in annotations], np.float64)

    def compute_polygon_boxes() -> Boxes:
        return box_ops.as_boxes([_enclose_polygons(annotation) for annotation in annotations])

    has_corners = are_corners(values, areas, image_sizes, compute_polygon_boxes, path)
    boxes = box_ops.sort_corners(values if has_corners else box_ops.from_xywh(values))
    for index, annotation in enumerate(annotations):
        angle_degrees = _read_rotation(annotation)
        # A segmentation shows the rotated shape, as that of an ellipse does.
        if angle_degrees and not annotation.get("segmentation"):
            boxes[index] = enclose_rotated_box(boxes[index], angle_degrees)
        elif angle_degrees and select_polygons(annotation["segmentation"]):
            boxes[index] = _enclose_polygons(annotation)
    return boxes


def resolve_ids(
    records: Sequence[CocoRecord],
    id_field: str,
    index_by_id: dict[str, int],
    path: Path,
    record_type: str,
    table_name: str,
) -> NDArray[np.int64]:
    """Return the (N,) index that each record refers to.

    Args:
        records: Annotations or detections.
        id_field: `image_id` or `category_id`.
        index_by_id: Maps each normalized id to an index.
        path: The file that contains `records`, for error messages.
        record_type: What a record is called in error messages.
        table_name: Where the ids are listed, for error messages.
    """
    ids = [record[id_field] for record in records]
    index_by_raw_id = {raw_id: index_by_id.get(normalize_id(raw_id), -1) for raw_id in set(ids)}
    indices = np.array([index_by_raw_id[raw_id] for raw_id in ids], np.int64)
    is_unknown = indices < 0
    if is_unknown.any():
        record_index = int(is_unknown.argmax())
        description = describe_record(records, record_index, record_type)
        reference = f"{id_field.removesuffix('_id')} {ids[record_index]}"
        raise InputError(f"{path}: {description} refers to {reference}, which is not listed in {table_name}")
    return indices


def _build_id_index(records: Sequence[CocoRecord], path: Path, table_name: str) -> dict[str, int]:
    """Map the normalized id of each record to its index."""
    index_by_id: dict[str, int] = {}
    for record_index, record in enumerate(records):
        record_id = normalize_id(record["id"])
        if record_id in index_by_id:
            raise InputError(f"{path}: two {table_name} have the id {record['id']}")
        index_by_id[record_id] = record_index
    return index_by_id


def _get_category_name(category: CocoRecord) -> str:
    has_name = category["name"] not in (None, "")
    return normalize_name(category["name"] if has_name else category["id"])


def _has_flag(annotation: CocoRecord, key: str) -> bool:
    return annotation.get(key) in (1, "1")


def _compute_difficult_mask(annotations: Sequence[CocoRecord]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the annotations that are flagged as `difficult`, `ignore` or `iscrowd`.

    Some tools set `iscrowd` only to say that the segmentation is run-length encoded. The flag is therefore disregarded
    in CVAT's annotations, which have an `occluded` attribute, and if all annotations are flagged and encoded that way.
    """
    is_difficult = np.array(
        [_has_flag(annotation, "difficult") or _has_flag(annotation, "ignore") for annotation in annotations], bool
    )
    is_crowd = np.array(
        [
            _has_flag(annotation, "iscrowd") and "occluded" not in (annotation.get("attributes") or {})
            for annotation in annotations
        ],
        bool,
    )
    if is_crowd.all() and all(isinstance(annotation.get("segmentation"), dict) for annotation in annotations):
        return is_difficult
    return is_difficult | is_crowd


@dataclass(frozen=True)
class CocoFile:
    """A validated COCO annotation file with N annotations.

    Attributes:
        path: The file, for error messages.
        images: The `images` table.
        categories: The `categories` table.
        annotations: The `annotations` table.
        image_index_by_id: Maps a normalized id to an index into `images`.
        category_index_by_id: Maps a normalized id to an index into `categories`.
        category_names: The normalized name of each category.
        image_indices: (N,) index into `images` of each annotation.
        category_indices: (N,) index into `categories` of each annotation.
        boxes: (N, 4) `xyxy` boxes, also where `bbox` is rotated, holds corners, or is missing beside polygons.
        difficult: (N,) whether evaluation ignores the annotation.
    """

    path: Path
    images: list[CocoRecord]
    categories: list[CocoRecord]
    annotations: list[CocoRecord]
    image_index_by_id: dict[str, int]
    category_index_by_id: dict[str, int]
    category_names: list[str]
    image_indices: NDArray[np.int64]
    category_indices: NDArray[np.int64]
    boxes: Boxes
    difficult: NDArray[np.bool_]

    @classmethod
    def parse(cls, document: Any, path: Path) -> CocoFile:
        """Validate the parsed JSON `document` of the file `path`."""
        if not is_coco(document):
            raise InputError(f"{path}: not a COCO annotation file, which has images, annotations and categories")
        images = document["images"]
        categories = document["categories"]
        annotations = document["annotations"]
        with wrap_read_errors(path, "COCO file"):
            image_index_by_id = _build_id_index(images, path, "images")
            category_index_by_id = _build_id_index(categories, path, "categories")
            image_indices = resolve_ids(annotations, "image_id", image_index_by_id, path, "annotation", "images")
            box_counts = np.bincount(image_indices, minlength=len(images)).tolist()
            for image, box_count in zip(images, box_counts, strict=True):
                check_box_count(box_count, image.get("file_name", f"image {image['id']}"), path)
            category_indices = resolve_ids(
                annotations, "category_id", category_index_by_id, path, "annotation", "categories"
            )
            image_sizes = np.reshape([get_annotated_size(image) or (np.nan, np.nan) for image in images], (-1, 2))
            return cls(
                path=path,
                images=images,
                categories=categories,
                annotations=annotations,
                image_index_by_id=image_index_by_id,
                category_index_by_id=category_index_by_id,
                category_names=[_get_category_name(category) for category in categories],
                image_indices=image_indices,
                category_indices=category_indices,
                boxes=_read_annotation_boxes(annotations, image_sizes[image_indices], path),
                difficult=_compute_difficult_mask(annotations),
            )
