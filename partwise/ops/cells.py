"""Overlap of boxes with the cells of a feature map."""

import torch
from torch import Tensor


def _compute_interval_coverage(starts: Tensor, ends: Tensor, cell_count: int) -> Tensor:
    """Return the (N, cell_count) length of each unit cell that lies in each of N intervals."""
    cell_starts = torch.arange(cell_count, device=starts.device, dtype=starts.dtype)
    overlap_starts = torch.maximum(starts[:, None], cell_starts)
    overlap_ends = torch.minimum(ends[:, None], cell_starts + 1)
    return (overlap_ends - overlap_starts).clamp_min(0)


def compute_cell_coverage(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return the (N, height * width) fraction of each cell inside each of (N, 4) `xyxy` `boxes`, given in cells."""
    row_coverage = _compute_interval_coverage(boxes[:, 1], boxes[:, 3], height)
    column_coverage = _compute_interval_coverage(boxes[:, 0], boxes[:, 2], width)
    return (row_coverage[:, :, None] * column_coverage[:, None, :]).flatten(1)
