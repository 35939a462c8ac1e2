"""ScaleNet on its own, so that detectors can share one."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from lightning_modules.detection.base import DetectionDataProtocol, DetectionModule
from lightning_modules.optimization import ParameterGroup
from partwise.backbones import Backbone
from partwise.detection.deepvoting.scale import ScaleHead, ScaleModel
from partwise.detection.deepvoting.training_views import ScaleViews
from partwise.detection.evaluation_data import EvaluationBatch
from partwise.features.view_dataset import TrainingViewDataset, ViewGroup
from partwise.features.view_store import add_features
from partwise.metrics.detection_evaluator import DetectionEvaluator
from partwise.scenes import ObjectInstance

SCALE_VIEWS_PER_STEP = 2


def create_scale_view_group(
    module: DetectionModule[Any], model: ScaleModel, instances: Sequence[ObjectInstance], num_views: int
) -> ViewGroup:
    store = module.create_view_store(ScaleViews(instances, model.input_side, num_views), model.backbone)
    return ViewGroup(store, num_views, SCALE_VIEWS_PER_STEP)


def to_image_sizes(object_sizes: Tensor, batch: EvaluationBatch) -> list[float]:
    """Convert (B,) `object_sizes` from the pixels of the batch's inputs to those of the original images."""
    return [size * scale.reduction for size, scale in zip(object_sizes.tolist(), batch.scales, strict=True)]


class ScaleNet(DetectionModule[ScaleModel]):
    """Learns the short edge of an image's object (DeepVoting, section 3.4).

    Args:
        backbone: A timm model.
        layer: Its module whose output is used. By default, VGG's pool4 or another model's mid-level layer.
        backbone_weights: A local file of its weights, instead of the hub's.
        fine_tune: Train the backbone too. Its features are then not cached.
        head: `dense` averages a prediction from every cell; `fc` is fully connected, as in the paper.
        num_views: Jittered views of each training object.
        lr: The head's learning rate.
        backbone_lr: The backbone's learning rate, if it is fine-tuned.
        weight_decay: AdamW's weight decay.
        cache: Keep frozen features on disk.
    """

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        layer: str | None = None,
        backbone_weights: str | None = None,
        fine_tune: bool = False,
        head: ScaleHead = "dense",
        num_views: int = 8,
        lr: float = 3e-3,
        backbone_lr: float = 1e-5,
        weight_decay: float = 0.01,
        cache: bool = True,
    ) -> None:
        super().__init__()
        self.check_positive("num_views", "lr", "backbone_lr")

    def create_initial_model(self, data: DetectionDataProtocol) -> ScaleModel:
        hparams = self.hparams
        backbone = Backbone(hparams["backbone"], hparams["layer"], hparams["backbone_weights"], hparams["fine_tune"])
        return ScaleModel(backbone, hparams["head"])

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        yield ParameterGroup(self.model.head, self.hparams["lr"], self.hparams["weight_decay"])
        yield ParameterGroup(self.model.backbone, self.hparams["backbone_lr"], self.hparams["weight_decay"])

    def create_train_dataset(self, instances: Sequence[ObjectInstance]) -> TrainingViewDataset:
        view_group = create_scale_view_group(self, self.model, instances, self.hparams["num_views"])
        return TrainingViewDataset({"scale": view_group}, len(instances))

    def compute_losses(self, batch: dict[str, Any]) -> dict[str, Tensor]:
        return {"loss": self.model.compute_loss(add_features(batch["scale"], self.model.backbone))}

    def predict_step(self, batch: EvaluationBatch) -> list[float]:
        with self.cache_features():
            return to_image_sizes(self.model(batch.images), batch)

    def evaluate_batch(self, batch: EvaluationBatch, evaluator: DetectionEvaluator) -> None:
        for target, object_size in zip(batch.targets, self.predict_step(batch), strict=True):
            evaluator.add_object_sizes(evaluator.read_target(target), object_size)
