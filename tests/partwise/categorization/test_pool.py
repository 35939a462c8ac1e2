from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F

from datamodules import CategoryData
from partwise.backbones import Backbone
from partwise.categorization.candidates import pool as pool_module
from partwise.categorization.candidates.exemplars import BackgroundStatistics, compute_moments, refine_detectors
from partwise.categorization.candidates.feature_statistics import TrainingFeatureStatistics
from partwise.categorization.candidates.pool import CandidatePool
from partwise.categorization.candidates.responses import (
    TILE_SHAPES,
    TileShape,
    compute_max_responses,
    find_best_matches,
)
from partwise.categorization.candidates.selection import compute_entropy_areas, extend_selection, select_by_entropy
from partwise.categorization.representation.backbone_extractors import PooledRegionExtractor
from partwise.categorization.representation.feature_store import FeatureStore
from partwise.categorization.representation.job_partition import JobPartition
from partwise.categorization.representation.regions import ContextRegions, GridRegions, ObjectRegions
from partwise.features.cache import TensorCache
from partwise.ops import boxes as box_ops
from partwise.scenes import get_signed_labels
from tests.helpers import BACKBONE, CLASS_COLORS

GRID = GridRegions((0.25, 0.5))


@pytest.fixture
def statistics(color_voc_dataset, tmp_path):
    extractor = PooledRegionExtractor(Backbone(BACKBONE, "layer2"), 96, half_precision=False)
    store = FeatureStore(GRID, extractor, TensorCache(tmp_path))
    return TrainingFeatureStatistics(store, CategoryData(color_voc_dataset).train_samples)


@pytest.fixture
def signed_labels(statistics):
    return torch.from_numpy(get_signed_labels(statistics.samples, list(CLASS_COLORS))).float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tiled_responses_match_full_product(monkeypatch, dtype, device):
    monkeypatch.setitem(TILE_SHAPES, device, TileShape(8, 7))
    torch.manual_seed(0)
    # Small integers are exact in every dtype, and images with few regions give negative maxima.
    regions = [torch.randint(-3, 4, (count, 6), device=device).float() for count in (1, 5, 2, 20, 3, 600)]
    detectors = torch.randint(-3, 4, (30, 6), device=device).float()
    expected = torch.stack([(detectors @ features.T).amax(1) for features in regions], dim=1)
    assert (expected < 0).any()

    assert torch.equal(compute_max_responses(regions, detectors.to(dtype)).float(), expected)
    matches = find_best_matches(regions[3], detectors)
    assert torch.equal(matches.responses, expected[:, 3])
    assert torch.equal((regions[3][matches.region_indices] * detectors).sum(1), matches.responses)


def test_detector_is_inverse_covariance_times_centered_exemplar():
    torch.manual_seed(0)
    features = torch.randn(500, 8) @ torch.randn(8, 8) + 1
    covariance = np.cov(features.T, bias=True)
    covariance += 0.5 * covariance.diagonal().mean() * np.eye(8)
    expected = np.linalg.solve(covariance, (features[:5] - features.mean(0)).numpy().T).T
    expected /= np.sqrt(np.einsum("pi,ij,pj->p", expected, covariance, expected))[:, None]

    background = BackgroundStatistics.from_moments(map(compute_moments, features.split(64)), ridge=0.5)

    np.testing.assert_allclose(background.compute_detectors(features[:5]), expected, atol=1e-5)


def test_refine_detectors_moves_toward_category_pattern():
    torch.manual_seed(0)
    patterns = 5 * torch.eye(32)[:2]
    labels = torch.arange(40) % 2
    regions = torch.randn(40, 6, 32) / 2
    regions[:, 3] += patterns[labels]
    exemplars = patterns + torch.randn(2, 32)
    background = BackgroundStatistics(torch.zeros(32), torch.eye(32))

    detectors = refine_detectors(background, exemplars, labels == torch.arange(2)[:, None], regions.__getitem__, 2)

    assert F.cosine_similarity(exemplars, patterns).max() < 0.8
    assert F.cosine_similarity(detectors, patterns).min() > 0.95


@pytest.mark.parametrize("block_size", [50, 2**14])
def test_pool_responses_follow_equation_1_and_are_capped_in_source_image(statistics, monkeypatch, block_size):
    monkeypatch.setattr(pool_module, "CANDIDATES_PER_BLOCK", block_size)
    pool = CandidatePool(statistics, 130, ridge=1)
    features = statistics.store.load_batch(statistics.samples)
    sample_indices, region_indices, boxes = pool.candidates
    assert len(pool) == 130
    assert set(np.bincount(sample_indices)) == {2, 3}
    np.testing.assert_allclose(boxes, features.boxes[sample_indices, region_indices], atol=1e-4)

    detectors = pool.background.compute_detectors(features.region_features[sample_indices, region_indices])
    expected = ((features.region_features - pool.background.mean) @ detectors.T).amax(1).T
    for row, source_index in zip(expected, sample_indices, strict=True):
        row[source_index] = min(row[source_index], row[torch.arange(len(row)) != source_index].max())

    torch.testing.assert_close(torch.cat(list(pool.iterate_response_chunks())), expected, atol=1e-3, rtol=1e-3)
    subset = torch.tensor([0, 49, 50, 129])
    torch.testing.assert_close(pool.load_detectors(subset), detectors[subset])
    torch.testing.assert_close(pool.load_responses(subset), expected[subset], atol=1e-3, rtol=1e-3)


def test_pool_estimates_its_cache_size(statistics, tmp_path):
    pool = CandidatePool(statistics, None, ridge=1)
    estimated_bytes = pool.estimate_uncached_bytes()
    pool.precompute()
    assert estimated_bytes == pytest.approx(sum(path.stat().st_size for path in tmp_path.rglob("*.*")), rel=0.05)
    assert pool.estimate_uncached_bytes() == 0
    assert len(pool) == 54 * len(GRID.propose(statistics.samples[0]))


def test_pool_takes_candidates_from_objects_or_context(statistics):
    objects = CandidatePool(statistics, None, 1, candidate_regions=ObjectRegions()).candidates
    context = CandidatePool(statistics, None, 1, candidate_regions=ContextRegions(GRID)).candidates
    annotated_boxes = [list(annotation.box) for sample in statistics.samples for annotation in sample.objects]
    assert sorted(objects.boxes.tolist()) == sorted(annotated_boxes)
    for sample_index, box in zip(context.sample_indices, context.boxes, strict=True):
        assert not box_ops.box_intersection(box, objects.boxes[objects.sample_indices == sample_index]).any()


def test_job_partition_runs_only_local_jobs_and_waits():
    barrier = Mock()
    completed_jobs = []
    jobs = [partial(completed_jobs.append, job_index) for job_index in range(8)]
    JobPartition(rank=1, world_size=3, barrier=barrier).run_jobs(jobs, "Counting")
    assert sorted(completed_jobs) == [1, 4, 7]
    barrier.assert_called_once()


def test_feature_store_ranks_together_cache_every_sample(statistics):
    store = statistics.store
    store.precompute(statistics.samples, JobPartition(rank=0, world_size=2))
    assert store.estimate_uncached_bytes(statistics.samples) > 0
    store.precompute(statistics.samples, JobPartition(rank=1, world_size=2))
    assert store.estimate_uncached_bytes(statistics.samples) == 0


@pytest.mark.gpu
def test_feature_store_keeps_features_on_gpu(statistics, monkeypatch):
    store = FeatureStore(GRID, statistics.store.extractor.cuda(), statistics.store.cache)
    store.precompute(statistics.samples)
    with monkeypatch.context() as patch:
        patch.setattr(store.cache, "get", Mock(side_effect=AssertionError("read from disk")))
        from_memory = store.load_batch(statistics.samples)
    store.release_device_memory()
    assert from_memory.region_features.is_cuda
    torch.testing.assert_close(store.load_batch(statistics.samples), from_memory)


def test_entropy_areas_match_definition():
    torch.manual_seed(0)
    labels = torch.randint(3, (20,))
    responses = torch.randn(4, 20)
    expected = []
    for row in responses:
        ranked_labels = labels[row.argsort(descending=True)]
        expected.append(np.mean([scipy.stats.entropy(np.bincount(ranked_labels[:rank])) for rank in range(1, 11)]))
    np.testing.assert_allclose(compute_entropy_areas(responses, 2 * F.one_hot(labels) - 1), expected, atol=1e-6)


def test_select_by_entropy_keeps_budget_and_skips_near_duplicates(statistics, signed_labels):
    def count_similar_pairs(candidate_indices):
        directions = F.normalize(pool.load_detectors(candidate_indices))
        return (directions @ directions.T).triu(1).gt(0.5).sum()

    pool = CandidatePool(statistics, 1000, ridge=1)
    unfiltered = select_by_entropy(pool, signed_labels, 12, max_similarity=1.1)
    filtered = select_by_entropy(pool, signed_labels, 12, max_similarity=0.5)
    assert len(unfiltered) == len(filtered) == 12
    assert count_similar_pairs(filtered) < count_similar_pairs(unfiltered)


def test_extend_selection_adds_discriminative_part_for_each_category(statistics, signed_labels):
    pool = CandidatePool(statistics, 1000, ridge=1)
    selected_indices = extend_selection(pool, signed_labels, torch.tensor([5, 900]), 5)
    assert len(selected_indices) == 5
    assert {5, 900} < set(selected_indices.tolist())
    correlations = torch.corrcoef(torch.cat([signed_labels.T, pool.load_responses(selected_indices)]))
    assert correlations[:3, 3:].amax(1).min() > 0.7
