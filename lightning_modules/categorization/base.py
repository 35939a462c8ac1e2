"""The base classes of the LightningModules that train on image-level labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from lightning_modules.base import PartwiseModule
from lightning_modules.categorization.datasets import EvaluationBatch, EvaluationDataset, TrainingBatch, TrainingDataset
from lightning_modules.categorization.report import create_categorization_report
from lightning_modules.hyperparameters import build_config
from lightning_modules.report import Report
from partwise import saving
from partwise.backbones import LAST_LAYER, Backbone
from partwise.categorization.candidates.feature_statistics import TrainingFeatureStatistics
from partwise.categorization.candidates.pool import CandidatePool
from partwise.categorization.categorizer import Categorizer
from partwise.categorization.heads import Head, LinearHead
from partwise.categorization.linear import Loss
from partwise.categorization.part_bank import PartBankBuilder
from partwise.categorization.representation.feature_store import FeatureStore, fit_extractor
from partwise.categorization.representation.job_partition import JobPartition
from partwise.categorization.representation.regions import NoRegions, RegionProposer
from partwise.categorization.representation.representation import (
    FeatureKind,
    RegionKind,
    Representation,
    RepresentationConfig,
)
from partwise.categorization.representation.resizing import image_to_tensor
from partwise.data import BatchDataset, Stage
from partwise.errors import InputError, check_argument, format_suggestion
from partwise.features.cache import get_shared_cache
from partwise.inference.category_prediction import Prediction, create_predictions
from partwise.metrics.categorization_evaluator import CategorizationEvaluator
from partwise.runtime.precision import autocast_to
from partwise.saving.builders import get_custom_layers
from partwise.scenes import CategorizationSample, get_signed_labels
from partwise.visualization.regions import crop_thumbnail


class CategorizationDataProtocol(Protocol):
    """The attributes that these modules need of a DataModule, which builds its loaders with `create_dataset`."""

    categories: Sequence[str]
    multi_label: bool
    train_samples: Sequence[CategorizationSample]
    val_samples: Sequence[CategorizationSample]
    test_samples: Sequence[CategorizationSample]
    num_workers: int | None


class CategorizationModule(PartwiseModule[Categorizer]):
    """Fits the parts and the head of a `Categorizer` on frozen features, without gradient descent.

    The processes of a distributed run divide the features and the responses among them through the cache. Each
    process then computes the same fit.

    Args:
        backbone: A timm model, or `googlenet`. It stays frozen.
        layer: The module whose output is used; `last` is the one before pooling.
        backbone_weights: A local weights file to use instead of the hub's.
        features: `pooled` runs the backbone once for each image, `warped` once for each region, and `hog` uses none.
        regions: A dense `grid`, or `selective_search`.
        image_size: The side of a warped crop, or of a square with the area to which an image is resized.
        grid_scales: The sides of the grid's squares, as fractions of the square root of the image's area.
        max_regions: The maximum number of regions in an image. By default, the full grid or 2,000 search results.
        half_precision: Compute features and responses in half precision on a GPU, and on a CPU that has bfloat16.
    """

    def __init__(
        self,
        backbone: str = "vit_small_patch14_reg4_dinov2.lvd142m",
        layer: str = LAST_LAYER,
        backbone_weights: str | None = None,
        features: FeatureKind = "pooled",
        regions: RegionKind = "grid",
        image_size: int = 336,
        grid_scales: Sequence[float] = (0.083, 0.165, 0.29, 0.5, 0.75),
        max_regions: int | None = None,
        half_precision: bool = True,
    ) -> None:
        super().__init__()
        self.representation_config: RepresentationConfig = build_config(RepresentationConfig, self.hparams)
        self.automatic_optimization = False
        self.unused = nn.Parameter(torch.zeros(()))  # DDP rejects a module without a trainable parameter.
        self.seed: int | None = None
        # Set by `prepare_training_data`:
        self.statistics: TrainingFeatureStatistics | None = None
        self.pool: CandidatePool | None = None
        self._part_bank_builder: PartBankBuilder | None = None

    @property
    def data(self) -> CategorizationDataProtocol:
        datamodule = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(datamodule, "multi_label"):
            raise InputError(f"{type(self).__name__} needs a DataModule with image-level labels, such as CategoryData")
        return cast(CategorizationDataProtocol, datamodule)

    @property
    def uses_parts(self) -> bool:
        """False if the model is fitted to the global feature alone."""
        return False

    @property
    def is_finished(self) -> bool:
        return self.model.is_trained

    @property
    def logistic_loss(self) -> Loss:
        return "logistic" if self.model.multi_label else "softmax"

    def create_pool(self, statistics: TrainingFeatureStatistics) -> CandidatePool:
        """Return the candidate parts. It is called only if `uses_parts`."""
        raise NotImplementedError

    def run_fit_step(self, batch: TrainingBatch) -> None:
        """Run one step of the fit. Training stops once `is_finished`."""
        raise NotImplementedError

    def create_initial_model(self, data: CategorizationDataProtocol) -> Categorizer:
        categories = data.categories  # Invalid data is reported before any weights are downloaded.
        backbone = None
        if self.representation_config.features != "hog":
            hparams = self.hparams
            backbone = Backbone(hparams["backbone"], hparams["layer"], hparams["backbone_weights"], is_fixed_size=None)
        return Categorizer(backbone, self.representation_config, categories, data.multi_label)

    def configure_optimizers(self) -> None:
        return None

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["seed"] = self.seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.seed = checkpoint["seed"]
        # Training changes the number of parts and the head's class, so an existing model may not fit the state.
        self.set_model(cast(Categorizer, saving.build_model(checkpoint["partwise"])))
        super().on_load_checkpoint(checkpoint)

    def _create_partition(self) -> JobPartition:
        return JobPartition(self.global_rank, self.trainer.world_size, self.trainer.strategy.barrier)

    def create_feature_store(self) -> FeatureStore:
        """Return a store of the features that `model.representation` computes."""
        representation = self.model.representation
        for module, stock_class in ((self.model, Categorizer), (representation, Representation)):
            if type(module).forward is not stock_class.forward:
                raise InputError(
                    f"{type(module).__name__} overrides {stock_class.__name__}.forward, which training on cached "
                    "features would skip. Replace representation.regions or representation.extractor, or override "
                    "Categorizer.classify_features."
                )
        regions = representation.regions if self.uses_parts or len(self.model.parts) else NoRegions()
        namespace = representation.compute_output_hash() if get_custom_layers(representation) else ""
        return FeatureStore(regions, representation.extractor, get_shared_cache(), namespace, self.data.num_workers)

    def prepare_training_data(self) -> None:
        """Compute the training features and the candidates' responses, or find them in the cache."""
        data = self.data
        cache = get_shared_cache()
        extractor = self.model.representation.extractor
        fit_extractor(extractor, data.train_samples, None if get_custom_layers(extractor) else cache)

        store = self.create_feature_store()
        self.statistics = TrainingFeatureStatistics(store, data.train_samples)
        training_data: TrainingFeatureStatistics | CandidatePool = self.statistics
        if self.uses_parts:
            self.pool = self.create_pool(self.statistics)
            self._part_bank_builder = PartBankBuilder(self.pool, crop_thumbnail)
            training_data = self.pool

        evaluation_bytes = store.estimate_uncached_bytes([*data.val_samples, *data.test_samples])
        cache.check_disk_space(training_data.estimate_uncached_bytes() + evaluation_bytes)
        training_data.precompute(self._create_partition())
        store.release_device_memory()  # The fit reads only responses and global features.

    def on_fit_start(self) -> None:
        if self.is_finished:
            return
        if self.seed is None:
            # All ranks must sample the same candidates, even if the caller has not seeded torch.
            self.seed = self.trainer.strategy.broadcast(torch.initial_seed() % 2**32)
        with torch.no_grad(), autocast_to(torch.float32, self.device):
            self.prepare_training_data()

    def create_training_batch(self, samples: Sequence[CategorizationSample]) -> TrainingBatch:
        signed_labels = torch.from_numpy(get_signed_labels(samples, self.model.categories)).float().to(self.device)
        if self.statistics is None:  # A finished fit runs no step, so it has computed no features.
            return TrainingBatch(signed_labels[:, :0], signed_labels)
        return TrainingBatch(self.statistics.global_features, signed_labels)

    def create_dataset(self, samples: Sequence[CategorizationSample], stage: Stage) -> BatchDataset:
        self.require_model()
        if stage == "train":
            return TrainingDataset(self.create_training_batch(samples))
        if stage == "test":
            self.check_test_data(self.data)
        store = self.create_feature_store()
        store.cache.check_disk_space(store.estimate_uncached_bytes(samples))
        store.precompute(samples, self._create_partition())
        return EvaluationDataset(store, samples, self.model.categories)

    def on_train_start(self) -> None:
        self.trainer.should_stop = self.is_finished

    def training_step(self, batch: TrainingBatch) -> None:
        if not self.is_finished:
            with torch.no_grad(), autocast_to(torch.float32, self.device):
                self.run_fit_step(batch)
        if self.is_finished:
            self.trainer.should_stop = True
        # Stepping Lightning's mock optimizer advances global_step, which checkpointing needs.
        self.optimizers().step()  # type: ignore[union-attr]

    def fit_linear_head(
        self, batch: TrainingBatch, selected_indices: Tensor, loss: Loss, penalty: float | None, **options: Any
    ) -> LinearHead:
        """Fit a head to the global features and the selected candidates. `options` go to `LinearHead.fit`."""
        responses = batch.global_features[:, :0]
        if self.pool is not None:
            responses = self.pool.load_responses(selected_indices).T
        return LinearHead.fit(batch.global_features, responses, batch.signed_labels, loss, penalty, **options)

    def set_parts_and_head(self, selected_indices: Tensor, head: Head) -> None:
        """Make `model` predict with the sorted candidates in `selected_indices`, and with `head`."""
        if self._part_bank_builder is not None:
            self.model.parts = self._part_bank_builder.build(selected_indices)
        self.model.head = head.to(self.device)

    def check_test_data(self, data: CategorizationDataProtocol) -> None:
        categories = self.model.categories
        if not self.model.multi_label:
            for sample in data.test_samples:
                unknown_labels = set(sample.labels).difference(categories)
                if unknown_labels:
                    label = min(unknown_labels)
                    suggestion = format_suggestion(label, categories)
                    raise InputError(f"{sample.path}: the model has no category '{label}'.{suggestion}")
        if not any(label in categories for sample in data.test_samples for label in sample.labels):
            raise InputError(f"no test image has one of the model's categories ({', '.join(categories)})")

    def create_evaluator(self) -> CategorizationEvaluator:
        return CategorizationEvaluator(self.model.categories, self.model.multi_label, self.device)

    def evaluate_batch(self, batch: EvaluationBatch, evaluator: CategorizationEvaluator) -> None:
        output = self.model.classify_features(batch.features)
        evaluator.update(batch.sample_indices, output.scores, batch.signed_labels)

    def predict_step(self, batch: EvaluationBatch) -> list[Prediction]:
        samples = self.data.test_samples
        image_loaders = [samples[index].load for index in batch.sample_indices.tolist()]
        return create_predictions(self.model, self.model.classify_features(batch.features), image_loaders)

    def prepare_inference(self, sample: CategorizationSample) -> Callable[[], Any]:
        return partial(self.model, [image_to_tensor(sample.load()).to(self.device)])

    def create_report(self) -> Report:
        return create_categorization_report(self.model, self.create_feature_store(), self.data.test_samples)


class CandidatePoolModule(CategorizationModule):
    """A module that selects its parts from a pool of candidates.

    Args:
        num_candidates: Sampled evenly from the training images' regions. None takes all regions, as the paper does.
        ridge: This multiple of the region features' mean variance is added to the diagonal of their covariance.
        refinements: The number of times that each detector is refitted to its ten best matches in its own category.
    """

    def __init__(
        self, num_candidates: int | None = 16_000, ridge: float = 2.0, refinements: int = 0, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        check_argument(num_candidates is None or num_candidates > 0, "num_candidates", num_candidates, "positive")
        check_argument(ridge > 0, "ridge", ridge, "positive")
        check_argument(refinements >= 0, "refinements", refinements, "zero or more")

    @property
    def uses_parts(self) -> bool:
        return True

    def create_candidate_regions(self) -> RegionProposer | None:
        """Return the regions that become candidates; None for those of the model's representation."""
        return None

    def create_pool(self, statistics: TrainingFeatureStatistics) -> CandidatePool:
        return CandidatePool(
            statistics,
            num_candidates=self.hparams["num_candidates"],
            ridge=self.hparams["ridge"],
            refinements=self.hparams["refinements"],
            seed=self.seed or 0,
            candidate_regions=self.create_candidate_regions(),
        )
