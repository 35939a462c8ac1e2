"""Storage of the features and targets of a fixed set of training views."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from partwise.backbones import Backbone
from partwise.errors import InputError
from partwise.features.cache import TensorCache
from partwise.features.extraction import FEATURE_MAP_KEY
from partwise.io.images import Size
from partwise.ops.padding import pad_and_stack

TensorDict = dict[str, Tensor]
FeatureMapShapes = dict[Size, tuple[int, int]]


class ViewSource(Protocol):
    """A picklable, fixed sequence of augmented images.

    Attributes:
        sizes: The width and height of each view.
    """

    sizes: list[Size]

    def render_view(self, view_index: int, shape: tuple[int, int]) -> tuple[Image.Image, TensorDict]:
        """Return a view's image, and its targets on a feature map of (H, W) `shape`. Zero must be valid padding."""


def collate_tensors(items: Sequence[TensorDict]) -> TensorDict:
    """Zero-pad and stack the tensors of each key, in their own dtype."""
    with torch.autocast("cpu", enabled=False):  # Under bfloat16 autocast, `stack` rejects float16 tensors.
        return {key: pad_and_stack([item[key] for item in items]) for key in items[0]}


class ViewStore:
    """Builds batches of views.

    Attributes:
        is_on_device: Whether its tensors are in the memory of the training device.
    """

    is_on_device = False

    def get_batch(self, view_indices: Sequence[int]) -> dict[str, Any]:
        """Return the zero-padded, stacked targets, with (B, H, W, D) `features` or a list of (3, H, W) `images`."""
        raise NotImplementedError


class DeviceViewStore(ViewStore):
    """Keeps features and targets on the training device."""

    is_on_device = True

    def __init__(self, views: Sequence[TensorDict]) -> None:
        self.views = views

    def get_batch(self, view_indices: Sequence[int]) -> dict[str, Any]:
        return collate_tensors([self.views[view_index] for view_index in view_indices])


class CachedViewStore(ViewStore):
    """Keeps the targets in host memory, and reads the features from cache entries that have been verified."""

    def __init__(self, targets: Sequence[TensorDict], cache_keys: Sequence[str], cache: TensorCache) -> None:
        self.targets = targets
        self.cache_keys = cache_keys
        self.cache = cache

    def _read_features(self, view_index: int) -> Tensor:
        entry = self.cache.get(self.cache_keys[view_index], verify=False)
        if entry is None:
            raise InputError(f"{self.cache.root}: features were deleted during training. Run the command again.")
        return entry[FEATURE_MAP_KEY]

    def get_batch(self, view_indices: Sequence[int]) -> dict[str, Any]:
        return collate_tensors(
            [self.targets[index] | {"features": self._read_features(index)} for index in view_indices]
        )


class ImageViewStore(ViewStore):
    """Renders views for each batch, for a backbone that is fine-tuned or whose features are not stored."""

    def __init__(self, source: ViewSource, shapes: FeatureMapShapes) -> None:
        self.source = source
        self.shapes = shapes

    def get_batch(self, view_indices: Sequence[int]) -> dict[str, Any]:
        views = [self.source.render_view(index, self.shapes[self.source.sizes[index]]) for index in view_indices]
        images = [torch.from_numpy(np.array(image)).permute(2, 0, 1) for image, _ in views]
        return collate_tensors([targets for _, targets in views]) | {"images": images}


def add_features(batch: dict[str, Any], backbone: Backbone) -> TensorDict:
    """Return a `ViewStore` batch with `features`, which are computed if it has `images` instead."""
    if "features" in batch:
        return batch
    images = batch["images"]
    if len({image.shape for image in images}) == 1:
        features = backbone(torch.stack(images))
    else:
        features = pad_and_stack([backbone(image[None])[0] for image in images])
    return batch | {"features": features}
