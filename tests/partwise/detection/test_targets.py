import numpy as np

from tests.partwise.detection.builders import make_targets


def test_build_part_targets_centers_gaussian_on_cell_and_skips_parts_outside_map():
    targets = make_targets([[2, 1, 7, 4], [11, 0, 15, 4]], labels=[1, 0])

    rows, columns = np.mgrid[:10, :12]
    expected = np.exp(-((columns - 4) ** 2 + (rows - 2) ** 2) / 2)
    np.testing.assert_allclose(targets["target_maps"][..., 1], expected, atol=5e-4)
    assert not targets["target_maps"][..., 0].any()
    assert targets["loss_mask"].all()


def test_build_part_targets_assigns_neighboring_cells_to_nearest_box():
    boxes = [[2, 1, 7, 4], [6, 2, 7, 3]]
    targets = make_targets(boxes, labels=[0, 0])

    expected = np.zeros((10, 12, 2))
    expected[1:4, 3:6, 0] = 1  # Column 5 is equidistant, and stays with the first box.
    expected[1:4, 6:8, 0] = 2
    np.testing.assert_array_equal(targets["box_indices"], expected)
    assert targets["part_boxes"][1:].tolist() == boxes


def test_build_part_targets_masks_difficult_part():
    targets = make_targets([[2, 1, 7, 4]], labels=[0], difficult=True)

    assert not targets["target_maps"].any()
    assert not targets["box_indices"].any()
    assert targets["loss_mask"][2, 4].tolist() == [False, True]
    assert targets["loss_mask"][9, 11].all()
