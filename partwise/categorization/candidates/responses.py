"""An image's response to a part: the maximum over its regions (No Spare Parts, Equation 1)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from boosting.hardware import HOPPER, supports_triton


class TileShape(NamedTuple):
    """The size of one matrix product."""

    num_regions: int
    num_detectors: int


# A CPU is fastest while the product fits in its cache.
TILE_SHAPES = {"cpu": TileShape(3072, 1024), "cuda": TileShape(65536, 8192)}
DETECTORS_PER_MATCH_CHUNK = 1024


class Matches(NamedTuple):
    responses: Tensor
    region_indices: Tensor


def _group_images(region_counts: Sequence[int], max_regions: int) -> Iterator[slice]:
    """Yield ranges of images that have at most `max_regions` regions in total, or that are a single image."""
    start = 0
    group_region_count = 0
    for image_index, region_count in enumerate(region_counts):
        if group_region_count + region_count > max_regions and image_index > start:
            yield slice(start, image_index)
            start = image_index
            group_region_count = 0
        group_region_count += region_count
    yield slice(start, len(region_counts))


def _compute_row_maxima(matrix: Tensor) -> Tensor:
    if matrix.is_cuda or matrix.element_size() != 2:
        return matrix.amax(dim=1)
    # A CPU compares 16-bit integers much faster than 16-bit floats. As integers, non-negative floats keep their
    # order and negative floats reverse it.
    bits = matrix.view(torch.int16)
    max_bits = bits.amax(dim=1)
    if max_bits.min() < 0:
        max_bits = torch.where(max_bits >= 0, max_bits, bits.amin(dim=1))
    return max_bits.view(matrix.dtype)


def compute_max_responses(region_features: Sequence[Tensor], detectors: Tensor) -> Tensor:
    """Return the (P, B) responses of B images, in the dtype of `detectors`.

    The product is computed and reduced in tiles, so the full (detectors, regions) matrix is never in memory.

    Args:
        region_features: Each image's (R, D) centered features.
        detectors: (P, D).
    """
    if detectors.element_size() == 2 and len(detectors) and supports_triton(detectors.device, HOPPER):
        from partwise.categorization.candidates.fused_responses import compute_fused_max_responses

        return compute_fused_max_responses(region_features, detectors)

    tile_shape = TILE_SHAPES.get(detectors.device.type, TILE_SHAPES["cpu"])
    region_counts = [len(features) for features in region_features]
    responses = detectors.new_empty(len(detectors), len(region_features))
    for images in _group_images(region_counts, tile_shape.num_regions):
        regions = torch.cat([features.to(detectors.dtype) for features in region_features[images]])
        tile_buffer = regions.new_empty(min(tile_shape.num_detectors, len(detectors)), len(regions))
        for start in range(0, len(detectors), tile_shape.num_detectors):
            rows = slice(start, start + tile_shape.num_detectors)
            tile_detectors = detectors[rows]
            products = torch.mm(tile_detectors, regions.T, out=tile_buffer[: len(tile_detectors)])
            image_products = products.split(region_counts[images], dim=1)
            responses[rows, images] = torch.stack([_compute_row_maxima(matrix) for matrix in image_products], dim=1)
    return responses


def find_best_matches(region_features: Tensor, detectors: Tensor) -> Matches:
    """Return the (..., P) responses of (..., R, D) centered features to (P, D) `detectors`, and the best regions."""
    chunk_maxima = [
        (chunk @ region_features.transpose(-1, -2)).max(dim=-1) for chunk in detectors.split(DETECTORS_PER_MATCH_CHUNK)
    ]
    return Matches(
        responses=torch.cat([maxima.values for maxima in chunk_maxima], dim=-1),
        region_indices=torch.cat([maxima.indices for maxima in chunk_maxima], dim=-1),
    )
