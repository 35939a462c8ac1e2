"""The pass that renders training views in workers and computes their frozen features in batches."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from partwise.backbones import Backbone
from partwise.data import BatchDataset, BatchRequest, create_loader
from partwise.features.cache import TensorCache, shuffle_per_process
from partwise.features.extraction import (
    batch_by_size,
    compute_feature_key,
    get_feature_namespace,
    get_or_compute_features,
)
from partwise.features.view_store import (
    CachedViewStore,
    DeviceViewStore,
    FeatureMapShapes,
    ImageViewStore,
    TensorDict,
    ViewSource,
    ViewStore,
    collate_tensors,
)
from partwise.io.images import Size
from partwise.runtime.progress import show_progress
from partwise.transforms.crop import MIN_SIDE_PIXELS

VIEWS_PER_REQUEST = 48
MAX_GPU_MEMORY_FRACTION = 0.2  # Of the free memory, so that several trials can share a GPU.


class RenderedBatch(NamedTuple):
    """Views of one size: their indices, (B, H, W, 3) pixels, stacked targets, and cache keys if those are needed."""

    view_indices: list[int]
    pixels: Tensor
    targets: TensorDict
    cache_keys: list[str]


class _RenderingDataset(BatchDataset):
    """Maps a request to batches sized for `device`. They have cache keys if `namespace` is set."""

    def __init__(
        self, source: ViewSource, shapes: FeatureMapShapes, device: torch.device, namespace: tuple[str, str] | None
    ) -> None:
        self.source = source
        self.shapes = shapes
        self.device = device
        self.namespace = namespace

    def __len__(self) -> int:
        return len(self.source.sizes)

    def _render_batch(self, view_indices: list[int]) -> RenderedBatch:
        shape = self.shapes[self.source.sizes[view_indices[0]]]
        views = [self.source.render_view(view_index, shape) for view_index in view_indices]
        pixels = np.stack([np.asarray(image) for image, _ in views])
        targets = collate_tensors([view_targets for _, view_targets in views])
        cache_keys = [] if self.namespace is None else [compute_feature_key(self.namespace, image) for image in pixels]
        return RenderedBatch(view_indices, torch.from_numpy(pixels), targets, cache_keys)

    def __getitem__(self, request: BatchRequest) -> list[RenderedBatch]:
        sizes = [self.source.sizes[view_index] for view_index in request.indices]
        return [
            self._render_batch([request.indices[position] for position in positions])
            for positions in batch_by_size(sizes, self.device)
        ]


@torch.no_grad()
def get_feature_map_shapes(backbone: Backbone, sizes: set[Size]) -> FeatureMapShapes:
    """Return the (H, W) shape of the features for each input size, which is a multiple of the backbone's stride."""

    def measure_shape(size: Size) -> tuple[int, int]:
        features = backbone(torch.zeros(1, 3, size[1], size[0], dtype=torch.uint8, device=backbone.device))
        return features.shape[1], features.shape[2]

    stride = backbone.stride
    cell_count = math.ceil(MIN_SIDE_PIXELS / stride)
    if measure_shape((cell_count * stride, (cell_count + 1) * stride)) == (cell_count + 1, cell_count):
        return {(width, height): (height // stride, width // stride) for width, height in sizes}
    return {size: measure_shape(size) for size in sizes}  # Convolutions without padding give fewer cells.


def _iterate_batches(dataset: _RenderingDataset, num_workers: int | None, show_bar: bool) -> Iterator[RenderedBatch]:
    # The sort is stable, so the views of one image stay together and it is decoded once.
    order = sorted(range(len(dataset)), key=dataset.source.sizes.__getitem__)
    starts = range(0, len(order), VIEWS_PER_REQUEST)
    requests = [BatchRequest(order[start : start + VIEWS_PER_REQUEST]) for start in starts]
    if dataset.namespace is not None:
        requests = shuffle_per_process(requests)  # Ranks and trials then fill different parts of the cache.
    loader = create_loader(dataset, requests, dataset.device, num_workers)
    for batches in show_progress(loader, "Computing features", len(requests)) if show_bar else loader:
        yield from batches


def _fits_on_gpu(source: ViewSource, shapes: FeatureMapShapes, backbone: Backbone) -> bool:
    if backbone.device.type != "cuda":
        return False
    cell_count = sum(math.prod(shapes[size]) for size in source.sizes)
    free_bytes, _ = torch.cuda.mem_get_info(backbone.device)
    return cell_count * backbone.channels * torch.float16.itemsize <= MAX_GPU_MEMORY_FRACTION * free_bytes


def _create_device_store(batches: Iterator[RenderedBatch], backbone: Backbone) -> DeviceViewStore:
    views = {}
    for batch in batches:
        tensors = {key: values.to(backbone.device, non_blocking=True) for key, values in batch.targets.items()}
        tensors["features"] = backbone(batch.pixels.to(backbone.device, non_blocking=True).permute(0, 3, 1, 2))
        rows_by_key = {key: values.unbind() for key, values in tensors.items()}
        for position, view_index in enumerate(batch.view_indices):
            views[view_index] = {key: rows[position] for key, rows in rows_by_key.items()}
    return DeviceViewStore([views[view_index] for view_index in range(len(views))])


def _create_cached_store(batches: Iterator[RenderedBatch], backbone: Backbone, cache: TensorCache) -> CachedViewStore:
    def extract_features(pixels: Tensor) -> Tensor:
        features: Tensor = backbone(pixels.to(backbone.device))
        return features

    targets = {}
    cache_keys = {}
    for batch in batches:
        get_or_compute_features(extract_features, batch.pixels.permute(0, 3, 1, 2), batch.cache_keys, cache)
        for position, view_index in enumerate(batch.view_indices):
            # A view of the worker's buffer would keep the batch's pixels alive.
            targets[view_index] = {key: values[position].clone() for key, values in batch.targets.items()}
            cache_keys[view_index] = batch.cache_keys[position]
    view_indices = range(len(targets))
    return CachedViewStore(
        [targets[index] for index in view_indices], [cache_keys[index] for index in view_indices], cache
    )


@torch.no_grad()
def create_view_store(
    source: ViewSource,
    backbone: Backbone,
    cache: TensorCache | None,
    num_workers: int | None = None,
    show_bar: bool = True,
    allow_gpu_storage: bool = True,
) -> ViewStore:
    """Compute the targets and frozen features of all views once, under the caller's autocast.

    The features stay on the GPU if they fit, where computing them is faster than reading them. Otherwise they go to
    `cache`. Without a cache, or with a fine-tuned backbone, nothing is computed here and the store yields images.

    Args:
        source: Renders the views.
        backbone: Computes the features, on its device.
        cache: Where the features are written if they do not stay on the GPU.
        num_workers: Rendering processes; None for the device's default.
        show_bar: Whether to show a progress bar.
        allow_gpu_storage: False if loader workers must be able to read the store.
    """
    shapes = get_feature_map_shapes(backbone, set(source.sizes))
    if backbone.fine_tune:
        return ImageViewStore(source, shapes)
    if allow_gpu_storage and _fits_on_gpu(source, shapes, backbone):
        dataset = _RenderingDataset(source, shapes, backbone.device, namespace=None)
        return _create_device_store(_iterate_batches(dataset, num_workers, show_bar), backbone)
    if cache is None:
        return ImageViewStore(source, shapes)
    dataset = _RenderingDataset(source, shapes, backbone.device, get_feature_namespace(backbone))
    return _create_cached_store(_iterate_batches(dataset, num_workers, show_bar), backbone, cache)
