"""Detections drawn on their image, and contact sheets of such images. All lengths are in pixels."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from partwise.io.images import rescale_image
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.visualization.labels import Label, draw_box_labels
from partwise.visualization.text import Color, draw_text, get_palette_color

LONG_SIDE_RANGE = (800, 1600)  # Small images are enlarged so that the labels fit.
MIN_FONT_SIZE = 11


class DrawableDetections(Protocol):
    """The N detections of one image."""

    @property
    def boxes(self) -> Boxes:
        """(N, 4) `xyxy` boxes."""

    @property
    def labels(self) -> Sequence[str]:
        """The part name of each detection."""

    @property
    def ranking_scores(self) -> NDArray[np.float64]:
        """(N,) values to show in the labels."""

    @property
    def visible(self) -> NDArray[np.bool_] | None:
        """(N,) mask of the parts that are not occluded, or None if that is unknown."""

    def above(self, threshold: float | None, /) -> Self:
        """Return the detections whose ranking score is at least `threshold`, or a default threshold for None."""


def _draw_dashed_rectangle(draw: ImageDraw.ImageDraw, box: Boxes, color: Color, line_width: int) -> None:
    left, top, right, bottom = box
    corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)])
    for start, end in pairwise(corners):
        edge_length = np.abs(end - start).max()
        dash_count = max(2, round(edge_length / (6 * line_width)))
        for dash in np.linspace(start, end, 2 * dash_count).reshape(dash_count, 4):
            draw.line(dash.tolist(), fill=color, width=line_width)


def draw_detections(
    image: Image.Image, detections: DrawableDetections, part_names: Sequence[str], threshold: float | None = None
) -> Image.Image:
    """Return a resized copy of `image` with `detections.above(threshold)`. Occluded parts have dashed boxes.

    The index of a label in `part_names` determines its color.
    """
    long_side = max(image.size)
    scale_factor = float(np.clip(long_side, *LONG_SIDE_RANGE)) / long_side
    canvas = rescale_image(image, scale_factor)
    draw = ImageDraw.Draw(canvas)

    detections = detections.above(threshold)
    boxes = detections.boxes * scale_factor
    colors = [get_palette_color(part_names.index(label)) for label in detections.labels]
    # Small boxes get small labels, which cover less of them.
    font_sizes = 0.3 * scale_factor * np.sqrt(box_ops.box_area(detections.boxes))
    font_sizes = font_sizes.clip(MIN_FONT_SIZE, max(canvas.size) / 52).astype(int).tolist()

    for index, (box, color, font_size) in enumerate(zip(boxes, colors, font_sizes, strict=True)):
        line_width = font_size // 5
        if detections.visible is None or detections.visible[index]:
            draw.rectangle(box.tolist(), outline=color, width=line_width)
        else:
            _draw_dashed_rectangle(draw, box, color, line_width)

    labels = [
        Label(boxes[index], detections.labels[index], colors[index], font_sizes[index], f" {score:.2f}")
        for index, score in enumerate(detections.ranking_scores)
    ]
    return draw_box_labels(canvas, labels)


def draw_contact_sheet(
    rows: Sequence[Sequence[Image.Image]], headings: Sequence[str], cell_size: int = 560
) -> Image.Image:
    """Draw a grid of images with one heading per column. Images are shrunk to fit a square of `cell_size`."""
    gap = 8
    header_height = 40
    row_heights = []
    for row in rows:
        scaled_heights = [round(cell_size * image.height / image.width) for image in row]
        row_heights.append(min(cell_size, max(scaled_heights)) + gap)
    canvas = Image.new("RGB", (len(headings) * (cell_size + gap) + gap, header_height + sum(row_heights)), "white")
    draw = ImageDraw.Draw(canvas)

    for column_index, heading in enumerate(headings):
        left = gap + column_index * (cell_size + gap)
        draw_text(draw, (left + cell_size / 2, header_height / 2), heading, 20, "mm")
        top = header_height
        for row, row_height in zip(rows, row_heights, strict=True):
            thumbnail = row[column_index].copy()
            thumbnail.thumbnail((cell_size, cell_size), Image.Resampling.LANCZOS)
            canvas.paste(thumbnail, (left + (cell_size - thumbnail.width) // 2, top))
            top += row_height
    return canvas
