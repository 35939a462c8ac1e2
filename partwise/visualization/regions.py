"""Region thumbnails, and the gallery of parts with their best matches (No Spare Parts, Figures 11 and 12)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.visualization.text import draw_text

THUMBNAIL_SIZE = 112
CONTEXT_FACTOR = 1.25  # Side of the crop, relative to the box's long side
MIN_CROP_FRACTION = 0.3  # Of the image's mean side. A small region is not recognizable without context.
OUTLINE_COLOR = (255, 214, 0)
MIN_GALLERY_WIDTH = 700  # Fits the title.


class GalleryEntry(NamedTuple):
    """A part's caption, its thumbnail, and thumbnails of its best matches."""

    caption: str
    part: Image.Image
    matches: Sequence[Image.Image]


def crop_thumbnail(image: Image.Image, box: Boxes) -> Image.Image:
    """Return a square of `THUMBNAIL_SIZE` pixels that shows the (4,) `box`, outlined, with some context."""
    min_crop_side = MIN_CROP_FRACTION * math.sqrt(image.width * image.height)
    crop_side = max(CONTEXT_FACTOR * box_ops.box_size(box).max(), min_crop_side)
    crop_size = np.minimum(crop_side, image.size)
    crop_origin = (box_ops.box_center(box) - crop_size / 2).clip(0, image.size - crop_size)
    crop_box = box_ops.clip_boxes(np.concatenate([crop_origin, crop_origin + crop_size]), image.size)

    output_size = np.maximum(1, np.round(crop_size * THUMBNAIL_SIZE / crop_size.max())).astype(int)
    crop = image.resize(tuple(output_size.tolist()), box=tuple(crop_box.tolist()), reducing_gap=2)
    outline_box = (box - np.tile(crop_origin, 2)) * np.tile(output_size / crop_size, 2)
    outline_box = box_ops.clip_boxes(outline_box, (crop.width - 1, crop.height - 1))
    ImageDraw.Draw(crop).rectangle(outline_box.tolist(), outline=OUTLINE_COLOR, width=2)

    thumbnail = Image.new("RGB", (THUMBNAIL_SIZE, THUMBNAIL_SIZE), "white")
    thumbnail.paste(crop, ((THUMBNAIL_SIZE - crop.width) // 2, (THUMBNAIL_SIZE - crop.height) // 2))
    return thumbnail


def draw_gallery(entries: Sequence[GalleryEntry], num_columns: int = 3) -> Image.Image:
    """Draw `entries` in a grid, in row-major order."""
    margin = 14
    header_height = 44
    caption_height = 26
    thumbnail_stride = THUMBNAIL_SIZE + 4
    max_match_count = max(len(entry.matches) for entry in entries)
    entry_width = (1 + max_match_count) * thumbnail_stride + 40
    entry_height = caption_height + THUMBNAIL_SIZE + margin
    num_columns = min(num_columns, len(entries))
    num_rows = math.ceil(len(entries) / num_columns)

    width = max(MIN_GALLERY_WIDTH, num_columns * entry_width)
    canvas = Image.new("RGB", (width, header_height + num_rows * entry_height), "white")
    draw = ImageDraw.Draw(canvas)
    title = "Each training part (left), and its best matches in the test set"
    draw_text(draw, (margin, header_height / 2), title, 18, "lm")

    for entry_index, entry in enumerate(entries):
        row_index, column_index = divmod(entry_index, num_columns)
        left = margin + column_index * entry_width
        top = header_height + row_index * entry_height
        draw_text(draw, (left, top + caption_height / 2), entry.caption, 14, "lm", max_width=entry_width - 30)
        canvas.paste(entry.part, (left, top + caption_height))
        matches_left = left + thumbnail_stride + 12
        for match_index, match in enumerate(entry.matches):
            canvas.paste(match, (matches_left + match_index * thumbnail_stride, top + caption_height))
    return canvas
