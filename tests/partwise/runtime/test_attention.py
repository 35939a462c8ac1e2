import pytest
import torch
import torch.nn.functional as F

from partwise.runtime.attention import MatmulAttention


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 1.0}, {"attn_mask": torch.eye(9) > 0}])
def test_matmul_attention_matches_fused_attention(options):
    torch.manual_seed(0)
    inputs = torch.randn(3, 2, 4, 9, 16).bfloat16()
    expected = F.scaled_dot_product_attention(*inputs.float(), **options)

    with MatmulAttention():
        actual = F.scaled_dot_product_attention(*inputs, **options)

    torch.testing.assert_close(actual.float(), expected, atol=0.03, rtol=0)
