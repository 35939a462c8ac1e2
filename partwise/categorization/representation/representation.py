"""A region proposer and a feature extractor, which together map images to features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from partwise.backbones import Backbone
from partwise.categorization.representation.backbone_extractors import PooledRegionExtractor, WarpedCropExtractor
from partwise.categorization.representation.extractors import FeatureBatch, FeatureExtractor
from partwise.categorization.representation.hog import HOGExtractor
from partwise.categorization.representation.regions import (
    SEARCH_MAX_REGIONS,
    GridRegions,
    NoRegions,
    RegionProposer,
    SelectiveSearch,
)
from partwise.categorization.representation.resizing import resize_image
from partwise.errors import check_argument
from partwise.features.cache import compute_cache_key
from partwise.ops.boxes import Boxes
from partwise.runtime.precision import autocast_to
from partwise.scenes import InMemoryImage
from partwise.transforms.crop import MIN_SIDE_PIXELS

FeatureKind = Literal["pooled", "warped", "hog"]
RegionKind = Literal["grid", "selective_search"]

MAX_IMAGE_SIZE_PIXELS = 1536
MIN_GRID_SCALE = 0.02


class Representation(nn.Module):
    """Maps images to their region features and global features.

    Training calls `regions` and `extractor` separately, to cache their output. To customize the representation,
    replace either of them.
    """

    def __init__(self, regions: RegionProposer, extractor: FeatureExtractor) -> None:
        super().__init__()
        self.regions = regions
        self.extractor = extractor

    def extract_features(self, images: Sequence[Tensor], boxes: Sequence[Boxes]) -> FeatureBatch:
        """Return the features of (3, H, W) uint8 `images` for the (R, 4) `boxes` of each."""
        image_sizes = [InMemoryImage(image).size for image in images]
        with autocast_to(torch.float32, self.extractor.device):
            resized_images = [
                resize_image(image, self.extractor.get_input_size(image_size))
                for image, image_size in zip(images, image_sizes, strict=True)
            ]
            entries = self.extractor.encode(resized_images, boxes)
            return self.extractor.create_batch(entries, boxes, image_sizes)

    def forward(self, images: Sequence[Tensor], use_regions: bool = True) -> FeatureBatch:
        """Return the features of (3, H, W) uint8 `images`; only the global ones if `use_regions` is False."""
        proposer = self.regions if use_regions else NoRegions()
        boxes = proposer.propose_batch([InMemoryImage(image) for image in images])
        return self.extract_features(images, boxes)

    @torch.no_grad()
    def compute_output_hash(self) -> str:
        """Hash the extractor's output for a fixed image, which identifies an extractor with user-defined layers."""
        pixels = np.random.default_rng(0).integers(0, 256, (3, 120, 160), dtype=np.uint8)
        boxes = np.array([[0.0, 0.0, 160.0, 120.0], [20.0, 30.0, 90.0, 100.0]])
        features = self.extract_features([torch.from_numpy(pixels)], [boxes])
        outputs = (features.region_features, features.global_features)
        return compute_cache_key(*(output.cpu().numpy().tobytes() for output in outputs))


@dataclass(frozen=True)
class RepresentationConfig:
    """The settings of a stock representation. `CategorizationModule` documents the fields."""

    features: FeatureKind
    regions: RegionKind
    image_size: int
    grid_scales: Sequence[float]
    max_regions: int | None
    half_precision: bool

    def __post_init__(self) -> None:
        is_size_valid = MIN_SIDE_PIXELS <= self.image_size <= MAX_IMAGE_SIZE_PIXELS
        size_range = f"from {MIN_SIDE_PIXELS} to {MAX_IMAGE_SIZE_PIXELS}"
        check_argument(is_size_valid, "image_size", self.image_size, size_range)
        are_scales_valid = all(MIN_GRID_SCALE <= scale <= 1 for scale in self.grid_scales)
        check_argument(are_scales_valid, "grid_scales", self.grid_scales, f"from {MIN_GRID_SCALE} to 1 each")
        check_argument(self.max_regions is None or self.max_regions > 0, "max_regions", self.max_regions, "positive")

    @property
    def fingerprint(self) -> str:
        """Identifies the settings. Checkpoints store a hash of this text, so its format must not change."""
        return (
            f"Stages(features={self.features!r}, regions={self.regions!r}, image_size={self.image_size!r}, "
            f"grid_scales={self.grid_scales!r}, max_regions={self.max_regions!r}, "
            f"half_precision={self.half_precision!r})"
        )

    def create_regions(self) -> RegionProposer:
        if self.regions == "grid":
            return GridRegions(tuple(self.grid_scales), max_regions=self.max_regions)
        return SelectiveSearch(self.max_regions or SEARCH_MAX_REGIONS)

    def create_extractor(self, backbone: Backbone | None) -> FeatureExtractor:
        if backbone is None:
            return HOGExtractor()
        side_pixels = backbone.model.pretrained_cfg["input_size"][-1] if backbone.is_fixed_size else self.image_size
        extractor_class = PooledRegionExtractor if self.features == "pooled" else WarpedCropExtractor
        return extractor_class(backbone, side_pixels, self.half_precision)
