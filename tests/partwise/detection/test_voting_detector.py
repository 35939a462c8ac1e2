import pytest
import torch
from torch import nn

from partwise import InputError
from partwise.detection.voting_detector import VotingConfig, VotingDetector
from partwise.ops.box_coder import encode_boxes
from partwise.ops.peaks import get_cell_centers
from tests.partwise.detection.builders import MAP_SHAPE, make_targets

MAP_BOX = torch.tensor([[0.0, 0, 12, 10]])


def decode_vote_maps(vote_maps, predict_deltas, anchor_side, nms_iou=0.3):
    """Decode (H, W, 2) `vote_maps` in an image that has one pixel for each cell."""
    detector = VotingDetector(nn.Identity(), {"first": 1, "second": 2}, VotingConfig(nms_iou=nms_iou))
    detector.head = nn.ModuleDict({"voting": nn.Identity()})
    detector.anchors.fill_(anchor_side)
    return detector.decode_votes(vote_maps[None], predict_deltas, MAP_BOX, torch.ones(1), MAP_BOX)


def test_decode_votes_recovers_annotated_boxes_from_their_targets():
    boxes = [[0.5, 0.2, 4.0, 3.1], [6.2, 5.0, 11.0, 8.5], [6.0, 5.5, 10.0, 8.0]]
    targets = make_targets(boxes, labels=[0, 0, 1])

    def predict_deltas(cell_indices):
        box_indices = targets["box_indices"].flatten(0, 1).T.long().gather(1, cell_indices)
        centers = get_cell_centers(cell_indices, MAP_SHAPE[1])
        return encode_boxes(targets["part_boxes"][box_indices], centers, torch.full((2,), 3.0))

    candidates = decode_vote_maps(targets["target_maps"], predict_deltas, anchor_side=3)

    # The two overlapping boxes both remain, because their parts differ.
    order = (100 * candidates.labels + candidates.boxes[:, 0]).argsort()
    torch.testing.assert_close(candidates.boxes[order], torch.tensor(boxes))


@pytest.mark.parametrize(("nms_iou", "expected_scores"), [(0.3, [0.9]), (0.7, [0.9, 0.8])])
def test_decode_votes_suppresses_weaker_overlapping_peak(nms_iou, expected_scores):
    vote_maps = torch.zeros(*MAP_SHAPE, 2)
    vote_maps[4, 4, 0] = 0.9
    vote_maps[4, 6, 0] = 0.8
    candidates = decode_vote_maps(vote_maps, lambda cell_indices: torch.zeros(*cell_indices.shape, 4), 8, nms_iou)
    assert candidates.scores.tolist() == pytest.approx(expected_scores)


@pytest.mark.parametrize(("name", "value"), [("kernel_size", 4), ("num_concepts", 0), ("dropout", 1), ("nms_iou", 2)])
def test_voting_config_rejects_value_out_of_range(name, value):
    with pytest.raises(InputError, match=name):
        VotingConfig(**{name: value})
