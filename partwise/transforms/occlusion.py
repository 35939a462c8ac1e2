"""Synthetic occluders for training: generated shapes, filled with training backgrounds or generated textures."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageStat

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.threads import map_in_threads
from partwise.scenes import ObjectInstance
from partwise.transforms.pasting import OccluderPlacement
from partwise.transforms.textures import generate_blob_mask, generate_noise, generate_texture

SEED_NAMESPACE = 2**31  # Starts every seed here, so that none equals a seed of the validation or test occluders.
NUM_SHAPES = 500
NUM_GENERATED_TEXTURES = 150
MAX_BACKGROUND_IMAGES = 400
SHAPE_SIDE_PIXELS = 64
TEXTURE_SIDE_PIXELS = 128
MIN_BACKGROUND_SIDE_PIXELS = 32
MIN_BACKGROUND_CONTRAST = 15
MAX_OCCLUDERS_PER_OBJECT = 8
FRACTION_TOLERANCE = 0.06


class SyntheticOccluder(NamedTuple):
    placement: OccluderPlacement
    texture_seed: int


@lru_cache(NUM_SHAPES)
def _generate_shape(shape_index: int) -> Image.Image:
    """Return the alpha of a rounded shape. Odd indices have holes, as a chair or an animal has."""
    rng = np.random.default_rng([SEED_NAMESPACE, 0, shape_index])
    size = (SHAPE_SIDE_PIXELS, SHAPE_SIDE_PIXELS)
    mask = generate_blob_mask(rng, size)
    if shape_index % 2:
        mask = mask & (generate_noise(rng, size, int(rng.integers(4, 10))) > -0.6)
    return Image.fromarray(mask).convert("L")


def sample_occluders(
    box: Boxes, fraction: float, image_size: Size, rng: np.random.Generator
) -> list[SyntheticOccluder]:
    """Return occluders that cover about `fraction` of a (4,) `box`."""
    box = box_ops.clip_boxes(box, image_size)
    box_area = box_ops.box_area(box)
    occluders: list[SyntheticOccluder] = []
    occlusion_mask = Image.new("L", image_size)
    while box_area > 1 and len(occluders) < MAX_OCCLUDERS_PER_OBJECT:
        extent = np.sqrt(fraction * box_area) * rng.uniform(0.55, 1.1) * np.exp(rng.uniform(-0.4, 0.4, 2))
        left, top = (rng.uniform(box[:2], box[2:]) - extent / 2).astype(int).tolist()
        seed = int(rng.integers(2**31))
        size = (int(extent[0]) + 1, int(extent[1]) + 1)
        placement = OccluderPlacement(_generate_shape(seed % NUM_SHAPES), (left, top), size)
        occluders.append(SyntheticOccluder(placement, seed))

        placement.paste_mask(occlusion_mask)
        box_mask = np.asarray(occlusion_mask.crop(box_ops.to_pixel_bounds(box)))
        if np.count_nonzero(box_mask) / box_mask.size > fraction - FRACTION_TOLERANCE:
            break
    return occluders


def _crop_backgrounds(instance: ObjectInstance) -> list[Image.Image]:
    """Return a square from each side of an image's objects, where it is large enough and has contrast."""
    sample = instance.sample
    width, height = sample.size
    if sample.objects:
        object_boxes = np.array([annotated_object.box for annotated_object in sample.objects])
        left, top, right, bottom = box_ops.get_enclosing_box(object_boxes)
        strips = [(0, 0, width, top), (0, bottom, width, height), (0, 0, left, height), (right, 0, width, height)]
    else:
        strips = [(0, 0, width, height)]

    rng = np.random.default_rng([SEED_NAMESPACE, 1, instance.index])
    image = sample.load_image()
    texture_size = (TEXTURE_SIDE_PIXELS, TEXTURE_SIDE_PIXELS)
    backgrounds = []
    for strip in box_ops.as_boxes(strips):
        side = box_ops.box_size(strip).min()
        if side < MIN_BACKGROUND_SIDE_PIXELS:
            continue
        corner = strip[:2] + rng.uniform(size=2) * (box_ops.box_size(strip) - side)
        window = box_ops.clip_boxes(np.r_[corner, corner + side], sample.size)
        background = image.resize(texture_size, box=tuple(window.tolist()), reducing_gap=2)
        if np.mean(ImageStat.Stat(background).stddev) > MIN_BACKGROUND_CONTRAST:
            backgrounds.append(background)
    return backgrounds


class TextureBank:
    """The textures of synthetic occluders and mosaic backgrounds. None shows an annotated object."""

    def __init__(self, instances: Sequence[ObjectInstance]) -> None:
        first_instances = [instance for instance in instances if not instance.object_index]  # One for each image
        step = math.ceil(len(first_instances) / MAX_BACKGROUND_IMAGES)
        background_lists = map_in_threads(_crop_backgrounds, first_instances[::step])
        self.textures = [background for backgrounds in background_lists for background in backgrounds]
        for texture_index in range(NUM_GENERATED_TEXTURES):
            rng = np.random.default_rng([SEED_NAMESPACE, 2, texture_index])
            self.textures.append(generate_texture(rng, (TEXTURE_SIDE_PIXELS, TEXTURE_SIDE_PIXELS)))

    def sample_texture(self, size: Size, seed: int) -> Image.Image:
        """Return a texture of `size`, randomly transposed and with randomly permuted channels."""
        rng = np.random.default_rng([SEED_NAMESPACE, 3, seed])
        texture = self.textures[rng.integers(len(self.textures))]
        if rng.random() < 0.5:
            texture = texture.transpose(Image.Transpose(int(rng.integers(len(Image.Transpose)))))
        if rng.random() < 0.5:
            color_matrix = np.eye(3, 4)[rng.permutation(3)] * rng.uniform(0.5, 1.3, (3, 1))
            texture = texture.convert("RGB", tuple(color_matrix.ravel().tolist()))
        return texture.resize(size, Image.Resampling.BILINEAR)
