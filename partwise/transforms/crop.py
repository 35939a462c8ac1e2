"""Cropping, rescaling and padding of an image for a backbone."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageStat

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

MAX_PIXELS = 3_000_000  # VGG-16 needs about 2 GB for an input of this size.
FILL_COLOR = (124, 116, 104)  # ImageNet's mean
MIN_SIDE_PIXELS = 96  # Some backbones reject smaller inputs.


def compute_scaled_size(width: float, height: float, scale: float, stride: int) -> Size:
    """Multiply a size by about `scale`, to a multiple of `stride` from `MIN_SIDE_PIXELS` a side to `MAX_PIXELS`."""
    scale = min(scale, math.sqrt(MAX_PIXELS / (width * height)))
    min_cell_count = math.ceil(MIN_SIDE_PIXELS / stride)
    column_count = max(round(width * scale / stride), min_cell_count)
    row_count = max(round(height * scale / stride), min_cell_count)
    return column_count * stride, row_count * stride


def compute_letterboxed_size(width: float, height: float, long_edge: float) -> Size:
    """Rescale a size so that its longer side is `long_edge`."""
    current_long_edge = max(width, height)
    return max(1, round(width * long_edge / current_long_edge)), max(1, round(height * long_edge / current_long_edge))


@dataclass(frozen=True)
class CropTransform:
    """Crops a window of an image and rescales it.

    Attributes:
        window: `xyxy` in the image. Regions outside the image are filled with `FILL_COLOR`.
        size: The width and height that the window is rescaled to.
        letterbox_size: If set, the result is centered on a square of this side, filled with its mean color.
        flip: Flip the result horizontally.
    """

    window: tuple[float, ...]
    size: Size
    letterbox_size: int | None = None
    flip: bool = False

    @classmethod
    def from_scale(cls, window: Boxes, scale: float, stride: int, aspect_factor: float = 1) -> Self:
        """Rescale a (4,) `window` by about `scale`, and its width by `aspect_factor` as well."""
        width, height = box_ops.box_size(window).tolist()
        return cls(tuple(window.tolist()), compute_scaled_size(width * aspect_factor, height, scale, stride))

    @property
    def output_size(self) -> Size:
        return self.size if self.letterbox_size is None else (self.letterbox_size, self.letterbox_size)

    @property
    def padding(self) -> Size:
        """The letterbox's left and top padding, in pixels."""
        return (self.output_size[0] - self.size[0]) // 2, (self.output_size[1] - self.size[1]) // 2

    @property
    def scale_factors(self) -> Boxes:
        """(4,) output pixels per image pixel, for each coordinate of a box."""
        return np.tile(np.array(self.size) / box_ops.box_size(np.array(self.window)), 2)

    def _crop_and_resize(self, image: Image.Image) -> Image.Image:
        window = np.array(self.window)
        clipped_window = box_ops.clip_boxes(window, image.size)
        if (clipped_window == window).all():
            return image.resize(self.size, Image.Resampling.BILINEAR, box=tuple(window.tolist()), reducing_gap=3)

        origin = np.tile(window[:2], 2)
        canvas = Image.new("RGB", self.size, FILL_COLOR)
        output_box = ((clipped_window - origin) * self.scale_factors).round()
        left, top, right, bottom = output_box.astype(int).tolist()
        if right > left and bottom > top:
            source_box = box_ops.clip_boxes(output_box / self.scale_factors + origin, image.size)
            inner_transform = CropTransform(tuple(source_box.tolist()), (right - left, bottom - top))
            canvas.paste(inner_transform._crop_and_resize(image), (left, top))
        return canvas

    def render(self, image: Image.Image) -> Image.Image:
        output = self._crop_and_resize(image)
        if self.letterbox_size is not None:
            mean_color = tuple(round(channel_mean) for channel_mean in ImageStat.Stat(output).mean)
            canvas = Image.new("RGB", self.output_size, mean_color)
            canvas.paste(output, self.padding)
            output = canvas
        return output.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.flip else output

    def to_output_coordinates(self, boxes: Boxes) -> Boxes:
        scaled_boxes = (boxes - np.tile(self.window[:2], 2)) * self.scale_factors
        return self._flip_boxes(scaled_boxes + np.tile(self.padding, 2))

    def to_image_coordinates(self, boxes: Boxes) -> Boxes:
        scaled_boxes = self._flip_boxes(boxes) - np.tile(self.padding, 2)
        return scaled_boxes / self.scale_factors + np.tile(self.window[:2], 2)

    def _flip_boxes(self, boxes: Boxes) -> Boxes:
        return box_ops.flip_boxes(boxes, self.output_size[0]) if self.flip else boxes
