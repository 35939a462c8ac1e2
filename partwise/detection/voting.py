"""Layers that turn concept activations into part score maps."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.ops.correlation import correlate


def get_neighborhood(activations: Tensor, row: int, column: int, kernel_size: int) -> Tensor:
    """Return the (K, K, V) values around a cell of (H, W, V) `activations`, with zeros outside the map."""
    radius = kernel_size // 2
    padded = F.pad(activations, (0, 0, radius, radius, radius, radius))
    return padded[row : row + kernel_size, column : column + kernel_size]


class Voting(nn.Module):
    """Maps (B, H, W, V) concept activations to (B, H, W, S) scores. A score is its part's bias plus a sum of votes.

    Attributes:
        heatmaps: (K, K, V, S) weight of a concept for a part at the kernel's center, by the concept's offset.
        bias: (S,) a part's score where nothing votes.
    """

    heatmaps: Tensor
    bias: Tensor

    def __init__(self, num_concepts: int, num_parts: int, kernel_size: int) -> None:
        super().__init__()

    def compute_votes(self, neighborhood: Tensor, part_index: int) -> Tensor:
        """Return the (K, K, V) votes that the (K, K, V) activations around a cell give to a part."""
        return neighborhood * self.heatmaps[..., part_index].to(neighborhood.device)


class VotingLayer(Voting):
    """A convolution from concepts to parts (DeepVoting, section 3.2.2)."""

    def __init__(self, num_concepts: int, num_parts: int, kernel_size: int) -> None:
        super().__init__(num_concepts, num_parts, kernel_size)
        # At exactly zero, the Dice loss has no gradient for an absent part.
        self.heatmaps = nn.Parameter(1e-4 * torch.randn(kernel_size, kernel_size, num_concepts, num_parts))
        self.bias = nn.Parameter(torch.zeros(num_parts))

    def forward(self, activations: Tensor) -> Tensor:
        return correlate(activations, self.heatmaps).float() + self.bias
