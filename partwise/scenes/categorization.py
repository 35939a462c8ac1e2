"""The inputs of a categorizer: images, and the labeled samples of a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.io.images import Size, read_image
from partwise.scenes.detection import Part, get_part_fingerprint_fields

if TYPE_CHECKING:
    from torch import Tensor


class ImageSource(Protocol):
    @property
    def size(self) -> Size: ...

    @property
    def key(self) -> str:
        """Identifies the pixels in cache keys."""

    def load(self) -> Image.Image: ...


@dataclass(frozen=True, eq=False)
class InMemoryImage:
    """(3, H, W) uint8 RGB `pixels` on any device. Their features are never cached."""

    pixels: Tensor
    key = ""

    @property
    def size(self) -> Size:
        return self.pixels.shape[2], self.pixels.shape[1]

    def load(self) -> Image.Image:
        return Image.fromarray(self.pixels.permute(1, 2, 0).cpu().numpy())


@dataclass(frozen=True, eq=False)
class CategorizationSample:
    """A labeled image. Its pixels stay on disk until `load` is called.

    Attributes:
        path: The image file.
        size: The width and height of the result of `load`.
        digest: The hash of the file's bytes.
        labels: The categories to which it belongs.
        ignored: The categories for which it is neither positive nor negative, in training and in evaluation.
        objects: The object boxes, if the dataset has them. Only `PartTypes` and the part analysis read them.
        window: The `xyxy` crop that the sample consists of; None for the full image.
        id: Unique in a split.
        thumbnail: That of its `ImageInfo`; empty for a generated image.
    """

    path: Path
    size: Size
    digest: str
    labels: tuple[str, ...]
    ignored: tuple[str, ...] = ()
    objects: tuple[Part, ...] = ()
    window: tuple[int, int, int, int] | None = None
    id: int = 0
    thumbnail: bytes = b""

    @property
    def key(self) -> str:
        return f"{self.digest} {self.window}"

    @property
    def fingerprint_fields(self) -> tuple[Any, ...]:
        return self.key, self.labels, self.ignored, get_part_fingerprint_fields(self.objects)

    def load(self) -> Image.Image:
        image = read_image(self.path)
        return image.crop(self.window) if self.window else image


def get_signed_labels(samples: Sequence[CategorizationSample], categories: Sequence[str]) -> NDArray[np.int8]:
    """Return the (N, C) labels: +1, -1, or 0 to ignore. Labels that are not in `categories` are skipped."""
    signed_labels = np.full((len(samples), len(categories)), -1, np.int8)
    category_indices = {category: index for index, category in enumerate(categories)}
    for row, sample in zip(signed_labels, samples, strict=True):
        row[[category_indices[name] for name in sample.ignored if name in category_indices]] = 0
        row[[category_indices[name] for name in sample.labels if name in category_indices]] = 1
    return signed_labels
