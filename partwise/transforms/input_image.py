"""Conversion of a decoded image to a detector's input tensor."""

import math
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from partwise.io.images import Size

MAX_SIDE_PIXELS = 8192  # The memory of a network's resampling weights is proportional to the side.


class InputScale(NamedTuple):
    """The original image's size, and the integer factor by which the input tensor is smaller."""

    image_size: Size
    reduction: int


def prepare_input_image(image: Image.Image, max_pixels: int) -> tuple[Tensor, InputScale]:
    """Return a (3, H, W) uint8 tensor, downscaled by the largest integer factor that leaves at least `max_pixels`."""
    reduction = max(math.isqrt(image.width * image.height // max_pixels), math.ceil(max(image.size) / MAX_SIDE_PIXELS))
    reduced_image = image if reduction == 1 else image.reduce(reduction)
    return torch.from_numpy(np.array(reduced_image)).permute(2, 0, 1), InputScale(image.size, reduction)
