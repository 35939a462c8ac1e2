from typing import NamedTuple

import pytest
import torch

from partwise.data.packing import PackedBatch


class NamedBatch(NamedTuple):
    tensors: dict
    metadata: object


TENSORS = {
    "empty": torch.zeros(0, 4),
    "bool": torch.tensor([True, False, True]),
    "scalar": torch.tensor(7),
    "noncontiguous": torch.arange(30, dtype=torch.uint8).view(2, 5, 3).permute(2, 0, 1),
    "bfloat16": torch.tensor([1.5], dtype=torch.bfloat16),
    "float64": torch.tensor([[0.1, -2]], dtype=torch.float64),
    "last_empty": torch.zeros(3, 0, dtype=torch.int64),
}


def test_packed_batch_round_trip_preserves_tensors_and_structure():
    batch = NamedBatch(TENSORS, ["name", (3, 4), None])

    packed_batch = PackedBatch.from_batch(batch)
    actual = packed_batch.unpack()

    assert type(actual) is NamedBatch
    assert actual.metadata == batch.metadata
    torch.testing.assert_close(actual.tensors, TENSORS, rtol=0, atol=0)
    assert packed_batch.buffer.is_shared()
    buffer_address = packed_batch.buffer.untyped_storage().data_ptr()
    assert {tensor.untyped_storage().data_ptr() for tensor in actual.tensors.values()} == {buffer_address}


def test_packed_batch_accepts_batch_without_tensors():
    assert PackedBatch.from_batch({"names": ["a"]}).unpack() == {"names": ["a"]}


@pytest.mark.gpu
def test_packed_batch_pins_all_tensors():
    actual = PackedBatch.from_batch(TENSORS).pin_memory().unpack()

    assert all(tensor.is_pinned() for tensor in actual.values() if tensor.numel() > 0)
    torch.testing.assert_close(actual, TENSORS, rtol=0, atol=0)
