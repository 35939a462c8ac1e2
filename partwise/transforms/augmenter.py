"""Samples and renders augmented training images: object crops, full-image views and mosaics."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import ObjectInstance, Part, get_part_boxes
from partwise.transforms.augmented_sample import AugmentedSample, MosaicTile
from partwise.transforms.color import ColorJitter
from partwise.transforms.crop import CropTransform
from partwise.transforms.flip import infer_flip_label_map
from partwise.transforms.image_cache import load_cached_image
from partwise.transforms.occlusion import TextureBank, sample_occluders

OCCLUDED_FRACTION_RANGE = (0.15, 0.85)  # Of an occluded object's box
EDGE_NOISE_RANGE = (0.035, 0.1)  # The standard deviation of a crop's edges, from no occlusion to full occlusion
MAX_EDGE_ERROR = 0.3
LOG_ASPECT_FACTOR_RANGE = (-0.25, 0.6)  # Exports often resize wide images to squares.
MAX_CONTEXT = 4  # In object sizes, on each side
MIN_DECODED_OBJECT_PIXELS = 400
MAX_TILE_COUNT = 4
MAX_TILE_ATTEMPTS = 12


def _render_tile(tile: MosaicTile) -> Image.Image:
    reduction = max(1, int(tile.instance.short_edge / MIN_DECODED_OBJECT_PIXELS))
    reduced_window = tuple(coordinate / reduction for coordinate in tile.crop.window)
    return replace(tile.crop, window=reduced_window).render(load_cached_image(tile.instance.sample, reduction))


def _sample_context_box(instance: ObjectInstance, rng: np.random.Generator) -> Boxes:
    """Return the object's box, extended by a random fraction of its margin to each image edge."""
    max_margins = MAX_CONTEXT * np.tile(box_ops.box_size(instance.box), 2)
    margins = (instance.sample.image_box - instance.box).clip(-max_margins, max_margins)
    margin_fractions = (rng.uniform(0, 1.6) * rng.uniform(0.5, 1.5, 4)).clip(max=1)
    return box_ops.clip_boxes(instance.box + margins * margin_fractions, instance.sample.size)


def _sample_aspect_factors(rng: np.random.Generator) -> np.ndarray:
    """Return the factors of a width and of a height."""
    return np.array([np.exp(rng.uniform(*LOG_ASPECT_FACTOR_RANGE)), 1])


class Augmenter:
    """Each augmented image is determined by the generator that it is sampled with.

    Args:
        instances: The training objects.
        occlusion_probability: The probability that an image's objects are partly occluded.
        flip: Flip half of the images horizontally, unless `infer_flip_label_map` finds that to be wrong.
    """

    def __init__(self, instances: Sequence[ObjectInstance], occlusion_probability: float, flip: bool) -> None:
        self.instances = instances
        self.occlusion_probability = occlusion_probability
        self.flip_label_map = infer_flip_label_map(instances) if flip else None
        self.texture_bank = TextureBank(instances)
        self.color_jitter = ColorJitter()

    def render(self, sample: AugmentedSample) -> Image.Image:
        if len(sample.tiles) == 1 and sample.tiles[0].crop.size == sample.size:
            image = _render_tile(sample.tiles[0])
        else:
            image = self.texture_bank.sample_texture(sample.size, sample.seed)
            for tile in sample.tiles:
                image.paste(_render_tile(tile), tile.corner)
        for placement, texture_seed in sample.occluders:
            placement.paste_texture(image, self.texture_bank.sample_texture(placement.size, texture_seed))
        return self.color_jitter(image, sample.seed)

    def _sample_crop(self, window: Boxes, size: Size, rng: np.random.Generator) -> CropTransform:
        flip = self.flip_label_map is not None and bool(rng.integers(2))
        return CropTransform(tuple(window.tolist()), size, flip=flip)

    def _sample_occluded_fraction(self, rng: np.random.Generator) -> float:
        fraction = rng.uniform(*OCCLUDED_FRACTION_RANGE)
        return fraction if rng.random() < self.occlusion_probability else 0.0

    def _transform_parts(self, parts: Sequence[Part], tile: MosaicTile) -> list[Part]:
        label_map = self.flip_label_map if tile.crop.flip and self.flip_label_map else {}
        boxes = tile.to_output_coordinates(get_part_boxes(parts)).tolist()
        return [
            part._replace(name=label_map.get(part.name, part.name), box=tuple(box))
            for part, box in zip(parts, boxes, strict=True)
        ]

    def _assemble_sample(
        self,
        size: Size,
        tiles: list[MosaicTile],
        occluded_fraction: float,
        rng: np.random.Generator,
        ignore_neighbors: bool = False,
    ) -> AugmentedSample:
        """With `ignore_neighbors`, a tile has only its own object, and the other objects' parts are difficult."""
        object_boxes = []
        parts: list[Part] = []
        for tile in tiles:
            instance = tile.instance
            if ignore_neighbors and instance.has_object:
                objects = [(instance.box, instance.get_parts_with_ignored_neighbors())]
            else:
                objects = [(annotated.box, annotated.parts) for annotated in instance.sample.objects]
            for box, object_parts in objects:
                if box_ops.box_intersection(box, np.array(tile.crop.window)) > 0:
                    object_boxes.append(tile.to_output_coordinates(box))
                    parts += self._transform_parts(object_parts, tile)

        occluders = []
        if occluded_fraction > 0:
            for box in object_boxes:
                occluders += sample_occluders(box, occluded_fraction, size, rng)
        seed = int(rng.integers(2**31))
        return AugmentedSample(size, tiles, occluders, box_ops.as_boxes(object_boxes), tuple(parts), seed)

    def sample_object_crop(
        self, instance: ObjectInstance, size: Size, get_window: Callable[[Boxes], Boxes], rng: np.random.Generator
    ) -> AugmentedSample:
        """Sample the crop that `get_window` gives for a noisy box of the object, as a locator would predict it."""
        occluded_fraction = self._sample_occluded_fraction(rng)
        noise_level = occluded_fraction if self.occlusion_probability else rng.random()
        edge_noise = np.interp(noise_level, (0, 1), EDGE_NOISE_RANGE)
        edge_errors = rng.normal(0, edge_noise, 4).clip(-MAX_EDGE_ERROR, MAX_EDGE_ERROR)
        noisy_box = instance.box + edge_errors * np.tile(box_ops.box_size(instance.box), 2)
        window = get_window(box_ops.clip_boxes(noisy_box, instance.sample.size))
        tile = MosaicTile(instance, self._sample_crop(window, size, rng))
        return self._assemble_sample(size, [tile], occluded_fraction, rng, ignore_neighbors=True)

    def sample_full_view(self, instance: ObjectInstance, size: Size, rng: np.random.Generator) -> AugmentedSample:
        """Sample a window of random aspect ratio and position that contains the whole object."""
        image_size = np.array(instance.sample.size)
        base_extent = np.array(size) / _sample_aspect_factors(rng)
        context_scale = np.sqrt(box_ops.box_area(_sample_context_box(instance, rng)) / base_extent.prod())
        max_scale = (image_size / base_extent).min()  # The window is inside the image.
        min_scale = (box_ops.box_size(instance.box) / base_extent).max()  # The object is inside the window.
        extent = base_extent * max(min(context_scale, max_scale), min_scale)

        slack = image_size - extent
        min_corner = np.maximum(instance.box[2:] - extent, np.minimum(slack, 0))
        max_corner = np.minimum(instance.box[:2], np.maximum(slack, 0))
        corner = min_corner + rng.uniform(size=2) * (max_corner - min_corner)
        tile = MosaicTile(instance, self._sample_crop(np.r_[corner, corner + extent], size, rng))
        return self._assemble_sample(size, [tile], self._sample_occluded_fraction(rng), rng)

    def sample_mosaic(
        self, instance: ObjectInstance, size: Size, min_object_pixels: float, rng: np.random.Generator
    ) -> AugmentedSample:
        """Sample disjoint tiles of `instance` and of up to three of the following instances, at random scales."""
        tiles: list[MosaicTile] = []
        tile_boxes = box_ops.as_boxes([])
        tile_count = rng.integers(1, MAX_TILE_COUNT + 1)
        for _ in range(MAX_TILE_ATTEMPTS):
            source_index = instance.index + len(tiles) * int(rng.integers(1, 4))
            source = self.instances[source_index % len(self.instances)]
            window = _sample_context_box(source, rng)
            extent = box_ops.box_size(window) * _sample_aspect_factors(rng)
            max_scale = np.min(size / extent) * (1 if tile_count == 1 else 0.75)
            min_scale = min(max_scale, min_object_pixels / source.short_edge)
            scale = np.exp(rng.uniform(np.log(min_scale), np.log(max_scale)))

            width, height = np.maximum(1, extent * scale).astype(int).tolist()
            left, top = (rng.uniform(size=2) * np.subtract(size, (width, height))).astype(int).tolist()
            tile_box = np.array([left, top, left + width, top + height])
            if not box_ops.box_intersection(tile_boxes, tile_box).any():
                tiles.append(MosaicTile(source, self._sample_crop(window, (width, height), rng), (left, top)))
                tile_boxes = np.vstack([tile_boxes, tile_box])
            if len(tiles) == tile_count:
                break
        return self._assemble_sample(size, tiles, self._sample_occluded_fraction(rng), rng)
