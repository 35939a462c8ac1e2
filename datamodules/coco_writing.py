"""Export of detection samples as a COCO dataset that Partwise and other tools can read."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pycocotools import mask as coco_mask

from partwise.errors import wrap_read_errors
from partwise.io.coco import CocoRecord
from partwise.io.files import format_json, read_json, write_atomically
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads
from partwise.scenes import AnnotatedObject, DetectionSample, get_part_boxes

FileWriter = Callable[[Path, bool], AbstractContextManager[Path]]  # The signature of `write_atomically`


def _encode_mask(mask: NDArray[np.bool_]) -> CocoRecord:
    encoded_mask = coco_mask.encode(np.asfortranarray(mask, np.uint8))
    return {"size": encoded_mask["size"], "counts": encoded_mask["counts"].decode()}


def _get_file_name(sample: DetectionSample, image_id: int) -> str:
    return f"{image_id:05}-{sample.path.stem}.png"


def _get_mask_name(file_name: str) -> str:
    return f"masks/{Path(file_name).stem}-mask.png"


def _get_annotation_path(root: Path, split: str) -> Path:
    return root / "annotations" / f"{split}.json"


def _save_png(image: Image.Image, path: Path, write_file: FileWriter) -> None:
    with write_file(path, False) as temporary_path:  # Flushing each image would be slow.
        image.save(temporary_path, compress_level=1)


def _create_object_fields(annotated_object: AnnotatedObject) -> CocoRecord:
    fields: CocoRecord = {"object_bbox": box_ops.to_xywh(annotated_object.box).tolist()}
    if annotated_object.load_mask is not None:
        fields["object_segmentation"] = _encode_mask(annotated_object.load_mask())
    return fields


def _write_image(sample: DetectionSample, image_id: int, root: Path, split: str, write_file: FileWriter) -> CocoRecord:
    """Write the image and its occluder mask, and return its entry in `images`."""
    file_name = _get_file_name(sample, image_id)
    _save_png(sample.load_image(), root / split / file_name, write_file)
    width, height = sample.size
    entry: CocoRecord = {"id": image_id, "file_name": file_name, "width": width, "height": height}
    if len(sample.objects) == 1:
        entry |= _create_object_fields(sample.objects[0])
    elif sample.objects:
        entry["partwise_objects"] = [
            _create_object_fields(annotated_object) | {"occluded_ratio": annotated_object.occluded_fraction}
            for annotated_object in sample.objects
        ]

    if sample.occlusion is not None:
        mask_name = _get_mask_name(file_name)
        _save_png(Image.fromarray(sample.occlusion.load_mask()).convert("L"), root / mask_name, write_file)
        entry |= {
            "level": sample.level,
            "occluded_ratio": fmean(annotated_object.occluded_fraction or 0.0 for annotated_object in sample.objects),
            "occluders": sample.occlusion.occluder_names,
            "occluder_mask": mask_name,
        }
    return entry


def _create_annotations(
    sample: DetectionSample, image_id: int, category_ids: Mapping[str, int | str]
) -> list[CocoRecord]:
    annotations = []
    for object_index, annotated_object in enumerate(sample.objects):
        boxes = box_ops.clip_boxes(get_part_boxes(annotated_object.parts), sample.size)
        for part, box in zip(annotated_object.parts, boxes, strict=True):
            annotations.append(
                {
                    "image_id": image_id,
                    "category_id": category_ids[part.name],
                    "bbox": box_ops.to_xywh(box).tolist(),
                    "area": float(box_ops.box_area(box)),
                    "iscrowd": int(part.difficult),
                    "difficult": int(part.difficult),
                    "hidden": part.occluded_fraction,
                    "object_index": object_index,
                }
            )
    return annotations


def list_coco_paths(samples: Sequence[DetectionSample], root: Path, split: str) -> list[Path]:
    """Return the files that `write_coco` would write."""
    paths = [_get_annotation_path(root, split)]
    for image_id, sample in enumerate(samples, 1):
        file_name = _get_file_name(sample, image_id)
        paths.append(root / split / file_name)
        if sample.occlusion is not None:
            paths.append(root / _get_mask_name(file_name))
    return paths


def list_written_paths(root: Path, split: str) -> list[Path]:
    """Return the files that `write_coco` wrote according to its annotation file, without images that a user added."""
    annotation_path = _get_annotation_path(root, split)
    if not annotation_path.exists():
        return []
    paths = []
    with wrap_read_errors(annotation_path, "COCO file"):
        entries = read_json(annotation_path)["images"]
        written_entries = [entry for entry in entries if entry["file_name"].startswith(f"{entry['id']:05}-")]
    for entry in written_entries:
        paths.append(root / split / entry["file_name"])
        if "occluder_mask" in entry:
            paths.append(root / _get_mask_name(entry["file_name"]))
    return [*paths, annotation_path] if len(written_entries) == len(entries) else paths


def write_coco(
    samples: Sequence[DetectionSample],
    category_ids: Mapping[str, int | str],
    root: Path,
    split: str,
    write_file: FileWriter = write_atomically,
) -> None:
    """Write `SPLIT/*.png`, the occluder masks as `masks/*.png`, and lastly `annotations/SPLIT.json`.

    The annotations are the parts. An image's entry holds the `object_bbox` and `object_segmentation` of its object.
    With several objects it holds a list of those, `partwise_objects`, to which each part's `object_index` refers.
    """
    numbered_samples = list(enumerate(samples, 1))

    def write_numbered_sample(numbered_sample: tuple[int, DetectionSample]) -> CocoRecord:
        image_id, sample = numbered_sample
        return _write_image(sample, image_id, root, split, write_file)

    images = map_in_threads(write_numbered_sample, numbered_samples, f"Writing {root.name}")
    annotations = []
    for image_id, sample in numbered_samples:
        annotations += _create_annotations(sample, image_id, category_ids)
    document = {
        "info": {},
        "images": images,
        "annotations": [{"id": annotation_id} | fields for annotation_id, fields in enumerate(annotations, 1)],
        "categories": [{"id": category_id, "name": name} for name, category_id in category_ids.items()],
    }
    with write_file(_get_annotation_path(root, split), True) as temporary_path:
        temporary_path.write_text(format_json(document), encoding="utf-8")
