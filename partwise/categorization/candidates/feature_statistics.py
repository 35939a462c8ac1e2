"""The global features of the training images, and the moments of their region features."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from partwise.categorization.candidates.exemplars import compute_moments
from partwise.categorization.representation.feature_store import FeatureStore
from partwise.categorization.representation.job_partition import SINGLE_PROCESS, JobPartition
from partwise.features.cache import CacheEntry, compute_cache_key
from partwise.scenes import CategorizationSample

IMAGES_PER_CHUNK = 64  # Constant, so that no result depends on the number of processes
NUM_BACKGROUND_REGIONS = 400_000  # As in the paper


class TrainingFeatureStatistics:
    """Computes the statistics of N training samples in chunks, each of which is one cache entry."""

    def __init__(self, store: FeatureStore, samples: Sequence[CategorizationSample]) -> None:
        self.store = store
        self.samples = samples
        self.chunks = [samples[start : start + IMAGES_PER_CHUNK] for start in range(0, len(samples), IMAGES_PER_CHUNK)]
        self.cache_key = compute_cache_key(store.cache_key, *(sample.key for sample in samples))

    def _compute_chunk(self, chunk_index: int) -> CacheEntry:
        regions_per_image = math.ceil(NUM_BACKGROUND_REGIONS / len(self.samples))
        rng = np.random.default_rng(chunk_index)
        global_features = []
        sampled_features = []
        for batch in self.store.iterate_batches(self.chunks[chunk_index]):
            global_features.append(batch.global_features)
            padded_count = batch.region_features.shape[1]
            sampled_rows = [
                image_index * padded_count + rng.permutation(region_count)[:regions_per_image]
                for image_index, region_count in enumerate(batch.region_counts)
            ]
            row_indices = torch.from_numpy(np.concatenate(sampled_rows))
            sampled_features.append(batch.region_features.flatten(0, 1)[row_indices])
        return compute_moments(torch.cat(sampled_features)) | {"global_features": torch.cat(global_features).half()}

    def _load_chunk(self, chunk_index: int) -> CacheEntry:
        key = compute_cache_key("statistics", self.cache_key, str(chunk_index))
        return self.store.cache.get_or_compute_one(key, partial(self._compute_chunk, chunk_index))

    def iterate_chunk_statistics(self) -> Iterator[CacheEntry]:
        """Yield each chunk's `global_features` together with its result of `compute_moments`."""
        return map(self._load_chunk, range(len(self.chunks)))

    def precompute(self, partition: JobPartition = SINGLE_PROCESS) -> None:
        """Fill the cache with the samples' features and the statistics."""
        self.store.precompute(self.samples, partition)
        jobs = [partial(self._load_chunk, chunk_index) for chunk_index in range(len(self.chunks))]
        partition.run_jobs(jobs, "Computing feature statistics")

    @cached_property
    def global_features(self) -> Tensor:
        """(N, G), on the store's device."""
        chunk_features = [entry["global_features"] for entry in self.iterate_chunk_statistics()]
        return torch.cat(chunk_features).to(self.store.device).float()

    def estimate_uncached_bytes(self) -> int:
        """Return the number of bytes that `precompute` would add to the cache."""
        feature_bytes = self.store.estimate_uncached_bytes(self.samples)
        if not feature_bytes:
            return 0
        extractor = self.store.extractor
        moment_bytes = torch.float32.itemsize * extractor.feature_dim**2 * len(self.chunks)
        global_feature_bytes = torch.float16.itemsize * extractor.global_feature_dim * len(self.samples)
        return feature_bytes + moment_bytes + global_feature_bytes
