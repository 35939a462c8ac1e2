import pytest
import torch
from scipy.ndimage import maximum_filter
from torchvision.ops import nms

from partwise.ops.peaks import find_peaks, nms_by_group


def test_find_peaks_matches_scipy_maximum_filter():
    torch.manual_seed(0)
    score_maps = torch.randn(2, 7, 9, 3)

    scores, cell_indices = find_peaks(score_maps, max_count=100)

    for image_index in range(2):
        for channel in range(3):
            score_map = score_maps[image_index, ..., channel].numpy()
            is_peak = (score_map == maximum_filter(score_map, 3)) & (score_map > 0)
            peak_indices = cell_indices[image_index, channel][scores[image_index, channel] > 0]
            assert score_map.ravel()[peak_indices.tolist()].tolist() == sorted(score_map[is_peak], reverse=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("box_count", [0, 200])
def test_nms_by_group_matches_nms_of_each_group(box_count, device):
    torch.manual_seed(0)
    corners = 40 * torch.rand(box_count, 2) - 20
    boxes = torch.cat([corners, corners + 5 + 20 * torch.rand(box_count, 2)], dim=1)
    scores = torch.rand(box_count)
    group_indices = torch.randint(-2, 3, (box_count,))
    expected = []
    for group_index in group_indices.unique():
        members = (group_indices == group_index).nonzero()[:, 0]
        expected += members[nms(boxes[members], scores[members], 0.3)].tolist()

    actual = nms_by_group(boxes.to(device), scores.to(device), group_indices.to(device), 0.3)

    assert actual.tolist() == sorted(expected, key=lambda index: -scores[index])
