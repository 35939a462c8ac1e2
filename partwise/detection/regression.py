"""Box regression from the concept activations around a cell."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DeltaPredictor = Callable[[Tensor], Tensor]
"""Maps (S, N) indices of cells in a flattened (B, H, W) batch, one row for each part, to (..., S, N, 4) box deltas."""


class BoxRegression(nn.Module):
    """A convolution from concepts to four deltas for each part, evaluated only at the requested cells.

    That makes a kernel as large as the voting layer's affordable, so an occluded part gets its box from visible cues.
    """

    def __init__(self, num_concepts: int, num_parts: int, kernel_size: int) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        kernel_shape = (4, kernel_size, kernel_size, num_concepts)
        self.kernels = nn.ParameterList(torch.zeros(kernel_shape) for _ in range(num_parts))
        self.bias = nn.Parameter(torch.zeros(num_parts, 4))

    def _get_neighbor_indices(self, cell_indices: Tensor, batch_size: int, height: int, width: int) -> Tensor:
        """Return the (S, N K K) flat indices around each cell. Positions outside a map get the index B H W."""
        offsets = torch.arange(self.kernel_size, device=cell_indices.device) - self.kernel_size // 2
        centers = cell_indices[..., None, None]
        stacked_rows = centers // width
        rows = stacked_rows - stacked_rows // height * height + offsets[:, None]
        columns = centers - stacked_rows * width + offsets
        is_inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        neighbor_indices = centers + offsets[:, None] * width + offsets
        return torch.where(is_inside, neighbor_indices, batch_size * height * width).flatten(1)

    def forward(self, activations: Tensor, cell_indices: Tensor) -> Tensor:
        """Return (S, N, 4) deltas from (B, H, W, V) `activations`, at (S, N) `cell_indices` into B H W."""
        batch_size, height, width, num_concepts = activations.shape
        neighbor_indices = self._get_neighbor_indices(cell_indices, batch_size, height, width)
        cells = F.pad(activations.flatten(0, 2), (0, 0, 0, 1))
        patch_length = self.kernel_size**2 * num_concepts

        patches_by_part: Iterable[Tensor]
        if cells.requires_grad:  # One gather has the cheapest gradient. One for each part needs the least memory.
            all_patches = cells.index_select(0, neighbor_indices.flatten())
            patches_by_part = all_patches.view(len(self.kernels), -1, patch_length).unbind()
        else:
            patches_by_part = (cells.index_select(0, indices).view(-1, patch_length) for indices in neighbor_indices)
        deltas = [
            F.linear(patches, kernel.flatten(1)) for patches, kernel in zip(patches_by_part, self.kernels, strict=True)
        ]
        return torch.stack(deltas).float() + self.bias[:, None]
