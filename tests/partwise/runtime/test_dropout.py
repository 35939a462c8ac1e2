import pytest
import torch

from partwise.runtime.dropout import apply_dropout


@pytest.mark.parametrize("probability", [0, 0.2, 0.5, 0.9])
def test_apply_dropout_is_uniform_and_preserves_mean(probability):
    torch.manual_seed(0)
    values = apply_dropout(torch.ones(50_001, 4), probability, training=True)
    assert (values == 0).float().mean(dim=0).tolist() == pytest.approx([probability] * 4, abs=0.01)
    assert values.mean().item() == pytest.approx(1, abs=0.03)


def test_apply_dropout_is_identity_in_evaluation():
    values = torch.rand(7)
    assert torch.equal(apply_dropout(values, 0.5, training=False), values)
