"""Synthetic JPEG datasets with parts and classes, from seeds that neither the product nor its tests use."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamodules.synthetic.vehicle_rendering import render_vehicle
from partwise.io.coco import CocoRecord
from partwise.io.files import write_json
from partwise.io.images import read_image
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads

SEED_NAMESPACE = 90
CAMERA_WIDTH = 4000
CAMERA_HEIGHT = 3000


class VehicleImage(NamedTuple):
    """A rendered JPEG, its vehicle's body style, and its parts' COCO annotations, whose category ids are names."""

    path: Path
    class_name: str
    annotations: list[CocoRecord]


def _link_image(image_path: Path, directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    (directory / image_path.name).hardlink_to(image_path)


def _build_coco_document(images: list[VehicleImage]) -> dict[str, list[CocoRecord]]:
    annotations: list[CocoRecord] = []
    for image_id, image in enumerate(images):
        for annotation in image.annotations:
            annotations.append(annotation | {"id": len(annotations), "image_id": image_id})
    part_names = sorted({annotation["category_id"] for annotation in annotations})
    return {
        "images": [{"id": image_id, "file_name": image.path.name} for image_id, image in enumerate(images)],
        "annotations": annotations,
        "categories": [{"id": name, "name": name} for name in part_names],
    }


class Inputs:
    """Writes datasets under `root` on first use. Each image is rendered once, and hard-linked into each dataset."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._images: dict[int, VehicleImage] = {}
        (root / "images").mkdir()

    def _get_image(self, seed: int) -> VehicleImage:
        if seed not in self._images:
            image, _, part_boxes, body_style = render_vehicle(np.random.default_rng([SEED_NAMESPACE, seed]))
            path = self.root / "images" / f"{seed}.jpg"
            image.save(path, quality=90)
            annotations: list[CocoRecord] = [
                {"category_id": name, "bbox": box_ops.to_xywh(box).tolist()} for name, box in part_boxes.items()
            ]
            self._images[seed] = VehicleImage(path, body_style, annotations)
        return self._images[seed]

    def _get_splits(self, num_train: int, num_test: int) -> dict[str, list[VehicleImage]]:
        """Return the images of each split. Training images have even seeds, and test images odd ones."""
        return {
            "train": map_in_threads(self._get_image, range(0, 2 * num_train, 2)),
            "test": map_in_threads(self._get_image, range(1, 2 * num_test, 2)),
        }

    def get_part_dataset(self, num_train: int, num_test: int) -> Path:
        """Return the root of a COCO dataset of parts."""
        dataset_root = self.root / f"parts-{num_train}-{num_test}"
        if not dataset_root.exists():
            for split, images in self._get_splits(num_train, num_test).items():
                for image in images:
                    _link_image(image.path, dataset_root / split)
                write_json(dataset_root / f"{split}.json", _build_coco_document(images))
        return dataset_root

    def get_class_dataset(self, num_train: int, num_test: int) -> Path:
        """Return the root of a dataset with a directory for each split and class."""
        dataset_root = self.root / f"classes-{num_train}-{num_test}"
        if not dataset_root.exists():
            for split, images in self._get_splits(num_train, num_test).items():
                for image in images:
                    _link_image(image.path, dataset_root / split / image.class_name)
        return dataset_root

    def write_camera_images(self, image_count: int) -> Path:
        """Write 12-megapixel JPEGs with sensor noise, of about 3 MB each, and return their directory."""
        directory = self.root / f"camera-{image_count}"
        directory.mkdir()
        rng = np.random.default_rng(SEED_NAMESPACE)
        noise = rng.normal(0, 4, (CAMERA_HEIGHT, CAMERA_WIDTH, 1)).astype(np.int16)

        def write_upscaled_image(image: VehicleImage) -> None:
            pixels = np.asarray(read_image(image.path).resize((CAMERA_WIDTH, CAMERA_HEIGHT))) + noise
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / image.path.name, quality=92)

        map_in_threads(write_upscaled_image, self._get_splits(0, image_count)["test"])
        return directory
