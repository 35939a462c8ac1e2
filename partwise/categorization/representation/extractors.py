"""The interface of the modules that compute an image's region features and its global feature."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from partwise.features.cache import CacheEntry, compute_cache_key
from partwise.io.images import Size
from partwise.ops.boxes import Boxes
from partwise.scenes import InMemoryImage

FLOAT16_BYTES = 2


class FeatureBatch(NamedTuple):
    """The features of B images, padded to R regions by repeating each image's last region.

    The padding does not change a maximum over regions, so responses need no mask.

    Attributes:
        boxes: (B, R, 4) `xyxy` regions in image pixels.
        region_features: (B, R, D) unit vectors.
        region_counts: The number of regions of each image before padding.
        global_features: (B, G).
    """

    boxes: Tensor
    region_features: Tensor
    region_counts: list[int]
    global_features: Tensor

    def unbind_regions(self) -> list[Tensor]:
        """Return each image's (region_count, D) features, without padding."""
        return [features[:count] for features, count in zip(self.region_features, self.region_counts, strict=True)]


def pad_boxes(boxes: Sequence[Boxes]) -> Boxes:
    """Stack each image's boxes into (B, R, 4) by repeating its last box. An image without boxes gets zeros."""
    max_count = max(len(image_boxes) for image_boxes in boxes)
    padded_boxes = np.zeros((len(boxes), max_count, 4))
    for padded_row, image_boxes in zip(padded_boxes, boxes, strict=True):
        padded_row[: len(image_boxes)] = image_boxes
        if len(image_boxes):
            padded_row[len(image_boxes) :] = image_boxes[-1]
    return padded_boxes


class FeatureExtractor(nn.Module):
    """Computes features in two stages: `encode` is expensive and cached during training, and `pool` is cheap.

    Attributes:
        feature_dim: D, the length of a region's feature.
        global_feature_dim: G, the length of the global feature.
        max_fit_images: The maximum number of training images that `fit` receives. If 0, it is not called.
    """

    feature_dim: int
    global_feature_dim: int
    max_fit_images = 0

    @property
    def device(self) -> torch.device:
        return next(self.buffers()).device

    @property
    def compute_dtype(self) -> torch.dtype:
        """The dtype of the backbone's forward pass and of the candidates' responses."""
        return torch.float32

    @property
    def cache_key(self) -> str:
        """Identifies all settings and weights that determine the output of `encode`."""
        raise NotImplementedError

    def fit(self, images: Iterable[Tensor], image_count: int) -> None:
        """Fit the extractor's state to `image_count` training images, each (3, H, W) uint8."""
        raise NotImplementedError

    def get_input_size(self, image_size: Size) -> Size:
        """Return the size to which an image is resized before `encode`."""
        return image_size

    def encode(self, images: Sequence[Tensor], boxes: Sequence[Boxes]) -> list[CacheEntry]:
        """Return each image's named float16 tensors on the extractor's device, including (G,) `global_features`.

        Args:
            images: (3, H, W) pixels of the size that `get_input_size` gives, on any device.
            boxes: Each image's (R, 4) regions, in pixels of the image before resizing.
        """
        raise NotImplementedError

    def pool(self, entries: Sequence[CacheEntry], boxes: Sequence[Boxes], image_sizes: Sequence[Size]) -> Tensor:
        """Return (B, R, D) float32 region features from the output of `encode`, padded as in `FeatureBatch`."""
        raise NotImplementedError

    def create_batch(
        self, entries: Sequence[CacheEntry], boxes: Sequence[Boxes], image_sizes: Sequence[Size]
    ) -> FeatureBatch:
        """Pool and stack the output of `encode`. The arguments are those of `pool`."""
        padded_boxes = torch.tensor(pad_boxes(boxes), dtype=torch.float32)
        return FeatureBatch(
            boxes=padded_boxes.to(self.device, non_blocking=self.device.type == "cuda"),
            region_features=self.pool(entries, boxes, image_sizes),
            region_counts=[len(image_boxes) for image_boxes in boxes],
            global_features=torch.stack([entry["global_features"] for entry in entries]).float(),
        )

    def get_entry_key(self, image_key: str, boxes: Boxes) -> str:
        """Return the part of an image's cache key that `cache_key` does not cover."""
        return compute_cache_key(image_key, boxes.tobytes())

    def estimate_entry_bytes(self, image_size: Size, region_count: int) -> int:
        """Return the size of one image's output of `encode`."""
        return FLOAT16_BYTES * (region_count * self.feature_dim + self.global_feature_dim)


class CropFeatureExtractor(FeatureExtractor):
    """An extractor that crops and encodes each region separately."""

    def encode_image(self, image: Image.Image, boxes: Boxes) -> CacheEntry:
        """Return (R, D) `region_features` and (G,) `global_features` in float16."""
        raise NotImplementedError

    def encode(self, images: Sequence[Tensor], boxes: Sequence[Boxes]) -> list[CacheEntry]:
        return [
            self.encode_image(InMemoryImage(image).load(), image_boxes)
            for image, image_boxes in zip(images, boxes, strict=True)
        ]

    def pool(self, entries: Sequence[CacheEntry], boxes: Sequence[Boxes], image_sizes: Sequence[Size]) -> Tensor:
        max_count = max(len(image_boxes) for image_boxes in boxes)
        padded_features = []
        for entry in entries:
            features = entry["region_features"]
            last_row = features[-1:] if len(features) else F.pad(features, (0, 0, 0, 1))
            padded_features.append(torch.cat([features, last_row.expand(max_count - len(features), -1)]))
        return torch.stack(padded_features).float()
