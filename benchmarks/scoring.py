"""Benchmark of scoring random detections, with pycocotools as the baseline."""

import contextlib
import io
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from benchmarks.inputs import Inputs
from benchmarks.measuring import API, CLI, BenchmarkRow, measure_command, measure_job
from partwise.metrics.coco_results import score_files

CLASS_COUNT = 18
ANNOTATIONS_PER_IMAGE = 10
DETECTIONS_PER_ANNOTATION = 10


def write_random_results(directory: Path, num_images: int) -> tuple[Path, Path]:
    """Write random COCO annotations and noisy detections of them, and return the paths of the two files."""
    rng = np.random.default_rng(0)
    annotation_count = num_images * ANNOTATIONS_PER_IMAGE
    boxes = rng.uniform(20, 200, (annotation_count, 4)).round(1)
    labels = rng.integers(CLASS_COUNT, size=annotation_count).tolist()
    id_fields = [
        {"image_id": index // ANNOTATIONS_PER_IMAGE, "category_id": label} for index, label in enumerate(labels)
    ]
    document = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(num_images)],
        "categories": [{"id": category_id, "name": f"part {category_id}"} for category_id in range(CLASS_COUNT)],
        "annotations": [
            id_fields[index] | {"id": index + 1, "bbox": box, "area": 1, "iscrowd": 0}
            for index, box in enumerate(boxes.tolist())
        ],
    }

    repeated_boxes = boxes.repeat(DETECTIONS_PER_ANNOTATION, axis=0)
    noisy_boxes = (repeated_boxes * rng.uniform(0.7, 1.3, repeated_boxes.shape)).round(1)
    detections = [
        id_fields[index // DETECTIONS_PER_ANNOTATION] | {"bbox": box, "score": rng.random()}
        for index, box in enumerate(noisy_boxes.tolist())
    ]

    annotations_path = directory / "annotations.json"
    annotations_path.write_text(json.dumps(document))
    detections_path = directory / "detections.json"
    detections_path.write_text(json.dumps(detections))
    return annotations_path, detections_path


def score_with_pycocotools(annotations_path: Path, detections_path: Path) -> None:
    """Evaluate one IoU threshold and one area range, which is the same work as `score_files`."""
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO(annotations_path)
        evaluator = COCOeval(coco, coco.loadRes(str(detections_path)), "bbox")
        evaluator.params.iouThrs = np.array([0.5])
        evaluator.params.areaRng = [[0, 1e10]]
        evaluator.params.maxDets = [100]
        evaluator.evaluate()
        evaluator.accumulate()


def _prepare_scoring(score: Callable[[Path, Path], object], *paths: Path) -> Callable[[], object]:
    return partial(score, *paths)


def benchmark_scoring(inputs: Inputs, scale: int) -> Iterator[BenchmarkRow]:
    """Measure the command and the Python function on `1000 * scale` images."""
    num_images = 1000 * scale
    paths = write_random_results(inputs.root, num_images)
    size = f"{num_images * ANNOTATIONS_PER_IMAGE * DETECTIONS_PER_ANNOTATION:,} boxes"
    baseline_seconds = measure_job(_prepare_scoring, score_with_pycocotools, *paths).seconds
    command_cost = measure_command("score", *paths)
    yield BenchmarkRow("Scoring", CLI, size, command_cost, "pycocotools", baseline_seconds)
    function_cost = measure_job(_prepare_scoring, score_files, *paths)
    yield BenchmarkRow("Scoring", API, size, function_cost, "pycocotools", baseline_seconds)
