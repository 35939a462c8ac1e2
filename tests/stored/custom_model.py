"""A user's subclass with its own voting layer. Stored models name this module and its classes: never rename them."""

import torch
from torch import nn

from lightning_modules import DeepVoting
from partwise.detection.voting import VotingLayer


class GainVoting(VotingLayer):
    """Scales each concept's activations by a learned gain before it votes."""

    def __init__(self, num_concepts, num_parts, kernel_size, initial_gain):
        super().__init__(num_concepts, num_parts, kernel_size)
        self.gain = nn.Parameter(torch.full((num_concepts,), initial_gain))

    def forward(self, activations):
        return super().forward(activations * self.gain)


class GainDeepVoting(DeepVoting):
    def __init__(self, initial_gain: float = 1.0, **kwargs):
        super().__init__(**kwargs)

    def create_model(self, source):
        model = super().create_model(source)
        kernel_size, _, num_concepts, num_parts = model.head.voting.heatmaps.shape
        model.head.voting = GainVoting(num_concepts, num_parts, kernel_size, self.hparams["initial_gain"])
        return model
