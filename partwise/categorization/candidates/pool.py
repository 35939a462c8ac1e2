"""The candidate parts, and the matrix of the training images' responses to them."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partwise.categorization.candidates.exemplars import BackgroundStatistics, refine_detectors
from partwise.categorization.candidates.feature_statistics import TrainingFeatureStatistics
from partwise.categorization.candidates.responses import compute_max_responses
from partwise.categorization.representation.job_partition import SINGLE_PROCESS, JobPartition
from partwise.categorization.representation.regions import RegionProposer
from partwise.errors import InputError
from partwise.features.cache import CacheEntry, compute_cache_key
from partwise.scenes import get_signed_labels

CANDIDATES_PER_BLOCK = 2**14  # The detectors and responses of one block are in memory together.
CANDIDATES_PER_CHUNK = 2**10


class Candidates(NamedTuple):
    """The regions from which the P candidates are taken.

    Attributes:
        sample_indices: (P,) each candidate's source sample, sorted ascending.
        region_indices: (P,) the index among that sample's regions.
        boxes: (P, 4) `xyxy` in that sample.
    """

    sample_indices: NDArray[np.int64]
    region_indices: NDArray[np.int64]
    boxes: NDArray[np.float64]


def _allocate_quotas(region_counts: NDArray[np.int64], total: int, rng: np.random.Generator) -> NDArray[np.int64]:
    """Divide `total` candidates among the samples round-robin, in random order, up to each sample's region count."""
    priorities = np.concatenate([np.arange(count) + rng.random() for count in region_counts])
    sample_indices = np.arange(len(region_counts)).repeat(region_counts)
    selected_indices = np.argpartition(priorities, total)[:total]
    return np.bincount(sample_indices[selected_indices], minlength=len(region_counts))


class CandidatePool:
    """P candidate parts and their responses in N training samples. Both are cached on disk and read in blocks.

    Args:
        statistics: The training samples and their features.
        num_candidates: Sampled evenly from the samples. None takes every region, as the paper does.
        ridge: See `BackgroundStatistics.from_moments`.
        refinements: The `num_rounds` of `refine_detectors`.
        seed: Seeds the sampling of candidates.
        candidate_regions: The regions that become candidates, if they differ from those in which parts are matched.
    """

    def __init__(
        self,
        statistics: TrainingFeatureStatistics,
        num_candidates: int | None,
        ridge: float,
        refinements: int = 0,
        seed: int = 0,
        candidate_regions: RegionProposer | None = None,
    ) -> None:
        self.statistics = statistics
        self.num_candidates = num_candidates
        self.ridge = ridge
        self.refinements = refinements
        self.seed = seed

        self.samples = statistics.samples
        self.store = statistics.store
        self.candidate_store = self.store if candidate_regions is None else self.store.with_regions(candidate_regions)
        self.cache = self.store.cache
        self.device = self.store.device

        settings = (self.candidate_store.regions, num_candidates, ridge, refinements, seed)
        annotations = [sample.fingerprint_fields for sample in self.samples]
        self.cache_key = compute_cache_key(statistics.cache_key, repr(settings), repr(annotations))
        # Crops and copies of one image file get the same id.
        _, image_ids = np.unique([sample.digest for sample in self.samples], return_inverse=True)
        self._image_ids = torch.from_numpy(image_ids).to(self.device)
        self._get_response_block = lru_cache(maxsize=2)(self._load_response_block)
        self._response_block_lock = threading.Lock()

    @cached_property
    def candidates(self) -> Candidates:
        boxes = self.candidate_store.regions.propose_batch(self.samples, self.cache)
        quotas = np.array([len(sample_boxes) for sample_boxes in boxes])
        if not quotas.any():
            raise InputError(f"{self.candidate_store.regions} proposes no region in any training image")
        rng = np.random.default_rng(self.seed)
        if self.num_candidates is not None and self.num_candidates < quotas.sum():
            quotas = _allocate_quotas(quotas, self.num_candidates, rng)

        region_indices = []
        candidate_boxes = []
        for sample_boxes, quota in zip(boxes, quotas, strict=True):
            sampled_indices = rng.permutation(len(sample_boxes))[:quota]
            region_indices.append(sampled_indices)
            candidate_boxes.append(sample_boxes[sampled_indices])
        sample_indices = np.arange(len(boxes)).repeat(quotas)
        return Candidates(sample_indices, np.concatenate(region_indices), np.vstack(candidate_boxes))

    def __len__(self) -> int:
        return len(self.candidates.sample_indices)

    @cached_property
    def background(self) -> BackgroundStatistics:
        def compute_background() -> CacheEntry:
            return BackgroundStatistics.from_moments(self.statistics.iterate_chunk_statistics(), self.ridge)._asdict()

        key = compute_cache_key("background", self.statistics.cache_key, str(self.ridge))
        entry = self.cache.get_or_compute_one(key, compute_background)
        return BackgroundStatistics(entry["mean"].to(self.device), entry["whitening"].to(self.device))

    def _get_source_image_mask(self, sample_indices: NDArray[np.int64]) -> Tensor:
        """Return the (len(sample_indices), N) mask of the samples that come from the same image file."""
        return self._image_ids[torch.from_numpy(sample_indices)][:, None] == self._image_ids

    def _load_region_features(self, sample_indices: Sequence[int]) -> Iterator[Tensor]:
        return self.store.iterate_region_features([self.samples[index] for index in sample_indices])

    def _compute_detector_block(self, block_index: int) -> CacheEntry:
        block = slice(block_index * CANDIDATES_PER_BLOCK, (block_index + 1) * CANDIDATES_PER_BLOCK)
        sample_indices = self.candidates.sample_indices[block]
        source_indices, candidate_counts = np.unique(sample_indices, return_counts=True)
        block_region_indices = torch.from_numpy(self.candidates.region_indices[block]).to(self.device)
        region_indices = block_region_indices.split(candidate_counts.tolist())
        source_features = self.candidate_store.iterate_region_features(
            [self.samples[index] for index in source_indices.tolist()]
        )
        exemplars = torch.cat(
            [features[indices] for features, indices in zip(source_features, region_indices, strict=True)]
        )
        if not self.refinements:
            return {"detectors": self.background.compute_detectors(exemplars)}

        categories = sorted({label for sample in self.samples for label in sample.labels})
        memberships = torch.from_numpy(get_signed_labels(self.samples, categories) > 0).float()
        shares_category = (memberships[sample_indices] @ memberships.T > 0).to(self.device)
        same_class_mask = shares_category & ~self._get_source_image_mask(sample_indices)
        detectors = refine_detectors(
            self.background, exemplars, same_class_mask, self._load_region_features, self.refinements
        )
        return {"detectors": detectors}

    def _load_detector_block(self, block_index: int) -> Tensor:
        key = compute_cache_key("detectors", self.cache_key, str(block_index))
        entry = self.cache.get_or_compute_one(key, partial(self._compute_detector_block, block_index))
        return entry["detectors"].to(self.device)

    def _get_tile_key(self, block_index: int, chunk_index: int) -> str:
        return compute_cache_key("responses", self.cache_key, str((block_index, chunk_index)))

    def _compute_response_tile(self, block_index: int, chunk_index: int) -> CacheEntry:
        detectors = self._load_detector_block(block_index).to(self.store.extractor.compute_dtype)
        responses = []
        for batch in self.store.iterate_batches(self.statistics.chunks[chunk_index]):
            centered_batch = batch._replace(region_features=batch.region_features - self.background.mean)
            responses.append(compute_max_responses(centered_batch.unbind_regions(), detectors))
        return {"responses": torch.cat(responses, dim=1).half()}

    def _load_response_tile(self, block_index: int, chunk_index: int) -> Tensor:
        """Return the responses of one chunk of samples to one block of candidates, on the CPU."""
        key = self._get_tile_key(block_index, chunk_index)
        entry = self.cache.get_or_compute_one(key, partial(self._compute_response_tile, block_index, chunk_index))
        return entry["responses"]

    def _load_response_block(self, block_index: int) -> Tensor:
        chunk_indices = range(len(self.statistics.chunks))
        tiles = [self._load_response_tile(block_index, chunk_index).to(self.device) for chunk_index in chunk_indices]
        return torch.cat(tiles, dim=1)

    def precompute(self, partition: JobPartition = SINGLE_PROCESS) -> None:
        """Fill the cache with the features, the detectors and the responses."""
        self.statistics.precompute(partition)
        if self.candidate_store is not self.store:
            self.candidate_store.precompute(self.samples, partition)
        block_indices = range(math.ceil(len(self) / CANDIDATES_PER_BLOCK))
        detector_jobs = [partial(self._load_detector_block, block_index) for block_index in block_indices]
        partition.run_jobs(detector_jobs, "Fitting detectors")
        response_jobs = [
            partial(self._load_response_tile, block_index, chunk_index)
            for block_index in block_indices
            for chunk_index in range(len(self.statistics.chunks))
        ]
        partition.run_jobs(response_jobs, "Matching parts")

    def estimate_uncached_bytes(self) -> int:
        """Return the number of bytes that `precompute` would add to the cache."""
        region_count = sum(len(self.candidate_store.regions.estimate(sample, self.cache)) for sample in self.samples)
        candidate_count = min(region_count, self.num_candidates or region_count)
        last_chunk_index = len(self.statistics.chunks) - 1
        missing_block_count = sum(
            self._get_tile_key(block_index, last_chunk_index) not in self.cache
            for block_index in range(math.ceil(candidate_count / CANDIDATES_PER_BLOCK))
        )
        missing_candidate_count = min(candidate_count, missing_block_count * CANDIDATES_PER_BLOCK)
        response_bytes = torch.float16.itemsize * len(self.samples)
        detector_bytes = torch.float32.itemsize * self.store.extractor.feature_dim
        total_bytes = missing_candidate_count * (response_bytes + detector_bytes)
        if self.candidate_store is not self.store:
            total_bytes += self.candidate_store.estimate_uncached_bytes(self.samples)
        return total_bytes + self.statistics.estimate_uncached_bytes()

    def _gather_rows(self, candidate_indices: Tensor, load_block: Callable[[int], Tensor]) -> Tensor:
        block_indices = candidate_indices // CANDIDATES_PER_BLOCK
        row_indices = candidate_indices % CANDIDATES_PER_BLOCK
        # An empty selection takes its number of columns from block 0.
        used_blocks = block_indices.unique().tolist() or [0]
        return torch.cat([load_block(block)[row_indices[block_indices == block]] for block in used_blocks]).float()

    def load_responses(self, candidate_indices: Tensor) -> Tensor:
        """Return the (S, N) responses on the device, for (S,) sorted `candidate_indices` on the CPU.

        A part matches its source image better than any new image, which a classifier would overfit. Its response
        there is therefore capped at its maximum in the other images.
        """
        with self._response_block_lock:  # Otherwise each of the booster's threads would load the same block.
            responses = self._gather_rows(candidate_indices, self._get_response_block)
        is_source_image = self._get_source_image_mask(self.candidates.sample_indices[candidate_indices.numpy()])
        other_responses = torch.where(is_source_image, responses.amin(dim=1, keepdim=True), responses)
        return responses.minimum(other_responses.amax(dim=1, keepdim=True))

    def iterate_response_chunks(self) -> Iterator[Tensor]:
        """Yield the responses of all candidates, `CANDIDATES_PER_CHUNK` rows at a time."""
        return map(self.load_responses, torch.arange(len(self)).split(CANDIDATES_PER_CHUNK))

    def load_detectors(self, candidate_indices: Tensor) -> Tensor:
        """Return the (S, D) detectors of sorted `candidate_indices`. They apply to features minus `background.mean`."""
        return self._gather_rows(candidate_indices, self._load_detector_block)
