import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans

from partwise.detection.deepvoting.concept_clustering import cluster_concepts
from partwise.detection.deepvoting.head import VotingHead
from partwise.detection.voting_detector import VotingConfig


def test_cluster_concepts_ranks_cells_by_distance_to_kmeans_centers():
    centers = torch.randn(4, 8)
    feature_map = F.normalize(centers[torch.randint(4, (20, 20))] + 0.1 * torch.randn(20, 20, 8), dim=2)
    distances = KMeans(4, n_init=5, random_state=1).fit_transform(feature_map.flatten(0, 1).numpy())
    head = VotingHead(8, 1, VotingConfig(num_concepts=4))

    cluster_concepts(head, [feature_map], seed=0)

    activations = head.compute_activations(feature_map).flatten(0, 1)
    actual = {tuple(column.topk(20).indices.tolist()) for column in activations.T}
    assert actual == {tuple(column.argsort()[:20].tolist()) for column in distances.T}
