"""Start-up, dataset reading and occlusion, compared with plain Python and Pillow."""

import contextlib
import io
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image
from pycocotools.coco import COCO

from benchmarks.inputs import Inputs
from benchmarks.measuring import API, CLI, BenchmarkRow, measure_command, measure_job, measure_process
from datamodules import CategoryData, PartData

STARTUP_REPEAT_COUNT = 3
OCCLUSION_LEVELS = (1, 2, 3)


def benchmark_startup(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Time the commands that read no data. They do not depend on `scale`, so they run only at scale 1."""
    if scale != 1:
        return
    baseline = min(measure_process(sys.executable, "-c", "pass") for _ in range(STARTUP_REPEAT_COUNT))
    for argument in ("--help", "list"):
        cost = min(measure_command(argument) for _ in range(STARTUP_REPEAT_COUNT))
        yield BenchmarkRow(f"partwise {argument}", CLI, "", cost, "Python's start", baseline.seconds)


def _create_reading_job(data_class: type[PartData | CategoryData], root: Path) -> Callable[[], object]:
    return lambda: data_class(str(root)).train_samples


def _create_baseline_reading_job(root: Path) -> Callable[[], object]:
    def decode_images() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            for image in COCO(root / "train.json").imgs.values():
                Image.open(root / "train" / image["file_name"]).load()

    return decode_images


def benchmark_reading(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Time reading and validating a training split."""
    image_count = 100 * scale
    size = f"{image_count:,} images"
    coco_root = inputs.get_part_dataset(image_count, 1)
    baseline_name = "pycocotools, Pillow"
    baseline = measure_job(_create_baseline_reading_job, coco_root)

    coco_cost = measure_job(_create_reading_job, PartData, coco_root)
    yield BenchmarkRow("Reading COCO", API, size, coco_cost, baseline_name, baseline.seconds)
    class_folder_cost = measure_job(_create_reading_job, CategoryData, inputs.get_class_dataset(image_count, 1))
    yield BenchmarkRow("Reading class folders", API, size, class_folder_cost, baseline_name, baseline.seconds)


def _create_occlusion_job(root: Path) -> Callable[[], object]:
    def render_occluded_images() -> None:
        for sample in PartData(str(root), levels=OCCLUSION_LEVELS).test_samples:
            sample.load_image()

    return render_occluded_images


def _create_baseline_occlusion_job(root: Path) -> Callable[[], object]:
    paths = list((root / "test").iterdir())

    def encode_images() -> None:
        for _ in OCCLUSION_LEVELS:
            for path in paths:
                Image.open(path).save(io.BytesIO(), "PNG", compress_level=1)

    return encode_images


def benchmark_occlusion(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Time occluding a test split at three levels."""
    image_count = 20 * scale
    size = f"{image_count:,} images"
    root = inputs.get_part_dataset(1, image_count)
    baseline_name = "Pillow, to PNG"
    baseline = measure_job(_create_baseline_occlusion_job, root)

    command_cost = measure_command("occlude", "--data.root", root, "--out", f"{root}-occluded")
    yield BenchmarkRow("Occluding", CLI, size, command_cost, baseline_name, baseline.seconds)
    api_cost = measure_job(_create_occlusion_job, root)
    yield BenchmarkRow("Occluding", API, size, api_cost, baseline_name, baseline.seconds)
