"""Occluded test images from VehicleOcclusion, which stores one image for each object and level."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from datamodules.readers import Record
from datamodules.readers.parts.vehicles import LEVEL_SUFFIXES, read_occluded_image
from partwise.errors import InputError
from partwise.io.files import compute_file_hash
from partwise.runtime.threads import map_in_threads
from partwise.scenes import DetectionSample

log = logging.getLogger("partwise")


def _has_stored_image(record: Record, level: int) -> bool:
    return level in record.occluded_image_paths and record.occluded_image_paths[level].exists()


def _load_stored_occlusion(sample: DetectionSample, object_index: int, record: Record, level: int) -> DetectionSample:
    """Return `sample` with the stored image in which one object is occluded at `level`.

    The parts of the other objects become difficult, since each is scored in its own stored image. The files do not
    give occluded fractions, so those are None.

    Args:
        sample: The unoccluded image.
        object_index: The index of the object in `sample.objects`.
        record: The object's record.
        level: From 1 to 3.
    """
    path = record.occluded_image_paths[level]
    stored_size = read_occluded_image(path).size
    if stored_size != sample.size:
        raise InputError(f"{path}: its image has size {stored_size}, but {sample.path} has size {sample.size}")

    objects = []
    for index, annotated_object in enumerate(sample.objects):
        parts = tuple(
            part._replace(difficult=part.difficult or index != object_index, occluded_fraction=None)
            for part in annotated_object.parts
        )
        objects.append(replace(annotated_object, parts=parts, occluded_fraction=None))
    return replace(
        sample,
        digest=compute_file_hash(path),
        load_image=partial(read_occluded_image, path),
        objects=tuple(objects),
        level=level,
    )


def load_stored_samples(
    samples: Sequence[DetectionSample],
    records: Sequence[Record],
    record_indices: Sequence[Sequence[int]],
    levels: Sequence[int],
) -> list[DetectionSample]:
    """Return a sample for each stored image, ordered by level. The dataset does not occlude every test object.

    Args:
        samples: The unoccluded test samples.
        records: The records of the test split.
        record_indices: For each sample, the indices of its objects' records.
        levels: The occlusion levels. Level 0 has no stored images.
    """
    jobs = []
    for level in sorted(set(levels) - {0}):
        level_jobs = [
            (sample, object_index, records[record_index], level)
            for sample, indices in zip(samples, record_indices, strict=True)
            for object_index, record_index in enumerate(indices)
            if _has_stored_image(records[record_index], level)
        ]
        if not level_jobs:
            raise InputError(
                f"found no occluded image of a test object in a VehicleOcclusion directory that ends in "
                f"{LEVEL_SUFFIXES[level]} below data.root; add it, or remove {level} from --data.levels"
            )
        if len(level_jobs) < len(records):
            log.info("VehicleOcclusion has %d of the %d test objects at level %d", len(level_jobs), len(records), level)
        jobs += level_jobs
    return map_in_threads(lambda job: _load_stored_occlusion(*job), jobs, "Checking images")
