"""DeepVoting's concept layer, voting layer and box regression."""

import torch.nn.functional as F
from torch import Tensor, nn

from partwise.detection.regression import BoxRegression
from partwise.detection.voting import Voting, VotingLayer
from partwise.detection.voting_detector import VotingConfig
from partwise.runtime.dropout import apply_dropout

FEATURE_GAIN = 8.0  # Unit-norm features are too small for the default initialization.


class VotingHead(nn.Module):
    """`forward` computes the concept activations (section 3.2.1) that `voting` and `regression` both take."""

    def __init__(
        self, feature_dim: int, num_parts: int, config: VotingConfig, voting_class: type[Voting] = VotingLayer
    ) -> None:
        super().__init__()
        self.dropout = config.dropout
        self.concepts = nn.Linear(feature_dim, config.num_concepts)
        self.voting = voting_class(config.num_concepts, num_parts, config.kernel_size)
        self.regression = BoxRegression(config.num_concepts, num_parts, config.box_kernel_size)

    def compute_activations(self, features: Tensor) -> Tensor:
        """Map (..., D) features to (..., V) activations, without dropout."""
        return F.linear(features.float(), self.concepts.weight * FEATURE_GAIN, self.concepts.bias).relu()

    def forward(self, features: Tensor, valid_mask: Tensor | None = None) -> Tensor:
        """Return the (B, H, W, V) activations of (B, H, W, D) `features`.

        They are zero where the (B, H, W) `valid_mask` is False. The voting layer pads with zeros too, so an image in a
        padded batch gets the same result as alone.
        """
        activations = apply_dropout(self.compute_activations(features), self.dropout, self.training)
        return activations if valid_mask is None else activations * valid_mask[..., None]
