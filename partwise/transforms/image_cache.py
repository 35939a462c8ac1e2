"""The most recently decoded training images, since consecutive views show the same ones."""

from functools import lru_cache

from PIL import Image

from partwise.scenes import DetectionSample

CACHE_SIZE = 8


@lru_cache(CACHE_SIZE)
def load_cached_image(sample: DetectionSample, reduction: int = 1) -> Image.Image:
    """Return the sample's image, downscaled by the integer `reduction`. The caller must not modify it."""
    image = sample.load_image()
    return image if reduction == 1 else image.reduce(reduction)
