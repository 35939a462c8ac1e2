"""A Gaussian model of the training objects' features, which gates out cells that show something else."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from partwise.runtime.precision import autocast_to, get_compute_dtype

RIDGE = 0.02
INLIER_QUANTILE = 0.98  # Of the object cells that the Gaussian was not fitted to
TEMPERATURE = 0.06


class MahalanobisGate(nn.Module):
    """Standardizes features, and gates cells by their Mahalanobis distance from the training objects' cells.

    A network that is trained on one kind of object takes any other salient object for it. A Gaussian does not.
    """

    mean: Tensor
    inverse_std: Tensor
    whitening: Tensor
    threshold: Tensor

    def __init__(self, feature_dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("inverse_std", torch.ones(feature_dim))
        self.register_buffer("whitening", torch.eye(feature_dim))
        self.register_buffer("threshold", torch.zeros(()))

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) * self.inverse_std

    def _compute_log_distances(self, standardized: Tensor) -> Tensor:
        """Return (B, H, W) log mean squared whitened features, each averaged with its 3 x 3 neighborhood's mean."""
        dtype = get_compute_dtype(standardized.device)
        whitened = (standardized.to(dtype) @ self.whitening.to(dtype)).float()
        log_distances = whitened.square().mean(dim=-1).clamp_min(1e-6).log()
        return (log_distances + F.avg_pool2d(log_distances, 3, stride=1, padding=1, count_include_pad=False)) / 2

    def forward(self, standardized: Tensor) -> Tensor:
        """Return (B, H, W) gate values in [0, 1] for standardized (B, H, W, D) features."""
        with autocast_to(torch.float32, standardized.device):
            return ((self.threshold - self._compute_log_distances(standardized)) / TEMPERATURE).sigmoid()

    def fit(self, feature_maps: Sequence[Tensor], object_masks: Sequence[Tensor]) -> None:
        """Fit to the cells of (H, W, D) `feature_maps` in (H, W) `object_masks`. A quarter sets the threshold."""
        views = [(features, mask) for features, mask in zip(feature_maps, object_masks, strict=True) if mask.any()]
        fit_count = 3 * len(views) // 4
        cells = torch.cat([features[mask] for features, mask in views[: max(1, fit_count)]]).float()
        std, mean = torch.std_mean(cells, dim=0, correction=0)
        self.mean.copy_(mean)
        self.inverse_std.copy_(1 / (std + 0.1 * std.mean() + 1e-6))

        covariance = torch.cov(self.standardize(cells).T, correction=0).cpu().double()
        covariance += RIDGE * torch.eye(len(mean))
        self.whitening.copy_(torch.linalg.inv(torch.linalg.cholesky(covariance)).T.float())  # MPS has no float64.

        holdout_distances = [
            self._compute_log_distances(self.standardize(features)[None])[0, mask]
            for features, mask in views[fit_count:]
        ]
        self.threshold.copy_(torch.cat(holdout_distances).cpu().quantile(INLIER_QUANTILE))
