"""Random shapes and textures, for generated occluders and the synthetic dataset's backgrounds."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.io.images import Size


def generate_noise(rng: np.random.Generator, size: Size, resolution: int) -> NDArray[np.float32]:
    """Return (H, W) smooth noise, upsampled from `resolution` x `resolution` normal values."""
    coarse_noise = Image.fromarray(rng.standard_normal((resolution, resolution), np.float32))
    return np.asarray(coarse_noise.resize(size, Image.Resampling.BICUBIC))


def generate_texture(rng: np.random.Generator, size: Size) -> Image.Image:
    """Return two colors in patches, stripes or spots, with shading and grain."""
    y, x = np.mgrid[: size[1], : size[0]].astype(np.float32)
    angle = rng.uniform(0, np.pi)
    period = rng.uniform(3, 10)
    stripes = np.sin((x * np.cos(angle) + y * np.sin(angle)) / period + 2 * generate_noise(rng, size, 4))
    patches = generate_noise(rng, size, 5)
    spots = generate_noise(rng, size, 24) - 0.6
    pattern = (patches, stripes, spots)[rng.integers(3)]

    first_color, second_color = rng.uniform(20, 235, (2, 3))
    blend = (0.5 + 2 * pattern).clip(0, 1)[..., None]
    brightness = 1 + 0.15 * generate_noise(rng, size, 3) + 0.08 * generate_noise(rng, size, 64)
    pixels = (first_color * blend + second_color * (1 - blend)) * brightness[..., None]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def generate_blob_mask(rng: np.random.Generator, size: Size) -> NDArray[np.bool_]:
    """Return the (H, W) mask of a rounded shape with lobes."""
    y, x = np.meshgrid(np.linspace(-1, 1, size[1]), np.linspace(-1, 1, size[0]), indexing="ij")
    angle = np.arctan2(y, x)
    harmonics = [
        rng.uniform(0, 0.5) / frequency * np.cos(frequency * angle + rng.uniform(0, 2 * np.pi))
        for frequency in range(2, 8)
    ]
    radius = 1 + sum(harmonics)
    return np.asarray(np.hypot(x, y) <= radius / np.max(radius))
