"""KVC, DVC and VT. They share DeepVoting's crops, ScaleNet, anchors and box regression, and differ in their scores."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_modules.detection.deepvoting import SingleScaleVotingModule
from lightning_modules.optimization import ParameterGroup
from partwise.detection.deepvoting.concept_clustering import cluster_concepts
from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.deepvoting.likelihood_voting import LikelihoodVoting
from partwise.detection.deepvoting.single_concept import SingleConceptVoting
from partwise.detection.losses import compute_voting_loss
from partwise.detection.targets import PartAnnotations
from partwise.detection.voting import VotingLayer
from partwise.errors import check_argument
from partwise.features.view_store import add_features
from partwise.scenes import get_object_instances

MAX_CROP_COUNT = 600


class ConceptBaseline(SingleScaleVotingModule):
    """A model whose voting layer is fitted to the training crops in closed form."""

    @torch.no_grad()
    def _load_crops(self) -> tuple[list[Tensor], list[PartAnnotations]]:
        """Return the (H, W, D) features and the parts of the unaugmented views of training objects."""
        instances = get_object_instances(self.data.train_samples)
        views = self.create_views(instances)
        instance_indices = [instance.index for instance in instances if instance.parts]
        dataset = self.train_dataset
        if dataset is None:  # The model is finalized after the fit has ended.
            dataset = self.create_train_dataset(instances)
        feature_maps = []
        annotations = []
        for index in instance_indices[:: math.ceil(len(instance_indices) / MAX_CROP_COUNT)]:
            batch = move_data_to_device(dataset.groups["parts"].get_first_views([index]), self.device)
            with self.autocast_backbone():
                [features] = add_features(batch, self.model.backbone)["features"]
            feature_maps.append(features)
            annotations.append(views.get_annotations(index * views.views_per_instance, tuple(features.shape[:2])))
        return feature_maps, annotations

    @torch.no_grad()
    def _compute_activation_maps(self, feature_maps: list[Tensor]) -> list[Tensor]:
        return [self.model.head.compute_activations(features).cpu() for features in feature_maps]


class ClusteredConceptBaseline(ConceptBaseline):
    """Its concepts are k-means centers, so only its boxes and its ScaleNet are trained by gradient descent."""

    def fit_voting_layer(self, activation_maps: list[Tensor], annotations: list[PartAnnotations], seed: int) -> None:
        """Fit the voting layer to the (H, W, V) `activation_maps` of the training crops and their parts."""
        raise NotImplementedError

    def set_model(self, model: DeepVotingDetector) -> None:
        model.head.concepts.requires_grad_(False)
        super().set_model(model)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.needs_statistics:
            seed = self.trainer.strategy.broadcast(int(torch.randint(2**31, ())))
            feature_maps, annotations = self._load_crops()
            cluster_concepts(self.model.head, feature_maps, seed)
            self.fit_voting_layer(self._compute_activation_maps(feature_maps), annotations, seed)

    def compute_vote_losses(self, activations: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {}


class KVC(ClusteredConceptBaseline):
    """Detects each part by the one k-means concept with the best training AP. It takes DeepVoting's arguments."""

    voting_type = "single"

    def fit_voting_layer(self, activation_maps: list[Tensor], annotations: list[PartAnnotations], seed: int) -> None:
        cast(SingleConceptVoting, self.model.head.voting).fit(activation_maps, annotations, self.model.anchors)


class VT(ClusteredConceptBaseline):
    """Lets k-means concepts vote with their log-likelihood ratios. It also takes DeepVoting's arguments.

    Args:
        num_supporting: The number of concepts that vote for each part.
        spatial_weight: The weight of an offset's log frequency in a vote. The likelihood ratio has the remainder.
    """

    voting_type = "likelihood"

    def __init__(self, num_supporting: int = 45, spatial_weight: float = 0.7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.check_positive("num_supporting")
        check_argument(0 <= spatial_weight <= 1, "spatial_weight", spatial_weight, "in [0, 1]")

    def fit_voting_layer(self, activation_maps: list[Tensor], annotations: list[PartAnnotations], seed: int) -> None:
        layer = cast(LikelihoodVoting, self.model.head.voting)
        layer.fit(activation_maps, annotations, self.hparams["num_supporting"], self.hparams["spatial_weight"], seed)


class DVC(ConceptBaseline):
    """Trains DeepVoting's concepts, and then detects each part by the one with the best training AP."""

    voting_type = "single"

    def set_model(self, model: DeepVotingDetector) -> None:
        super().set_model(model)
        self.teacher = VotingLayer(model.config.num_concepts, len(model.parts), model.config.kernel_size)

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        yield from super().get_parameter_groups()
        yield ParameterGroup(self.teacher, self.hparams["voting_lr"], self.hparams["weight_decay"])

    def compute_vote_losses(self, activations: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"dice": compute_voting_loss(self.teacher(activations), targets, self.hparams["dice"])}

    def finalize_model(self) -> None:
        feature_maps, annotations = self._load_crops()
        layer = cast(SingleConceptVoting, self.model.head.voting)
        layer.fit(self._compute_activation_maps(feature_maps), annotations, self.model.anchors)

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.trainer.state.fn == "fit":
            self.finalize_model_once()
