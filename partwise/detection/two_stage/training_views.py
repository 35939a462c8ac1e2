"""The fixed training views of the two-stage detector.

A view depends only on its object's index, so runs with different seeds share the feature cache.
"""

import numpy as np
import torch
from PIL import Image

from partwise.detection.targets import build_box_table, build_part_targets, get_part_annotations, pixels_to_map_cells
from partwise.detection.two_stage.detector import TwoStageDetector
from partwise.features.view_store import TensorDict
from partwise.transforms.augmenter import Augmenter

CROPS_PER_OBJECT_RANGE = (2, 48)
MOSAIC_PROBABILITY = 0.4
MIN_MOSAIC_OBJECT_CELLS = 2.5
FULL_VIEW_ASPECT_FACTOR = 1.3
CROP_SEED_NAMESPACE = 1
FULL_VIEW_SEED_NAMESPACE = 2


def get_crops_per_object(num_views: int, object_count: int) -> int:
    return int(np.clip(round(num_views / object_count), *CROPS_PER_OBJECT_RANGE))


class ObjectCropViews:
    """Augmented crops of each object, with the targets of the voting head and of its occlusion gate."""

    def __init__(self, augmenter: Augmenter, model: TwoStageDetector, views_per_instance: int, sigma: float) -> None:
        self.augmenter = augmenter
        self.geometry = model.geometry
        self.part_names = list(model.parts)
        self.views_per_instance = views_per_instance
        self.sigma = sigma
        self.sizes = [model.crop_size] * (len(augmenter.instances) * views_per_instance)

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        instance_index, variant = divmod(view_index, self.views_per_instance)
        instance = self.augmenter.instances[instance_index]
        rng = np.random.default_rng([CROP_SEED_NAMESPACE, instance_index, variant])
        sample = self.augmenter.sample_object_crop(instance, self.sizes[view_index], self.geometry.get_crop_window, rng)

        annotations = get_part_annotations(sample.parts, self.part_names, sample.size, shape)
        targets = build_part_targets(annotations, len(self.part_names), shape, self.sigma)
        targets["visible_mask"] = torch.from_numpy(sample.compute_instance_map(shape) > 0)
        return self.augmenter.render(sample), targets


class FullImageViews:
    """Augmented full-image views and mosaics of each object, with the targets of the locator."""

    def __init__(self, augmenter: Augmenter, model: TwoStageDetector, views_per_instance: int) -> None:
        self.augmenter = augmenter
        self.views_per_instance = views_per_instance
        self.min_object_pixels = MIN_MOSAIC_OBJECT_CELLS * model.backbone.stride
        width, height = np.median([instance.sample.size for instance in augmenter.instances], axis=0).tolist()
        size = model.geometry.get_full_view_size(FULL_VIEW_ASPECT_FACTOR * width, height, model.backbone.stride)
        self.sizes = [size] * (len(augmenter.instances) * views_per_instance)

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        instance_index, variant = divmod(view_index, self.views_per_instance)
        instance = self.augmenter.instances[instance_index]
        size = self.sizes[view_index]
        rng = np.random.default_rng([FULL_VIEW_SEED_NAMESPACE, instance_index, variant])
        if rng.random() < MOSAIC_PROBABILITY:
            sample = self.augmenter.sample_mosaic(instance, size, self.min_object_pixels, rng)
        else:
            sample = self.augmenter.sample_full_view(instance, size, rng)

        targets = {
            "instance_maps": torch.from_numpy(sample.compute_instance_map(shape)).short(),
            "object_boxes": build_box_table(pixels_to_map_cells(sample.object_boxes, size, shape)),
        }
        return self.augmenter.render(sample), targets
