"""A Triton kernel that fuses the matrix product of detectors and regions with its maximum over regions."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from boosting.hardware import get_shared_memory_bytes

TILE_PARTS = 128
TILE_REGIONS = 256
TILE_CHANNELS = 64
NUM_WARPS = 8
MAX_PIPELINE_STAGES = 4
ROW_ALIGNMENT_ELEMENTS = 8  # The tensor memory accelerator needs each row to start at a multiple of 16 bytes.


@triton.jit(do_not_specialize=["num_parts", "num_images"])
def _max_product_kernel(  # type: ignore[no-untyped-def]
    detectors,
    regions,
    region_offsets,
    responses,
    num_parts,
    num_images,
    NUM_CHANNEL_TILES: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    TILE_REGIONS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
):
    first_part = tl.program_id(0) * TILE_PARTS
    image_index = tl.program_id(1)
    region_start = tl.load(region_offsets + image_index)
    region_stop = tl.load(region_offsets + image_index + 1)
    maxima = tl.full((TILE_PARTS,), float("-inf"), tl.float32)
    for first_region in tl.range(region_start, region_stop, TILE_REGIONS, flatten=True):
        products = tl.zeros((TILE_PARTS, TILE_REGIONS), tl.float32)
        for channel_tile in range(NUM_CHANNEL_TILES):
            detector_tile = detectors.load([first_part, channel_tile * TILE_CHANNELS])
            region_tile = regions.load([first_region, channel_tile * TILE_CHANNELS])
            products = tl.dot(detector_tile, region_tile.T, products)
        is_in_image = first_region + tl.arange(0, TILE_REGIONS) < region_stop
        maxima = tl.maximum(maxima, tl.max(tl.where(is_in_image, products, float("-inf")), 1))
    part_indices = first_part + tl.arange(0, TILE_PARTS)
    tl.store(responses + part_indices.to(tl.int64) * num_images + image_index, maxima, part_indices < num_parts)


def _create_descriptor(matrix: Tensor, tile_rows: int) -> TensorDescriptor:
    padding = -matrix.shape[1] % ROW_ALIGNMENT_ELEMENTS
    aligned_matrix = F.pad(matrix, (0, padding)) if padding else matrix.contiguous()
    return TensorDescriptor.from_tensor(aligned_matrix, [tile_rows, TILE_CHANNELS])


def compute_fused_max_responses(region_features: Sequence[Tensor], detectors: Tensor) -> Tensor:
    """Compute `compute_max_responses` for half-precision `detectors` on a Hopper or later GPU."""
    device = detectors.device
    num_parts, feature_dim = detectors.shape
    num_images = len(region_features)
    regions = torch.cat(list(region_features)).to(detectors.dtype)
    offsets = [0, *accumulate(features.shape[0] for features in region_features)]
    region_offsets = torch.tensor(offsets, dtype=torch.int32, pin_memory=True).to(device, non_blocking=True)
    responses = detectors.new_empty(num_parts, num_images)
    stage_bytes = detectors.element_size() * TILE_CHANNELS * (TILE_PARTS + TILE_REGIONS)
    with torch.cuda.device(device):
        _max_product_kernel[triton.cdiv(num_parts, TILE_PARTS), num_images](
            _create_descriptor(detectors, TILE_PARTS),
            _create_descriptor(regions, TILE_REGIONS),
            region_offsets,
            responses,
            num_parts,
            num_images,
            triton.cdiv(feature_dim, TILE_CHANNELS),
            TILE_PARTS,
            TILE_REGIONS,
            TILE_CHANNELS,
            num_warps=NUM_WARPS,
            enable_fp_fusion=False,  # Triton warns if this is left unset.
            num_stages=min(MAX_PIPELINE_STAGES, get_shared_memory_bytes(device) // stage_bytes),
        )
    return responses
