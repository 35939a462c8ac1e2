"""Thin Lightning shells around the models of `partwise`."""

from lightning_modules.categorization.linear_models import BagOfParts, LinearProbe, PartTypes
from lightning_modules.categorization.part_sharing import PartSharing
from lightning_modules.detection.concept_baselines import DVC, KVC, VT
from lightning_modules.detection.deepvoting import DeepVoting, DeepVotingPlus
from lightning_modules.detection.detect import Detect
from lightning_modules.detection.faster_rcnn import FasterRCNN
from lightning_modules.detection.scalenet import ScaleNet

__all__ = [
    "DVC",
    "KVC",
    "VT",
    "BagOfParts",
    "DeepVoting",
    "DeepVotingPlus",
    "Detect",
    "FasterRCNN",
    "LinearProbe",
    "PartSharing",
    "PartTypes",
    "ScaleNet",
]
