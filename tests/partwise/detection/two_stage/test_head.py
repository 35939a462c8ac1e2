import pytest
import torch

from partwise.detection.two_stage.head import GatedHead, apply_gates
from partwise.detection.voting_detector import VotingConfig


@pytest.mark.parametrize("is_visible", [True, False])
def test_gated_head_uses_local_regression_only_where_part_is_visible(is_visible):
    head = GatedHead(8, 1, VotingConfig(num_concepts=4)).eval()
    for parameter in head.parameters():
        torch.nn.init.normal_(parameter)
    activations = torch.rand(1, 9, 9, 4)
    center_index = torch.tensor([[4 * 9 + 4]])
    gates = torch.ones(1, 9, 9)
    gates[:, 3:6, 3:6] = float(is_visible)
    gated_activations = apply_gates(activations, gates)

    actual = head.predict_deltas(activations, gated_activations, gates, center_index)

    if is_visible:
        torch.testing.assert_close(actual, head.local_regression(activations, center_index))
    else:
        torch.testing.assert_close(actual, head.regression(gated_activations, center_index))
