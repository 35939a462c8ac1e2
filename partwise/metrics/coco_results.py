"""Evaluation of any detector's COCO results file against a COCO annotation file."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import CocoFile, CocoRecord, describe_record, normalize_id, read_boxes, resolve_ids
from partwise.io.coco_matching import assign_images, format_names, match_file_names, match_labels
from partwise.io.files import read_json
from partwise.metrics import voc_ap
from partwise.metrics.voc_ap import FloatArray, IntArray, Interpolation
from partwise.ops.boxes import Boxes
from partwise.scenes.keypoints import expand_keypoints

logger = logging.getLogger("partwise")


def _get_file_name(detection: CocoRecord, coco_file: CocoFile) -> str | None:
    """Return `file_name`, or else an `image_id` that is a string and no id of `coco_file`."""
    if isinstance(detection.get("file_name"), str):
        return str(detection["file_name"])
    image_id = detection["image_id"]
    return image_id if isinstance(image_id, str) and normalize_id(image_id) not in coco_file.image_index_by_id else None


def _resolve_image_indices(detections: Sequence[CocoRecord], coco_file: CocoFile, detections_path: Path) -> IntArray:
    """Return the (N,) image index of each detection.

    A file name has priority over `image_id`, because a model does not know the ids of an annotation file.
    """
    file_names = [_get_file_name(detection, coco_file) for detection in detections]
    distinct_names = [name for name in dict.fromkeys(file_names) if name is not None]
    matches = match_file_names(distinct_names, coco_file)
    index_by_name = assign_images(matches, coco_file, str(detections_path))
    unmatched_names = [name for name in distinct_names if name not in index_by_name]
    # `partwise predict` writes `label`. Its ids were arbitrary in version 0.1.0, so they cannot replace names.
    has_labels = all("label" in detection for detection in detections)
    if unmatched_names and (has_labels or matches):
        raise InputError(
            f"{detections_path}: {format_names(unmatched_names)} matches no images of {coco_file.path}; pass that "
            "file to `partwise predict` as --annotations, or remove those detections"
        )
    if unmatched_names:
        logger.warning("No file name of %s is in %s, so images are matched by id", detections_path, coco_file.path)

    image_indices = np.array([index_by_name.get(name or "", -1) for name in file_names], np.int64)
    unnamed_rows = np.flatnonzero(image_indices < 0)
    unnamed_detections = [detections[row] for row in unnamed_rows.tolist()]
    image_indices[unnamed_rows] = resolve_ids(
        unnamed_detections, "image_id", coco_file.image_index_by_id, detections_path, "detection", str(coco_file.path)
    )
    return image_indices


def _resolve_class_indices(
    detections: Sequence[CocoRecord], coco_file: CocoFile, class_index_by_name: dict[str, int], detections_path: Path
) -> IntArray:
    """Return the (N,) class index of each detection.

    `label` has priority over `category_id`. An unknown label gets the index `len(class_index_by_name)`.
    """
    if all(isinstance(detection.get("label"), str) for detection in detections):
        labels = [detection["label"] for detection in detections]
        distinct_labels = list(dict.fromkeys(labels))
        category_index_by_label = match_labels(distinct_labels, coco_file, str(detections_path))
        unknown_labels = [label for label in distinct_labels if label not in category_index_by_label]
        if unknown_labels:
            logger.warning(
                "Ignoring the labels that are no category of %s: %s", coco_file.path, format_names(unknown_labels)
            )
        index_by_label = {
            label: class_index_by_name[coco_file.category_names[category_index]]
            for label, category_index in category_index_by_label.items()
        }
        return np.array([index_by_label.get(label, len(class_index_by_name)) for label in labels], np.int64)

    class_index_by_id = {
        category_id: class_index_by_name[coco_file.category_names[category_index]]
        for category_id, category_index in coco_file.category_index_by_id.items()
    }
    return resolve_ids(detections, "category_id", class_index_by_id, detections_path, "detection", str(coco_file.path))


def _read_scores(detections: Sequence[CocoRecord], detections_path: Path) -> FloatArray:
    scores = np.array([detection["score"] for detection in detections], np.float64)
    is_nan = np.isnan(scores)
    if is_nan.any():
        description = describe_record(detections, int(is_nan.argmax()), "detection")
        raise InputError(f"{detections_path}: {description} has a score that is not a number")
    return scores


def _check_box_units(boxes: Boxes, coco_file: CocoFile, detections_path: Path) -> None:
    # A normalized center and size, read as a corner and size, end below 2.
    if len(boxes) > 0 and boxes.max() <= 2 < coco_file.boxes.max():
        raise InputError(
            f"{detections_path}: its boxes are fractions of the image, but those of {coco_file.path} are in pixels; "
            "give each bbox as x, y, width and height in pixels"
        )


def _log_missing_detections(coco_file: CocoFile, image_indices: IntArray, undetected_names: Sequence[str]) -> None:
    """Name the annotated classes and count the annotated images that have no detection, as after a mismatch."""
    if undetected_names:
        logger.warning("No detection has these categories, so their AP is 0: %s", format_names(undetected_names))
    undetected_count = len(np.setdiff1d(coco_file.image_indices, image_indices))
    if undetected_count:
        logger.warning("Annotated images without any detection: %d. Their boxes count as missed.", undetected_count)


def score_files(
    annotations_path: Path,
    detections_path: Path,
    iou_threshold: float = 0.5,
    interpolation: Interpolation = "all-point",
) -> dict[str, float]:
    """Return the VOC AP by class name, for each class with ground truth. Categories with equal names are one class."""
    coco_file = CocoFile.parse(read_json(annotations_path), annotations_path)
    detections = read_json(detections_path)
    if not isinstance(detections, list) or not all(isinstance(detection, dict) for detection in detections):
        raise InputError(f"{detections_path}: not COCO results, which are a list of image_id, category_id, bbox, score")
    labels_in_use = {detection["label"] for detection in detections if isinstance(detection.get("label"), str)}
    coco_file = expand_keypoints(coco_file, labels_in_use)

    class_index_by_name = {
        name: class_index for class_index, name in enumerate(dict.fromkeys(coco_file.category_names))
    }
    with wrap_read_errors(detections_path, "list of detections"):
        image_indices = _resolve_image_indices(detections, coco_file, detections_path)
        labels = _resolve_class_indices(detections, coco_file, class_index_by_name, detections_path)
        boxes = read_boxes(detections, detections_path, "detection")
        scores = _read_scores(detections, detections_path)

    class_count = len(class_index_by_name) + 1  # The last class collects unknown labels.
    category_class_indices = np.array([class_index_by_name[name] for name in coco_file.category_names], np.int64)
    target_labels = category_class_indices[coco_file.category_indices]
    positive_counts = np.bincount(target_labels[~coco_file.difficult], minlength=class_count)
    if not positive_counts.any():
        raise InputError(f"{annotations_path}: has no ground-truth box other than difficult or crowd boxes")

    _check_box_units(boxes, coco_file, detections_path)
    is_undetected = (positive_counts > 0) & (np.bincount(labels, minlength=class_count) == 0)
    undetected_names = [name for name, class_index in class_index_by_name.items() if is_undetected[class_index]]
    _log_missing_detections(coco_file, image_indices, undetected_names)

    target_groups = coco_file.image_indices * class_count + target_labels
    ground_truth = voc_ap.GroundTruth(coco_file.boxes, target_groups, coco_file.difficult)
    groups = image_indices * class_count + labels
    outcomes = voc_ap.match_detections(boxes, scores, groups, ground_truth, iou_threshold)
    class_aps = voc_ap.compute_average_precisions(scores, labels, outcomes, positive_counts, interpolation)
    return {
        name: float(class_aps[class_index])
        for name, class_index in class_index_by_name.items()
        if positive_counts[class_index] > 0
    }
