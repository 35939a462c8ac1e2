"""A module whose buffer shapes depend on the training data."""

from typing import Any

import torch
from torch import Tensor, nn


class LazyBufferModule(nn.Module):
    """Registers the buffers in `buffer_names`, which are empty by default and are resized by `load_state_dict`."""

    buffer_names: tuple[str, ...] = ()

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name in self.buffer_names:
            self.register_buffer(name, buffers.get(name, torch.zeros(0)))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
