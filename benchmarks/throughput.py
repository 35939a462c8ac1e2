"""The throughput of `detect`: prediction from JPEG files, and the feature pass from a cold cache."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from lightning import Trainer

import partwise
from benchmarks.timing import DEVICE, measure_seconds, print_report
from datamodules import PartData
from lightning_modules import Detect
from partwise.detection.two_stage.training_views import FullImageViews, ObjectCropViews, get_crops_per_object
from partwise.features.view_store import ViewSource
from partwise.scenes import get_object_instances

WARMUP_IMAGE_COUNT = 256
POLL_INTERVAL_SECONDS = 0.02


def measure_gpu_utilization(work: Callable[[], object]) -> tuple[float, float | None]:
    """Return the seconds that `work` takes, and NVML's mean percentage of that time in which a kernel was running."""
    if DEVICE.type != "cuda":
        return measure_seconds(work), None
    samples = []
    is_done = threading.Event()

    def poll_utilization() -> None:
        while not is_done.wait(POLL_INTERVAL_SECONDS):
            samples.append(torch.cuda.utilization())

    thread = threading.Thread(target=poll_utilization)
    thread.start()
    try:
        seconds = measure_seconds(work)
    finally:
        is_done.set()
        thread.join()
    return seconds, float(np.mean(samples))


def format_row(name: str, image_count: int, seconds: float, utilization: float | None = None) -> list[str]:
    utilization_text = "-" if utilization is None else f"{utilization:.0f}"
    return [name, str(image_count), f"{seconds:.1f}", f"{image_count / seconds:.0f}", utilization_text]


def measure_feature_pass(data: PartData, num_views: int) -> list[str]:
    """Time the rendering of all training views and their features, including the start of the workers."""
    module = Detect(num_views=num_views)
    module.trainer = Trainer(devices=1, logger=False)
    module.trainer.datamodule = data  # type: ignore[attr-defined]
    module.initialize_model(data)
    module.to(DEVICE)
    instances = get_object_instances(data.train_samples)
    augmenter = module.create_augmenter(instances)
    crop_count = get_crops_per_object(num_views, len(instances))
    sources: list[ViewSource] = [
        ObjectCropViews(augmenter, module.model, crop_count, module.hparams["sigma"]),
        FullImageViews(augmenter, module.model, crop_count // 2),
    ]
    seconds, utilization = measure_gpu_utilization(
        lambda: [module.create_view_store(source, module.model.backbone) for source in sources]
    )
    return format_row("Feature pass", sum(len(source.sizes) for source in sources), seconds, utilization)


def measure_prediction(run: Path, paths: Sequence[Path], directory: Path) -> list[list[str]]:
    predictor = partwise.load(run)
    predictor(paths[:WARMUP_IMAGE_COUNT] if DEVICE.type == "cuda" else paths[:2])
    seconds, utilization = measure_gpu_utilization(lambda: [len(results) for results in predictor.stream(paths)])

    image_directory = directory / "images"
    image_directory.mkdir()
    for index, path in enumerate(paths):
        shutil.copy(path, image_directory / f"{index}{path.suffix}")
    command = [
        sys.executable,
        "-m",
        "experiments",
        "predict",
        run,
        image_directory,
        "--no-pictures",
        "--out",
        directory,
    ]
    command_seconds = measure_seconds(lambda: subprocess.run(list(map(str, command)), check=True, capture_output=True))
    return [
        format_row("Prediction, Python", len(paths), seconds, utilization),
        format_row("Prediction, command with its start", len(paths), command_seconds),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="images with annotated parts")
    parser.add_argument("run", type=Path, help="a trained `detect` run")
    parser.add_argument("--count", type=int, default=5000, help="the test images are repeated to this number")
    parser.add_argument("--num-views", type=int, default=4500)
    args = parser.parse_args()

    data = PartData(args.root, levels=[0])
    paths = list(islice(cycle(sample.path for sample in data.test_samples), args.count))
    with tempfile.TemporaryDirectory() as directory:
        os.environ["PARTWISE_CACHE"] = str(Path(directory, "cache"))
        rows = [measure_feature_pass(data, args.num_views), *measure_prediction(args.run, paths, Path(directory))]
    print_report("Throughput of detect", ["", "Images", "Seconds", "Images a second", "GPU busy, %"], rows)


if __name__ == "__main__":
    main()
