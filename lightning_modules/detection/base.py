"""What the LightningModules that learn from annotated parts share."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, Protocol

import torch
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from lightning_modules.base import GradientModule
from lightning_modules.detection.report import create_detection_report, create_scale_report
from lightning_modules.report import Report
from partwise.backbones import Backbone
from partwise.data import BatchDataset, BatchRequest, Stage
from partwise.detection.base import PartDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.detection.evaluation_data import EvaluationBatch, EvaluationDataset
from partwise.detection.voting_detector import VotingConfig
from partwise.errors import InputError, check_argument
from partwise.features.cache import get_shared_cache
from partwise.features.extraction import use_feature_cache
from partwise.features.feature_pass import create_view_store
from partwise.features.view_store import ViewSource, ViewStore
from partwise.inference.detection_predictor import build_detections
from partwise.inference.detections import Detections
from partwise.metrics.detection_evaluator import DetectionEvaluator
from partwise.scenes import DetectionSample, ObjectInstance, get_object_instances


class DetectionDataProtocol(Protocol):
    """What these modules need of a DataModule."""

    train_samples: Sequence[DetectionSample]
    unoccluded_val_samples: Sequence[DetectionSample]
    test_samples: Sequence[DetectionSample]
    category_ids: dict[str, int | str]
    part_names: list[str]
    num_workers: int | None


def get_trainable_part_ids(data: DetectionDataProtocol) -> dict[str, int | str]:
    """Return the category id of each part that has a training example, by name."""
    names = {part.name for sample in data.train_samples for part in sample.parts if not part.difficult}
    category_ids = data.category_ids
    return {name: category_ids[name] for name in sorted(names)}


class DetectionModule[M: PartDetector | ScaleModel](GradientModule[M]):
    """A subclass supplies its training dataset and its losses.

    Attributes:
        train_dataset: While fitting, the result of `create_train_dataset`.
        step_losses: The losses of the latest training batch.
    """

    evaluator: DetectionEvaluator
    test_time_settings: tuple[str, ...] = ("cache",)
    train_dataset: Any = None
    step_losses: Mapping[str, Tensor] = {}

    def create_train_dataset(self, instances: Sequence[ObjectInstance]) -> BatchDataset:
        """Return the dataset whose batches `compute_losses` takes."""
        raise NotImplementedError

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        """Return the named loss terms of a training batch. Their sum is minimized, and each is logged."""
        raise NotImplementedError

    def check_positive(self, *names: str) -> None:
        """Raise `InputError` unless the hyperparameters `names` are positive."""
        for name in names:
            check_argument(self.hparams[name] > 0, name, self.hparams[name], "positive")

    def apply_test_time_settings[C: VotingConfig](self, config: C) -> C:
        """Return a model's `config` with this module's decoding settings."""
        names = [field.name for field in fields(config) if field.name in self.test_time_settings]
        return replace(config, **{name: self.hparams[name] for name in names})

    def set_model(self, model: M) -> None:
        model.train(self.training)
        super().set_model(model)

    def create_dataset(self, samples: Sequence[DetectionSample], stage: Stage) -> BatchDataset:
        self.require_model()
        if stage != "train":
            return EvaluationDataset(samples, self.data.part_names, self.model.max_input_pixels)
        dataset = self.create_train_dataset(get_object_instances(samples))
        self.train_dataset = dataset
        return dataset

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self.train_dataset = None  # It may hold gigabytes of GPU memory.

    def autocast_backbone(self) -> AbstractContextManager[Any]:
        """Return the context in which the backbone's training features are computed."""
        return self.trainer.precision_plugin.forward_context()

    def create_view_store(self, source: ViewSource, backbone: Backbone) -> ViewStore:
        """Return a store of the views of `source`, with their features if `backbone` is frozen."""
        cache = get_shared_cache() if self.hparams["cache"] else None
        with self.autocast_backbone():
            return create_view_store(
                source,
                backbone,
                cache,
                self.data.num_workers,
                show_bar=self.trainer.is_global_zero,
                # Fine-tuning renders images at every step, and one store on the GPU would disable the workers.
                allow_gpu_storage=not self.hparams.get("fine_tune"),
            )

    def cache_features(self) -> AbstractContextManager[Any]:
        """Return a context in which inference shares features with other epochs and runs. A GPU is faster without."""
        if self.hparams.get("cache") and self.device.type == "cpu":
            return use_feature_cache(self.model, get_shared_cache())
        return nullcontext()

    @property
    def needs_statistics(self) -> bool:
        """Whether training starts from an untrained model, rather than from a checkpoint or another run."""
        return self.global_step == 0 and not self.has_initial_weights

    def log_losses(self, losses: Mapping[str, Tensor]) -> None:
        self.step_losses = {name: loss.detach() for name, loss in losses.items()}
        for name, loss in losses.items():
            self.log(
                f"train/{name}",
                loss,
                prog_bar=name == "loss",
                on_step=False,
                on_epoch=True,
                sync_dist=True,
                batch_size=1,  # An epoch's value is the mean over its steps.
            )

    def training_step(self, batch: Any) -> Tensor:
        losses = self.compute_losses(batch)
        total_loss = torch.stack(list(losses.values())).sum()
        self.log_losses(losses | {"loss": total_loss})
        return total_loss

    def create_evaluator(self) -> DetectionEvaluator:
        return DetectionEvaluator(self.data.part_names, (), self.device)

    def forward_batch(self, batch: EvaluationBatch) -> Any:
        """Run the model on `batch`. A subclass may also pass it annotations, as `true_scale` does."""
        return self.model(batch.images)

    def prepare_inference(self, sample: DetectionSample) -> Callable[[], Any]:
        batch = self.create_dataset([sample], "predict")[BatchRequest([0])]
        return partial(self.forward_batch, move_data_to_device(batch, self.device))

    def create_report(self) -> Report:
        return create_scale_report(self.evaluator)


class PartDetectionModule[M: PartDetector](DetectionModule[M]):
    """A `DetectionModule` whose model detects parts."""

    def detect_parts(self, batch: EvaluationBatch) -> list[Detections]:
        """Return the detections of each image, in the pixels of the original image."""
        with self.cache_features():
            return build_detections(self.model, self.forward_batch(batch), batch.scales)

    def predict_step(self, batch: EvaluationBatch) -> list[Detections]:
        results = self.detect_parts(batch)
        for detections, target in zip(results, batch.targets, strict=True):
            detections.load_image = self.data.test_samples[int(target["image_id"])].load_image
        return results

    def check_test_data(self, data: DetectionDataProtocol) -> None:
        if not self.model.parts.keys() & data.category_ids.keys():
            raise InputError(f"the data has none of the model's parts ({', '.join(self.model.parts)})")

    def create_evaluator(self) -> DetectionEvaluator:
        return DetectionEvaluator(self.data.part_names, self.model.parts, self.device)

    def create_report(self) -> Report:
        return create_detection_report(self)
