"""Photometric augmentation. This is the only module that imports albumentations."""

import os
from typing import Any

import numpy as np
from PIL import Image


class ColorJitter:
    """Random brightness, contrast, color shift, grayscale and blur."""

    def __init__(self) -> None:
        os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # The import would otherwise query the newest version.
        import albumentations
        import cv2

        cv2.setNumThreads(0)  # OpenCV's thread pool does not survive the fork of a loader worker.
        interpolations = {"downscale": cv2.INTER_AREA, "upscale": cv2.INTER_LINEAR}
        self._transform: Any = albumentations.Compose(
            [
                albumentations.RandomBrightnessContrast(0.15, 0.25, p=0.7),
                albumentations.RGBShift(15, 15, 15, p=0.3),
                albumentations.ToGray(p=0.05),
                albumentations.Downscale((0.4, 0.9), interpolations, p=0.15),
            ]
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Unpickle through the constructor, which disables the version query before the import."""
        return type(self), ()

    def __call__(self, image: Image.Image, seed: int) -> Image.Image:
        """Return the augmented `image`. The same `seed` gives the same result in every process."""
        self._transform.set_random_seed(seed)
        return Image.fromarray(self._transform(image=np.asarray(image))["image"])
