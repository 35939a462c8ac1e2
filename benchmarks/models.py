"""The feature pass, training, prediction and explanation with the default backbones, against their passes alone."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning import Trainer
from PIL import Image

import partwise
from benchmarks.inputs import Inputs
from benchmarks.measuring import API, CLI, TRAINER, BenchmarkRow, Cost, measure_command, measure_job
from benchmarks.passes import LOWER_BOUND_NAME, measure_with_lower_bound
from benchmarks.timing import DEVICE
from datamodules import CategoryData, PartData
from lightning_modules import DeepVotingPlus, Detect, PartSharing
from partwise.backbones import Backbone
from partwise.features.cache import get_shared_cache
from partwise.features.feature_pass import create_view_store
from partwise.features.view_store import TensorDict
from partwise.io.images import find_images, read_image
from partwise.runtime.precision import autocast_to, get_compute_dtype
from partwise.transforms.crop import CropTransform

QUIET_TRAINER_ARGS: dict[str, Any] = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
    "devices": 1,
    "num_sanity_val_steps": 0,
}
VALIDATION_INTERVAL_EPOCHS = 100  # More than any detector trains for here.
PREDICTION_RUN_SCALE = 10  # Prediction uses the runs that were trained at this scale.
FEATURE_PASS_WINDOW = (0.0, 0.0, 420.0, 280.0)  # The smallest synthetic image
FEATURE_PASS_ZOOM = 0.8


class Workload(NamedTuple):
    """A recipe with shortened training, tested without occlusion. The image counts are those at a scale of 1."""

    module_class: type[Detect | DeepVotingPlus | PartSharing]
    train_image_count: int
    prediction_image_count: int
    max_epochs: int

    @property
    def is_categorizer(self) -> bool:
        return self.module_class is PartSharing

    @property
    def data_args(self) -> dict[str, Any]:
        return {} if self.is_categorizer else {"levels": [0], "min_epoch_size": 0}

    def get_model_args(self, scale: int) -> dict[str, Any]:
        return {"num_views": 4 * self.train_image_count * scale} if self.module_class is Detect else {}

    def get_dataset(self, inputs: Inputs, num_train: int, num_test: int) -> Path:
        return (
            inputs.get_class_dataset(num_train, num_test)
            if self.is_categorizer
            else inputs.get_part_dataset(num_train, num_test)
        )

    def get_training_dataset(self, inputs: Inputs, scale: int) -> Path:
        return self.get_dataset(inputs, self.train_image_count * scale, 2 * scale)

    def create_datamodule(self, dataset_root: Path) -> PartData | CategoryData:
        data_class = CategoryData if self.is_categorizer else PartData
        return data_class(str(dataset_root), **self.data_args)


WORKLOADS = {
    "detect": Workload(Detect, train_image_count=12, prediction_image_count=30, max_epochs=15),
    "categorize": Workload(PartSharing, train_image_count=20, prediction_image_count=20, max_epochs=-1),
    "deepvoting-plus": Workload(DeepVotingPlus, train_image_count=3, prediction_image_count=10, max_epochs=20),
}


def _create_rows(feature: str, size: str, costs: Mapping[str, Cost], lower_bound_seconds: float) -> list[BenchmarkRow]:
    """Return one row for each interface in `costs`."""
    return [
        BenchmarkRow(feature, interface, size, cost, LOWER_BOUND_NAME, lower_bound_seconds)
        for interface, cost in costs.items()
    ]


class _ImageFileViews:
    """A `ViewSource` with the same crop of each image file, and no targets."""

    def __init__(self, image_paths: Sequence[Path], crop: CropTransform) -> None:
        self.image_paths = image_paths
        self.crop = crop
        self.sizes = [crop.size] * len(image_paths)

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        return self.crop.render(read_image(self.image_paths[view_index])), {}


def _prepare_feature_pass(image_directory: Path) -> Callable[[], object]:
    defaults = Detect().hparams
    backbone = Backbone(defaults["backbone"], defaults["layer"]).to(DEVICE)
    crop = CropTransform.from_scale(np.array(FEATURE_PASS_WINDOW), FEATURE_PASS_ZOOM, backbone.stride)
    views = _ImageFileViews(find_images(image_directory), crop)

    def compute_features() -> None:
        with autocast_to(get_compute_dtype(DEVICE), DEVICE):
            create_view_store(views, backbone, get_shared_cache(), show_bar=False)

    return compute_features


def benchmark_feature_pass(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    image_count = 20 * scale
    cost, lower_bound_seconds = measure_with_lower_bound(
        _prepare_feature_pass, inputs.get_part_dataset(1, image_count) / "test"
    )
    yield from _create_rows("Features into the cache", f"{image_count:,} images", {API: cost}, lower_bound_seconds)


def _prepare_training(workload: Workload, dataset_root: Path, scale: int) -> Callable[[], object]:
    def fit_and_test() -> None:
        module = workload.module_class(**workload.get_model_args(scale))
        data = workload.create_datamodule(dataset_root)
        trainer = Trainer(
            max_epochs=workload.max_epochs, check_val_every_n_epoch=VALIDATION_INTERVAL_EPOCHS, **QUIET_TRAINER_ARGS
        )
        trainer.fit(module, data)
        trainer.test(module, data, verbose=False)

    return fit_and_test


def _get_run_directory(inputs: Inputs, recipe: str, scale: int) -> Path:
    return inputs.root / f"{recipe}-{scale}"


def _measure_train_command(inputs: Inputs, recipe: str, scale: int) -> Cost:
    workload = WORKLOADS[recipe]
    return measure_command(
        "train",
        recipe,
        f"--out={_get_run_directory(inputs, recipe, scale)}",
        f"--data.root={workload.get_training_dataset(inputs, scale)}",
        *(f"--data.{key}={value}" for key, value in workload.data_args.items()),
        *(f"--model.{key}={value}" for key, value in workload.get_model_args(scale).items()),
        f"--trainer.max_epochs={workload.max_epochs}",
        f"--trainer.check_val_every_n_epoch={VALIDATION_INTERVAL_EPOCHS}",
    )


def benchmark_training(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    for recipe, workload in WORKLOADS.items():
        dataset_root = workload.get_training_dataset(inputs, scale)
        trainer_cost, lower_bound_seconds = measure_with_lower_bound(_prepare_training, workload, dataset_root, scale)
        costs = {CLI: _measure_train_command(inputs, recipe, scale), TRAINER: trainer_cost}
        size = f"{workload.train_image_count * scale:,} images"
        yield from _create_rows(f"Training {recipe}", size, costs, lower_bound_seconds)


def _get_trained_run(inputs: Inputs, recipe: str) -> Path:
    """Return the directory of a finished run, which is trained now unless the training benchmark has left it."""
    run_directory = _get_run_directory(inputs, recipe, PREDICTION_RUN_SCALE)
    if not run_directory.exists():
        _measure_train_command(inputs, recipe, PREDICTION_RUN_SCALE)
    return run_directory


def _prepare_prediction(run_directory: Path, image_directory: Path, explain: bool) -> Callable[[], object]:
    predictor = partwise.load(run_directory)

    def predict_images() -> None:
        for results in predictor.stream(find_images(image_directory)):
            if explain:
                for result in results:
                    result.explain().figure()

    return predict_images


def _measure_command_and_predictor(
    run_directory: Path, image_directory: Path, explain: bool = False
) -> tuple[dict[str, Cost], float]:
    """Return the costs of `partwise predict` and of a predictor by interface, and their lower bound in seconds."""
    flags = ["--explain"] if explain else []
    with tempfile.TemporaryDirectory() as output_directory:
        command_cost = measure_command("predict", run_directory, image_directory, "--out", output_directory, *flags)
    api_cost, lower_bound_seconds = measure_with_lower_bound(
        _prepare_prediction, run_directory, image_directory, explain
    )
    return {CLI: command_cost, API: api_cost}, lower_bound_seconds


def _prepare_trainer_prediction(workload: Workload, run_directory: Path, dataset_root: Path) -> Callable[[], object]:
    checkpoint_path = run_directory / "checkpoints" / "last.ckpt"
    module = workload.module_class.load_from_checkpoint(checkpoint_path, weights_only=True)

    def predict_test_split() -> None:
        data = workload.create_datamodule(dataset_root)
        Trainer(**QUIET_TRAINER_ARGS).predict(module, datamodule=data, return_predictions=False)

    return predict_test_split


def benchmark_prediction(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    for recipe, workload in WORKLOADS.items():
        run_directory = _get_trained_run(inputs, recipe)
        image_count = workload.prediction_image_count * scale
        dataset_root = workload.get_dataset(inputs, workload.train_image_count, image_count)
        costs, lower_bound_seconds = _measure_command_and_predictor(run_directory, dataset_root / "test")
        costs[TRAINER] = measure_job(_prepare_trainer_prediction, workload, run_directory, dataset_root)
        yield from _create_rows(f"Predicting, {recipe}", f"{image_count:,} images", costs, lower_bound_seconds)

    image_count = 10 * scale
    image_directory = inputs.write_camera_images(image_count)
    costs, lower_bound_seconds = _measure_command_and_predictor(_get_trained_run(inputs, "detect"), image_directory)
    yield from _create_rows("Predicting, detect", f"{image_count:,} of 12 MP", costs, lower_bound_seconds)


def benchmark_explanation(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """The command explains every detection that it draws. The Python API explains each image's best one."""
    image_count = 10 * scale
    image_directory = inputs.get_part_dataset(1, image_count) / "test"
    for recipe in ("detect", "categorize"):
        run_directory = _get_trained_run(inputs, recipe)
        costs, lower_bound_seconds = _measure_command_and_predictor(run_directory, image_directory, explain=True)
        yield from _create_rows(f"Explaining, {recipe}", f"{image_count:,} images", costs, lower_bound_seconds)
