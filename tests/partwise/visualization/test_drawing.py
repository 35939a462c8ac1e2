import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from partwise.visualization.detections import draw_detections
from partwise.visualization.regions import OUTLINE_COLOR, THUMBNAIL_SIZE, crop_thumbnail
from partwise.visualization.text import get_font, get_palette_color, truncate_text


class PlainDetections(NamedTuple):
    boxes: np.ndarray
    labels: list[str]
    ranking_scores: np.ndarray
    visible: np.ndarray

    def above(self, threshold):
        return self


def test_visualization_imports_no_model_code():
    script = (
        "import sys\n"
        "from partwise.visualization import charts, concepts, detections, explanations, regions, votes\n"
        "print(*sys.modules)"
    )
    module_names = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"partwise.inference", "partwise.detection", "partwise.categorization"} & set(module_names)


@pytest.mark.parametrize(("is_visible", "min_fraction", "max_fraction"), [(True, 1, 1), (False, 0.4, 0.7)])
def test_draw_detections_dashes_only_occluded_boxes(is_visible, min_fraction, max_fraction):
    boxes = np.array([[50.0, 50, 250, 200]])
    detections = PlainDetections(boxes, ["wheel"], np.array([0.9]), np.array([is_visible]))

    canvas = draw_detections(Image.new("RGB", (400, 300)), detections, ["door", "wheel"])

    assert canvas.size == (800, 600)
    bottom_edge = np.asarray(canvas)[400, 100:500]
    assert min_fraction <= (bottom_edge == get_palette_color(1)).all(axis=1).mean() <= max_fraction


@pytest.mark.parametrize("image_size", [(300, 200), (2000, 8)])
def test_crop_thumbnail_is_square_and_outlines_box(image_size):
    thumbnail = crop_thumbnail(Image.new("RGB", image_size), np.array([10.0, 1, 60, 7]))
    assert thumbnail.size == (THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    assert (np.asarray(thumbnail) == OUTLINE_COLOR).all(axis=2).any()


def test_truncate_text_fits_one_line_into_max_width():
    font = get_font(14)
    assert truncate_text(" front\nwheel ", font, 200) == "front wheel"

    truncated_text = truncate_text("wheel " * 1000, font, 200)
    assert truncated_text.endswith("…")
    assert 180 < font.getlength(truncated_text) <= 200
