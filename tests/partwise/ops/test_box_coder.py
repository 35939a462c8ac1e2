import torch

from partwise.ops.box_coder import cells_to_pixels, decode_boxes, encode_boxes, pixels_to_cells


def test_decode_boxes_inverts_encode_boxes():
    torch.manual_seed(0)
    corners = 20 * torch.rand(50, 2)
    boxes = torch.cat([corners, corners + 0.5 + 9 * torch.rand(50, 2)], dim=1)
    anchor_centers = 20 * torch.rand(50, 2)
    anchor_sizes = 1 + torch.rand(50, 2)

    deltas = encode_boxes(boxes, anchor_centers, anchor_sizes)

    torch.testing.assert_close(decode_boxes(deltas, anchor_centers, anchor_sizes), boxes, atol=1e-4, rtol=0)


def test_cell_conversions_scale_each_axis_and_shift_by_window():
    window = torch.tensor([10.0, 20, 90, 50])
    cell_box = torch.tensor([1.0, 1, 4, 2])
    pixel_box = torch.tensor([30.0, 30, 90, 40])
    torch.testing.assert_close(cells_to_pixels(cell_box, window, row_count=3, column_count=4), pixel_box)
    torch.testing.assert_close(pixels_to_cells(pixel_box, window, row_count=3, column_count=4), cell_box)
