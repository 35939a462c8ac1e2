"""Part detectors from single exemplars, by linear discriminant analysis (Hariharan et al., 2012)."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from partwise.categorization.candidates.responses import find_best_matches
from partwise.features.cache import CacheEntry

NUM_REFINEMENT_MATCHES = 10


def compute_moments(features: Tensor) -> CacheEntry:
    """Return the count, the sum and the sum of outer products of (M, D) `features`, on the CPU."""
    # Apple's MPS devices have no float64.
    features = features.double() if features.is_cuda else features.cpu().double()
    return {
        "count": torch.tensor([len(features)]),
        "sum": features.sum(dim=0).cpu(),
        "outer_product_sum": (features.T @ features).float().cpu(),
    }


class BackgroundStatistics(NamedTuple):
    """The (D,) mean of all region features, and a (D, D) matrix that whitens them."""

    mean: Tensor
    whitening: Tensor

    @classmethod
    def from_moments(cls, moments: Iterable[CacheEntry], ridge: float) -> Self:
        """Combine results of `compute_moments`. `ridge` times the mean variance is added to every variance."""
        totals: CacheEntry = {}
        for entry in moments:
            totals = {
                name: totals.get(name, 0) + entry[name].double() for name in ("count", "sum", "outer_product_sum")
            }
        mean = totals["sum"] / totals["count"]
        covariance = totals["outer_product_sum"] / totals["count"] - mean.outer(mean)
        variances, eigenvectors = torch.linalg.eigh(covariance)
        variances = variances.clamp_min(1e-9)
        whitening = eigenvectors * (variances + ridge * variances.mean()).rsqrt()
        return cls(mean.float(), whitening.float())

    def compute_detectors(self, exemplars: Tensor) -> Tensor:
        """Return inverse(Sigma) (phi - mu) for (P, D) `exemplars`, each scaled to unit response variance."""
        return F.normalize((exemplars - self.mean) @ self.whitening) @ self.whitening.T


def refine_detectors(
    background: BackgroundStatistics,
    exemplars: Tensor,
    same_class_mask: Tensor,
    load_region_features: Callable[[Sequence[int]], Iterable[Tensor]],
    num_rounds: int,
) -> Tensor:
    """Return (P, D) detectors, each refitted to its exemplar and its best matches (Juneja et al., 2013).

    Args:
        background: The statistics of all regions.
        exemplars: (P, D) features.
        same_class_mask: (P, N) the images in which each detector may take one match.
        load_region_features: Maps image indices to those images' (R, D) features.
        num_rounds: The number of times that matches are found and the detectors refitted.
    """
    detectors = background.compute_detectors(exemplars)
    match_count = min(NUM_REFINEMENT_MATCHES, same_class_mask.shape[1])
    for _ in range(num_rounds):
        responses = torch.full_like(same_class_mask, -torch.inf, dtype=torch.float32)
        region_indices = torch.zeros_like(same_class_mask, dtype=torch.int32)
        image_indices = same_class_mask.any(dim=0).nonzero()[:, 0].tolist()
        for image_index, region_features in zip(image_indices, load_region_features(image_indices), strict=True):
            detector_mask = same_class_mask[:, image_index]
            matches = find_best_matches(region_features - background.mean, detectors[detector_mask])
            responses[detector_mask, image_index] = matches.responses
            region_indices[detector_mask, image_index] = matches.region_indices.int()

        best_images = responses.topk(match_count).indices
        match_mask = torch.zeros_like(same_class_mask).scatter_(1, best_images, True) & same_class_mask
        feature_sums = exemplars.clone()
        image_indices = match_mask.any(dim=0).nonzero()[:, 0].tolist()
        for image_index, region_features in zip(image_indices, load_region_features(image_indices), strict=True):
            detector_mask = match_mask[:, image_index]
            feature_sums[detector_mask] += region_features[region_indices[detector_mask, image_index]]
        detectors = background.compute_detectors(feature_sums / (1 + match_mask.sum(dim=1, keepdim=True)))
    return detectors
