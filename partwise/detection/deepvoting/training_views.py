"""The fixed training views of DeepVoting and of ScaleNet."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from partwise.detection.deepvoting.detector import DeepVotingDetector
from partwise.detection.targets import PartAnnotations, build_part_targets, get_part_annotations
from partwise.features.view_store import TensorDict
from partwise.ops import boxes as box_ops
from partwise.scenes import ObjectInstance, get_part_boxes
from partwise.transforms.crop import CropTransform, compute_letterboxed_size
from partwise.transforms.image_cache import load_cached_image

MAX_LOG_ASPECT_FACTOR = 0.45
MAX_LOG_SCALE_ERROR = 0.1


class DeepVotingViews:
    """Each object at the trained scale. Its views after the first have a fixed random aspect ratio and scale error.

    Args:
        instances: The training objects.
        model: Gives the parts, the trained scale and the stride.
        views_per_instance: The number of views of each object.
        context: The margin around the object, in multiples of its short edge.
        sigma: The standard deviation of the Gaussian targets, in cells.
    """

    def __init__(
        self,
        instances: Sequence[ObjectInstance],
        model: DeepVotingDetector,
        views_per_instance: int,
        context: float,
        sigma: float,
    ) -> None:
        self.instances = instances
        self.part_names = list(model.parts)
        self.views_per_instance = views_per_instance
        self.sigma = sigma
        self.crops = [
            self._get_crop(instance, variant, model, context)
            for instance in instances
            for variant in range(views_per_instance)
        ]
        self.sizes = [crop.size for crop in self.crops]

    @staticmethod
    def _get_crop(instance: ObjectInstance, variant: int, model: DeepVotingDetector, context: float) -> CropTransform:
        margins = context * instance.short_edge * np.array([-1, -1, 1, 1])
        window = box_ops.clip_boxes(instance.box + margins, instance.sample.size)
        aspect_factor = scale_error = 1.0
        if variant > 0:
            noise = np.random.default_rng([instance.index, variant]).uniform(-1, 1, 2)
            aspect_factor, scale_error = np.exp(noise * (MAX_LOG_ASPECT_FACTOR, MAX_LOG_SCALE_ERROR)).tolist()
        short_edge = scale_error * min(box_ops.box_size(instance.box) * [aspect_factor, 1])
        scale = model.config.object_size / short_edge
        return CropTransform.from_scale(window, scale, model.backbone.stride, aspect_factor)

    def get_annotations(self, view_index: int, shape: tuple[int, int]) -> PartAnnotations:
        crop = self.crops[view_index]
        parts = self.instances[view_index // self.views_per_instance].get_parts_with_ignored_neighbors()
        boxes = crop.to_output_coordinates(get_part_boxes(parts)).tolist()
        view_parts = [part._replace(box=tuple(box)) for part, box in zip(parts, boxes, strict=True)]
        return get_part_annotations(view_parts, self.part_names, crop.size, shape)

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        sample = self.instances[view_index // self.views_per_instance].sample
        targets = build_part_targets(self.get_annotations(view_index, shape), len(self.part_names), shape, self.sigma)
        targets["valid_mask"] = torch.ones(shape, dtype=torch.bool)
        return self.crops[view_index].render(load_cached_image(sample)), targets


class ScaleViews:
    """Letterboxed views of each object, with a fixed random crop, aspect ratio, scale and flip."""

    def __init__(self, instances: Sequence[ObjectInstance], input_side: int, views_per_instance: int) -> None:
        self.instances = instances
        self.input_side = input_side
        self.views_per_instance = views_per_instance
        self.sizes = [(input_side, input_side)] * (len(instances) * views_per_instance)

    def _get_crop(self, instance: ObjectInstance, variant: int) -> CropTransform:
        rng = np.random.default_rng([instance.index, variant])
        margin_fractions = np.tile(rng.uniform(0, 1.6, 2), 2) * rng.uniform(0.6, 1.4, 4)
        margins = (instance.sample.image_box - instance.box) * margin_fractions.clip(max=1)
        window = box_ops.clip_boxes(instance.box + margins, instance.sample.size)
        width, height = (box_ops.box_size(window) * [np.exp(rng.uniform(-0.2, 0.35)), 1]).tolist()
        filled_fraction = min(1.0, float(np.exp(rng.uniform(-0.8, 0.5))))
        size = compute_letterboxed_size(width, height, self.input_side * filled_fraction)
        return CropTransform(tuple(window.tolist()), size, self.input_side, flip=bool(rng.integers(2)))

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        instance_index, variant = divmod(view_index, self.views_per_instance)
        instance = self.instances[instance_index]
        crop = self._get_crop(instance, variant)
        targets = {
            "object_boxes": torch.from_numpy(crop.to_output_coordinates(instance.box) / self.input_side).float(),
            "has_object": torch.tensor(instance.has_object),
        }
        return crop.render(load_cached_image(instance.sample)), targets
