"""Region features from a frozen backbone: pooled from its feature map, or computed on warped crops."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from partwise.backbones import Backbone
from partwise.categorization.representation.extractors import (
    FLOAT16_BYTES,
    CropFeatureExtractor,
    FeatureExtractor,
    pad_boxes,
)
from partwise.categorization.representation.resizing import resize_pil_image
from partwise.features.cache import CacheEntry
from partwise.features.extraction import batch_by_size
from partwise.io.images import Size
from partwise.ops.boxes import Boxes
from partwise.ops.cells import compute_cell_coverage
from partwise.runtime.precision import autocast_to, get_compute_dtype
from partwise.runtime.threads import map_in_threads
from partwise.transforms.crop import MIN_SIDE_PIXELS

MAX_ASPECT_RATIO = 4  # A more elongated image is resized to this aspect ratio.
MAX_COVERAGE_ELEMENTS = 2**26  # Bounds the (images, regions, cells) tensor of one pooling product.


class BackboneExtractor(FeatureExtractor):
    """The global feature is the backbone's class token, if it has one, and the mean of its feature map."""

    def __init__(self, backbone: Backbone, half_precision: bool) -> None:
        super().__init__()
        self.backbone = backbone
        self.half_precision = half_precision
        self.global_feature_dim = 2 * backbone.channels if backbone.has_class_token else backbone.channels

    @property
    def compute_dtype(self) -> torch.dtype:
        return get_compute_dtype(self.device) if self.half_precision else torch.float32

    def run_backbone(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the float16 (B, h, w, D) feature maps and (B, G) global features of (B, 3, H, W) pixels."""
        with autocast_to(self.compute_dtype, self.device):
            feature_maps, class_tokens = self.backbone.compute_activations(pixels)
        feature_maps = feature_maps.float()

        global_features = F.normalize(feature_maps.mean(dim=(1, 2)))
        if class_tokens is not None:
            global_features = torch.cat([F.normalize(class_tokens.float()), global_features], dim=1)
        global_features = F.normalize(global_features)

        # One factor for each image keeps any backbone's activations within the range of float16.
        max_magnitudes = feature_maps.abs().amax(dim=(1, 2, 3), keepdim=True).clamp_min(1e-12)
        return (feature_maps / max_magnitudes).half(), global_features.half()


class PooledRegionExtractor(BackboneExtractor):
    """Runs the backbone once for each image. A region's feature is the mean of the cells that it covers.

    Args:
        backbone: Computes the feature map.
        side_pixels: An image is resized to about the area of a square with this side, keeping its aspect ratio.
        half_precision: Run the backbone in half precision where the hardware supports it.
    """

    def __init__(self, backbone: Backbone, side_pixels: int, half_precision: bool = True) -> None:
        super().__init__(backbone, half_precision)
        self.side_pixels = side_pixels
        self.feature_dim = backbone.channels

    @property
    def cache_key(self) -> str:
        return f"pooled {self.backbone.cache_key} {self.side_pixels} {self.compute_dtype}"

    def get_input_size(self, image_size: Size) -> Size:
        if self.backbone.is_fixed_size:
            return self.side_pixels, self.side_pixels
        aspect_ratio = np.clip(image_size[0] / image_size[1], 1 / MAX_ASPECT_RATIO, MAX_ASPECT_RATIO)
        width = max(MIN_SIDE_PIXELS, self.side_pixels * math.sqrt(aspect_ratio))
        height = max(MIN_SIDE_PIXELS, self.side_pixels / math.sqrt(aspect_ratio))
        stride = self.backbone.stride
        return round(width / stride) * stride, round(height / stride) * stride

    def get_entry_key(self, image_key: str, boxes: Boxes) -> str:
        return image_key  # The feature map does not depend on the regions.

    def estimate_entry_bytes(self, image_size: Size, region_count: int) -> int:
        cell_count = math.prod(self.get_input_size(image_size)) // self.backbone.stride**2
        return FLOAT16_BYTES * (cell_count * self.backbone.channels + self.global_feature_dim)

    def encode(self, images: Sequence[Tensor], boxes: Sequence[Boxes]) -> list[CacheEntry]:
        device = self.device
        input_sizes = [(image.shape[2], image.shape[1]) for image in images]
        entries: dict[int, CacheEntry] = {}
        for image_indices in batch_by_size(input_sizes, device):
            pixels = [images[index].to(device, non_blocking=device.type == "cuda") for index in image_indices]
            feature_maps, global_features = self.run_backbone(torch.stack(pixels))
            for row, image_index in enumerate(image_indices):
                entries[image_index] = {"feature_map": feature_maps[row], "global_features": global_features[row]}
        return [entries[index] for index in range(len(images))]

    def pool(self, entries: Sequence[CacheEntry], boxes: Sequence[Boxes], image_sizes: Sequence[Size]) -> Tensor:
        device = self.device
        padded_boxes = pad_boxes(boxes)
        region_count = padded_boxes.shape[1]
        indices_by_shape = defaultdict(list)
        for image_index, entry in enumerate(entries):
            indices_by_shape[tuple(entry["feature_map"].shape[:2])].append(image_index)

        pooled: dict[int, Tensor] = {}
        for (height, width), group_indices in indices_by_shape.items():
            batch_size = max(1, MAX_COVERAGE_ELEMENTS // max(1, region_count * height * width))
            for start in range(0, len(group_indices), batch_size):
                image_indices = group_indices[start : start + batch_size]
                image_extents = np.tile([image_sizes[index] for index in image_indices], 2)[:, None]
                boxes_cells = padded_boxes[image_indices] * (width, height, width, height) / image_extents
                flat_boxes = torch.tensor(boxes_cells.reshape(-1, 4), dtype=torch.float32)
                flat_boxes = flat_boxes.to(device, non_blocking=device.type == "cuda")
                coverage = compute_cell_coverage(flat_boxes, height, width)
                coverage = coverage.view(len(image_indices), region_count, height * width)
                feature_maps = torch.stack([entries[index]["feature_map"] for index in image_indices])
                region_sums = coverage @ feature_maps.float().flatten(1, 2)
                pooled.update(zip(image_indices, region_sums, strict=True))
        return F.normalize(torch.stack([pooled[index] for index in range(len(entries))]), dim=2)


class WarpedCropExtractor(BackboneExtractor, CropFeatureExtractor):
    """Runs the backbone on each region, resized to a square of `side_pixels`, as in the paper."""

    def __init__(self, backbone: Backbone, side_pixels: int, half_precision: bool = True) -> None:
        super().__init__(backbone, half_precision)
        self.side_pixels = side_pixels // backbone.patch_size * backbone.patch_size
        self.feature_dim = self.global_feature_dim

    @property
    def cache_key(self) -> str:
        return f"warped {self.backbone.cache_key} {self.side_pixels} {self.compute_dtype}"

    def encode_image(self, image: Image.Image, boxes: Boxes) -> CacheEntry:
        crop_boxes = np.vstack([(0, 0, *image.size), boxes])
        crop_size = (self.side_pixels, self.side_pixels)
        feature_batches = []
        for crop_indices in batch_by_size([crop_size] * len(crop_boxes), self.device):
            crops = map_in_threads(partial(resize_pil_image, image, crop_size), list(crop_boxes[crop_indices]))
            _, crop_features = self.run_backbone(torch.stack(crops).to(self.device))
            feature_batches.append(crop_features)
        features = torch.cat(feature_batches)
        # safetensors rejects two tensors that share memory.
        return {"global_features": features[0].clone(), "region_features": features[1:]}
