"""The training targets of a voting detector on one view. All coordinates are in feature-map cells."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part, get_part_boxes

REGRESSION_RADIUS_CELLS = 1  # A peak may miss the nearest cell, so its neighbors also learn the box.
MIN_IGNORED_WEIGHT = 0.01
PLACEHOLDER_BOX = (0.0, 0.0, 1.0, 1.0)


class PartAnnotations(NamedTuple):
    """(N, 4) boxes in cells, (N,) indices into the detector's parts, and (N,) difficult flags."""

    boxes: Boxes
    labels: NDArray[np.int64]
    difficult: NDArray[np.bool_]


def pixels_to_map_cells(boxes: Boxes, view_size: Size, shape: tuple[int, int]) -> Boxes:
    """Convert `boxes` from the pixels of a view to the cells of its (H, W) feature map."""
    return boxes / np.tile(np.divide(view_size, shape[::-1]), 2)


def get_part_annotations(
    parts: Sequence[Part], part_names: Sequence[str], view_size: Size, shape: tuple[int, int]
) -> PartAnnotations:
    """Convert those of `parts`, given in a view's pixels, whose name is in `part_names`."""
    label_by_name = {name: label for label, name in enumerate(part_names)}
    known_parts = [part for part in parts if part.name in label_by_name]
    return PartAnnotations(
        pixels_to_map_cells(get_part_boxes(known_parts), view_size, shape),
        np.array([label_by_name[part.name] for part in known_parts], np.int64),
        np.array([part.difficult for part in known_parts], bool),
    )


def build_box_table(boxes: Boxes) -> Tensor:
    """Return (1 + N, 4) boxes for a map of 1-based indices. Row 0 keeps the arithmetic of unassigned cells finite."""
    return torch.from_numpy(np.vstack([PLACEHOLDER_BOX, boxes])).float()


def build_part_targets(
    annotations: PartAnnotations, num_parts: int, shape: tuple[int, int], sigma: float
) -> dict[str, Tensor]:
    """Return the targets on an (H, W) map. A part whose center is outside the map has none.

    Returns:
        `target_maps` (H, W, S): Gaussians with a peak of 1 at the cell of each part's center.
        `loss_mask` (H, W, S): False around difficult parts.
        `box_indices` (H, W, S): The row of `part_boxes` that a cell regresses, or 0.
        `part_boxes` (1 + N, 4): See `build_box_table`.
    """
    row_count, column_count = shape
    target_maps = np.zeros((num_parts, *shape), np.float32)
    ignored_maps = np.zeros_like(target_maps)
    box_indices = np.zeros((num_parts, *shape), np.int16)
    center_cells = np.floor(box_ops.box_center(annotations.boxes)).tolist()
    for box_index, (column, row) in enumerate(center_cells):
        if not (0 <= column < column_count and 0 <= row < row_count):
            continue
        row_distances = np.abs(np.arange(row_count, dtype=np.float32) - row)[:, None]
        column_distances = np.abs(np.arange(column_count, dtype=np.float32) - column)
        gaussian = np.exp(-(row_distances**2 + column_distances**2) / (2 * sigma**2))
        label = annotations.labels[box_index]
        if annotations.difficult[box_index]:
            ignored_maps[label] = np.maximum(ignored_maps[label], gaussian)
            continue
        is_nearest = gaussian > target_maps[label]
        is_in_radius = np.maximum(row_distances, column_distances) <= REGRESSION_RADIUS_CELLS
        box_indices[label, is_nearest & is_in_radius] = box_index + 1
        target_maps[label, is_nearest] = gaussian[is_nearest]

    maps = {
        "target_maps": torch.from_numpy(target_maps).half(),
        "loss_mask": torch.from_numpy(ignored_maps <= np.maximum(target_maps, MIN_IGNORED_WEIGHT)),
        "box_indices": torch.from_numpy(box_indices),
    }
    channels_last_maps = {key: values.permute(1, 2, 0).contiguous() for key, values in maps.items()}
    return channels_last_maps | {"part_boxes": build_box_table(annotations.boxes)}
