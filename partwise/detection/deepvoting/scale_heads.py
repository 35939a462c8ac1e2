"""ScaleNet's heads. Both map (B, D, H, W) features to the (B,) log of the object's short edge over the input's side."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.detection.deepvoting.head import FEATURE_GAIN

INITIAL_LOG_SIZE = -0.7  # An untrained head predicts an object of half the input's side.
ATTENTION_LOSS_WEIGHT = 0.1


def _compute_errors(predicted: Tensor, target: Tensor) -> Tensor:
    return F.smooth_l1_loss(predicted, target.expand_as(predicted), beta=0.05, reduction="none")


class FullyConnectedHead(nn.Module):
    """The paper's form: fully connected layers on a 7 x 7 map."""

    def __init__(self, feature_dim: int, hidden_dim: int = 256) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.AdaptiveMaxPool2d(7),
            nn.Flatten(),
            nn.Linear(49 * feature_dim, hidden_dim),
            nn.ReLU(),
            nn.Linear(hidden_dim, 1),
        )

    def forward(self, features: Tensor) -> Tensor:
        output: Tensor = self.layers(features)
        return output[:, 0].float() + INITIAL_LOG_SIZE

    def compute_losses(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return the (B,) errors against (B, 4) object `boxes`, given as fractions of the input's side."""
        return _compute_errors(self(features), (boxes[:, 2:] - boxes[:, :2]).amin(dim=1).log())


class ScaleOutput(NamedTuple):
    """Each cell's (B, 1, H W) attention logit and (B, 2, H W) log width and height of the object."""

    attention_logits: Tensor
    log_sizes: Tensor

    def pool_log_sizes(self) -> Tensor:
        return (self.attention_logits.softmax(dim=2) * self.log_sizes).sum(dim=2)


class DenseHead(nn.Module):
    """Every cell predicts the object's width and height, and learned attention averages the predictions.

    An image then gives many training examples, where it gives a fully connected head one.
    """

    def __init__(self, feature_dim: int, hidden_dim: int = 96, dilations: Sequence[int] = (1, 2, 3)) -> None:
        super().__init__()
        self.reduce = nn.Sequential(nn.Conv2d(feature_dim, hidden_dim, 1), nn.ReLU(), nn.Dropout(0.2))
        self.blocks = nn.ModuleList(
            nn.Conv2d(hidden_dim, hidden_dim, 3, padding=dilation, dilation=dilation) for dilation in dilations
        )
        self.output = nn.Conv2d(hidden_dim, 3, 1)

    def _predict_cells(self, features: Tensor) -> ScaleOutput:
        hidden = self.reduce(features * FEATURE_GAIN)
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        output = self.output(hidden).flatten(2).float()
        return ScaleOutput(output[:, :1], output[:, 1:] + INITIAL_LOG_SIZE)

    def forward(self, features: Tensor) -> Tensor:
        return self._predict_cells(features).pool_log_sizes().amin(dim=1)

    def compute_losses(self, features: Tensor, boxes: Tensor) -> Tensor:
        """Return the (B,) sums of the pooled prediction's error and of the mean loss of the cells inside `boxes`."""
        output = self._predict_cells(features)
        target_log_sizes = (boxes[:, 2:] - boxes[:, :2]).log()
        pooled_errors = _compute_errors(output.pool_log_sizes(), target_log_sizes).mean(dim=1)

        _, _, row_count, column_count = features.shape
        center_ys = (torch.arange(row_count, device=boxes.device) + 0.5) / row_count
        center_xs = (torch.arange(column_count, device=boxes.device) + 0.5) / column_count
        left, top, right, bottom = boxes.split(1, dim=1)
        is_row_inside = (center_ys > top) & (center_ys < bottom)
        is_column_inside = (center_xs > left) & (center_xs < right)
        is_inside = (is_row_inside[:, :, None] & is_column_inside[:, None]).flatten(1)

        cell_errors = _compute_errors(output.log_sizes, target_log_sizes[..., None]).mean(dim=1)
        cell_losses = cell_errors - ATTENTION_LOSS_WEIGHT * output.attention_logits[:, 0].log_softmax(dim=1)
        return pooled_errors + (cell_losses * is_inside).sum(dim=1) / is_inside.sum(dim=1).clamp_min(1)
