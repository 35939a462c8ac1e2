"""Keypoints as parts, for the dataset readers and for scoring against a COCO keypoint file."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import CocoFile, CocoRecord, describe_record, get_annotated_size, normalize_name
from partwise.ops import boxes as box_ops
from partwise.scenes import OBJECT_SIZE, POINT_SIZE, Part, get_part_boxes

HIDDEN_KEYPOINT_FLAG = 1


def create_keypoint_names(count: int) -> list[str]:
    """Return names for keypoints that the dataset only numbers."""
    return [f"keypoint-{number:02}" for number in range(1, count + 1)]


def create_keypoint_parts(
    names: Sequence[object], keypoints: Iterable[Sequence[float]], difficult: bool = False
) -> tuple[Part, ...]:
    """Return a point for each x, y and visibility flag. The flag is 0 if the keypoint is absent, and 1 if hidden."""
    return tuple(
        Part(normalize_name(name), (x, y, x, y), difficult, hidden=flag == HIDDEN_KEYPOINT_FLAG)
        for name, (x, y, flag) in zip(names, keypoints, strict=True)
        if flag > 0
    )


def parse_keypoints(coco_file: CocoFile, annotation_index: int) -> tuple[Part, ...]:
    """Return a point for each located keypoint of an annotation."""
    values = coco_file.annotations[annotation_index].get("keypoints")
    if not values:
        return ()
    category = coco_file.categories[coco_file.category_indices[annotation_index]]
    names = category.get("keypoints") or create_keypoint_names(len(values) // 3)
    keypoints = np.array(values, np.float64).ravel()
    if len(keypoints) == 3 * len(names):  # The coordinates of an absent keypoint may be null.
        keypoints[np.repeat(keypoints[2::3] == 0, 3)] = 0
    if len(keypoints) != 3 * len(names) or not np.isfinite(keypoints).all():
        description = describe_record(coco_file.annotations, annotation_index, "annotation")
        raise InputError(
            f"{coco_file.path}: the keypoints of {description} must be {3 * len(names)} finite numbers "
            f"(x, y and a visibility flag for each of the {len(names)} keypoints of its category), got {values}"
        )
    return create_keypoint_parts(names, keypoints.reshape(-1, 3).tolist(), bool(coco_file.difficult[annotation_index]))


def _compute_square_size(coco_file: CocoFile, annotation_index: int, points: Sequence[Part]) -> float:
    """Return the side of the squares that `PartData` makes of an annotation's `points`."""
    image_size = get_annotated_size(coco_file.images[coco_file.image_indices[annotation_index]])
    for box in (coco_file.boxes[annotation_index], box_ops.get_enclosing_box(get_part_boxes(points))):
        short_edge = box_ops.box_size(box if image_size is None else box_ops.clip_boxes(box, image_size)).min()
        if short_edge >= 1:
            return float(POINT_SIZE * short_edge / OBJECT_SIZE)
    return POINT_SIZE * min(image_size or [OBJECT_SIZE]) / OBJECT_SIZE


def expand_keypoints(coco_file: CocoFile, labels: Collection[str]) -> CocoFile:
    """If `labels` name keypoints, return `coco_file` with a category for each name and a square for each keypoint.

    The new categories are numbered after the file's own. The objects that have keypoints are removed, unless
    their category is among `labels` too.
    """
    labels = set(map(normalize_name, labels))
    keypoint_labels = labels.difference(coco_file.category_names)
    with wrap_read_errors(coco_file.path, "COCO file"):
        points = [parse_keypoints(coco_file, index) for index in range(len(coco_file.annotations))]
        declared_names = [
            normalize_name(name) for entry in coco_file.categories for name in entry.get("keypoints") or ()
        ]
    located_names = [point.name for annotation_points in points for point in annotation_points]
    names = list(dict.fromkeys(declared_names + located_names))
    if keypoint_labels.isdisjoint(names):
        return coco_file

    first_id = 1 + max((int(key) for key in coco_file.category_index_by_id if key.isdecimal()), default=0)
    id_by_name = {name: category_id for category_id, name in enumerate(names, first_id)}
    object_indices = {
        category_index
        for category_index, annotation_points in zip(coco_file.category_indices.tolist(), points, strict=True)
        if annotation_points and coco_file.category_names[category_index] not in labels
    }
    annotations: list[CocoRecord] = []
    for index, annotation in enumerate(coco_file.annotations):
        if coco_file.category_indices[index] not in object_indices:
            annotations.append(annotation)
        side = _compute_square_size(coco_file, index, points[index]) if points[index] else 0
        for point in points[index]:
            x, y = point.box[:2]
            annotations.append(
                {
                    "image_id": annotation["image_id"],
                    "category_id": id_by_name[point.name],
                    "bbox": [x - side / 2, y - side / 2, side, side],
                    "area": side * side,
                    "difficult": int(point.difficult),
                }
            )
    categories = coco_file.categories + [{"id": id_by_name[name], "name": name} for name in names]
    document = {"images": coco_file.images, "categories": categories, "annotations": annotations}
    return CocoFile.parse(document, coco_file.path)
