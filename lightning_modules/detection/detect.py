"""Partwise's own detector: DeepVoting's concepts and votes, in a crop of each object that a locator finds."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn

from lightning_modules.detection.base import DetectionDataProtocol, PartDetectionModule, get_trainable_part_ids
from lightning_modules.hyperparameters import build_config
from lightning_modules.optimization import ParameterGroup
from partwise.backbones import Backbone
from partwise.detection.base import DetectionOutput
from partwise.detection.evaluation_data import EvaluationBatch
from partwise.detection.losses import compute_box_loss, compute_voting_loss
from partwise.detection.two_stage.calibration_data import CalibrationDataset, calibrate_detector
from partwise.detection.two_stage.detector import TwoStageConfig, TwoStageDetector
from partwise.detection.two_stage.geometry import CropGeometry
from partwise.detection.two_stage.head import add_feature_noise, apply_gates, apply_spatial_dropout
from partwise.detection.two_stage.locator import compute_locator_loss
from partwise.detection.two_stage.training_views import FullImageViews, ObjectCropViews, get_crops_per_object
from partwise.features.view_dataset import TrainingViewDataset, ViewGroup
from partwise.features.view_store import TensorDict, add_features
from partwise.metrics.detection_evaluator import DetectionEvaluator
from partwise.ops import boxes as box_ops
from partwise.ops.resampling import get_image_boxes
from partwise.runtime.precision import autocast_to, get_compute_dtype
from partwise.scenes import ObjectInstance, get_object_instances
from partwise.transforms.augmenter import Augmenter

GATE_LOSS_WEIGHT = 0.2
HEAD_WEIGHT_DECAY = 0.05
LOCAL_REGRESSION_LR_FACTOR = 3  # It has fewer weights, so each must change more.
NUM_GATE_FIT_OBJECTS = 120
MAX_SPATIAL_DROPOUT = 0.9  # It replaces synthetic occluders when training has none.


class Detect(PartDetectionModule[TwoStageDetector]):
    """Learns to find objects and their visible and occluded parts, from the training images alone.

    Args:
        backbone: A timm model.
        layer: Its module whose output is used. `pair` is two mid-level blocks of a plain transformer, or another
            model's mid-level layer.
        backbone_weights: A local file of its weights, instead of the hub's.
        object_size: The side, in pixels, of a square with the area that an object has in its crop.
        num_concepts: The number of visual concepts.
        kernel_size: The voting layer's kernel size, in cells.
        box_kernel_size: The kernel size, in cells, of the box regression for occluded parts.
        dropout: The dropout probability of the concept activations.
        occlusion: The fraction of training views with synthetic occluders.
        mirror: Flip half of the views horizontally and swap left and right parts, unless the data contradicts that.
        num_views: The total number of cached object crops, from 2 to 48 for each object. There are half as many
            full-image views.
        sigma: The standard deviation of the Gaussian targets, in cells.
        box_weight: The weight of the box loss relative to the Dice loss.
        lr: The learning rate of the concepts, the gate and the locator.
        voting_lr: The learning rate of the votes and boxes.
        weight_decay: AdamW's weight decay of the votes and boxes.
        true_scale: Test on the annotated objects, instead of those that the locator finds.
        nms_iou: Of two detections of a part with a higher IoU, the weaker is dropped.
        max_per_part: The maximum number of detections of one part on one object.
        max_objects: The maximum number of objects in an image.
        max_reframings: How often a small object may be cropped again, when its crop shows it elsewhere.
        cache: Keep the features on disk.
    """

    test_time_settings = ("true_scale", "nms_iou", "max_per_part", "max_objects", "max_reframings", "cache")
    augmenter: Augmenter | None = None

    def __init__(
        self,
        backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m",
        layer: str | None = "pair",
        backbone_weights: str | None = None,
        object_size: int = 232,
        num_concepts: int = 192,
        kernel_size: int = 29,
        box_kernel_size: int = 19,
        dropout: float = 0.5,
        occlusion: float = 0.6,
        mirror: bool = True,
        num_views: int = 4500,
        sigma: float = 1.0,
        box_weight: float = 0.5,
        lr: float = 2e-3,
        voting_lr: float = 1e-4,
        weight_decay: float = 1.0,
        true_scale: bool = False,
        nms_iou: float = 0.3,
        max_per_part: int = 10,
        max_objects: int = 12,
        max_reframings: int = 2,
        cache: bool = True,
    ) -> None:
        super().__init__()
        self.config = build_config(TwoStageConfig, self.hparams)
        self.check_positive("num_views", "sigma", "lr", "voting_lr")

    def create_initial_model(self, data: DetectionDataProtocol) -> TwoStageDetector:
        instances = get_object_instances(data.train_samples)
        backbone = Backbone(self.hparams["backbone"], self.hparams["layer"], self.hparams["backbone_weights"])
        geometry = CropGeometry.from_instances(instances, self.config.object_size / backbone.stride)
        detector = TwoStageDetector(backbone, get_trainable_part_ids(data), self.config, geometry)
        detector.fit_anchors(instances)
        return detector

    def set_model(self, model: TwoStageDetector) -> None:
        model.config = self.apply_test_time_settings(model.config)
        super().set_model(model)

    def copy_model_attributes(self, source_model: TwoStageDetector) -> None:
        if source_model.config.object_size == self.model.config.object_size:
            self.model.geometry = source_model.geometry

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        head = self.model.head
        voting_lr = self.hparams["voting_lr"]
        weight_decay = self.hparams["weight_decay"]
        cell_layers = nn.ModuleList([head.embed, head.gate, head.concepts, self.model.locator])
        yield ParameterGroup(cell_layers, self.hparams["lr"], HEAD_WEIGHT_DECAY)
        yield ParameterGroup(nn.ModuleList([head.voting, head.regression]), voting_lr, weight_decay)
        yield ParameterGroup(head.local_regression, LOCAL_REGRESSION_LR_FACTOR * voting_lr, weight_decay)

    def autocast_backbone(self) -> AbstractContextManager[Any]:
        return autocast_to(get_compute_dtype(self.device), self.device)

    def create_augmenter(self, instances: Sequence[ObjectInstance]) -> Augmenter:
        return Augmenter(instances, self.hparams["occlusion"], self.hparams["mirror"])

    def create_train_dataset(self, instances: Sequence[ObjectInstance]) -> TrainingViewDataset:
        self.augmenter = self.create_augmenter(instances)
        crop_count = get_crops_per_object(self.hparams["num_views"], len(instances))
        crops = ObjectCropViews(self.augmenter, self.model, crop_count, self.hparams["sigma"])
        full_views = FullImageViews(self.augmenter, self.model, crop_count // 2)
        groups = {
            name: ViewGroup(self.create_view_store(views, self.model.backbone), views.views_per_instance)
            for name, views in (("crops", crops), ("full_views", full_views))
        }
        return TrainingViewDataset(groups, len(instances))

    def _add_features(self, views: dict[str, Any]) -> TensorDict:
        with self.autocast_backbone():
            return add_features(views, self.model.backbone)

    @torch.no_grad()
    def _fit_outlier_gate(self) -> None:
        """Fit the gate to the object cells in the first crop and full view of evenly spaced training objects."""
        object_count = len(self.train_dataset)
        feature_maps = []
        object_masks = []
        for index in range(0, object_count, math.ceil(object_count / NUM_GATE_FIT_OBJECTS)):
            for name, mask_key in (("crops", "visible_mask"), ("full_views", "instance_maps")):
                views = move_data_to_device(self.train_dataset.groups[name].get_first_views([index]), self.device)
                feature_maps.append(self._add_features(views)["features"][0])
                object_masks.append(views[mask_key][0] > 0)
        self.model.outlier_gate.fit(feature_maps, object_masks)

    def on_train_start(self) -> None:
        super().on_train_start()
        if self.needs_statistics:
            self._fit_outlier_gate()

    def compute_part_losses(self, crops: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the Dice, box and gate losses on a batch of `ObjectCropViews`."""
        head = self.model.head
        has_occluders = self.model.config.occlusion > 0
        features = self.model.outlier_gate.standardize(crops["features"])
        with autocast_to(get_compute_dtype(features.device), features.device):
            activations, gate_logits = head(features if has_occluders else add_feature_noise(features))
        gates = self.model.compute_gates(features, gate_logits)
        if not has_occluders:
            gates = apply_spatial_dropout(gates, MAX_SPATIAL_DROPOUT)
        gated_activations = apply_gates(activations, gates)

        predict_deltas = partial(head.predict_deltas, activations, gated_activations, gates)
        return {
            "dice": compute_voting_loss(head.voting(gated_activations), crops, "batch"),
            "box": self.hparams["box_weight"] * compute_box_loss(predict_deltas, crops, self.model.anchors),
            "gate": GATE_LOSS_WEIGHT * F.binary_cross_entropy_with_logits(gate_logits, crops["visible_mask"].float()),
        }

    def compute_locator_loss(self, full_views: Mapping[str, Tensor]) -> Tensor:
        """Return the locator's loss on a batch of `FullImageViews`."""
        features = self.model.outlier_gate.standardize(full_views["features"])
        with autocast_to(get_compute_dtype(features.device), features.device):
            output = self.model.locator(features)
        return compute_locator_loss(output, full_views["instance_maps"], full_views["object_boxes"])

    def compute_losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        losses = self.compute_part_losses(self._add_features(batch["crops"]))
        losses["locator"] = self.compute_locator_loss(self._add_features(batch["full_views"]))
        return losses

    def finalize_model(self) -> None:
        """Calibrate the confidences on the validation objects, or on the training objects if there are none."""
        augmenter = self.augmenter or self.create_augmenter(get_object_instances(self.data.train_samples))
        val_instances = get_object_instances(self.data.unoccluded_val_samples)
        instances = [instance for instance in val_instances if instance.parts] or augmenter.instances
        dataset = CalibrationDataset(instances, augmenter, list(self.model.parts))
        with self.cache_features():
            calibrate_detector(self.model, dataset, self.data.num_workers)

    def forward_batch(self, batch: EvaluationBatch) -> DetectionOutput:
        if not self.hparams["true_scale"]:
            return super().forward_batch(batch)
        object_boxes = [
            target["object_boxes"] / scale.reduction if len(target["object_boxes"]) else get_image_boxes([image])
            for image, target, scale in zip(*batch, strict=True)
        ]
        output: DetectionOutput = self.model(batch.images, object_boxes)
        return output

    def evaluate_batch(self, batch: EvaluationBatch, evaluator: DetectionEvaluator) -> None:
        for target, detections in zip(batch.targets, self.detect_parts(batch), strict=True):
            annotations = evaluator.read_target(target)
            evaluator.add_detections(annotations, detections)
            if detections.objects is not None and not self.hparams["true_scale"]:
                object_ious = box_ops.box_iou(annotations.object_boxes[:, None], detections.objects)
                matched_boxes = detections.objects[object_ious.argmax(axis=1)]
                evaluator.add_object_sizes(annotations, box_ops.box_size(matched_boxes).min(axis=1))
