"""Region proposals: the boxes in which parts are matched (No Spare Parts, Section 3.1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from partwise.errors import InputError
from partwise.features.cache import CacheEntry, TensorCache, compute_cache_key, compute_with_cache
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.threads import map_in_threads
from partwise.scenes import CategorizationSample, ImageSource, Part

MAX_GRID_POSITIONS = 64  # Along one axis, which bounds the number of regions in a panorama
SEARCH_MAX_IMAGE_SIDE_PIXELS = 500  # As in VOC
SEARCH_MIN_BOX_SIDE_PIXELS = 12
SEARCH_MAX_REGIONS = 2000  # About the paper's count


@dataclass(frozen=True)
class RegionProposer:
    """Proposes deterministic boxes. Its `repr` is part of cache keys, so a subclass keeps its settings in fields."""

    def propose(self, image: ImageSource, cache: TensorCache | None = None) -> Boxes:
        """Return the (R, 4) `xyxy` regions of `image`. A slow proposer stores them in `cache`."""
        raise NotImplementedError

    def propose_batch(self, images: Sequence[ImageSource], cache: TensorCache | None = None) -> list[Boxes]:
        return [self.propose(image, cache) for image in images]

    def estimate(self, image: ImageSource, cache: TensorCache) -> Boxes:
        """Return the regions if that is fast, and otherwise the maximum number of placeholder boxes."""
        return self.propose(image, cache)


@dataclass(frozen=True)
class NoRegions(RegionProposer):
    """For a model that uses only the global feature."""

    def propose(self, image: ImageSource, cache: TensorCache | None = None) -> Boxes:
        return np.zeros((0, 4))


def _subsample_boxes(boxes: Boxes, max_count: int | None) -> Boxes:
    """Sample at most `max_count` boxes. Larger boxes are more likely, as in selective search's own ranking."""
    if max_count is None or len(boxes) <= max_count:
        return boxes
    area_ranks = np.argsort(-box_ops.box_area(boxes), kind="stable").argsort()
    randomized_ranks = area_ranks * np.random.default_rng(0).random(len(boxes))
    selected_indices = np.argsort(randomized_ranks, kind="stable")[:max_count]
    return boxes[np.sort(selected_indices)]


def _compute_intervals(length: int, side: float, stride_fraction: float) -> list[tuple[float, float]]:
    """Return evenly spaced (start, stop) intervals of size `side` that cover [0, length]."""
    side = min(side, length)
    stride_count = math.ceil(round((length - side) / (stride_fraction * side), 6))
    starts = np.linspace(0, length - side, min(stride_count + 1, MAX_GRID_POSITIONS))
    return [(start, start + side) for start in starts.tolist()]


@lru_cache(maxsize=1024)
def _compute_grid_boxes(image_size: Size, scales: tuple[float, ...], stride_fraction: float) -> Boxes:
    width, height = image_size
    boxes = [(0.0, 0.0, float(width), float(height))]
    for scale in scales:
        side = scale * math.sqrt(width * height)
        columns = _compute_intervals(width, side, stride_fraction)
        rows = _compute_intervals(height, side, stride_fraction)
        boxes += [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return box_ops.as_boxes(list(dict.fromkeys(boxes)))


@dataclass(frozen=True)
class GridRegions(RegionProposer):
    """The full image, and evenly spaced squares at several scales.

    Attributes:
        scales: The squares' sides, as fractions of the square root of the image's area.
        stride_fraction: The maximum distance between neighboring squares, as a fraction of their side.
        max_regions: The maximum number of regions in an image; None for no limit.
    """

    scales: tuple[float, ...]
    stride_fraction: float = 0.5
    max_regions: int | None = None

    def propose(self, image: ImageSource, cache: TensorCache | None = None) -> Boxes:
        boxes = _compute_grid_boxes(image.size, tuple(self.scales), self.stride_fraction)
        return _subsample_boxes(boxes, self.max_regions)


def _import_opencv_segmentation() -> Any:
    try:
        import cv2

        return cv2.ximgproc.segmentation
    except ImportError, AttributeError:  # An overwritten contrib build leaves an empty `ximgproc` package.
        raise InputError(
            "selective search needs OpenCV's contrib build, which its other builds overwrite. Run: "
            "pip uninstall -y opencv-python opencv-python-headless; "
            "pip install --force-reinstall --no-deps opencv-contrib-python-headless"
        ) from None


def _run_selective_search(image: ImageSource) -> CacheEntry:
    scale_factor = min(1, SEARCH_MAX_IMAGE_SIDE_PIXELS / max(image.size))
    search_size = [max(SEARCH_MIN_BOX_SIDE_PIXELS, round(side * scale_factor)) for side in image.size]
    rgb_pixels = np.asarray(image.load().resize(search_size, reducing_gap=3))

    search = _import_opencv_segmentation().createSelectiveSearchSegmentation()
    search.setBaseImage(np.ascontiguousarray(rgb_pixels[..., ::-1]))
    search.switchToSelectiveSearchFast()
    xywh_boxes = np.vstack([search.process(), (0, 0, *search_size)])

    is_large_enough = xywh_boxes[:, 2:].min(axis=1) >= SEARCH_MIN_BOX_SIDE_PIXELS
    # np.unique also sorts the boxes, which OpenCV returns in random order.
    boxes = box_ops.from_xywh(np.unique(xywh_boxes[is_large_enough], axis=0))
    return {"boxes": torch.from_numpy(boxes * np.tile(image.size, 2) / np.tile(search_size, 2))}


@dataclass(frozen=True)
class SelectiveSearch(RegionProposer):
    """OpenCV's implementation of the fast mode of Uijlings et al. (2013).

    Attributes:
        max_regions: The maximum number of regions in an image.
    """

    max_regions: int = SEARCH_MAX_REGIONS

    def __post_init__(self) -> None:
        _import_opencv_segmentation()

    def _get_cache_key(self, image: ImageSource) -> str:
        settings = f"selective search {SEARCH_MAX_IMAGE_SIDE_PIXELS} {SEARCH_MIN_BOX_SIDE_PIXELS}"
        return compute_cache_key(settings, image.key)

    def propose(self, image: ImageSource, cache: TensorCache | None = None) -> Boxes:
        [entry] = compute_with_cache(cache, [self._get_cache_key(image)], lambda _: [_run_selective_search(image)])
        return _subsample_boxes(entry["boxes"].numpy(), self.max_regions).copy()

    def propose_batch(self, images: Sequence[ImageSource], cache: TensorCache | None = None) -> list[Boxes]:
        return map_in_threads(lambda image: self.propose(image, cache), images, "Selective search")

    def estimate(self, image: ImageSource, cache: TensorCache) -> Boxes:
        if self._get_cache_key(image) in cache:
            return self.propose(image, cache)
        return np.zeros((self.max_regions, 4))


def get_usable_objects(sample: CategorizationSample) -> list[Part]:
    """Return the annotated objects that are not difficult and that overlap the image."""
    return [
        annotation
        for annotation in sample.objects
        if not annotation.difficult and box_ops.box_area(box_ops.clip_boxes(np.array(annotation.box), sample.size)) > 0
    ]


@dataclass(frozen=True)
class ObjectRegions(RegionProposer):
    """A labeled sample's object boxes, which are the own and other parts of the paper's Experiment 1."""

    def propose(self, image: Any, cache: TensorCache | None = None) -> Boxes:
        boxes = box_ops.as_boxes([annotation.box for annotation in get_usable_objects(image)])
        return box_ops.clip_boxes(boxes, image.size)


@dataclass(frozen=True)
class ContextRegions(RegionProposer):
    """The regions of `proposer` that overlap none of a labeled sample's objects."""

    proposer: RegionProposer

    def propose(self, image: Any, cache: TensorCache | None = None) -> Boxes:
        boxes = self.proposer.propose(image, cache)
        object_boxes = box_ops.as_boxes([annotation.box for annotation in image.objects])
        overlaps_object = box_ops.box_intersection(boxes[:, None], object_boxes).any(axis=1)
        return boxes[~overlaps_object]

    def estimate(self, image: ImageSource, cache: TensorCache) -> Boxes:
        return self.proposer.estimate(image, cache)
