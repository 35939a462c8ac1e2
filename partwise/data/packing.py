"""Transfer of a batch from a worker process in a single shared-memory buffer.

Receiving a tensor from a worker costs a socket handshake and an mmap, so a batch of many small tensors is slow.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

ALIGNMENT_BYTES = 64


@dataclass(frozen=True)
class _TensorLocation:
    offset_bytes: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    def get_view(self, buffer: Tensor) -> Tensor:
        size_bytes = torch.Size(self.shape).numel() * self.dtype.itemsize
        return buffer[self.offset_bytes : self.offset_bytes + size_bytes].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedBatch:
    """A nested batch in which every tensor is replaced by its location in `buffer`."""

    structure: Any
    buffer: Tensor

    @classmethod
    def from_batch(cls, batch: Any) -> Self:
        located_tensors: list[tuple[_TensorLocation, Tensor]] = []
        total_bytes = 0

        def locate_tensor(tensor: Tensor) -> _TensorLocation:
            nonlocal total_bytes
            location = _TensorLocation(total_bytes, tuple(tensor.shape), tensor.dtype)
            located_tensors.append((location, tensor))
            total_bytes += tensor.nbytes + (-tensor.nbytes) % ALIGNMENT_BYTES
            return location

        structure = tree_map_only(Tensor, locate_tensor, batch)
        # default_collate allocates in the same way, which avoids a second copy into shared memory.
        storage = torch.UntypedStorage._new_shared(max(total_bytes, ALIGNMENT_BYTES))
        buffer = torch.empty(0, dtype=torch.uint8).set_(storage)
        for location, tensor in located_tensors:
            location.get_view(buffer).copy_(tensor)
        return cls(structure, buffer)

    def pin_memory(self) -> Self:
        """Called by the DataLoader's pinning thread."""
        return replace(self, buffer=self.buffer.pin_memory())

    def unpack(self) -> Any:
        return tree_map_only(_TensorLocation, lambda location: location.get_view(self.buffer), self.structure)
