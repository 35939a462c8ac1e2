from typing import NamedTuple

import numpy as np
import pytest
import torch

from partwise.metrics.torch_metrics import AveragePrecision, RowAccumulator
from tests.helpers import compute_naive_ap


def compute_single_image_ap(boxes, scores, true_boxes, difficult=False):
    metric = AveragePrecision(num_classes=1)
    metric.update(0, boxes, scores, [0] * len(boxes), true_boxes, [0] * len(true_boxes), difficult)
    return metric.compute().item()


def test_average_precision_has_no_limit_on_detections_per_image():
    boxes = [[20 * index, 0, 20 * index + 10, 10] for index in range(150)]
    assert compute_single_image_ap(boxes, np.linspace(1, 0.1, 150), boxes) == 1


def test_average_precision_matches_only_ground_truth_with_highest_iou():
    boxes = [[0, 0, 10, 10], [0, 0, 10, 10.2]]
    true_boxes = [[0, 0, 10, 10], [0, 0, 10, 12]]
    assert compute_single_image_ap(boxes, [0.9, 0.8], true_boxes) == 0.5


def test_average_precision_counts_small_box_inside_difficult_box_as_false_positive():
    true_boxes = [[0, 0, 100, 100], [200, 0, 210, 10]]
    boxes = [[10, 10, 20, 20], true_boxes[1]]
    assert compute_single_image_ap(boxes, [0.9, 0.8], true_boxes, difficult=[True, False]) == 0.5


def test_average_precision_ignores_all_matches_of_difficult_box():
    true_boxes = [[0, 0, 100, 100], [200, 0, 210, 10]]
    boxes = [true_boxes[0], true_boxes[0], true_boxes[1]]
    assert compute_single_image_ap(boxes, [0.9, 0.8, 0.7], true_boxes, difficult=[True, False]) == 1


def test_average_precision_ranks_large_scores():
    boxes = [[90, 90, 99, 99], [50, 50, 60, 60], [0, 0, 9, 9]]
    assert compute_single_image_ap(boxes, [20, 30, 40], [[0, 0, 9, 9]]) == 1


def test_average_precision_uses_continuous_iou_with_inclusive_threshold():
    assert compute_single_image_ap([[0, 0, 10, 5]], [1], [[0, 0, 10, 10]]) == 1
    assert compute_single_image_ap([[0, 0, 10, 4.9]], [1], [[0, 0, 10, 10]]) == 0


def test_average_precision_is_nan_without_ground_truth_and_zero_without_detections():
    metric = AveragePrecision(num_classes=2)
    metric.update(0, torch.zeros(0, 4), torch.zeros(0), torch.zeros(0), torch.tensor([[0, 0, 5, 5]]), torch.tensor([1]))
    np.testing.assert_array_equal(metric.compute(), [np.nan, 0])


class ImageResult(NamedTuple):
    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    true_boxes: np.ndarray
    true_labels: np.ndarray
    difficult: np.ndarray


def sample_image_result(rng):
    """Sample overlapping ground-truth boxes, and noisy detections of them with tied scores."""
    target_count = rng.integers(1, 7)
    corners = rng.integers(0, 4, (target_count, 2)) * 6.0
    true_boxes = np.hstack([corners, corners + 20])
    true_labels = rng.integers(2, size=target_count)
    detection_count = rng.integers(0, 12)
    target_indices = rng.integers(target_count, size=detection_count)
    return ImageResult(
        boxes=true_boxes[target_indices] + rng.integers(-4, 5, (detection_count, 4)),
        scores=rng.random(detection_count).round(1),
        labels=true_labels[target_indices],
        true_boxes=true_boxes,
        true_labels=true_labels,
        difficult=rng.random(target_count) < 0.2,
    )


@pytest.mark.parametrize("interpolation", ["all-point", "11-point"])
@pytest.mark.parametrize("seed", range(8))
def test_average_precision_matches_naive_ap_for_shuffled_and_repeated_samples(seed, interpolation):
    rng = np.random.default_rng(seed)
    results = [sample_image_result(rng) for _ in range(21)]
    metric = AveragePrecision(num_classes=2, interpolation=interpolation)
    for sample_id in [*rng.permutation(21), 3, 20]:
        metric.update(sample_id, *results[sample_id])

    for label, actual_ap in enumerate(metric.compute()):
        detections = []
        targets = []
        for sample_id, result in enumerate(results):
            for index in np.flatnonzero(result.labels == label):
                detections.append((sample_id, result.boxes[index], result.scores[index]))
            for index in np.flatnonzero(result.true_labels == label):
                targets.append((sample_id, result.true_boxes[index], result.difficult[index]))
        assert actual_ap.item() == pytest.approx(compute_naive_ap(detections, targets, interpolation == "11-point"))


def test_row_accumulator_deduplicates_and_sorts_by_sample_id():
    metric = RowAccumulator(column_count=1)
    for sample_id, value in ((2, 1.5), (0, 0.5), (2, 1.5)):
        metric.update(sample_id, [value])
    assert metric.compute().tolist() == [[0.5], [1.5]]


def test_row_accumulator_does_not_use_device_without_synchronization():
    metric = RowAccumulator(column_count=1).to("meta")  # A copy to this device would lose the values.
    metric.update(0, [0.5])
    assert metric.gather_table()[:, 1:].tolist() == [[0.5]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_row_accumulator_gathers_one_device_tensor_and_restores_local_state(device):
    other_rank_metric = RowAccumulator(column_count=1)
    other_rank_metric.update(1, [1.5, 2.5])
    gathered_devices = []

    def gather_tensors(tensor, group):
        gathered_devices.append(tensor.device.type)
        return [tensor, torch.cat(other_rank_metric.rows).to(device)]

    metric = RowAccumulator(column_count=1, distributed_available_fn=lambda: True).to(device)

    def gather_values():
        with metric.sync_context(dist_sync_fn=gather_tensors):
            return metric._get_unique_table()[:, 1].tolist()

    assert gather_values() == [1.5, 2.5]
    metric.update(2, [3.5])
    metric.update(1, [1.5, 2.5])
    assert gather_values() == [1.5, 2.5, 3.5]
    assert gathered_devices == [device, device]
    assert [table.device.type for table in metric.rows] == ["cpu", "cpu"]
