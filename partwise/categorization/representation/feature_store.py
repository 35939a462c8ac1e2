"""The features of dataset samples: computed in one pass, cached on disk, and kept on the GPU if they fit."""

import copy
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Self

import torch
from torch import Tensor

from partwise.categorization.representation.extractors import FeatureBatch, FeatureExtractor
from partwise.categorization.representation.job_partition import SINGLE_PROCESS, JobPartition
from partwise.categorization.representation.regions import RegionProposer
from partwise.categorization.representation.resizing import image_to_tensor, resize_pil_image
from partwise.data import BatchDataset, BatchRequest, create_loader
from partwise.features.cache import CacheEntry, TensorCache, compute_cache_key, compute_with_cache
from partwise.features.extraction import batch_by_size
from partwise.io.images import Size
from partwise.ops.boxes import Boxes
from partwise.runtime.precision import autocast_to
from partwise.runtime.threads import map_with_prefetch
from partwise.scenes import ImageSource

CPU_BATCH_SIZE = 8
GPU_BATCH_SIZE = 64
GPU_ENCODER_THREADS = 3  # While one thread writes its batch to the cache, another runs the backbone.
MAX_GPU_MEMORY_FRACTION = 0.25  # Of the free memory, since several trials can share one GPU


class UncachedImageDataset(BatchDataset):
    """Decodes and resizes images, skipping those that another process has cached in the meantime.

    A batch maps sample indices to (3, H, W) uint8 pixels.
    """

    def __init__(
        self, samples: Sequence[ImageSource], input_sizes: Sequence[Size], keys: dict[int, str], cache: TensorCache
    ) -> None:
        self.samples = samples
        self.input_sizes = input_sizes
        self.keys = keys
        self.cache = cache

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, request: BatchRequest) -> dict[int, Tensor]:
        return {
            index: resize_pil_image(self.samples[index].load(), self.input_sizes[index])
            for index in request.indices
            if self.keys[index] not in self.cache
        }


class DeviceCache:
    """Keeps entries on `device` until `capacity_bytes` is reached. Full passes gain nothing from eviction."""

    def __init__(self, device: torch.device, capacity_bytes: float) -> None:
        self.device = device
        self.remaining_bytes = capacity_bytes
        self.entries: dict[str, CacheEntry] = {}
        self._lock = threading.Lock()

    def add(self, key: str, entry: CacheEntry) -> CacheEntry:
        """Return `entry` on the device, and keep it if it fits."""
        entry = {name: tensor.to(self.device) for name, tensor in entry.items()}
        entry_bytes = sum(tensor.nbytes for tensor in entry.values())
        with self._lock:
            if key not in self.entries and entry_bytes <= self.remaining_bytes:
                self.entries[key] = entry
                self.remaining_bytes -= entry_bytes
        return entry

    def __getstate__(self) -> dict[str, object]:
        return {"device": self.device}

    def __setstate__(self, state: dict[str, torch.device]) -> None:
        DeviceCache.__init__(self, state["device"], capacity_bytes=0)


def fit_extractor(extractor: FeatureExtractor, samples: Sequence[ImageSource], cache: TensorCache | None) -> None:
    """Fit `extractor` to evenly spaced training `samples`, or load the result of that fit from `cache`."""
    if not extractor.max_fit_images:
        return
    fit_samples = samples[:: math.ceil(len(samples) / extractor.max_fit_images)]

    def compute_state(_missing_indices: list[int]) -> list[CacheEntry]:
        extractor.fit((image_to_tensor(sample.load()) for sample in fit_samples), len(fit_samples))
        return [extractor.state_dict()]

    key = compute_cache_key(type(extractor).__qualname__, *(sample.key for sample in fit_samples))
    [state_dict] = compute_with_cache(cache, [key], compute_state)
    extractor.load_state_dict(state_dict)


class FeatureStore:
    """Provides the features that a `Representation` of `regions` and `extractor` computes for samples on disk.

    Args:
        regions: Proposes the regions.
        extractor: Already fitted, and on the device where the features are needed.
        cache: Shares the extractor's output among runs and processes.
        namespace: Added to the cache keys, to identify user-defined layers of the extractor.
        num_workers: Loader workers of `precompute`; None for the default.
    """

    def __init__(
        self,
        regions: RegionProposer,
        extractor: FeatureExtractor,
        cache: TensorCache,
        namespace: str = "",
        num_workers: int | None = None,
    ) -> None:
        self.regions = regions
        self.extractor = extractor
        self.cache = cache
        self.num_workers = num_workers
        self.device = extractor.device
        self._extractor_key = compute_cache_key("region features", extractor.cache_key, namespace)
        free_bytes = torch.cuda.mem_get_info(self.device)[0] if self.device.type == "cuda" else 0
        self.device_cache = DeviceCache(self.device, MAX_GPU_MEMORY_FRACTION * free_bytes)

    @property
    def cache_key(self) -> str:
        return f"{self.regions!r} {self._extractor_key}"

    def with_regions(self, regions: RegionProposer) -> Self:
        """Return a store for other regions that shares this store's device memory."""
        store = copy.copy(self)
        store.regions = regions
        return store

    def release_device_memory(self) -> None:
        self.device_cache.entries.clear()

    def _get_entry_key(self, sample: ImageSource, boxes: Boxes) -> str:
        return compute_cache_key(self._extractor_key, self.extractor.get_entry_key(sample.key, boxes))

    def _encode(self, images: Sequence[Tensor], boxes: Sequence[Boxes], keys: Sequence[str]) -> list[CacheEntry]:
        with torch.no_grad(), autocast_to(torch.float32, self.device):
            entries = self.extractor.encode(images, boxes)
        return [self.device_cache.add(key, entry) for key, entry in zip(keys, entries, strict=True)]

    def precompute(self, samples: Sequence[ImageSource], partition: JobPartition = SINGLE_PROCESS) -> None:
        """Encode the `samples` that are not cached, in batches of equal input size that loader workers decode."""
        input_sizes = [self.extractor.get_input_size(sample.size) for sample in samples]
        batches = partition.select_jobs(list(batch_by_size(input_sizes, self.device)))
        local_indices = [index for batch in batches for index in batch]
        local_boxes = self.regions.propose_batch([samples[index] for index in local_indices], self.cache)
        boxes = dict(zip(local_indices, local_boxes, strict=True))
        keys = {index: self._get_entry_key(samples[index], boxes[index]) for index in local_indices}
        requests = [BatchRequest(batch) for batch in batches if any(keys[index] not in self.cache for index in batch)]

        def cache_batch(images: dict[int, Tensor]) -> None:
            sample_indices = list(images)

            def encode_missing(batch_indices: list[int]) -> list[CacheEntry]:
                missing_indices = [sample_indices[index] for index in batch_indices]
                return self._encode(
                    [images[index] for index in missing_indices],
                    [boxes[index] for index in missing_indices],
                    [keys[index] for index in missing_indices],
                )

            self.cache.get_or_compute([keys[index] for index in sample_indices], encode_missing)

        if requests:
            dataset = UncachedImageDataset(samples, input_sizes, keys, self.cache)
            loader = create_loader(dataset, requests, self.device, self.num_workers)
            if self.device.type == "cuda":
                results = map_with_prefetch(cache_batch, loader, GPU_ENCODER_THREADS, self._select_gpu)
            else:
                results = map(cache_batch, loader)
            for _ in partition.track_progress(results, "Extracting features", len(requests)):
                pass
        partition.barrier()

    def _select_gpu(self) -> None:
        torch.cuda.set_device(self.device)

    def load_batch(self, samples: Sequence[ImageSource]) -> FeatureBatch:
        """Return the features of `samples` on the device. A missing or corrupt cache entry is recomputed."""
        boxes = self.regions.propose_batch(samples, self.cache)
        keys = [self._get_entry_key(sample, sample_boxes) for sample, sample_boxes in zip(samples, boxes, strict=True)]
        entries = {key: self.device_cache.entries[key] for key in keys if key in self.device_cache.entries}
        disk_indices = [index for index, key in enumerate(keys) if key not in entries]
        disk_keys = [keys[index] for index in disk_indices]

        def encode_missing(key_indices: list[int]) -> list[CacheEntry]:
            missing_indices = [disk_indices[index] for index in key_indices]
            images = [
                resize_pil_image(samples[index].load(), self.extractor.get_input_size(samples[index].size))
                for index in missing_indices
            ]
            missing_boxes = [boxes[index] for index in missing_indices]
            return self._encode(images, missing_boxes, [keys[index] for index in missing_indices])

        for key, entry in zip(disk_keys, self.cache.get_or_compute(disk_keys, encode_missing), strict=True):
            entries[key] = self.device_cache.add(key, entry)
        image_sizes = [sample.size for sample in samples]
        with torch.no_grad(), autocast_to(torch.float32, self.device):
            return self.extractor.create_batch([entries[key] for key in keys], boxes, image_sizes)

    def iterate_batches(self, samples: Sequence[ImageSource]) -> Iterator[FeatureBatch]:
        batch_size = CPU_BATCH_SIZE if self.device.type == "cpu" else GPU_BATCH_SIZE
        for start in range(0, len(samples), batch_size):
            yield self.load_batch(samples[start : start + batch_size])

    def iterate_region_features(self, samples: Sequence[ImageSource]) -> Iterator[Tensor]:
        """Yield each sample's (region_count, D) features."""
        for batch in self.iterate_batches(samples):
            yield from batch.unbind_regions()

    def estimate_uncached_bytes(self, samples: Sequence[ImageSource]) -> int:
        """Return the number of bytes that `precompute(samples)` would add to the cache."""
        total_bytes = 0
        for sample in samples:
            boxes = self.regions.estimate(sample, self.cache)
            if self._get_entry_key(sample, boxes) not in self.cache:
                total_bytes += self.extractor.estimate_entry_bytes(sample.size, len(boxes))
        return total_bytes
