"""DeepVoting and DeepVoting+. Each trains its ScaleNet in the same fit, so that the result is a complete detector."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_modules.detection.base import DetectionDataProtocol, PartDetectionModule, get_trainable_part_ids
from lightning_modules.detection.scalenet import create_scale_view_group, to_image_sizes
from lightning_modules.hyperparameters import build_config
from lightning_modules.optimization import ParameterGroup
from partwise import saving
from partwise.backbones import Backbone
from partwise.detection.base import DetectionOutput
from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.deepvoting.scale import ScaleHead, ScaleModel
from partwise.detection.deepvoting.training_views import DeepVotingViews
from partwise.detection.evaluation_data import EvaluationBatch
from partwise.detection.losses import DiceScope, compute_box_loss, compute_voting_loss
from partwise.detection.voting_detector import VotingConfig
from partwise.errors import check_argument
from partwise.features.view_dataset import TrainingViewDataset, ViewGroup
from partwise.features.view_store import add_features
from partwise.inference.detection_predictor import build_detections
from partwise.metrics.detection_evaluator import DetectionEvaluator
from partwise.scenes import ObjectInstance, get_object_instances


def _get_annotated_object_sizes(batch: EvaluationBatch) -> Tensor:
    """Return the (B,) short edge of each input's largest object, or of the input itself if it has none."""
    object_sizes = []
    for image, target, scale in zip(*batch, strict=True):
        boxes = target["object_boxes"] / scale.reduction
        short_edges = (boxes[:, 2:] - boxes[:, :2]).amin(dim=1)
        object_sizes.append(short_edges.max() if len(boxes) else boxes.new_tensor(min(image.shape[1:])))
    return torch.stack(object_sizes)


class SingleScaleVotingModule(PartDetectionModule[DeepVotingDetector]):
    """Detects parts from visual concepts in an image that ScaleNet has rescaled. A subclass decides how they vote.

    Args:
        backbone: A timm model.
        layer: Its module whose output is used. By default, VGG's pool4 or another model's mid-level layer.
        backbone_weights: A local file of its weights, instead of the hub's.
        fine_tune: Train the backbone too. Its features are then not cached, and ScaleNet keeps a frozen copy.
        num_concepts: The number of visual concepts.
        kernel_size: The voting layer's kernel size, in cells.
        box_kernel_size: The box regression's kernel size, in cells.
        dropout: The dropout probability of the concept activations.
        object_size: The short edge, in pixels, that objects are rescaled to.
        num_views: Cached views of each training object: itself, as in the paper, and randomly stretched copies.
        sigma: The standard deviation of the Gaussian targets, in cells.
        dice: Sum the Dice loss over the `batch`, or for each `image` as in the paper's Equation 1.
        anchor: Each part's `mean` size, or the side of a square in pixels: 100 in the paper.
        box_weight: The weight of the box loss relative to the Dice loss.
        concept_lr: The concept layer's learning rate.
        voting_lr: The voting layer's learning rate.
        box_lr: The box regression's learning rate.
        scale_lr: ScaleNet's learning rate.
        backbone_lr: The backbone's learning rate, if it is fine-tuned.
        weight_decay: AdamW's weight decay of the concepts, votes and boxes.
        scale_head: ScaleNet's head: `dense` averages a prediction from every cell; `fc` is the paper's form.
        scale_views: Jittered views of each training object, for ScaleNet.
        scale_run: A run whose ScaleNet is used instead of training one.
        true_scale: Test at the annotated scale of each image's largest object, instead of ScaleNet's.
        nms_iou: Of two detections of a part with a higher IoU, the weaker is dropped.
        max_per_part: The maximum number of detections of one part in an image.
        cache: Keep frozen features on disk.
    """

    voting_type = "learned"
    context = 0.0  # The margin around a training object, in multiples of its short edge
    test_time_settings = ("scale_run", "true_scale", "nms_iou", "max_per_part", "cache")

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        layer: str | None = None,
        backbone_weights: str | None = None,
        fine_tune: bool = False,
        num_concepts: int = 256,
        kernel_size: int = 15,
        box_kernel_size: int = 15,
        dropout: float = 0.5,
        object_size: int = 224,
        num_views: int = 4,
        sigma: float = 0.7,
        dice: DiceScope = "batch",
        anchor: Literal["mean"] | float = "mean",
        box_weight: float = 0.25,
        concept_lr: float = 3e-3,
        voting_lr: float = 5e-5,
        box_lr: float = 5e-5,
        scale_lr: float = 3e-3,
        backbone_lr: float = 1e-5,
        weight_decay: float = 1.0,
        scale_head: ScaleHead = "dense",
        scale_views: int = 8,
        scale_run: str | None = None,
        true_scale: bool = False,
        nms_iou: float = 0.3,
        max_per_part: int = 20,
        cache: bool = True,
    ) -> None:
        super().__init__()
        self.config = build_config(VotingConfig, self.hparams)
        self.check_positive("sigma", "num_views", "scale_views")
        self.check_positive("concept_lr", "voting_lr", "box_lr", "scale_lr", "backbone_lr")
        check_argument(anchor == "mean" or anchor > 0, "anchor", anchor, "'mean' or a positive number of pixels")
        self.trains_scale = scale_run is None

    def compute_vote_losses(self, activations: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the loss terms that train the (B, H, W, V) concept `activations` to vote."""
        raise NotImplementedError

    def create_initial_model(self, data: DetectionDataProtocol) -> DeepVotingDetector:
        hparams = self.hparams
        create_backbone = partial(Backbone, hparams["backbone"], hparams["layer"], hparams["backbone_weights"])
        backbone = create_backbone(hparams["fine_tune"])
        if self.trains_scale:
            scale = ScaleModel(create_backbone() if backbone.fine_tune else backbone, hparams["scale_head"])
        else:
            scale = saving.load_scale_model(hparams["scale_run"])
        detector = DeepVotingDetector(backbone, scale, get_trainable_part_ids(data), self.config, self.voting_type)
        detector.fit_anchors(get_object_instances(data.train_samples), hparams["anchor"])
        return detector

    def set_model(self, model: DeepVotingDetector) -> None:
        model.config = self.apply_test_time_settings(model.config)
        if not self.trains_scale:
            model.scale.requires_grad_(False)
        super().set_model(model)

    def replace_scale_model(self) -> None:
        """Replace the model's ScaleNet by that of `scale_run`."""
        scale_run = self.hparams["scale_run"]
        check_argument(scale_run is not None, "model.scale_run", None, "a run, as it was in training")
        self.model.scale = saving.load_scale_model(scale_run)

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        head = self.model.head
        hparams = self.hparams
        yield ParameterGroup(head.concepts, hparams["concept_lr"], hparams["weight_decay"])
        yield ParameterGroup(head.voting, hparams["voting_lr"], hparams["weight_decay"])
        yield ParameterGroup(head.regression, hparams["box_lr"], hparams["weight_decay"])
        yield ParameterGroup(self.model.scale.head, hparams["scale_lr"])
        yield ParameterGroup(self.model.backbone, hparams["backbone_lr"])

    def create_views(self, instances: Sequence[ObjectInstance]) -> DeepVotingViews:
        return DeepVotingViews(instances, self.model, self.hparams["num_views"], self.context, self.hparams["sigma"])

    def create_train_dataset(self, instances: Sequence[ObjectInstance]) -> TrainingViewDataset:
        views = self.create_views(instances)
        groups = {"parts": ViewGroup(self.create_view_store(views, self.model.backbone), views.views_per_instance)}
        if self.trains_scale:
            groups["scale"] = create_scale_view_group(self, self.model.scale, instances, self.hparams["scale_views"])
        view_areas = [math.prod(size) for size in views.sizes[:: views.views_per_instance]]
        return TrainingViewDataset(groups, len(instances), view_areas)

    def compute_losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        views = add_features(batch["parts"], self.model.backbone)
        activations = self.model.head(views["features"], views["valid_mask"])
        losses = self.compute_vote_losses(activations, views)
        box_loss = compute_box_loss(partial(self.model.head.regression, activations), views, self.model.anchors)
        losses["box"] = self.hparams["box_weight"] * box_loss
        if self.trains_scale:
            losses["scale"] = self.model.scale.compute_loss(add_features(batch["scale"], self.model.scale.backbone))
        return losses

    def forward_batch(self, batch: EvaluationBatch) -> DetectionOutput:
        object_sizes = _get_annotated_object_sizes(batch) if self.hparams["true_scale"] else None
        output: DetectionOutput = self.model(batch.images, object_sizes)
        return output

    def evaluate_batch(self, batch: EvaluationBatch, evaluator: DetectionEvaluator) -> None:
        # While ScaleNet trains, its scales would need new features in every epoch, so fitting uses the annotated ones.
        uses_true_scale = self.hparams["true_scale"] or self.trainer.state.fn == "fit"
        with self.cache_features():
            predicted_sizes = self.model.scale(batch.images)
            assumed_sizes = _get_annotated_object_sizes(batch) if uses_true_scale else predicted_sizes
            output = self.model(batch.images, assumed_sizes)
        results = build_detections(self.model, output, batch.scales)
        object_sizes = to_image_sizes(predicted_sizes, batch)
        for target, detections, object_size in zip(batch.targets, results, object_sizes, strict=True):
            annotations = evaluator.read_target(target)
            evaluator.add_object_sizes(annotations, object_size)
            evaluator.add_detections(annotations, detections)


class DeepVoting(SingleScaleVotingModule):
    """Learns visual concepts and their votes for semantic parts, from crops of unoccluded objects."""

    def compute_vote_losses(self, activations: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"dice": compute_voting_loss(self.model.head.voting(activations), targets, self.hparams["dice"])}


class DeepVotingPlus(DeepVoting):
    """DeepVoting trained on whole images, so that the object's context votes too."""

    context = 4.0  # Far beyond the voting kernel. It only bounds the memory that a small object would need.
