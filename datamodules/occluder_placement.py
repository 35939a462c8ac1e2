"""The random search for occluder positions and sizes on one object."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from datamodules.occluders import Occluder
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.scenes import AnnotatedObject
from partwise.transforms.pasting import OccluderPlacement, render_occlusion_mask

Mask = NDArray[np.bool_]

SEARCH_SIDE_PIXELS = 64  # The search runs on a copy of the object's mask with at most this side's square as its area.
BISECTION_STEP_COUNT = 8
MAX_OCCLUDER_SCALE = 1.5  # At scale 1, an occluder's box has about the area of the object's box.
SCALE_JITTER_RANGE = (0.8, 1.25)
MIN_EXCLUSIVE_FRACTION = 0.02  # Each occluder must cover this fraction of the object that no other one covers.


class OcclusionLevel(NamedTuple):
    """`occluder_count` occluders cover a fraction of the object in [`min_fraction`, `max_fraction`)."""

    occluder_count: int
    min_fraction: float
    max_fraction: float

    def contains(self, occluded_fraction: float) -> bool:
        return self.min_fraction <= occluded_fraction < self.max_fraction


class PlacedOccluder(NamedTuple):
    occluder: Occluder
    placement: OccluderPlacement


class ObjectRegion(NamedTuple):
    """An object's `mask`, cropped to its `xyxy` pixel `bounds`."""

    bounds: tuple[int, int, int, int]
    mask: Mask

    @classmethod
    def from_object(cls, annotated_object: AnnotatedObject) -> Self:
        """Return the region of the object's mask, or of its box if the mask is missing or empty."""
        if annotated_object.load_mask is not None:
            image_mask = annotated_object.load_mask()
            if image_mask.any():
                left, top, right, bottom = box_ops.to_pixel_bounds(box_ops.from_mask(image_mask))
                return cls((left, top, right, bottom), image_mask[top:bottom, left:right].copy())
        left, top, right, bottom = annotated_object.box.round().astype(int).tolist()
        width = max(right - left, 1)
        height = max(bottom - top, 1)
        # A view takes no memory, which matters for an image with thousands of large boxes.
        return cls((left, top, left + width, top + height), np.broadcast_to(True, (height, width)))

    def crop(self, image_mask: Mask) -> Mask:
        """Return the view of the (H, W) `image_mask` that lies inside `bounds`."""
        left, top, right, bottom = self.bounds
        return image_mask[top:bottom, left:right]

    def compute_occluded_fraction(self, occlusion_mask: Mask) -> float:
        """Return the fraction of the object under the (H, W) `occlusion_mask`."""
        return float(np.count_nonzero(self.crop(occlusion_mask) & self.mask) / np.count_nonzero(self.mask))


def render_boolean_mask(placements: Sequence[OccluderPlacement], image_size: Size) -> Mask:
    """Return the (H, W) mask of the pixels under `placements`."""
    return np.asarray(render_occlusion_mask(placements, image_size)) > 0


def _resize_mask(mask: Mask, size: Size) -> Mask:
    return np.asarray(Image.fromarray(mask).resize(size))


def _create_placements(
    occluders: Sequence[Occluder], centers: NDArray[np.float64], sizes: NDArray[np.float64]
) -> list[OccluderPlacement]:
    """Round the (N, 2) `centers` and `sizes` of N occluders to whole pixels."""
    pixel_sizes = sizes.round().clip(min=1).astype(int)
    corners = (centers - pixel_sizes / 2).round().astype(int)
    return [
        OccluderPlacement(occluder.alpha, tuple(corner), tuple(size))
        for occluder, corner, size in zip(occluders, corners.tolist(), pixel_sizes.tolist(), strict=True)
    ]


def sample_placements(
    region: ObjectRegion,
    occlusion_mask: Mask,
    level: OcclusionLevel,
    occluders: Sequence[Occluder],
    rng: np.random.Generator,
) -> list[PlacedOccluder] | None:
    """Center occluders on random points of an object, and scale them together to cover a random fraction of it.

    Args:
        region: The object.
        occlusion_mask: (H, W) pixels that are already occluded. They count toward the fraction.
        level: Gives the number of occluders and the range of the fraction.
        occluders: The occluders to sample from.
        rng: The order of the draws from it defines the test set, so it must not change.

    Returns:
        The occluders in image coordinates, or None if one of them is redundant. The fraction is approximate.
    """
    region_size = np.array(region.mask.shape[::-1])
    search_scale = min(1, SEARCH_SIDE_PIXELS / np.sqrt(region_size.prod()))
    search_size = tuple(np.ceil(region_size * search_scale).astype(int).tolist())
    object_mask = _resize_mask(region.mask, search_size)
    if not object_mask.any():
        return None
    prior_occlusion_mask = _resize_mask(region.crop(occlusion_mask), search_size)

    count = level.occluder_count
    occluder_indices = rng.choice(len(occluders), count, replace=len(occluders) < count)
    selected_occluders = [occluders[index] for index in occluder_indices.tolist()]
    centers = rng.choice(np.argwhere(object_mask), count)[:, ::-1] + 0.5
    base_sizes = np.array([occluder.alpha.size for occluder in selected_occluders], float)
    area_normalization = np.sqrt(object_mask.size / base_sizes.prod(axis=1, keepdims=True))
    base_sizes *= rng.uniform(*SCALE_JITTER_RANGE, (count, 1)) * area_normalization
    target_fraction = rng.uniform(level.min_fraction, level.max_fraction)

    def compute_fraction(placements: Sequence[OccluderPlacement]) -> float:
        combined_mask = render_boolean_mask(placements, search_size) | prior_occlusion_mask
        return float(combined_mask[object_mask].mean())

    lower_scale = 0.0
    upper_scale = MAX_OCCLUDER_SCALE
    for _ in range(BISECTION_STEP_COUNT):
        scale = (lower_scale + upper_scale) / 2
        if compute_fraction(_create_placements(selected_occluders, centers, base_sizes * scale)) < target_fraction:
            lower_scale = scale
        else:
            upper_scale = scale

    sizes = base_sizes * upper_scale
    placements = _create_placements(selected_occluders, centers, sizes)
    total_fraction = compute_fraction(placements)
    for index in range(count):
        if total_fraction - compute_fraction(placements[:index] + placements[index + 1 :]) < MIN_EXCLUSIVE_FRACTION:
            return None

    image_scale = 1 / search_scale
    image_centers = centers * image_scale + region.bounds[:2]
    image_placements = _create_placements(selected_occluders, image_centers, sizes * image_scale)
    return [PlacedOccluder(*pair) for pair in zip(selected_occluders, image_placements, strict=True)]
