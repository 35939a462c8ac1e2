"""Fonts, colors and text drawing that all figures share."""

from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from PIL import ImageDraw, ImageFont

Color = str | tuple[int, ...]

MAX_TEXT_LENGTH = 200  # Bounds the time to truncate a very long name.
LUMA_WEIGHTS = (0.3, 0.59, 0.11)
MAX_LUMA_FOR_WHITE_TEXT = 135


@cache
def get_font(size: int, bold: bool = False) -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans, which matplotlib bundles, at `size` pixels."""
    file_name = "DejaVuSans-Bold.ttf" if bold else "DejaVuSans.ttf"
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", file_name), size)


def get_palette_color(index: int) -> tuple[int, ...]:
    """Return an RGB color of `tab20`: the ten dark colors for the indices 0 to 9, then the ten light ones."""
    hue_index = index % 10
    shade_index = index // 10 % 2
    red, green, blue, _ = matplotlib.colormaps["tab20"](2 * hue_index + shade_index, bytes=True)
    return int(red), int(green), int(blue)


def get_text_color(background_color: tuple[int, ...]) -> str:
    """Return black or white, whichever is more legible on the RGB `background_color`."""
    return "black" if np.dot(background_color, LUMA_WEIGHTS) > MAX_LUMA_FOR_WHITE_TEXT else "white"


def collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def truncate_text(text: str, font: ImageFont.FreeTypeFont, max_width: float) -> str:
    """Return `text` on one line, shortened with an ellipsis if it is wider than `max_width` pixels."""
    text = collapse_whitespace(text)[:MAX_TEXT_LENGTH]
    if font.getlength(text) <= max_width:
        return text
    while text and font.getlength(f"{text}…") > max_width:
        text = text[:-1]
    return f"{text}…"


def draw_text(
    draw: ImageDraw.ImageDraw,
    position: tuple[float, float],
    text: str,
    size: int,
    anchor: str,
    *,
    color: Color = "black",
    bold: bool = False,
    max_width: float | None = None,
) -> None:
    """Draw `text` at a font `size` in pixels, truncated to `max_width` pixels if that is given.

    `anchor` is Pillow's alignment to `position`: l, m or r horizontally, then a (top), m or s (baseline) vertically.
    """
    font = get_font(size, bold)
    if max_width is not None:
        text = truncate_text(text, font, max_width)
    draw.text(position, text, fill=color, font=font, anchor=anchor)
