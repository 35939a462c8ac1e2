"""Pasting of occluders, for the test protocol and for training."""

from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image

from partwise.io.images import Size


class OccluderPlacement(NamedTuple):
    """An occluder's grayscale `alpha`, rescaled to `size` and positioned with its top left at `corner`."""

    alpha: Image.Image
    corner: tuple[int, int]
    size: Size

    def render_mask(self) -> Image.Image:
        """Return a 1-bit mask of `size`, so that each pixel is either occluded or unchanged."""
        return self.alpha.resize(self.size, Image.Resampling.BILINEAR).convert("1", dither=Image.Dither.NONE)

    def paste_texture(self, image: Image.Image, texture: Image.Image) -> None:
        """Paste the RGB `texture`, which has `size`, onto `image` in place."""
        image.paste(texture, self.corner, self.render_mask())

    def paste_mask(self, occlusion_mask: Image.Image) -> None:
        """Add the occluded pixels to `occlusion_mask` in place."""
        occlusion_mask.paste(255, self.corner, self.render_mask())


def render_occlusion_mask(placements: Iterable[OccluderPlacement], image_size: Size) -> Image.Image:
    """Return a grayscale image that is 255 under `placements` and 0 elsewhere."""
    occlusion_mask = Image.new("L", image_size)
    for placement in placements:
        placement.paste_mask(occlusion_mask)
    return occlusion_mask
