"""Compares pooled features with warped crops, and part responses with a plain matrix product."""

import argparse
import math
from functools import partial
from pathlib import Path

import torch

from benchmarks.timing import DEVICE, measure_seconds, print_report
from lightning_modules import PartSharing
from partwise.backbones import LAST_LAYER, Backbone
from partwise.categorization.candidates.responses import compute_max_responses
from partwise.categorization.representation.backbone_extractors import PooledRegionExtractor, WarpedCropExtractor
from partwise.categorization.representation.feature_store import CPU_BATCH_SIZE, GPU_BATCH_SIZE
from partwise.categorization.representation.regions import SelectiveSearch
from partwise.categorization.representation.representation import Representation
from partwise.categorization.representation.resizing import image_to_tensor
from partwise.io.images import find_images, read_image
from partwise.runtime.precision import get_compute_dtype
from partwise.scenes import InMemoryImage

PAPER_CROP_PIXELS = 256
# Images on a CPU, regions in each image, feature dimension, and candidates
RESPONSE_SHAPES = ((8, 724, 384, 16_000), (8, 2000, 1024, 4096), (64, 64, 2048, 16_000), (8, 155, 384, 1000))
MATRIX_SIDES = (1024, 2048, 4096, 8192) if DEVICE.type == "cuda" else (1024, 2048, 4096)


def benchmark_features(image_directory: Path, image_count: int) -> None:
    """Time the default backbone on full images and on the paper's crops, excluding the region proposals."""
    defaults = PartSharing()
    config = defaults.representation_config
    images = [image_to_tensor(read_image(path)) for path in find_images(image_directory)[:image_count]]
    backbone = Backbone(defaults.hparams["backbone"], LAST_LAYER).to(DEVICE)
    rows = []
    for name, regions in (("Grid", config.create_regions()), ("Selective search", SelectiveSearch())):
        boxes = regions.propose_batch([InMemoryImage(image) for image in images])
        pooled = Representation(regions, PooledRegionExtractor(backbone, config.image_size))
        warped = Representation(regions, WarpedCropExtractor(backbone, PAPER_CROP_PIXELS))
        pooled_seconds = measure_seconds(partial(pooled.extract_features, images, boxes), 3) / len(images)
        warped_seconds = measure_seconds(partial(warped.extract_features, images, boxes)) / len(images)
        mean_region_count = sum(map(len, boxes)) / len(images)
        speedup = warped_seconds / pooled_seconds
        rows.append(
            [name, f"{mean_region_count:.0f}", f"{warped_seconds:.1f}", f"{pooled_seconds:.3f}", f"{speedup:.0f}"]
        )
    print_report("Seconds per image", ["Regions", "Count", "Warped", "Pooled", "Speed-up"], rows)


def measure_matmul_gflops(dtype: torch.dtype) -> float:
    """Return the highest rate of square matrix products with preallocated output."""
    rates = []
    for side in MATRIX_SIDES:
        left, right, output = torch.randn(3, side, side, device=DEVICE).to(dtype)
        rates.append(2e-9 * side**3 / measure_seconds(partial(torch.mm, left, right, out=output), 5))
    return max(rates)


def benchmark_responses() -> None:
    batch_size_factor = GPU_BATCH_SIZE // CPU_BATCH_SIZE if DEVICE.type == "cuda" else 1  # As in training
    rows = []
    for dtype in dict.fromkeys((torch.float32, get_compute_dtype(DEVICE))):
        matmul_gflops = measure_matmul_gflops(dtype)
        for cpu_image_count, region_count, feature_dim, candidate_count in RESPONSE_SHAPES:
            image_count = cpu_image_count * batch_size_factor
            shape = (image_count, region_count, feature_dim, candidate_count)
            region_features = list(torch.randn(image_count, region_count, feature_dim, device=DEVICE))
            detectors = torch.randn(candidate_count, feature_dim, device=DEVICE).to(dtype)
            seconds = measure_seconds(partial(compute_max_responses, region_features, detectors), 5)
            gflops = 2e-9 * math.prod(shape) / seconds
            shape_text = " x ".join(map(str, shape))
            percentage = 100 * gflops / matmul_gflops
            rows.append([shape_text, str(dtype), f"{matmul_gflops:.0f}", f"{gflops:.0f}", f"{percentage:.0f}"])
    print_report("Responses in GFLOP/s", ["Images x regions x length x parts", "Type", "Plain", "Ours", "%"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="?", help="a directory; without it, only responses are timed")
    parser.add_argument("--count", type=int, default=2, help="the number of images")
    arguments = parser.parse_args()
    with torch.no_grad():
        benchmark_responses()
        if arguments.images:
            benchmark_features(arguments.images, arguments.count)
