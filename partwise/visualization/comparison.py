"""Several versions of one image side by side, each under a caption. All lengths are in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw

from partwise.visualization.layout import GRAY, LINE_HEIGHT
from partwise.visualization.text import collapse_whitespace, draw_text

GAP = 12
FONT_SIZE = 18
MIN_PANEL_WIDTH = 420  # The caption of a narrow image stays readable.


class Panel(NamedTuple):
    image: Image.Image
    heading: str
    notes: Sequence[str] = ()


def draw_panels(title: str, panels: Sequence[Panel]) -> Image.Image:
    """Draw `panels` in a row under `title`, with each one's heading above it and its notes below."""
    panel_width = max(MIN_PANEL_WIDTH, *(panel.image.width for panel in panels))
    image_top = GAP + 2 * LINE_HEIGHT
    notes_top = image_top + max(panel.image.height for panel in panels) + GAP
    height = notes_top + LINE_HEIGHT * max(len(panel.notes) for panel in panels)
    canvas = Image.new("RGB", (GAP + len(panels) * (panel_width + GAP), height), "white")
    draw = ImageDraw.Draw(canvas)

    title = collapse_whitespace(title)
    draw_text(draw, (GAP, GAP), title, FONT_SIZE, "la", color=GRAY, max_width=canvas.width - 2 * GAP)
    for panel_index, panel in enumerate(panels):
        left = GAP + panel_index * (panel_width + GAP)
        heading = collapse_whitespace(panel.heading)
        draw_text(draw, (left, GAP + LINE_HEIGHT), heading, FONT_SIZE, "la", bold=True, max_width=panel_width)
        canvas.paste(panel.image, (left, image_top))
        for line_index, note in enumerate(panel.notes):
            position = (left, notes_top + line_index * LINE_HEIGHT)
            draw_text(draw, position, collapse_whitespace(note), FONT_SIZE, "la", max_width=panel_width)
    return canvas
