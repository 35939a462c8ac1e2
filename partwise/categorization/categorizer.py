"""The categorization network."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from partwise.backbones import Backbone
from partwise.categorization.candidates.responses import find_best_matches
from partwise.categorization.heads import Head, UntrainedHead
from partwise.categorization.part_bank import PartBank
from partwise.categorization.representation.extractors import FeatureBatch
from partwise.categorization.representation.representation import Representation, RepresentationConfig
from partwise.runtime.precision import autocast_to


class CategorizerOutput(NamedTuple):
    """The scores of B images, and the inputs of the head that explain them.

    Attributes:
        scores: (B, C) logits of a logistic model, or margins of trees or an SVM.
        global_features: (B, G).
        responses: (B, S) each part's best match.
        boxes: (B, S, 4) the `xyxy` region of that match, in image pixels.
    """

    scores: Tensor
    global_features: Tensor
    responses: Tensor
    boxes: Tensor


class Categorizer(nn.Module):
    """Scores images by their global feature and their responses to the selected parts.

    Training replaces the empty `parts` and the untrained `head`.

    Args:
        backbone: The frozen backbone; None for HOG features.
        config: The settings of `representation`.
        categories: The category names.
        multi_label: Whether an image can have any number of categories.
    """

    def __init__(
        self, backbone: Backbone | None, config: RepresentationConfig, categories: Sequence[str], multi_label: bool
    ) -> None:
        super().__init__()
        self.config = config
        self.categories = list(categories)
        self.multi_label = multi_label
        self.representation = Representation(config.create_regions(), config.create_extractor(backbone))
        self.parts = PartBank()
        self.head: Head = UntrainedHead(len(self.categories))

    @property
    def backbone(self) -> Backbone | None:
        return getattr(self.representation.extractor, "backbone", None)

    @property
    def device(self) -> torch.device:
        return self.representation.extractor.device

    @property
    def is_trained(self) -> bool:
        return not isinstance(self.head, UntrainedHead)

    def compute_importances(self) -> Tensor:
        """Return the (C, S) importance of each part for each category."""
        return self.head.compute_importances(self.representation.extractor.global_feature_dim, len(self.parts))

    def _match_parts(self, features: FeatureBatch) -> tuple[Tensor, Tensor]:
        """Return the (B, S) responses and the (B, S, 4) best regions."""
        if not len(self.parts):
            return features.global_features[:, :0], features.boxes[:, :0]
        matches = find_best_matches(features.region_features - self.parts.background_mean, self.parts.detectors)
        boxes = features.boxes.gather(1, matches.region_indices[..., None].expand(-1, -1, 4))
        return matches.responses, boxes

    def classify_features(self, features: FeatureBatch) -> CategorizerOutput:
        """Score the output of `representation`. Validation and testing call this with cached features."""
        with autocast_to(torch.float32, self.device):
            responses, boxes = self._match_parts(features)
            scores = self.head(features.global_features, responses)
        return CategorizerOutput(scores, features.global_features, responses, boxes)

    def forward(self, images: Sequence[Tensor]) -> CategorizerOutput:
        """Score (3, H, W) uint8 RGB `images`, which can differ in size."""
        return self.classify_features(self.representation(images, use_regions=len(self.parts) > 0))
