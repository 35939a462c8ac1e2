"""The figure of the votes that sum to a detection's score (DeepVoting, Figure 6). All lengths are in pixels."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.transforms.crop import CropTransform
from partwise.visualization.layout import (
    BADGE_SIZE,
    GRAY,
    HEADER_HEIGHT,
    MARGIN,
    draw_badge,
    draw_badges,
    draw_score_summary,
    get_score_summary_height,
)
from partwise.visualization.text import Color, draw_text, get_palette_color

IMAGE_LONG_SIDE = 560
PANEL_WIDTH = 300
PATCH_SIZE = 48
PATCH_SIDE_CELLS = 5
ROW_HEIGHT = PATCH_SIZE + 6
MIN_ARROW_LENGTH = 24
MIN_DOT_RADIUS = 1.5
MAX_DOT_RADIUS = 7
BOX_COLOR = (255, 40, 40)
DOT_COLOR = (255, 224, 0)

# The (N, 4) boxes of the cells in a detection's receptive field, and the (N,) sum of each cell's votes.
CellVotes = tuple[Boxes, NDArray[np.float64]]


class VoteCue(NamedTuple):
    """A concept's index, the (4,) box of the cell with its largest vote, and the sum of its votes."""

    concept: int
    cell: Boxes
    vote: float


def crop_patch(image: Image.Image, cell: Boxes, side: int = PATCH_SIZE) -> Image.Image:
    """Return a square of `side` pixels that shows `PATCH_SIDE_CELLS` cells, centered on the (4,) box `cell`."""
    window_side = PATCH_SIDE_CELLS * np.sqrt(box_ops.box_area(cell))
    window = box_ops.from_centers(box_ops.box_center(cell), window_side)
    return CropTransform(tuple(window.tolist()), (side, side)).render(image)


def _draw_arrow(draw: ImageDraw.ImageDraw, start: NDArray[np.float64], end: NDArray[np.float64], color: Color) -> None:
    """Draw an arrow with a white outline, unless it is shorter than `MIN_ARROW_LENGTH`."""
    length = np.linalg.norm(end - start)
    if length < MIN_ARROW_LENGTH:
        return
    direction = (end - start) / length
    normal = np.array([direction[1], -direction[0]])
    head_base = end - 18 * direction
    head_tip = end - 5 * direction
    draw.line([*start, *head_base], fill="white", width=5)
    draw.line([*start, *head_base], fill=color, width=3)
    draw.polygon([*head_tip, *(head_base + 6 * normal), *(head_base - 6 * normal)], fill=color, outline="white")


def _create_crop(image: Image.Image, box: Boxes, cell_boxes: Boxes) -> CropTransform:
    """Return the crop around `box` and `cell_boxes`, or the whole image if there is only one cell."""
    if len(cell_boxes) == 1:
        window = np.array([0.0, 0.0, *image.size])
    else:
        window = box_ops.clip_boxes(box_ops.get_enclosing_box(np.vstack([cell_boxes, box])), image.size)
    window_size = box_ops.box_size(window)
    width, height = np.maximum(1, window_size * IMAGE_LONG_SIDE / window_size.max()).astype(int).tolist()
    left, top, right, bottom = window.tolist()
    return CropTransform((left, top, right, bottom), (width, height))


def _draw_annotated_crop(image: Image.Image, box: Boxes, cues: Sequence[VoteCue], cell_votes: CellVotes) -> Image.Image:
    """Draw the receptive field with `box`, an arrow per cue, and a dot per cell whose area shows its positive vote."""
    cell_boxes, votes = cell_votes
    crop = _create_crop(image, box, cell_boxes)
    canvas = crop.render(image)
    draw = ImageDraw.Draw(canvas)

    dot_centers = box_ops.box_center(crop.to_output_coordinates(cell_boxes))
    dot_radii = MAX_DOT_RADIUS * np.sqrt(votes.clip(min=0) / max(votes.max(), 1e-9))
    for center, radius in zip(dot_centers.tolist(), dot_radii.tolist(), strict=True):
        if radius >= MIN_DOT_RADIUS:
            draw.circle(center, radius, fill=DOT_COLOR, outline="black")

    output_box = crop.to_output_coordinates(box)
    draw.rectangle(output_box.tolist(), outline=BOX_COLOR, width=3)
    cue_centers = [box_ops.box_center(crop.to_output_coordinates(cue.cell)) for cue in cues]
    for cue_index in reversed(range(len(cues))):  # The first cue is drawn last, on top.
        _draw_arrow(draw, cue_centers[cue_index], box_ops.box_center(output_box), get_palette_color(cue_index))
    draw_badges(draw, [(center - BADGE_SIZE / 2).tolist() for center in cue_centers])
    return canvas


def draw_votes(
    image: Image.Image,
    title: str,
    box: Boxes,
    score: float,
    cues: Sequence[VoteCue],
    other_terms: Mapping[str, float],
    cell_votes: CellVotes,
) -> Image.Image:
    """Draw the votes for the detection at `box`, next to a table in which `cues` and `other_terms` sum to `score`."""
    annotated_crop = _draw_annotated_crop(image, box, cues, cell_votes)
    panel_left = IMAGE_LONG_SIDE + 2 * MARGIN
    panel_right = panel_left + PANEL_WIDTH
    cues_height = len(cues) * ROW_HEIGHT
    content_height = max(annotated_crop.height, cues_height + get_score_summary_height(other_terms))
    canvas = Image.new("RGB", (panel_right + MARGIN, HEADER_HEIGHT + content_height + MARGIN), "white")
    canvas.paste(annotated_crop, (MARGIN, HEADER_HEIGHT))

    draw = ImageDraw.Draw(canvas)
    draw_text(draw, (MARGIN, HEADER_HEIGHT / 2 + 6), title, 22, "lm", bold=True, max_width=IMAGE_LONG_SIDE)
    draw_text(draw, (panel_left, HEADER_HEIGHT - 8), "Dots show where the votes come from", 14, "ls", color=GRAY)
    patch_left = panel_left + BADGE_SIZE + 8
    for cue_index, cue in enumerate(cues):
        top = HEADER_HEIGHT + cue_index * ROW_HEIGHT
        center_y = top + PATCH_SIZE // 2
        draw_badge(draw, panel_left, center_y - BADGE_SIZE // 2, cue_index)
        canvas.paste(crop_patch(image, cue.cell), (patch_left, top))
        draw_text(draw, (patch_left + PATCH_SIZE + 10, center_y), f"Concept {cue.concept}", 16, "lm")
        draw_text(draw, (panel_right, center_y), f"{cue.vote:+.2f}", 18, "rm", bold=True)
    draw_score_summary(draw, panel_left, panel_right, HEADER_HEIGHT + cues_height, other_terms, score)
    return canvas
