"""The object locator: every visible cell predicts the whole box of its object, including occluded regions."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.ops.box_coder import repeat_xy
from partwise.ops.peaks import get_cell_centers
from partwise.runtime.precision import autocast_to

HIDDEN_DIMS = (256, 96)
INITIAL_SIZE_CELLS = 6.0
PRECISION_EXPONENT = 2  # An edge's weight is its predicted error to the power of minus this.


class LocatorOutput(NamedTuple):
    """The predictions of each cell.

    Attributes:
        logits: (B, H W) logit that the cell shows an object.
        boxes: (B, H W, 4) that object's box, in cells.
        log_errors: (B, H W, 4) log of each edge's expected error.
    """

    logits: Tensor
    boxes: Tensor
    log_errors: Tensor


class Locator(nn.Module):
    """An MLP on single cells. With a larger receptive field it would box only the visible region of an object."""

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(
            nn.Linear(feature_dim, HIDDEN_DIMS[0]), nn.GELU(), nn.Linear(*HIDDEN_DIMS), nn.GELU()
        )
        self.output = nn.Linear(HIDDEN_DIMS[1], 9)
        nn.init.zeros_(self.output.weight)

    def forward(self, features: Tensor) -> LocatorOutput:
        """Predict from standardized (B, H, W, D) `features`."""
        _, row_count, column_count, _ = features.shape
        hidden = self.embed(features)
        with autocast_to(torch.float32, features.device):
            output = self.output(F.layer_norm(hidden.float(), HIDDEN_DIMS[1:])).flatten(1, 2)
        centers = get_cell_centers(torch.arange(row_count * column_count, device=features.device), column_count)
        edge_distances = INITIAL_SIZE_CELLS / 2 * output[..., 1:5].clamp(-5, 5).exp()
        boxes = torch.cat([centers - edge_distances[..., :2], centers + edge_distances[..., 2:]], dim=-1)
        return LocatorOutput(output[..., 0], boxes, output[..., 5:].clamp(-3, 3))


def compute_locator_loss(output: LocatorOutput, instance_maps: Tensor, object_boxes: Tensor) -> Tensor:
    """Return the sum of an objectness loss, each cell's Laplace loss, and the error of each object's pooled box.

    Args:
        output: The locator's predictions.
        instance_maps: (B, H, W) row of `object_boxes` that each cell shows, or 0.
        object_boxes: (B, 1 + K, 4) boxes in cells. Row 0 is a placeholder.
    """
    object_indices = instance_maps.flatten(1).long()
    is_object = (object_indices > 0).float()
    objectness_loss = F.binary_cross_entropy_with_logits(output.logits, is_object)

    edge_indices = object_indices[..., None].expand_as(output.boxes)
    residuals = output.boxes - object_boxes.gather(1, edge_indices)
    cell_counts = torch.zeros_like(object_boxes[..., 0]).scatter_add(1, object_indices, is_object)
    # Small objects have few cells, and must still count.
    cell_weights = is_object * cell_counts.gather(1, object_indices).clamp_min(1).rsqrt()
    cell_losses = (residuals.abs() * (-output.log_errors).exp() + output.log_errors).mean(dim=2)
    cell_loss = (cell_losses * cell_weights).sum() / cell_weights.sum().clamp_min(1)

    precisions = (-PRECISION_EXPONENT * output.log_errors).exp() * is_object[..., None]
    precision_sums = torch.zeros_like(object_boxes).scatter_add(1, edge_indices, precisions)
    residual_sums = torch.zeros_like(object_boxes).scatter_add(1, edge_indices, precisions * residuals)
    object_sizes = repeat_xy(object_boxes[..., 2:] - object_boxes[..., :2]).clamp_min(1)
    relative_errors = residual_sums.abs() / precision_sums.clamp_min(1e-9) / object_sizes
    pooled_loss = (10 * relative_errors).log1p().sum() / (precision_sums > 0).sum().clamp_min(1)
    return 2 * objectness_loss + cell_loss + pooled_loss
