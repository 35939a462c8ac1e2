"""Conversion of images with 16 or 32 bits in a channel to 8 bits."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ImageFile

MAX_UINT16 = 65535
UINT16_PER_UINT8 = 257
MAX_NARROW_RANGE = 2**14  # 14-bit data fits, and fixed scaling would leave it at most 64 levels.

# Pillow keeps the high byte of 16-bit color. Decoding with the opposite byte order gives the low byte.
NON_NATIVE_BYTE_ORDER = "B" if sys.byteorder == "little" else "L"
LOW_BYTE_RAW_MODES = {
    f"{mode};16{byte_order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBA")
    for byte_order, opposite_order in (("B", "L"), ("L", "B"), ("N", NON_NATIVE_BYTE_ORDER))
}


def _get_raw_mode(decoder_args: Any) -> Any:
    return decoder_args[0] if isinstance(decoder_args, tuple) and decoder_args else decoder_args


def has_16_bit_color(image: ImageFile.ImageFile) -> bool:
    """Return whether `image`, which must not be loaded yet, stores RGB or RGBA with 16 bits in a channel."""
    is_candidate = image.format in ("PNG", "TIFF") and bool(image.tile)
    return is_candidate and _get_raw_mode(image.tile[0].args) in LOW_BYTE_RAW_MODES


def select_low_bytes(image: ImageFile.ImageFile) -> None:
    """Make `image`, for which `has_16_bit_color` holds, decode to the low byte of each value."""
    tiles = []
    for tile in image.tile:
        raw_mode = LOW_BYTE_RAW_MODES[_get_raw_mode(tile.args)]
        decoder_args = (raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
        tiles.append(tile._replace(args=decoder_args))
    image.tile = tiles


def _compute_value_range(pixels: NDArray[np.integer]) -> tuple[int, int]:
    """Return the extremes that a 2 x 2 block reaches, so that dead and hot pixels do not count, or else all pixels'."""
    if min(pixels.shape[:2]) >= 2:
        block_corners = [pixels[:-1, :-1], pixels[:-1, 1:], pixels[1:, :-1], pixels[1:, 1:]]
        low = int(np.maximum.reduce(block_corners).min())
        high = int(np.minimum.reduce(block_corners).max())
        if low < high:
            return low, high
    return int(pixels.min()), int(pixels.max())


def convert_to_8_bits(pixels: NDArray[np.integer]) -> NDArray[np.uint8]:
    """Map 0 to 65,535 onto 0 to 255, or stretch the image's own range if that is narrow or lies outside.

    Args:
        pixels: (H, W) or (H, W, 3) values. Thermal, medical and machine vision cameras use few of the 16 bits.
    """
    low, high = _compute_value_range(pixels)
    is_narrow = high - low < MAX_NARROW_RANGE and bool((pixels % UINT16_PER_UINT8).any())  # Else it was 8-bit data.
    exceeds_16_bits = low < 0 or high > MAX_UINT16
    if low == high or not (is_narrow or exceeds_16_bits):
        low, high = 0, MAX_UINT16
    scaled_pixels = (pixels - np.float32(low)) / np.float32((high - low) / 255)
    return scaled_pixels.round().clip(0, 255).astype(np.uint8)
