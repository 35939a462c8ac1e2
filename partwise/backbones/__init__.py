"""Pretrained networks as feature extractors."""

from partwise.backbones.backbone import Backbone
from partwise.backbones.extractors import Activations
from partwise.backbones.layers import LAST_LAYER

__all__ = ["LAST_LAYER", "Activations", "Backbone"]
