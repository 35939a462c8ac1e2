import numpy as np
import pytest
from PIL import Image

from partwise.ops.boxes import box_intersection
from partwise.visualization.labels import Label, draw_box_labels, place_labels

RED = (200, 0, 0)


@pytest.mark.parametrize("center", [(0, 0), (400, 300), (800, 600), (900, -50)])
def test_place_labels_keeps_crowded_labels_apart_and_inside_image(center):
    rng = np.random.default_rng(0)
    centers = rng.normal(center, 10, (12, 2))
    label_sizes = np.column_stack([rng.integers(50, 120, 12), np.full(12, 20.0)])

    positions = np.array(place_labels(np.hstack([centers - 15, centers + 15]), label_sizes, (800, 600)))

    assert (positions >= 0).all()
    assert (positions[:, 2:] <= (800, 600)).all()
    np.testing.assert_array_equal(box_intersection(positions[:, None], positions), np.diag(label_sizes.prod(axis=1)))


def test_draw_box_labels_truncates_name_that_is_wider_than_image():
    label = Label(np.array([150.0, 50, 190, 90]), "front wheel " * 20, RED, 14, " 0.90")

    pixels = np.asarray(draw_box_labels(Image.new("RGB", (200, 100)), [label]))

    is_text_column = (pixels[..., 1] > 0).any(axis=0)
    assert pixels.shape == (100, 200, 3)
    assert is_text_column.sum() > 100
    assert not is_text_column[[0, -1]].any()


@pytest.mark.parametrize(("label_count", "has_note"), [(0, False), (3, False), (40, True)])
def test_draw_box_labels_appends_note_only_if_labels_are_omitted(label_count, has_note):
    labels = [Label(np.array([50.0, 40, 90, 60]), "wheel", RED, 14)] * label_count

    assert (draw_box_labels(Image.new("RGB", (200, 100)), labels).height > 100) == has_note
