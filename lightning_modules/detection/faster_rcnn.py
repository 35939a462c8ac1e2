"""The proposal-based baseline."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from torch import Tensor

from lightning_modules.detection.base import DetectionDataProtocol, PartDetectionModule, get_trainable_part_ids
from lightning_modules.hyperparameters import build_config
from lightning_modules.optimization import ParameterGroup
from partwise.backbones.sources import get_pretrained_weights_path
from partwise.detection.evaluation_data import EvaluationBatch
from partwise.detection.faster_rcnn.detector import FasterRCNNDetector
from partwise.detection.faster_rcnn.network import FasterRCNNConfig
from partwise.detection.faster_rcnn.training_data import AugmentedImageDataset
from partwise.errors import check_argument
from partwise.inference.detection_predictor import build_detections, to_image_boxes
from partwise.metrics.detection_evaluator import DetectionEvaluator
from partwise.scenes import ObjectInstance
from partwise.transforms.augmenter import Augmenter


class FasterRCNN(PartDetectionModule[FasterRCNNDetector]):
    """torchvision's Faster R-CNN, fine-tuned on whole images that are augmented anew at every step.

    Args:
        backbone: A VGG is used as in the paper. Any other timm model gets a feature pyramid.
        backbone_weights: A local file of its weights, instead of the hub's.
        image_size: The short edge that images are rescaled to. The anchors scale with it.
        pyramid_channels: The number of channels in the feature pyramid.
        num_proposals: The number of proposals for each image in prediction.
        num_regions: The number of proposals for each image that the classifier is trained on.
        occlusion: The fraction of training images with `detect`'s synthetic occluders.
        mirror: Flip half of the training images horizontally, as `detect` does.
        lr: The learning rate of the new layers.
        backbone_lr: The learning rate of the pretrained layers.
        weight_decay: AdamW's weight decay.
        half_precision: Run the convolutions in half precision where the hardware supports it.
    """

    test_time_settings = ()

    def __init__(
        self,
        backbone: str = "vgg16.tv_in1k",
        backbone_weights: str | None = None,
        image_size: int = 600,
        pyramid_channels: int = 256,
        num_proposals: int = 300,
        num_regions: int = 128,
        occlusion: float = 0.0,
        mirror: bool = True,
        lr: float = 1e-4,
        backbone_lr: float = 2e-5,
        weight_decay: float = 0.05,
        half_precision: bool = True,
    ) -> None:
        super().__init__()
        self.config = build_config(FasterRCNNConfig, self.hparams)
        self.check_positive("lr", "backbone_lr")
        check_argument(0 <= occlusion <= 1, "occlusion", occlusion, "in [0, 1]")

    def create_initial_model(self, data: DetectionDataProtocol) -> FasterRCNNDetector:
        weights = self.hparams["backbone_weights"]
        weights_path = Path(weights).expanduser() if weights else get_pretrained_weights_path(self.config.backbone)
        return FasterRCNNDetector(get_trainable_part_ids(data), self.config, weights_path)

    def get_parameter_groups(self) -> Iterable[ParameterGroup]:
        pretrained_layers, new_layers = self.model.split_pretrained_layers()
        yield ParameterGroup(pretrained_layers, self.hparams["backbone_lr"], self.hparams["weight_decay"])
        yield ParameterGroup(new_layers, self.hparams["lr"], self.hparams["weight_decay"])

    def create_train_dataset(self, instances: Sequence[ObjectInstance]) -> AugmentedImageDataset:
        augmenter = Augmenter(instances, self.hparams["occlusion"], self.hparams["mirror"])
        return AugmentedImageDataset(augmenter, list(self.model.parts), self.model.config.image_size)

    def compute_losses(self, batch: tuple[Tensor, list[dict[str, Tensor]]]) -> dict[str, Tensor]:
        return {name.removeprefix("loss_"): loss for name, loss in self.model.compute_losses(*batch).items()}

    def evaluate_batch(self, batch: EvaluationBatch, evaluator: DetectionEvaluator) -> None:
        true_boxes = [target["boxes"] / scale.reduction for _, target, scale in zip(*batch, strict=True)]
        analysis = self.model.analyze_proposals(batch.images, true_boxes)
        assert analysis.oracle_detections is not None
        results = build_detections(self.model, analysis.detections, batch.scales)
        oracle_results = build_detections(self.model, analysis.oracle_detections, batch.scales)
        for index, target in enumerate(batch.targets):
            annotations = evaluator.read_target(target)
            proposals = to_image_boxes(analysis.proposals[index], batch.scales[index])
            evaluator.add_detections(annotations, results[index])
            evaluator.add_proposals(annotations, proposals, oracle_results[index])
