"""Visual concepts by k-means (Wang et al., 2018)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from partwise.detection.deepvoting.head import FEATURE_GAIN, VotingHead
from partwise.errors import check_argument

NUM_CLUSTERED_CELLS = 30_000
ACTIVE_FRACTION = 0.15  # A concept is active in this fraction of the training cells: those nearest to it.


@torch.no_grad()
def cluster_concepts(head: VotingHead, feature_maps: Sequence[Tensor], seed: int) -> None:
    """Set the concepts of `head` to the k-means centers of the cells of (H, W, D) unit-norm `feature_maps`.

    On unit vectors the squared distance to a center is linear, so the concept layer can compute a threshold minus it.
    """
    from sklearn.cluster import KMeans  # The import takes a second, and prediction does not need it.

    generator = torch.Generator().manual_seed(seed)
    cells_per_map = math.ceil(NUM_CLUSTERED_CELLS / len(feature_maps))
    sampled_cells = []
    for feature_map in feature_maps:
        map_cells = feature_map.flatten(0, 1).cpu()
        sampled_cells.append(map_cells[torch.randperm(len(map_cells), generator=generator)[:cells_per_map]])
    cells = torch.cat(sampled_cells).float()

    num_concepts = head.concepts.out_features
    expected = f"at most the {len(cells)} cells of the training crops"
    check_argument(num_concepts <= len(cells), "num_concepts", num_concepts, expected)
    kmeans = KMeans(num_concepts, max_iter=30, random_state=seed).fit(cells.numpy())
    centers = torch.from_numpy(kmeans.cluster_centers_)
    similarities = FEATURE_GAIN * cells @ centers.T
    threshold_rank = max(1, int((1 - ACTIVE_FRACTION) * len(cells)))
    head.concepts.weight.copy_(centers)
    head.concepts.bias.copy_(-similarities.kthvalue(threshold_rank, dim=0).values)
