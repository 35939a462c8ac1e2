"""A contact sheet of a dataset's samples, with their annotations. All lengths are in pixels."""

import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw

from partwise.io.images import rescale_image
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads
from partwise.scenes import CategorizationSample, DetectionSample, get_part_boxes
from partwise.visualization.labels import Label, draw_box_labels
from partwise.visualization.layout import GRAY
from partwise.visualization.text import draw_text, get_palette_color

CELL_SIZE = 380
COLUMN_COUNT = 4
GAP = 10
CAPTION_HEIGHT = 42
FONT_SIZE = 14
LABEL_FONT_SIZE = 11
MAX_LABELED_BOX_COUNT = 40  # More labels would cover the image.


def _draw_sample(sample: DetectionSample | CategorizationSample, colors: Mapping[str, tuple[int, ...]]) -> Image.Image:
    """Return the sample's image at the size of a cell, with the boxes of its parts."""
    scale_factor = CELL_SIZE / max(sample.size)
    if isinstance(sample, CategorizationSample):
        return rescale_image(sample.load(), scale_factor)

    canvas = rescale_image(sample.load_image(), scale_factor)
    draw = ImageDraw.Draw(canvas)
    parts = sample.parts
    boxes = box_ops.clip_boxes(get_part_boxes(parts), sample.size) * scale_factor
    has_labels = len(parts) <= MAX_LABELED_BOX_COUNT
    for part, box in zip(parts, boxes, strict=True):
        draw.rectangle(box.tolist(), outline=colors[part.name], width=2 if has_labels else 1)
    if not has_labels:
        return canvas
    labels = [Label(box, part.name, colors[part.name], LABEL_FONT_SIZE) for part, box in zip(parts, boxes, strict=True)]
    return draw_box_labels(canvas, labels)


def draw_sample_sheet(
    samples: Sequence[DetectionSample | CategorizationSample],
    captions: Sequence[tuple[str, str]],
    classes: Sequence[str],
) -> Image.Image:
    """Draw a grid of `samples`.

    Args:
        samples: At least one sample.
        captions: The two lines of text above each sample.
        classes: The index of a part's name in these determines its color.
    """
    colors = {name: get_palette_color(index) for index, name in enumerate(classes)}
    images = map_in_threads(lambda sample: _draw_sample(sample, colors), samples)
    cell_width = CELL_SIZE + GAP
    cell_height = CAPTION_HEIGHT + max(image.height for image in images) + GAP
    row_count = math.ceil(len(samples) / COLUMN_COUNT)
    canvas = Image.new("RGB", (GAP + min(len(samples), COLUMN_COUNT) * cell_width, row_count * cell_height), "white")
    draw = ImageDraw.Draw(canvas)

    for sample_index, (image, (title, subtitle)) in enumerate(zip(images, captions, strict=True)):
        row_index, column_index = divmod(sample_index, COLUMN_COUNT)
        left = GAP + column_index * cell_width
        top = row_index * cell_height
        draw_text(draw, (left, top + 12), title, FONT_SIZE, "lm", bold=True, max_width=CELL_SIZE)
        draw_text(draw, (left, top + 30), subtitle, FONT_SIZE, "lm", color=GRAY, max_width=CELL_SIZE)
        canvas.paste(image, (left, top + CAPTION_HEIGHT))
    return canvas
