from unittest.mock import Mock

import torch

from partwise.backbones import Backbone
from partwise.runtime import memory
from tests.helpers import BACKBONE


def test_backbone_trims_heap_only_after_new_input_sizes(monkeypatch):
    trim_heap = Mock(wraps=memory.trim_heap)
    monkeypatch.setattr(memory, "trim_heap", trim_heap)
    monkeypatch.setattr(memory, "_seen_sizes", set())
    backbone = Backbone(BACKBONE)

    for _ in range(2):
        for size_index in range(2 * memory.NEW_SIZES_PER_TRIM):
            backbone.compute_activations(torch.zeros(1, 3, 32, 32 + size_index))
        assert trim_heap.call_count == 2
