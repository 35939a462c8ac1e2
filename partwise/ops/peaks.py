"""Local maxima of score maps, and non-maximum suppression."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from partwise.runtime.precision import get_widest_dtype


def find_peaks(score_maps: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the (B, C, P) scores and flat cell indices of the highest local maxima of (B, H, W, C) `score_maps`.

    P is `max_count`, or H W if that is smaller. A map with fewer positive maxima is padded with scores of 0 or less.
    """
    maps = score_maps.permute(0, 3, 1, 2)
    peak_maps = (maps * (maps == F.max_pool2d(maps, 3, stride=1, padding=1))).flatten(2)
    scores, cell_indices = peak_maps.topk(min(max_count, peak_maps.shape[2]))
    return scores, cell_indices


def get_cell_centers(cell_indices: Tensor, column_count: int) -> Tensor:
    """Return the (..., 2) x and y, in cells, of the centers of flat `cell_indices` in one map."""
    rows = cell_indices // column_count
    columns = cell_indices - rows * column_count
    return torch.stack([columns, rows], dim=-1) + 0.5


def nms_by_group(boxes: Tensor, scores: Tensor, group_indices: Tensor, iou_threshold: float) -> Tensor:
    """Return the indices that NMS keeps within each group, by descending score.

    This is torchvision's `batched_nms` without its branches on the number of boxes, which cannot be exported.
    """
    # In float32, the offsets of a large batch's groups would round the coordinates. ONNX and MPS have no alternative.
    if not torch.compiler.is_exporting():
        boxes = boxes.to(get_widest_dtype(boxes.device))
        scores = scores.to(boxes.dtype)
    group_spacing = 2 * F.pad(boxes.flatten().abs(), (0, 1), value=1).max()
    keep_indices: Tensor = nms(boxes + group_spacing * group_indices[:, None], scores, iou_threshold)
    return keep_indices
