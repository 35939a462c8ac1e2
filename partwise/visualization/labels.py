"""Labels of boxes that stay inside the image and do not overlap. All lengths are in pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.visualization.text import draw_text, get_font, get_text_color, truncate_text

SEARCH_RADII = (0, 3, 12)  # In label heights. Most labels need only the first.
MAX_LABEL_COUNT = 100  # More labels would cover the image.
NOTE_FONT_SIZE = 12


class Label(NamedTuple):
    """The label of a (4,) `xyxy` box. `name` is truncated if necessary, but `suffix` never is."""

    box: Boxes
    name: str
    color: tuple[int, ...]
    font_size: int
    suffix: str = ""


def _list_candidates(box: Boxes, label_size: NDArray[np.float64], image_size: Size, radius: int) -> Boxes:
    """Return (N, 4) positions for the label of `box`: at its corners, and then up to `radius` label heights away."""
    left, top, right, bottom = box
    width, height = label_size
    corner_tops = (top - height, bottom, top, bottom - height)  # Outside the box first
    corners = np.array([(x, y) for x in (left, right - width) for y in corner_tops])
    steps = height * np.arange(-radius, radius + 1)
    horizontal_steps = steps[::3]  # A label is several times as wide as it is high.
    offsets = np.stack(np.meshgrid(horizontal_steps, steps), axis=-1).reshape(-1, 2)
    offsets = offsets[np.linalg.norm(offsets, axis=1).argsort(kind="stable")]
    top_lefts = (offsets[:, None] + corners).reshape(-1, 2).round().clip(0, np.maximum(image_size - label_size, 0))
    return np.hstack([top_lefts, top_lefts + label_size])


def _find_free_position(
    box: Boxes, label_size: NDArray[np.float64], image_size: Size, occupied_boxes: Boxes
) -> Boxes | None:
    if (label_size > image_size).any():
        return None
    for radius in SEARCH_RADII:
        candidates = _list_candidates(box, label_size, image_size, radius)
        is_near = box_ops.box_intersection(box_ops.get_enclosing_box(candidates), occupied_boxes) > 0
        is_free = ~box_ops.box_intersection(candidates[:, None], occupied_boxes[is_near]).any(axis=1)
        if is_free.any():
            return np.array(candidates[is_free.argmax()])
    return None


def place_labels(boxes: Boxes, label_sizes: NDArray[np.float64], image_size: Size) -> list[Boxes | None]:
    """Return the position of each label, or None if there is no free space near its box. Earlier labels have priority.

    Args:
        boxes: (N, 4) labeled boxes.
        label_sizes: (N, 2) widths and heights.
        image_size: The width and height that the labels stay within.
    """
    positions: list[Boxes | None] = []
    occupied_boxes = box_ops.as_boxes([])
    for box, label_size in zip(boxes, label_sizes, strict=True):
        position = _find_free_position(box, label_size, image_size, occupied_boxes)
        positions.append(position)
        if position is not None:
            occupied_boxes = np.vstack([occupied_boxes, position])
    return positions


def _format_label(label: Label, max_width: float) -> str:
    font = get_font(label.font_size)
    return truncate_text(label.name, font, max_width - font.getlength(label.suffix)) + label.suffix


def _measure_label(text: str, font_size: int) -> tuple[float, float]:
    return np.ceil(get_font(font_size).getlength(text) + font_size / 2), np.ceil(1.35 * font_size)


def _append_note(image: Image.Image, note: str) -> Image.Image:
    note_height = 2 * NOTE_FONT_SIZE
    canvas = Image.new("RGB", (image.width, image.height + note_height), "white")
    canvas.paste(image)
    position = (2, image.height + note_height / 2)
    draw_text(ImageDraw.Draw(canvas), position, note, NOTE_FONT_SIZE, "lm", max_width=image.width)
    return canvas


def draw_box_labels(image: Image.Image, labels: Sequence[Label]) -> Image.Image:
    """Return a copy of `image` with `labels`. If some do not fit, a line of text below the image counts them."""
    label_count = len(labels)
    labels = labels[:MAX_LABEL_COUNT]
    texts = [_format_label(label, image.width - label.font_size) for label in labels]
    sizes = np.array([_measure_label(text, label.font_size) for text, label in zip(texts, labels, strict=True)])
    positions = place_labels(box_ops.as_boxes([label.box for label in labels]), sizes, image.size)
    placed_labels = [
        (label, text, position)
        for label, text, position in zip(labels, texts, positions, strict=True)
        if position is not None
    ]

    canvas = image.copy()
    draw = ImageDraw.Draw(canvas)
    # The lines from labels to their boxes come first, so that none crosses a label.
    for label, _, position in placed_labels:
        center = box_ops.box_center(position)
        draw.line([*center, *center.clip(label.box[:2], label.box[2:])], fill=label.color, width=2)
    for label, text, position in placed_labels:
        draw.rectangle((position - (0, 0, 1, 1)).tolist(), fill=label.color)  # Pillow includes the far edges.
        center = box_ops.box_center(position)
        draw_text(draw, (center[0], center[1]), text, label.font_size, "mm", color=get_text_color(label.color))

    omitted_count = label_count - len(placed_labels)
    return _append_note(canvas, f"{omitted_count} of {label_count} labels do not fit") if omitted_count else canvas
