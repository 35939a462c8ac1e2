"""The occlusion protocol of VehicleOcclusion, extended to images with any number of objects."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.occluder_placement import (
    Mask,
    ObjectRegion,
    OcclusionLevel,
    PlacedOccluder,
    render_boolean_mask,
    sample_placements,
)
from datamodules.occluders import Occluder
from partwise.errors import InputError
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.scenes import AnnotatedObject, DetectionSample, Occlusion

LEVELS = {1: OcclusionLevel(2, 0.2, 0.4), 2: OcclusionLevel(3, 0.4, 0.6), 3: OcclusionLevel(4, 0.6, 0.8)}
MAX_SINGLE_OBJECT_ATTEMPTS = 200
MAX_OCCLUDED_OBJECT_COUNT = 500  # For one image. Each object takes several milliseconds.
MAX_ATTEMPTS_PER_PHASE = 100  # For one of several objects. It bounds the time that a crowded image takes.


class _OcclusionBuilder:
    """Accumulates the occluders of one image.

    Attributes:
        placed_occluders: The accepted occluders, in pasting order.
        occlusion_mask: (H, W) pixels under them.
        occluded_fractions: (K,) fraction of each object under them.
    """

    def __init__(
        self, sample: DetectionSample, level: OcclusionLevel, occluders: Sequence[Occluder], rng: np.random.Generator
    ) -> None:
        self.image_size = sample.size
        self.level = level
        self.occluders = occluders
        self.rng = rng
        self.regions = [ObjectRegion.from_object(annotated_object) for annotated_object in sample.objects]
        self.region_boxes = box_ops.as_boxes([region.bounds for region in self.regions])
        self.placed_occluders: list[PlacedOccluder] = []
        self.occlusion_mask = np.zeros(sample.size[::-1], bool)
        self.occluded_fractions = np.zeros(len(self.regions))

    def _try_occluders(
        self, candidates: Sequence[PlacedOccluder], object_index: int, is_protected: NDArray[np.bool_]
    ) -> bool:
        """Accept `candidates` if they bring the object into range and push no protected object above it."""
        placements = [candidate.placement for candidate in candidates]
        placement_boxes = box_ops.from_xywh(
            box_ops.as_boxes([(*placement.corner, *placement.size) for placement in placements])
        )
        # Only this window can change, so the cost does not grow with the size of the image.
        window_box = box_ops.clip_boxes(box_ops.get_enclosing_box(placement_boxes), self.image_size)
        left, top, right, bottom = box_ops.to_pixel_bounds(window_box)
        window_placements = [
            placement._replace(corner=(placement.corner[0] - left, placement.corner[1] - top))
            for placement in placements
        ]
        window = self.occlusion_mask[top:bottom, left:right]
        previous_window = window.copy()
        window |= render_boolean_mask(window_placements, (right - left, bottom - top))

        fractions = self.occluded_fractions.copy()
        for index in np.flatnonzero(box_ops.box_intersection(window_box, self.region_boxes)):
            fractions[index] = self.regions[index].compute_occluded_fraction(self.occlusion_mask)
        if self.level.contains(fractions[object_index]) and (fractions[is_protected] < self.level.max_fraction).all():
            self.placed_occluders += candidates
            self.occluded_fractions = fractions
            return True
        window[:] = previous_window
        return False

    def occlude_object(self, object_index: int, max_attempts: int, min_protected_fraction: float = 0.0) -> bool:
        """Add occluders that bring one object into range, and return whether that succeeded.

        Args:
            object_index: The index of the object in the sample.
            max_attempts: The number of random placements to try.
            min_protected_fraction: Objects that are occluded by at least this much must not be pushed above the range.
        """
        fractions = self.occluded_fractions
        is_protected = (fractions >= min_protected_fraction) & (fractions < self.level.max_fraction)
        region = self.regions[object_index]
        for _ in range(max_attempts):
            candidates = sample_placements(region, self.occlusion_mask, self.level, self.occluders, self.rng)
            if candidates is not None and self._try_occluders(candidates, object_index, is_protected):
                return True
        return False

    def occlude_all_objects(self) -> None:
        """Occlude each object that is still below the range, from the largest to the smallest."""
        min_fraction = self.level.min_fraction
        indices_by_area = np.argsort(-box_ops.box_area(self.region_boxes), kind="stable")
        for object_index in indices_by_area[:MAX_OCCLUDED_OBJECT_COUNT].tolist():
            if self.occluded_fractions[object_index] >= min_fraction:
                continue
            if not self.occlude_object(object_index, MAX_ATTEMPTS_PER_PHASE):
                # The second phase may push a neighbor above the range, unless that neighbor is in range already.
                self.occlude_object(object_index, MAX_ATTEMPTS_PER_PHASE, min_protected_fraction=min_fraction)


def _render_image(load_image: Callable[[], Image.Image], placed_occluders: Sequence[PlacedOccluder]) -> Image.Image:
    image = load_image().copy()
    for occluder, placement in placed_occluders:
        placement.paste_texture(image, occluder.rgb.resize(placement.size, Image.Resampling.BICUBIC))
    return image


def _compute_box_occluded_fraction(box: Sequence[float], occlusion_mask: Mask, image_size: Size) -> float:
    left, top, right, bottom = box_ops.to_pixel_bounds(box_ops.clip_boxes(np.array(box), image_size))
    window = occlusion_mask[top:bottom, left:right]
    return float(window.mean()) if window.size else 0.0


def _annotate_occlusion(
    annotated_object: AnnotatedObject, occluded_fraction: float, builder: _OcclusionBuilder
) -> AnnotatedObject:
    is_in_range = builder.level.contains(occluded_fraction)
    parts = tuple(
        part._replace(
            difficult=part.difficult or not is_in_range,
            occluded_fraction=_compute_box_occluded_fraction(part.box, builder.occlusion_mask, builder.image_size),
        )
        for part in annotated_object.parts
    )
    return replace(annotated_object, parts=parts, occluded_fraction=occluded_fraction)


def occlude_sample(
    sample: DetectionSample, level: int, occluders: Sequence[Occluder], rng: np.random.Generator
) -> DetectionSample:
    """Return `sample` with each object occluded at `level`, from 1 to 3. The boxes are unchanged.

    An object's occluded fraction includes its neighbors' occluders, and an object that those already bring into range
    gets none of its own. If one of several objects cannot be brought into range, its parts become difficult.

    Raises:
        InputError: The image has one object, and it cannot be brought into range.
    """
    if not sample.objects:
        return replace(sample, level=level)
    occlusion_level = LEVELS[level]
    builder = _OcclusionBuilder(sample, occlusion_level, occluders, rng)
    if len(sample.objects) > 1:
        builder.occlude_all_objects()
    elif not builder.occlude_object(0, MAX_SINGLE_OBJECT_ATTEMPTS):
        raise InputError(
            f"{sample.path}: cannot occlude {occlusion_level.min_fraction:.0%} to {occlusion_level.max_fraction:.0%} "
            f"of its object with {occlusion_level.occluder_count} occluders. "
            "The object is too small or the occluders are too thin."
        )

    objects = tuple(
        _annotate_occlusion(annotated_object, occluded_fraction, builder)
        for annotated_object, occluded_fraction in zip(sample.objects, builder.occluded_fractions.tolist(), strict=True)
    )
    occluder_names = tuple(occluder.name for occluder, _ in builder.placed_occluders)
    placements = [placement for _, placement in builder.placed_occluders]
    return replace(
        sample,
        load_image=partial(_render_image, sample.load_image, builder.placed_occluders),
        objects=objects,
        occlusion=Occlusion(occluder_names, partial(render_boolean_mask, placements, sample.size)),
        level=level,
    )


def count_out_of_range_objects(samples: Sequence[DetectionSample]) -> int:
    """Return the number of objects whose occluded fraction is known to be outside the range of their level."""
    return sum(
        not LEVELS[sample.level].contains(annotated_object.occluded_fraction)
        for sample in samples
        for annotated_object in sample.objects
        if sample.level > 0 and annotated_object.occluded_fraction is not None
    )
