"""Batched backbone passes, and their disk cache."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from partwise.backbones import Backbone
from partwise.features.cache import CacheEntry, TensorCache, compute_cache_key
from partwise.io.images import Size

# Pixels in one backbone pass. A CPU is fastest while the activations fit its cache; a GPU needs large batches.
CPU_BATCH_PIXELS = 200_000
GPU_BATCH_PIXELS = 6_000_000
FEATURE_MAP_KEY = "grid"


def batch_by_size(sizes: Sequence[Size], device: torch.device) -> Iterator[list[int]]:
    """Yield batches of indices with equal `sizes`. Padding would change the features along an image's edge."""
    if len(sizes) == 1:  # In an exported graph the size may be symbolic, and so not hashable.
        yield [0]
        return
    indices_by_size = defaultdict(list)
    for index, size in enumerate(sizes):
        indices_by_size[size].append(index)
    max_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    for (width, height), indices in indices_by_size.items():
        batch_size = max(1, max_pixels // (width * height))
        for start in range(0, len(indices), batch_size):
            yield indices[start : start + batch_size]


def get_feature_namespace(backbone: Backbone) -> tuple[str, str]:
    """Return what determines a frozen backbone's features besides the pixels: its weights and the autocast dtype."""
    device_type = backbone.device.type
    precision = str(torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else ""
    return backbone.cache_key, precision


def compute_feature_key(namespace: tuple[str, str], pixels: NDArray[np.uint8]) -> str:
    """Return the cache key of (H, W, 3) `pixels`. No change of a file, crop or occluder can find a stale entry."""
    height, width, _ = pixels.shape
    return compute_cache_key(*namespace, str((width, height)), pixels.tobytes())


def get_or_compute_features(
    extract: Callable[[Tensor], Tensor], pixels: Tensor, keys: Sequence[str], cache: TensorCache
) -> list[Tensor]:
    """Return the (H, W, D) CPU features of each of (B, 3, H, W) `pixels`. `extract` runs on those not in `cache`."""

    def compute_entries(missing_indices: list[int]) -> list[CacheEntry]:
        return [{FEATURE_MAP_KEY: feature_map} for feature_map in extract(pixels[missing_indices]).cpu()]

    return [entry[FEATURE_MAP_KEY] for entry in cache.get_or_compute(keys, compute_entries)]


def _forward_with_cache(backbone: Backbone, cache: TensorCache, pixels: Tensor) -> Tensor:
    namespace = get_feature_namespace(backbone)
    keys = [compute_feature_key(namespace, image) for image in pixels.permute(0, 2, 3, 1).cpu().numpy()]
    extract = partial(type(backbone).forward, backbone)
    feature_maps = get_or_compute_features(extract, pixels, keys, cache)
    with torch.autocast("cpu", enabled=False):  # Under bfloat16 autocast, `stack` rejects float16 tensors.
        return torch.stack(feature_maps).to(pixels.device)


@contextmanager
def use_feature_cache(model: nn.Module, cache: TensorCache) -> Iterator[None]:
    """Within this context, the frozen backbones of `model` read and write their features in `cache`."""
    backbones = [module for module in model.modules() if isinstance(module, Backbone) and not module.fine_tune]
    for backbone in backbones:
        backbone.forward = partial(_forward_with_cache, backbone, cache)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for backbone in backbones:
            del backbone.forward
