"""COCO JSON, as written by hand or exported by CVAT, Roboflow, Label Studio, FiftyOne, labelme and similar tools."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.masks import create_mask_loader
from datamodules.readers.parts.merging import infer_file_split, merge_images
from datamodules.readers.parts.shapes import (
    ImageAnnotation,
    Shape,
    create_annotations,
)
from datamodules.readers.records import Annotations, Record
from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import CocoFile, CocoRecord, decode_file_name, get_annotated_size, is_coco, read_boxes
from partwise.io.files import read_json
from partwise.scenes import Part
from partwise.scenes.keypoints import parse_keypoints

OTHER_TASK_KEYS = {"caption", "segments_info"}


def _is_other_task(document: Any, path: Path) -> bool:
    """Return whether a COCO file has captions, panoptic segments or Datumaro's image-level labels, and so no boxes."""
    with wrap_read_errors(path, "COCO file"):
        keys = {key for annotation in document["annotations"] for key in annotation}
    has_shapes = not keys.isdisjoint(("bbox", "segmentation", "keypoints"))
    return not has_shapes and (not keys.isdisjoint(OTHER_TASK_KEYS) or (path.name.startswith("labels_") and bool(keys)))


def read_coco_files(paths: Sequence[Path], directory: DatasetDirectory) -> list[CocoFile]:
    """Parse those JSON files of `paths` that are COCO annotation files with boxes."""
    coco_files = []
    for path in paths:
        document = directory.parse_file(path, read_json)
        if is_coco(document) and _is_other_task(document, path):
            directory.mark_skipped(path, "COCO annotations of another task, without boxes")
        elif is_coco(document):
            coco_files.append(CocoFile.parse(document, path))
    return coco_files


def locate_images(coco_file: CocoFile, directory: DatasetDirectory) -> list[Path]:
    """Return the file of each entry of `images`."""
    with wrap_read_errors(coco_file.path, "COCO file"):
        names = [decode_file_name(str(image["file_name"])) for image in coco_file.images]
    unique_names = list(dict.fromkeys(names))
    paths = directory.locate_images(unique_names, coco_file.path, directory.infer_split(coco_file.path))

    name_by_path: dict[Path, str] = {}
    for name, path in zip(unique_names, paths, strict=True):
        if path in name_by_path:
            raise InputError(f"{coco_file.path}: images '{name_by_path[path]}' and '{name}' are both {path}")
        name_by_path[path] = name
    path_by_name = dict(zip(unique_names, paths, strict=True))
    return [path_by_name[name] for name in names]


def _parse_image_record(image: CocoRecord, image_path: Path, source: Path, parts: Sequence[Part] = ()) -> Record:
    """Return the record of an entry of `images`. If Partwise wrote the entry, it has the object's box and mask."""
    object_box = None
    if "object_bbox" in image:
        [object_box] = read_boxes([{"id": image["id"], "bbox": image["object_bbox"]}], source, "image")
    load_mask = create_mask_loader(image.get("object_segmentation"), source)
    return Record(image_path, source, tuple(parts), object_box, load_mask, get_annotated_size(image))


def _parse_exported_objects(
    image: CocoRecord, image_path: Path, source: Path, shapes: Sequence[Shape], annotations: Sequence[CocoRecord]
) -> list[Record]:
    """Return the records of an image with several objects, as `write_coco` writes it."""
    objects = image["partwise_objects"]
    parts_by_object: list[list[Part]] = [[] for _ in objects]
    for shape, annotation in zip(shapes, annotations, strict=True):
        parts_by_object[annotation["object_index"]].append(shape.part)
    return [
        _parse_image_record(image | object_fields, image_path, source, object_parts)
        for object_fields, object_parts in zip(objects, parts_by_object, strict=True)
    ]


def _parse_shapes(coco_file: CocoFile) -> list[Shape]:
    """Return the shape of each annotation. Those of a category with located keypoints are objects."""
    keypoints = [parse_keypoints(coco_file, index) for index in range(len(coco_file.annotations))]
    names = [coco_file.category_names[index] for index in coco_file.category_indices.tolist()]
    names_with_keypoints = {name for name, parts in zip(names, keypoints, strict=True) if parts}
    shapes = []
    for index, (name, box) in enumerate(zip(names, coco_file.boxes.tolist(), strict=True)):
        part = Part(name, tuple(box), bool(coco_file.difficult[index]))
        load_mask = create_mask_loader(coco_file.annotations[index].get("segmentation"), coco_file.path)
        shapes.append(Shape(part, keypoints[index] if name in names_with_keypoints else None, load_mask))
    return shapes


def _parse_images(coco_file: CocoFile, directory: DatasetDirectory) -> list[ImageAnnotation]:
    annotation_indices_by_image = defaultdict(list)
    for annotation_index, image_index in enumerate(coco_file.image_indices.tolist()):
        annotation_indices_by_image[image_index].append(annotation_index)
    source = coco_file.path
    split = infer_file_split(directory, source)
    image_paths = locate_images(coco_file, directory)
    all_shapes = _parse_shapes(coco_file)

    images = []
    for image_index, (image, image_path) in enumerate(zip(coco_file.images, image_paths, strict=True)):
        annotation_indices = annotation_indices_by_image[image_index]
        shapes = [all_shapes[index] for index in annotation_indices]
        record = _parse_image_record(image, image_path, source)
        if "partwise_objects" in image:
            annotations = [coco_file.annotations[index] for index in annotation_indices]
            objects = _parse_exported_objects(image, image_path, source, shapes, annotations)
            images.append(ImageAnnotation(record, (), split, objects))
        else:
            images.append(ImageAnnotation(record, shapes, split))
    return images


def _collect_category_ids(coco_files: Sequence[CocoFile], directory: DatasetDirectory) -> dict[str, int | str]:
    """Return the id of each category that has an annotation. The training split's ids have priority."""
    category_ids: dict[str, int | str] = {}
    for coco_file in sorted(coco_files, key=lambda coco_file: directory.infer_split(coco_file.path) != "train"):
        for category_index in np.unique(coco_file.category_indices):
            category_ids.setdefault(
                coco_file.category_names[category_index], coco_file.categories[category_index]["id"]
            )
    return category_ids


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read every COCO file. Keypoints, and all categories except `object_class`, are parts.

    Categories are matched across files by name, and images by path, so ids may collide.
    """
    json_paths = directory.find_files(".json")
    named_paths = [path for path in json_paths if directory.has_explicit_splits and directory.infer_split(path)]
    coco_files = read_coco_files(named_paths, directory) or read_coco_files(json_paths, directory)
    if not coco_files:
        return None
    images = []
    for coco_file in coco_files:
        directory.mark_used(coco_file.path)
        with wrap_read_errors(coco_file.path, "COCO file"):
            images += _parse_images(coco_file, directory)
    annotations = create_annotations(directory, merge_images(directory, images), object_class, "coco")
    has_keypoints = any(shape.parts for image in images for shape in image.shapes)
    return replace(
        annotations, category_ids=_collect_category_ids(coco_files, directory), has_point_parts=has_keypoints
    )
