"""The time and memory of `partwise check`, by the number of images and by the number of boxes in one image."""

import argparse
import resource
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measuring import measure_command
from benchmarks.timing import print_report
from partwise.io.files import write_json

IMAGE_SIZE = (64, 48)
CROWDED_IMAGE_SIDE = 2000
IMAGES_PER_DIRECTORY = 100
CATEGORIES = [{"id": 1, "name": "wheel"}, {"id": 2, "name": "car"}]


def write_images(root: Path, file_names: Sequence[str], size: tuple[int, int]) -> None:
    """Write JPEG files of low-frequency noise, no two of which are copies."""
    rng = np.random.default_rng(0)
    for file_name in file_names:
        (root / file_name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (6, 8, 3), np.uint8)).resize(size).save(root / file_name)


def write_annotations(path: Path, boxes_by_file_name: dict[str, list[list[float]]]) -> None:
    """Write `xywh` boxes as a COCO file. They alternate between `CATEGORIES`."""
    images = [{"id": image_id, "file_name": name} for image_id, name in enumerate(boxes_by_file_name)]
    annotations = [
        {"image_id": image_id, "category_id": box_index % len(CATEGORIES) + 1, "bbox": box}
        for image_id, boxes in enumerate(boxes_by_file_name.values())
        for box_index, box in enumerate(boxes)
    ]
    write_json(path, {"images": images, "annotations": annotations, "categories": CATEGORIES})


def write_large_dataset(root: Path, image_count: int) -> None:
    """Write images that are both class directories and a COCO dataset. The directories have the same file names."""
    file_names = [f"{index // IMAGES_PER_DIRECTORY}/{index % IMAGES_PER_DIRECTORY}.jpg" for index in range(image_count)]
    write_images(root, file_names, IMAGE_SIZE)
    write_annotations(root / "annotations.json", {name: [[8, 8, 20, 20], [4, 4, 50, 40]] for name in file_names})


def write_crowded_dataset(root: Path, box_count: int) -> None:
    """Write a test image with `box_count` boxes, and a training image with two."""
    write_images(root, ["train.jpg", "test.jpg"], (CROWDED_IMAGE_SIDE, CROWDED_IMAGE_SIDE))
    corners = np.random.default_rng(0).uniform(0, CROWDED_IMAGE_SIDE - 40, (box_count // 2, 2)).tolist()
    boxes = [box for left, top in corners for box in ([left + 5, top + 5, 15, 15], [left, top, 40, 40])]
    write_annotations(root / "train.json", {"train.jpg": boxes[:2]})
    write_annotations(root / "test.json", {"test.jpg": boxes})


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_check(description: str, recipe: str, root: Path, *arguments: str) -> list[str]:
    """Return a table row for the whole command, including its startup and its contact sheet."""
    start_seconds = get_child_cpu_seconds()
    cost = measure_command("check", recipe, "--data.root", root, "--out", root.with_suffix(".jpg"), *arguments)
    cpu_seconds = get_child_cpu_seconds() - start_seconds
    return [description, recipe, f"{cost.seconds:.2f}", f"{cpu_seconds:.2f}", f"{cost.gigabytes:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--image-counts", nargs="*", type=int, default=[1000, 10_000, 100_000])
    parser.add_argument("--box-counts", nargs="*", type=int, default=[100, 10_000])
    args = parser.parse_args()

    rows = []
    with tempfile.TemporaryDirectory() as directory:
        for box_count in args.box_counts:
            root = Path(directory, f"boxes-{box_count}")
            write_crowded_dataset(root, box_count)
            description = f"{box_count:,} boxes in one image"
            rows.append(measure_check(description, "detect", root))
            rows.append(measure_check(f"{description}, half are objects", "detect", root, "--data.object_class=car"))
        for image_count in args.image_counts:
            root = Path(directory, f"images-{image_count}")
            write_large_dataset(root, image_count)
            rows += [measure_check(f"{image_count:,} images", recipe, root) for recipe in ("detect", "categorize")]
    print_report("partwise check", ["Input", "Recipe", "Seconds", "CPU seconds", "GB"], rows)


if __name__ == "__main__":
    main()
