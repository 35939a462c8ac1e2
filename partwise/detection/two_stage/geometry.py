"""The sizes and windows of the two-stage detector's views."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import ObjectInstance
from partwise.transforms.crop import compute_scaled_size

CROP_MARGIN = 0.1  # A fraction of the object's box, on each side
MAX_ASPECT_DISTORTION = 3.0  # A window that would be stretched more is widened.
MAX_CROP_ASPECT_RATIO = 3.0
MAX_FULL_VIEW_ASPECT_RATIO = 8.0
MIN_CROP_SIDE_CELLS = 6
MIN_OBJECT_SIDE_CELLS = 4
FULL_VIEW_CELL_RANGE = (300, 2000)


class CropGeometry(NamedTuple):
    """The number of cells in a full-image view, and the columns and rows of an object crop."""

    full_view_cells: int
    columns: int
    rows: int

    @classmethod
    def from_instances(cls, instances: Sequence[ObjectInstance], object_side_cells: float) -> Self:
        """Give crops the median object's aspect ratio, and full views a resolution that shows 90 % of the objects."""
        objects = [instance for instance in instances if instance.has_object]
        aspect_ratios = [np.divide(*box_ops.box_size(instance.box)) for instance in objects]
        aspect_ratio = np.median(aspect_ratios).clip(1 / MAX_CROP_ASPECT_RATIO, MAX_CROP_ASPECT_RATIO)
        crop_cells = object_side_cells * (1 + 2 * CROP_MARGIN) * aspect_ratio ** np.array([0.5, -0.5])
        columns, rows = np.round(crop_cells).clip(min=MIN_CROP_SIDE_CELLS)

        area_fractions = [box_ops.box_area(instance.box) / math.prod(instance.sample.size) for instance in objects]
        full_view_cells = np.clip(MIN_OBJECT_SIDE_CELLS**2 / np.quantile(area_fractions, 0.1), *FULL_VIEW_CELL_RANGE)
        return cls(int(full_view_cells), int(columns), int(rows))

    def get_crop_size(self, stride: int) -> Size:
        return self.columns * stride, self.rows * stride

    def get_full_view_size(self, width: float, height: float, stride: int) -> Size:
        """Return the size with about `full_view_cells` cells and, up to a limit, the image's aspect ratio."""
        aspect_ratio = min(max(width / height, 1 / MAX_FULL_VIEW_ASPECT_RATIO), MAX_FULL_VIEW_ASPECT_RATIO)
        return compute_scaled_size(aspect_ratio, 1, stride * math.sqrt(self.full_view_cells / aspect_ratio), stride)

    def get_crop_windows(self, boxes: Tensor) -> Tensor:
        """Return the (..., 4) image regions that the crops of (..., 4) object `boxes` show."""
        centers = (boxes[..., :2] + boxes[..., 2:]) / 2
        widths, heights = ((boxes[..., 2:] - boxes[..., :2]).clamp_min(1) * (1 + 2 * CROP_MARGIN)).unbind(dim=-1)
        min_cell_sizes = torch.maximum(widths / self.columns, heights / self.rows) / MAX_ASPECT_DISTORTION
        widths = widths.maximum(min_cell_sizes * self.columns)
        heights = heights.maximum(min_cell_sizes * self.rows)
        half_extents = torch.stack([widths, heights], dim=-1) / 2
        return torch.cat([centers - half_extents, centers + half_extents], dim=-1)

    def get_crop_window(self, box: Boxes) -> Boxes:
        """`get_crop_windows` for a (4,) NumPy `box`."""
        return self.get_crop_windows(torch.tensor(box, dtype=torch.float64)).numpy()
