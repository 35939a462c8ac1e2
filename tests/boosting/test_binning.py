import numpy as np
import pytest
import torch

from boosting.binning.edges import assign_bins, compute_bin_edges
from boosting.binning.matrix import BinnedMatrix
from tests.boosting.helpers import get_all_bins
from tests.boosting.reference import compute_column_edges


@pytest.fixture(params=["cpu", "gpu_code_on_cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Each device, and the GPU's branches on CPU tensors, so that they are also tested without a GPU."""
    if request.param == "gpu_code_on_cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
        return "cpu"
    return request.param


def make_edge_case_columns(seed, num_samples=500):
    """Return (8, N) columns: continuous, with ties, constant, heavy-tailed, of adjacent floats and of extremes."""
    rng = np.random.default_rng(seed)
    continuous = rng.normal(size=num_samples)
    adjacent_floats = np.float32(1) + np.float32(2**-23) * rng.integers(3, size=num_samples)
    extremes = rng.choice([-3.4e38, 0, 1e-45, 3.4e38], num_samples)
    heavy_tailed = rng.zipf(2, num_samples)
    with_ties = [continuous.round(1), continuous.round(), continuous.clip(min=1)]
    constant = np.zeros(num_samples)
    return np.array([continuous, *with_ties, constant, heavy_tailed, adjacent_floats, extremes], np.float32)


def count_samples_per_bin(column, num_bins):
    columns = torch.from_numpy(column).float()[None]
    return assign_bins(columns, compute_bin_edges(columns, num_bins))[0].bincount().tolist()


@pytest.mark.parametrize("weight_unit", [None, 1.0, 0.25])
@pytest.mark.parametrize(("num_bins", "num_samples"), [(2, 500), (5, 500), (32, 500), (256, 500), (32, 5000), (8, 3)])
def test_binned_matrix_matches_naive_quantiles(device, num_bins, num_samples, weight_unit):
    columns = make_edge_case_columns(num_bins, num_samples)
    weights = np.ones(num_samples) if weight_unit is None else weight_unit * (np.arange(num_samples) % 4)

    matrix = BinnedMatrix.from_array(columns.T, num_bins=num_bins, weights=weights, device=device)

    for column, edges, bins in zip(columns, matrix.edges.numpy(), get_all_bins(matrix), strict=True):
        expected_edges = compute_column_edges(column[weights > 0], num_bins, weights[weights > 0])
        np.testing.assert_array_equal(edges, expected_edges)
        np.testing.assert_array_equal(bins, (column[:, None] >= expected_edges).sum(axis=1))


@pytest.mark.parametrize(
    ("weight_unit", "expected_checksum"), [(None, 1995216599137), (1.0, 1841564814876), (0.25, 1841564814876)]
)
def test_binned_matrix_checksum_matches_format_1(device, weight_unit, expected_checksum):
    """Resuming a saved fit requires the edges and bins that it was trained with."""
    sample_indices = np.arange(300)
    features = (7 * sample_indices**2 + 13 * sample_indices)[:, None] % np.arange(2, 400, 9) / 8
    weights = None if weight_unit is None else weight_unit * (sample_indices % 4)

    matrix = BinnedMatrix.from_array(features, num_bins=16, weights=weights, device=device)

    assert matrix.compute_checksum() == expected_checksum


@pytest.mark.parametrize("num_bins", [2, 5, 32, 256])
@pytest.mark.parametrize("seed", range(3))
def test_bin_edges_leave_no_bin_empty_and_separate_few_distinct_values(seed, num_bins):
    columns = torch.from_numpy(make_edge_case_columns(seed))
    all_bins = assign_bins(columns, compute_bin_edges(columns, num_bins))

    for column, bins in zip(columns, all_bins, strict=True):
        used_bin_count = int(bins.max()) + 1
        distinct_value_count = len(column.unique())
        assert bins.unique().tolist() == list(range(used_bin_count))
        if distinct_value_count <= num_bins:
            assert used_bin_count == distinct_value_count
        else:
            assert used_bin_count > num_bins // 2


def test_bin_edges_divide_continuous_values_evenly():
    column = np.random.default_rng(0).normal(size=640)
    assert count_samples_per_bin(column, 32) == [20] * 32


def test_bin_edges_give_a_dominant_value_one_bin():
    column = np.concatenate([np.zeros(900), np.arange(1, 94)])
    assert count_samples_per_bin(column, 32) == [900] + [3] * 31


def test_binned_matrix_treats_integer_weights_as_repeat_counts():
    features = make_edge_case_columns(1).T
    repeat_counts = np.random.default_rng(0).integers(4, size=len(features))

    weighted = BinnedMatrix.from_array(features, num_bins=16, weights=repeat_counts.astype(float))
    repeated = BinnedMatrix.from_array(features.repeat(repeat_counts, axis=0), num_bins=16)

    assert torch.equal(weighted.edges, repeated.edges)


def test_binned_matrix_reads_device_tensors_in_chunks(device, monkeypatch):
    features = np.random.default_rng(0).normal(size=(70, 40)).astype(np.float16)
    expected = BinnedMatrix.from_array(features)
    requested_ranges = []
    monkeypatch.setattr("boosting.binning.matrix.CHUNK_VALUE_COUNT", 1)

    def read_columns(start, stop):
        requested_ranges.append((start, stop))
        return device_features[:, start:stop].T

    with torch.inference_mode():
        device_features = torch.from_numpy(features).to(device)
        actual = BinnedMatrix(read_columns, features.shape, device=device)

    assert sorted(requested_ranges) == [(0, 16), (16, 32), (32, 40)]
    assert torch.equal(actual.edges, expected.edges)
    np.testing.assert_array_equal(get_all_bins(actual), get_all_bins(expected))


def test_binned_matrix_above_memory_limit_uses_a_file_with_the_same_bins(device, monkeypatch):
    monkeypatch.setattr("boosting.binning.matrix.MAX_GPU_MEMORY_FRACTION", 0)
    features = np.random.default_rng(0).normal(size=(50, 300))

    in_memory = BinnedMatrix.from_array(features)
    in_file = BinnedMatrix.from_array(features, max_bytes=1000, device=device)

    assert in_memory._memory_map is None
    assert in_file._memory_map.nbytes == features.size
    np.testing.assert_array_equal(get_all_bins(in_file), get_all_bins(in_memory))
    assert in_file.compute_checksum() == in_memory.compute_checksum()
