"""The built-in synthetic datasets. They are used only when they are requested by name."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from PIL import Image

from datamodules.categories import CategoryData
from datamodules.coco_writing import write_coco
from datamodules.parts import PartData
from datamodules.readers import Annotations, Labels
from datamodules.synthetic.vehicle_rendering import render_vehicle
from partwise.errors import check_argument
from partwise.io.cache_root import get_cache_root
from partwise.io.files import write_atomically
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads
from partwise.scenes import AnnotatedObject, DetectionSample, Part

RENDERER_VERSION = 1  # It is part of the directory names, so that a changed renderer reuses no old images.
RANDOM_STREAMS = {"train": 0, "test": 1, "bodies": 2}


def _render_sample(split: str, image_index: int) -> DetectionSample:
    rendering = render_vehicle(np.random.default_rng([RANDOM_STREAMS[split], image_index]))
    parts = tuple(Part(name, tuple(box.round(1).tolist())) for name, box in rendering.parts.items())
    vehicle = AnnotatedObject(box_ops.from_mask(rendering.mask), parts, load_mask=rendering.mask.copy)
    load_image = partial(Image.Image.copy, rendering.image)
    return DetectionSample(Path("synthetic"), rendering.image.size, "", load_image, (vehicle,))


def write_synthetic_vehicles(root: Path, num_train: int, num_test: int) -> None:
    """Render the splits that are missing from `root`, in COCO format."""
    root.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        for split, image_count in {"train": num_train, "test": num_test}.items():
            if (root / "annotations" / f"{split}.json").exists():
                continue
            samples = map_in_threads(partial(_render_sample, split), range(image_count), "Rendering synthetic vehicles")
            part_names = sorted(part.name for part in samples[0].parts)
            category_ids = {name: category_id for category_id, name in enumerate(part_names, 1)}
            write_coco(samples, category_ids, root, split)


class SyntheticVehicles(PartData):
    """Rendered vehicles with six parts. Scores on them do not predict scores on real images.

    Args:
        num_train: The number of images for training and validation.
        num_test: The number of test images.
    """

    synthetic = True

    def __init__(self, num_train: int = 160, num_test: int = 40, **kwargs: Any) -> None:
        check_argument(num_train > 0, "num_train", num_train, "positive")
        check_argument(num_test > 0, "num_test", num_test, "positive")
        root = get_cache_root() / f"synthetic-vehicles-v{RENDERER_VERSION}-{num_train}-{num_test}"
        super().__init__(root=str(root), layout="coco", **kwargs)
        self.num_train = num_train
        self.num_test = num_test

    def prepare_data(self) -> None:
        """Render the images that are not in the cache yet."""
        write_synthetic_vehicles(Path(self.root), self.num_train, self.num_test)

    def read(self) -> Annotations:
        self.prepare_data()  # The samples can be requested without a Trainer.
        return super().read()


class SyntheticBodies(CategoryData):
    """Rendered vehicles, labeled as saloon, hatchback, van or pickup.

    Args:
        count: The total number of images.
    """

    synthetic = True

    def __init__(self, count: int = 160, test_fraction: float = 0.5, **kwargs: Any) -> None:
        check_argument(count > 0, "count", count, "positive")
        root = get_cache_root() / f"synthetic-bodies-v{RENDERER_VERSION}-{count}"
        super().__init__(root=str(root), layout="folders", test_fraction=test_fraction, **kwargs)
        self.count = count

    def _write_image(self, image_index: int) -> None:
        file_name = f"{image_index:05}.jpg"
        if any(Path(self.root).glob(f"*/{file_name}")):
            return
        rendering = render_vehicle(np.random.default_rng([RANDOM_STREAMS["bodies"], image_index]))
        with write_atomically(Path(self.root, rendering.body, file_name), durable=False) as temporary_path:
            rendering.image.save(temporary_path, quality=92)

    def prepare_data(self) -> None:
        """Render the images that are not in the cache yet."""
        map_in_threads(self._write_image, range(self.count), "Rendering synthetic vehicles")

    def read(self) -> Labels:
        self.prepare_data()  # The samples can be requested without a Trainer.
        return super().read()
