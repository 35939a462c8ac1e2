"""The data fingerprint of format-1 run directories, in which a detection sample was one object instead of one image."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from datamodules.readers import Annotations, Record
from datamodules.validation import build_detection_sample
from partwise.scenes import DetectionSample, get_part_fingerprint_fields

LAYOUTS_WITH_NEIGHBOR_PARTS = ("coco", "pascal-part", "voc")


def _add_neighbor_parts(records: Sequence[Record]) -> list[Record]:
    """Append to each record the parts of the other objects in its image, as difficult parts."""
    extended_records = []
    for _, group in groupby(records, key=lambda record: (record.image, record.source)):
        image_records = list(group)
        for record in image_records:
            neighbors = [neighbor for neighbor in image_records if neighbor is not record]
            neighbor_parts = [part._replace(difficult=True) for neighbor in neighbors for part in neighbor.parts]
            extended_records.append(replace(record, parts=(*record.parts, *neighbor_parts)))
    return extended_records


def build_format_1_samples(
    records: Sequence[Record],
    image_samples: Sequence[DetectionSample],
    annotations: Annotations,
    part_size: float | None,
) -> list[DetectionSample]:
    """Return one sample for each of `records`. `image_samples` supply the sizes and digests of their images."""
    if annotations.layout in LAYOUTS_WITH_NEIGHBOR_PARTS:
        records = _add_neighbor_parts(records)
    sample_by_path = {sample.path: sample for sample in image_samples}
    object_samples = []
    for record in records:
        image_sample = sample_by_path[record.image]
        object_samples.append(
            build_detection_sample([record], image_sample.size, image_sample.digest, annotations, part_size)
        )
    return object_samples


def compute_format_1_fingerprint(object_samples: Sequence[DetectionSample]) -> str:
    """Hash samples that have at most one object each."""
    fields = []
    for sample in object_samples:
        box = sample.objects[0].box if sample.objects else sample.image_box
        occluder_names = None if sample.occlusion is None else sample.occlusion.occluder_names
        parts = get_part_fingerprint_fields(sample.parts)
        fields.append((sample.digest, parts, box.tolist(), sample.level, occluder_names))
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
