"""Tensor operators that convert boxes: R-CNN deltas, and feature-map cells to image pixels."""

import torch
from torch import Tensor

MAX_LOG_SCALE = 4.0


def encode_boxes(boxes: Tensor, anchor_centers: Tensor, anchor_sizes: Tensor) -> Tensor:
    """Return the (..., 4) deltas that take anchors, given by (..., 2) centers and sizes, to (..., 4) `boxes`."""
    sizes = boxes[..., 2:] - boxes[..., :2]
    centers = boxes[..., :2] + sizes / 2
    return torch.cat([(centers - anchor_centers) / anchor_sizes, (sizes / anchor_sizes).log()], dim=-1)


def decode_boxes(deltas: Tensor, anchor_centers: Tensor, anchor_sizes: Tensor) -> Tensor:
    """The inverse of `encode_boxes`."""
    centers = anchor_centers + deltas[..., :2] * anchor_sizes
    half_sizes = anchor_sizes * deltas[..., 2:].clamp(-MAX_LOG_SCALE, MAX_LOG_SCALE).exp() / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def repeat_xy(values: Tensor) -> Tensor:
    """Turn (..., 2) x and y values into (..., 4) values for both corners of a box."""
    return torch.cat([values, values], dim=-1)


def _get_cell_size(windows: Tensor, row_count: int, column_count: int) -> Tensor:
    extents = windows[..., 2:] - windows[..., :2]
    return repeat_xy(torch.stack([extents[..., 0] / column_count, extents[..., 1] / row_count], dim=-1))


def cells_to_pixels(boxes: Tensor, windows: Tensor, row_count: int, column_count: int) -> Tensor:
    """Convert (..., 4) `boxes` from the cells of feature maps that span (..., 4) `windows` to image pixels."""
    return boxes * _get_cell_size(windows, row_count, column_count) + repeat_xy(windows[..., :2])


def pixels_to_cells(boxes: Tensor, windows: Tensor, row_count: int, column_count: int) -> Tensor:
    """The inverse of `cells_to_pixels`."""
    return (boxes - repeat_xy(windows[..., :2])) / _get_cell_size(windows, row_count, column_count)


def clip_to_boxes(boxes: Tensor, bounds: Tensor) -> Tensor:
    """Clip (..., 4) `boxes` to (..., 4) `bounds`."""
    return boxes.maximum(repeat_xy(bounds[..., :2])).minimum(repeat_xy(bounds[..., 2:]))
