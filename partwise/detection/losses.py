"""The training losses of the voting detectors. They have static shapes and never synchronize with the host."""

import math
from collections.abc import Mapping
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from partwise.detection.regression import DeltaPredictor
from partwise.ops.box_coder import encode_boxes
from partwise.ops.peaks import get_cell_centers

DiceScope = Literal["batch", "image"]
BOX_SAMPLES_PER_IMAGE = 1.5  # For each part


def compute_dice_loss(vote_maps: Tensor, target_maps: Tensor, scope: DiceScope, eps: float = 1e-6) -> Tensor:
    """Return one minus the Dice coefficient, averaged over parts (DeepVoting, Eq. 1).

    Args:
        vote_maps: (B, H, W, S) output of the voting layer.
        target_maps: (B, H, W, S) Gaussians at the part centers.
        scope: `image` is the paper's form, which has no gradient for a part that an image lacks. With `batch` the sums
            include the batch dimension, so that false positives in such an image are penalized.
        eps: Lower bound of the denominator, reached when both maps are zero.
    """
    dims = (0, 1, 2) if scope == "batch" else (1, 2)
    intersection = (vote_maps * target_maps).sum(dims)
    squared_norms = (vote_maps.square() + target_maps.square()).sum(dims)
    return 1 - (2 * intersection / squared_norms.clamp_min(eps)).mean()


def compute_voting_loss(vote_maps: Tensor, targets: Mapping[str, Tensor], scope: DiceScope) -> Tensor:
    """Return the Dice loss of (B, H, W, S) `vote_maps` against batched `build_part_targets`, within their mask."""
    loss_mask = targets["loss_mask"]
    return compute_dice_loss(vote_maps * loss_mask, targets["target_maps"].float() * loss_mask, scope)


def sample_systematically(weights: Tensor, sample_count: int) -> Tensor:
    """Return (S, sample_count) indices, evenly spaced in the cumulative sum of each row of (S, M) `weights`."""
    cumulative_weights = weights.cumsum(dim=1)
    offsets = 0.001 + 0.998 * torch.rand_like(weights[:, :1])  # Rounding at either end could select a zero weight.
    fractions = (torch.arange(sample_count, device=weights.device) + offsets) / sample_count
    return torch.searchsorted(cumulative_weights.contiguous(), fractions * cumulative_weights[:, -1:])


def compute_box_loss(predict_deltas: DeltaPredictor, targets: Mapping[str, Tensor], anchors: Tensor) -> Tensor:
    """Estimate the mean smooth L1 error of the box deltas, with each cell weighted by its value in `target_maps`.

    The same number of cells is sampled for every part, and each part's mean is weighted by its total weight.

    Args:
        predict_deltas: The regression on this batch.
        targets: Batched `build_part_targets`.
        anchors: (S, 2) anchor sizes in cells.
    """
    batch_size, height, width, _ = targets["box_indices"].shape
    box_indices = targets["box_indices"].flatten(0, 2).T.long()
    cell_weights = targets["target_maps"].flatten(0, 2).T.float() * (box_indices > 0)
    cell_indices = sample_systematically(cell_weights, math.ceil(BOX_SAMPLES_PER_IMAGE * batch_size))

    image_indices = cell_indices // (height * width)
    target_boxes = targets["part_boxes"][image_indices, box_indices.gather(1, cell_indices)]
    cell_centers = get_cell_centers(cell_indices % (height * width), width)
    target_deltas = encode_boxes(target_boxes, cell_centers, anchors[:, None])

    predicted_deltas = predict_deltas(cell_indices)
    errors = F.smooth_l1_loss(predicted_deltas, target_deltas.expand_as(predicted_deltas), reduction="none", beta=0.1)
    part_weights = cell_weights.sum(dim=1)
    return (errors.sum(dim=-1).mean(dim=-1) * part_weights).sum() / part_weights.sum().clamp_min(1)
