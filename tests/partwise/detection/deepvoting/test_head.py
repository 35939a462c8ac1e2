import pytest
import torch

from partwise.detection.deepvoting.head import VotingHead
from partwise.detection.voting_detector import VotingConfig
from partwise.ops.padding import pad_and_stack


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_voting_head_on_padded_batch_equals_each_map_alone(device):
    head = VotingHead(8, 3, VotingConfig(num_concepts=16)).eval()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter, 0.01, 0.05)
    feature_maps = [torch.randn(*shape, 8) for shape in ((5, 19), (18, 6), (9, 9))]
    expected_maps = [head.voting(head(features[None]))[0] for features in feature_maps]
    valid_mask = pad_and_stack([torch.ones(features.shape[:2], dtype=torch.bool) for features in feature_maps])

    head.to(device)
    vote_maps = head.voting(head(pad_and_stack(feature_maps).to(device), valid_mask.to(device))).cpu()

    tolerance = 1e-4 if device == "cpu" else 2e-2  # The concept layer may round to TF32.
    for actual, expected in zip(vote_maps, expected_maps, strict=True):
        height, width, _ = expected.shape
        torch.testing.assert_close(actual[:height, :width], expected, atol=tolerance, rtol=tolerance)
