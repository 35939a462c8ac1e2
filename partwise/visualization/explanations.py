"""Figures of a categorizer's predictions, and of the terms that sum to a score. All lengths are in pixels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageOps

from partwise.io.images import rescale_image
from partwise.ops.boxes import Boxes
from partwise.visualization.layout import (
    GRAY,
    HEADER_HEIGHT,
    LINE_HEIGHT,
    MARGIN,
    draw_badge,
    draw_badges,
    draw_score_summary,
    get_score_summary_height,
)
from partwise.visualization.regions import THUMBNAIL_SIZE, crop_thumbnail
from partwise.visualization.text import draw_text, get_palette_color

IMAGE_LONG_SIDE = 720
PANEL_WIDTH = 560
MIN_LABELS_WIDTH = 400
THUMBNAIL_STRIDE = THUMBNAIL_SIZE + 10
OUTLINE_WIDTH = 3


class RegionCue(NamedTuple):
    """An image region that contributes to a category's score.

    Attributes:
        box: (4,) `xyxy` box of the region.
        contribution: Its term of the score.
        num_parts: Number of parts whose best match is this region.
        part: Thumbnail of the part that contributes most.
        source: The category of that part's training image, or "" if it has none.
    """

    box: Boxes
    contribution: float
    num_parts: int
    part: Image.Image
    source: str


def _draw_annotated_image(image: Image.Image, cues: Sequence[RegionCue]) -> Image.Image:
    """Return a resized copy of `image` with a numbered box for each cue."""
    scale_factor = IMAGE_LONG_SIDE / max(image.size)
    canvas = rescale_image(image, scale_factor)
    draw = ImageDraw.Draw(canvas)
    boxes = [(cue.box * scale_factor).tolist() for cue in cues]
    for cue_index in reversed(range(len(cues))):  # The first cue is drawn last, on top.
        draw.rectangle(boxes[cue_index], outline=get_palette_color(cue_index), width=OUTLINE_WIDTH)
    draw_badges(draw, [box[:2] for box in boxes])
    return canvas


def _draw_cue_row(canvas: Image.Image, image: Image.Image, cue: RegionCue, cue_index: int, left: int, top: int) -> None:
    """Draw the region's thumbnail, the matching part, its source and the contribution."""
    thumbnail = ImageOps.crop(crop_thumbnail(image, cue.box), OUTLINE_WIDTH)
    canvas.paste(ImageOps.expand(thumbnail, OUTLINE_WIDTH, get_palette_color(cue_index)), (left, top))
    canvas.paste(cue.part, (left + THUMBNAIL_STRIDE, top))
    draw = ImageDraw.Draw(canvas)
    draw_badge(draw, left, top, cue_index)

    text_left = left + 2 * THUMBNAIL_STRIDE + 4
    baseline = top + THUMBNAIL_SIZE / 2 - 4
    draw_text(draw, (text_left, baseline), f"from {cue.source or 'no category'}", 16, "ls", max_width=230)
    if cue.num_parts > 1:
        draw_text(draw, (text_left, baseline + 22), f"and {cue.num_parts - 1} more matching here", 14, "ls", color=GRAY)
    draw_text(draw, (left + PANEL_WIDTH, baseline), f"{cue.contribution:+.2f}", 18, "rs", bold=True)


def draw_explanation(
    image: Image.Image, category: str, score: float, cues: Sequence[RegionCue], other_terms: Mapping[str, float]
) -> Image.Image:
    """Draw `image` with its `cues`, next to a table in which the cues and `other_terms` sum to `score`."""
    annotated_image = _draw_annotated_image(image, cues)
    panel_left = annotated_image.width + 2 * MARGIN
    panel_right = panel_left + PANEL_WIDTH
    cues_height = len(cues) * THUMBNAIL_STRIDE
    content_height = max(annotated_image.height, cues_height + get_score_summary_height(other_terms))
    canvas = Image.new("RGB", (panel_right + MARGIN, HEADER_HEIGHT + content_height + MARGIN), "white")
    canvas.paste(annotated_image, (MARGIN, HEADER_HEIGHT))

    draw = ImageDraw.Draw(canvas)
    draw_text(draw, (MARGIN, HEADER_HEIGHT / 2), category, 26, "lm", bold=True, max_width=annotated_image.width)
    if cues:
        draw_text(draw, (panel_left, HEADER_HEIGHT - 8), "Here", 14, "ls", color=GRAY)
        draw_text(draw, (panel_left + THUMBNAIL_STRIDE, HEADER_HEIGHT - 8), "Training part", 14, "ls", color=GRAY)
    for cue_index, cue in enumerate(cues):
        _draw_cue_row(canvas, image, cue, cue_index, panel_left, HEADER_HEIGHT + cue_index * THUMBNAIL_STRIDE)
    draw_score_summary(draw, panel_left, panel_right, HEADER_HEIGHT + cues_height, other_terms, score)
    return canvas


def draw_labels(image: Image.Image, scores: Mapping[str, float]) -> Image.Image:
    """Draw `image` below a list of categories and their `scores`. The first category is bold."""
    resized_image = _draw_annotated_image(image, cues=[])
    list_height = MARGIN + len(scores) * LINE_HEIGHT
    width = max(resized_image.width, MIN_LABELS_WIDTH)
    canvas = Image.new("RGB", (width, list_height + resized_image.height), "white")
    canvas.paste(resized_image, (0, list_height))

    draw = ImageDraw.Draw(canvas)
    for rank, (category, score) in enumerate(scores.items()):
        center_y = MARGIN / 2 + (rank + 0.5) * LINE_HEIGHT
        is_first = rank == 0
        draw_text(draw, (90, center_y), f"{score:+.2f}", 18, "rm", bold=is_first)
        draw_text(draw, (104, center_y), category, 18, "lm", bold=is_first, max_width=width - 110)
    return canvas


def stack_images(images: Sequence[Image.Image]) -> Image.Image:
    """Concatenate `images` vertically, left-aligned on a white background."""
    width = max(image.width for image in images)
    height = sum(image.height for image in images)
    canvas = Image.new("RGB", (width, height), "white")
    top = 0
    for image in images:
        canvas.paste(image, (0, top))
        top += image.height
    return canvas
