"""Bicubic resizing of images and image regions, with Pillow's antialiasing on every device."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from partwise.io.images import Size
from partwise.ops.boxes import Boxes
from partwise.ops.resampling import bicubic, crop_and_resize
from partwise.scenes import InMemoryImage


def image_to_tensor(image: Image.Image) -> Tensor:
    """Return the (3, H, W) uint8 pixels of an RGB image."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def resize_pil_image(image: Image.Image, size: Size, box: Boxes | None = None) -> Tensor:
    """Return the (3, height, width) uint8 pixels of `image`, or of its `xyxy` region `box`, resized to `size`."""
    region = None if box is None else tuple(box.tolist())
    return image_to_tensor(image.resize(size, Image.Resampling.BICUBIC, box=region, reducing_gap=3))


def resize_image(image: Tensor, size: Size) -> Tensor:
    """Resize (3, H, W) uint8 pixels to `size` on their device. The result has integer values from 0 to 255."""
    source = InMemoryImage(image)
    if source.size == size:
        return image
    width, height = size
    if torch.compiler.is_exporting():
        return crop_and_resize([image], size, kernel=bicubic)[0]
    if image.is_cuda:
        resized = F.interpolate(image[None].float(), (height, width), mode="bicubic", antialias=True)
        return resized[0].round().clamp(0, 255).to(torch.uint8)
    return resize_pil_image(source.load(), size)
