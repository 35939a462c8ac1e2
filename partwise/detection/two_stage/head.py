"""A voting head in which only the cells that show the object vote."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.detection.regression import BoxRegression
from partwise.detection.voting import Voting, VotingLayer
from partwise.detection.voting_detector import VotingConfig
from partwise.runtime.dropout import apply_dropout

HIDDEN_DIM = 192
GATE_HIDDEN_DIM = 64
LOCAL_KERNEL_SIZE = 7
CELL_NOISE_STD = 0.6
IMAGE_NOISE_STD = 0.4
TYPICAL_MEAN_GATE = 0.55
MEAN_GATE_OFFSET = 0.15  # It bounds the compensation in a crop whose gates are all near zero.


class GatedHead(nn.Module):
    """Concepts, an occlusion gate, the voting layer, and two box regressions: from the context and from nearby."""

    def __init__(self, feature_dim: int, num_parts: int, config: VotingConfig) -> None:
        super().__init__()
        num_concepts = config.num_concepts
        self.dropout = config.dropout
        self.embed = nn.Linear(feature_dim, HIDDEN_DIM)
        self.gate = nn.Sequential(nn.Linear(HIDDEN_DIM, GATE_HIDDEN_DIM), nn.GELU(), nn.Linear(GATE_HIDDEN_DIM, 1))
        self.concepts = nn.Sequential(nn.LayerNorm(HIDDEN_DIM), nn.Linear(HIDDEN_DIM, num_concepts), nn.ReLU())
        self.voting: Voting = VotingLayer(num_concepts, num_parts, config.kernel_size)
        self.regression = BoxRegression(num_concepts, num_parts, config.box_kernel_size)
        self.local_regression = BoxRegression(num_concepts, num_parts, min(LOCAL_KERNEL_SIZE, config.box_kernel_size))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Map standardized features to (B, H, W, V) activations and (B, H, W) logits that a cell shows the object."""
        hidden = self.embed(features)
        activations = apply_dropout(self.concepts(hidden), self.dropout, self.training)
        return activations, self.gate(hidden).float()[..., 0]

    def predict_deltas(
        self, activations: Tensor, gated_activations: Tensor, gates: Tensor, cell_indices: Tensor
    ) -> Tensor:
        """Return (S, N, 4) box deltas: from the local regression where the cell is visible, else from the context.

        The context regression alone would memorize each training object's boxes. In training the result is
        (2, S, N, 4), with the context regression's own deltas first, so that it also learns from visible parts.
        """
        context_deltas = self.regression(gated_activations, cell_indices)
        local_deltas = self.local_regression(activations.float(), cell_indices)
        visibility = F.avg_pool2d(gates, 3, stride=1, padding=1, count_include_pad=False).flatten()[cell_indices]
        deltas = context_deltas.detach().lerp(local_deltas, visibility[..., None])
        return torch.stack([context_deltas, deltas]) if self.training else deltas


def apply_gates(activations: Tensor, gates: Tensor) -> Tensor:
    """Multiply (B, H, W, V) `activations` by (B, H, W) `gates`, and compensate for a low mean gate value."""
    compensation = (TYPICAL_MEAN_GATE + MEAN_GATE_OFFSET) / (gates.mean(dim=(1, 2), keepdim=True) + MEAN_GATE_OFFSET)
    return activations * (gates * compensation)[..., None]


def apply_spatial_dropout(gates: Tensor, max_probability: float) -> Tensor:
    """Zero each of (B, H, W) `gates` with a probability that is drawn for each image from [0, `max_probability`]."""
    return gates * (torch.rand_like(gates) >= max_probability * torch.rand_like(gates[:, :1, :1]))


def add_feature_noise(features: Tensor) -> Tensor:
    """Add noise for each cell and for each image to standardized (B, H, W, D) `features`, at a random strength."""
    strength = 2 * torch.rand_like(features[:, :1, :1, :1])
    image_noise = IMAGE_NOISE_STD * strength * torch.randn_like(features[:, :1, :1])
    return torch.randn_like(features).mul_(CELL_NOISE_STD * strength).add_(image_noise).add_(features)
