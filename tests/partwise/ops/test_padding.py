import torch

from partwise.ops.padding import pad_and_stack


def test_pad_and_stack_appends_zeros_along_each_dimension():
    stacked = pad_and_stack([torch.tensor([[1, 2]]), torch.tensor([[3], [4]])])
    assert stacked.tolist() == [[[1, 2], [0, 0]], [[3, 0], [4, 0]]]
