"""Figures of visual concepts' top patches and spatial heatmaps (DeepVoting, Figure 5). All lengths are in pixels."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from partwise.visualization.text import draw_text, get_font

MARGIN = 14
HEADER_HEIGHT = 44
TITLE_FONT_SIZE = 18
PATCH_SIZE = 40
PATCH_GAP = 2
PATCH_STRIDE = PATCH_SIZE + PATCH_GAP
HEATMAP_SIZE = 2 * PATCH_SIZE + PATCH_GAP  # As tall as the 2 x 2 patches next to it


class ConceptHeatmap(NamedTuple):
    """A concept's index, its (K, K) voting weights for one part, and its top patches."""

    concept: int
    heatmap: NDArray[np.float32]
    patches: Sequence[Image.Image]


def _create_titled_canvas(content_width: int, content_height: int, title: str) -> Image.Image:
    title_width = int(get_font(TITLE_FONT_SIZE).getlength(title))
    width = max(content_width, title_width) + 2 * MARGIN
    canvas = Image.new("RGB", (width, HEADER_HEIGHT + content_height + MARGIN), "white")
    draw_text(ImageDraw.Draw(canvas), (MARGIN, HEADER_HEIGHT / 2), title, TITLE_FONT_SIZE, "lm")
    return canvas


def draw_concepts(patches_by_concept: Sequence[Sequence[Image.Image]], num_columns: int = 4) -> Image.Image:
    """Draw one row of patches for each concept, in column-major order."""
    label_width = 40
    column_gap = 16
    column_width = label_width + max(map(len, patches_by_concept)) * PATCH_STRIDE + column_gap
    row_height = PATCH_SIZE + 2 * PATCH_GAP
    num_rows = math.ceil(len(patches_by_concept) / num_columns)
    title = "Each concept's top patches in the test images"
    canvas = _create_titled_canvas(num_columns * column_width, num_rows * row_height, title)
    draw = ImageDraw.Draw(canvas)

    for concept_index, patches in enumerate(patches_by_concept):
        column_index, row_index = divmod(concept_index, num_rows)
        left = MARGIN + column_index * column_width + label_width
        top = HEADER_HEIGHT + row_index * row_height
        draw_text(draw, (left - 6, top + PATCH_SIZE / 2), str(concept_index), 14, "rm")
        for patch_index, patch in enumerate(patches):
            canvas.paste(patch, (left + patch_index * PATCH_STRIDE, top))
    return canvas


def _render_heatmap(weights: NDArray[np.float32]) -> Image.Image:
    """Render (K, K) `weights` with a diverging colormap centered at zero, and a circle at the part's position."""
    max_weight = max(float(weights.max()), 1e-9)
    normalized_weights = weights.clip(-max_weight, max_weight) / (2 * max_weight) + 0.5
    rgba_pixels = matplotlib.colormaps["RdBu_r"](normalized_weights, bytes=True)
    image = Image.fromarray(rgba_pixels[..., :3]).resize((HEATMAP_SIZE, HEATMAP_SIZE), Image.Resampling.NEAREST)
    ImageDraw.Draw(image).circle((HEATMAP_SIZE // 2, HEATMAP_SIZE // 2), 6, outline="black")
    return image


def _draw_concept_heatmap(canvas: Image.Image, entry: ConceptHeatmap, left: int, top: int) -> None:
    canvas.paste(_render_heatmap(entry.heatmap), (left, top))
    draw_text(ImageDraw.Draw(canvas), (left, top + HEATMAP_SIZE + 3), f"Concept {entry.concept}", 12, "la")
    patches_left = left + HEATMAP_SIZE + PATCH_GAP
    for patch_index, patch in enumerate(entry.patches[:4]):
        row_index, column_index = divmod(patch_index, 2)
        canvas.paste(patch, (patches_left + column_index * PATCH_STRIDE, top + row_index * PATCH_STRIDE))


def draw_heatmaps(heatmaps_by_part: Mapping[str, Sequence[ConceptHeatmap]], num_columns: int = 2) -> Image.Image:
    """Draw one row of concept heatmaps for each part, in column-major order."""
    column_gap = 30
    label_height = 24
    entry_width = HEATMAP_SIZE + 2 * PATCH_STRIDE + 16
    row_width = max(1, *map(len, heatmaps_by_part.values())) * entry_width
    row_height = HEATMAP_SIZE + 50
    num_rows = math.ceil(len(heatmaps_by_part) / num_columns)
    title = "Each part's top concepts: positions that vote for the part (the circle) in red, and against it in blue"
    canvas = _create_titled_canvas(num_columns * (row_width + column_gap), num_rows * row_height, title)
    draw = ImageDraw.Draw(canvas)

    for part_index, (part_name, entries) in enumerate(heatmaps_by_part.items()):
        column_index, row_index = divmod(part_index, num_rows)
        left = MARGIN + column_index * (row_width + column_gap)
        top = HEADER_HEIGHT + row_index * row_height + label_height
        draw_text(draw, (left, top - 6), part_name, 15, "ls", bold=True, max_width=row_width)
        for entry_index, entry in enumerate(entries):
            _draw_concept_heatmap(canvas, entry, left + entry_index * entry_width, top)
    return canvas
