import numpy as np
import pytest
import torch
from sklearn.tree import DecisionTreeClassifier

from boosting.binning.matrix import BinnedMatrix
from boosting.growers import NativeGrower, XGBoostGrower, histograms, native
from boosting.hardware import AMPERE, supports_triton
from tests.boosting.helpers import get_all_bins, make_booster, make_problem, run_rounds
from tests.boosting.reference import compute_min_split_error, compute_split_error


def sample_signed_weights(signed_labels, seed):
    """Return random integer weights with the signs of (C, N) `signed_labels`."""
    weights = np.random.default_rng(seed).integers(1, 1000, signed_labels.shape)
    return signed_labels * torch.from_numpy(weights).double()


@pytest.mark.parametrize(("depth", "num_categories"), [(1, 50), (2, 17), (3, 5), (4, 1), (6, 3)])
@pytest.mark.parametrize("max_bytes", [2e9, 0])
@pytest.mark.parametrize("seed", range(2))
def test_native_grower_splits_match_exhaustive_search(seed, max_bytes, depth, num_categories):
    problem = make_problem(seed, num_categories=num_categories)
    matrix = BinnedMatrix.from_array(problem.features, num_bins=8, max_bytes=max_bytes)
    signed_weights = sample_signed_weights(problem.signed_labels, seed)
    column_indices = torch.arange(seed, matrix.num_columns, 1 + seed)
    bins = get_all_bins(matrix)
    offered_bins = bins[column_indices.numpy()]

    splits = NativeGrower(matrix).grow_trees(signed_weights, column_indices, depth)

    assert torch.isin(splits.feature, column_indices).all()
    leaf_indices = splits.compute_leaf_indices(matrix)
    for category_index, weights in enumerate(signed_weights.numpy()):
        features = splits.feature[category_index].tolist()
        bin_thresholds = splits.bin_threshold[category_index].tolist()
        sample_positions = np.zeros(matrix.num_samples, int)
        for level in range(depth):
            for position in range(2**level):
                node_index = 2**level - 1 + position
                node_mask = sample_positions == position
                node_weights = weights * node_mask
                right_mask = bins[features[node_index]] > bin_thresholds[node_index]
                expected_error = compute_min_split_error(offered_bins, node_weights)
                assert compute_split_error(node_weights, right_mask) == expected_error
                sample_positions[node_mask & right_mask] += 2**level
        np.testing.assert_array_equal(leaf_indices[category_index], sample_positions)


@pytest.mark.parametrize("max_bytes", [2e9, 0])
def test_native_grower_is_independent_of_work_limits(monkeypatch, max_bytes):
    problem = make_problem(0, num_samples=700, num_columns=60, num_categories=21)
    arguments = {"budget": 30, "max_depth": 3, "num_bins": 4}
    expected = run_rounds(make_booster(problem, **arguments), 8)

    small_limits = native.WorkLimits(max_table_nodes=8, max_block_values=1, max_block_bins=1)
    monkeypatch.setitem(native.WORK_LIMITS, "cpu", small_limits)
    monkeypatch.setattr(histograms, "CPU_TILE_SAMPLES", 1)
    actual = run_rounds(make_booster(problem, max_bytes=max_bytes, **arguments), 8)

    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_grower_caches_the_two_most_recently_used_column_sets():
    grower = NativeGrower(BinnedMatrix.from_array(make_problem(0).features))
    first_blocks = grower.get_prepared_columns(torch.arange(1))
    second_blocks = grower.get_prepared_columns(torch.arange(2))

    assert grower.get_prepared_columns(torch.arange(1)) is first_blocks
    grower.get_prepared_columns(torch.arange(3))
    assert grower.get_prepared_columns(torch.arange(1)) is first_blocks
    assert grower.get_prepared_columns(torch.arange(2)) is not second_blocks


def test_xgboost_grower_partitions_samples_like_a_gini_tree():
    problem = make_problem(3, num_samples=400)
    matrix = BinnedMatrix.from_array(problem.features, num_bins=16)
    signed_weights = sample_signed_weights(problem.signed_labels, seed=0)
    column_indices = torch.arange(3, 20)
    bins = matrix.get_bins(column_indices).T.numpy()

    splits = XGBoostGrower(matrix).grow_trees(signed_weights, column_indices, depth=2)

    for weights, leaves in zip(signed_weights.numpy(), splits.compute_leaf_indices(matrix).numpy(), strict=True):
        expected_leaves = DecisionTreeClassifier(max_depth=2).fit(bins, weights > 0, abs(weights)).apply(bins)
        is_labeled = weights != 0
        leaf_pairs = set(zip(leaves[is_labeled], expected_leaves[is_labeled], strict=True))
        assert len(leaf_pairs) == 4


def test_xgboost_grower_finds_the_same_stumps_in_chunks():
    problem = make_problem(4, num_samples=200, num_columns=40)
    signed_weights = sample_signed_weights(problem.signed_labels, seed=0)

    def grow_stumps(max_bytes):
        grower = XGBoostGrower(BinnedMatrix.from_array(problem.features, max_bytes=max_bytes))
        return grower.grow_trees(signed_weights, torch.arange(39), depth=1)

    torch.testing.assert_close(grow_stumps(max_bytes=10_000), grow_stumps(max_bytes=2e9))


@pytest.mark.gpu
@pytest.mark.parametrize(("num_bins", "num_samples", "num_nodes"), [(2, 1, 1), (32, 1153, 45), (256, 4096, 7)])
def test_triton_histograms_are_exact_for_small_and_large_weights(num_bins, num_samples, num_nodes):
    if torch.cuda.get_device_capability() < AMPERE:
        pytest.skip("the kernel needs an Ampere or newer GPU")
    from boosting.growers.tensor_cores import TritonHistogramBlock

    rng = np.random.default_rng(0)
    matrix = BinnedMatrix.from_array(rng.normal(size=(num_samples, 11)), num_bins=num_bins, device="cuda")
    assert supports_triton(matrix.device)
    column_indices = torch.tensor([0, 3, 4, 10], device="cuda")
    weights = torch.from_numpy(rng.integers(-999, 1000, (num_nodes, num_samples))).cuda().float()
    weights[0, -1] = 12_345_677
    weights[-1, 0] = -8_421_505
    initial_sums = torch.arange(num_nodes, device="cuda").float()

    block = TritonHistogramBlock(matrix, column_indices)
    actual = block.compute_cumulative_histograms(block.create_weight_table(weights), initial_sums)

    descending_thresholds = torch.arange(num_bins - 1, device="cuda").flip(0)
    is_above = matrix.get_bins(column_indices) > descending_thresholds[:, None, None]
    assert torch.equal(actual.double(), is_above.double() @ weights.double().T + initial_sums)


@pytest.mark.gpu
@pytest.mark.parametrize("use_triton", [True, False])
@pytest.mark.parametrize(("gpu_memory_fraction", "max_bytes"), [(0.75, 2e9), (0.75, 0), (0, 2e9), (0, 0)])
@pytest.mark.parametrize("config_arguments", [{"budget": 30}, {"budget": None, "num_global": 9, "global_rounds": 12}])
def test_native_grower_on_gpu_matches_cpu(monkeypatch, use_triton, gpu_memory_fraction, max_bytes, config_arguments):
    monkeypatch.setattr("boosting.binning.matrix.MAX_GPU_MEMORY_FRACTION", gpu_memory_fraction)
    if not use_triton:
        monkeypatch.setattr(native, "supports_triton", lambda device: False)
    problem = make_problem(0, num_samples=700, num_columns=60, num_categories=21)
    # One split solves this category, so that it becomes inactive.
    problem.signed_labels[4] = torch.from_numpy(np.where(problem.features[:, 13] > 0, 1, -1))
    arguments = config_arguments | {"max_depth": 3, "max_bytes": max_bytes}

    expected = run_rounds(make_booster(problem, device="cpu", **arguments), 30)
    actual = run_rounds(make_booster(problem, device="cuda", **arguments), 30)

    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    torch.testing.assert_close(actual.margins.cpu(), expected.margins)
