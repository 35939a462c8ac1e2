import numpy as np
import pytest

from partwise.detection.deepvoting.likelihood_voting import NUM_BINS, LikelihoodVoting
from partwise.detection.voting import get_neighborhood

KERNEL_SIZE = 7
RADIUS = KERNEL_SIZE // 2


def compute_naive_score(layer, activations, row, column, part_index):
    score = 0
    for concept in layer.supporting[:, part_index].nonzero().flatten():
        bin_centers = np.linspace(0, layer.max_activations[concept].item(), NUM_BINS)
        votes = [0]
        for voter_row, voter_column in activations[..., concept].nonzero().tolist():
            if abs(voter_row - row) <= RADIUS and abs(voter_column - column) <= RADIUS:
                activation = activations[voter_row, voter_column, concept].item()
                ratio = np.interp(activation, bin_centers, layer.ratios[concept, part_index].numpy())
                heatmap = layer.heatmaps[:, :, concept, part_index]
                votes.append(ratio + heatmap[voter_row - row + RADIUS, voter_column - column + RADIUS].item())
        score += max(votes)
    return score


def test_likelihood_voting_detects_part_whose_own_concept_is_occluded(training_crops):
    activation_maps, annotations = training_crops
    layer = LikelihoodVoting(10, 2, KERNEL_SIZE)

    layer.fit(activation_maps[:50], annotations[:50], num_supporting=2, spatial_weight=0.7, seed=0)

    assert layer.supporting[:, 0].nonzero().flatten().tolist() == [2, 5]
    for activations, crop_annotations in zip(activation_maps[50:], annotations[50:], strict=True):
        activations[..., 2] = 0
        row, column = divmod(int(layer(activations[None])[0, ..., 0].argmax()), 16)
        assert [column - 1, row - 1] == crop_annotations.boxes[0, :2].tolist()


def test_likelihood_voting_sums_best_nonnegative_vote_of_each_concept(training_crops):
    activation_maps, annotations = training_crops
    layer = LikelihoodVoting(10, 2, KERNEL_SIZE)
    layer.fit(activation_maps, annotations, num_supporting=4, spatial_weight=0.5, seed=0)
    activations = activation_maps[0]

    scores = layer(activations[None])[0]

    for row, column, part_index in [(0, 0, 0), (13, 15, 1), *((row, 6, row % 2) for row in range(14))]:
        expected = pytest.approx(compute_naive_score(layer, activations, row, column, part_index), abs=1e-4)
        votes = layer.compute_votes(get_neighborhood(activations, row, column, KERNEL_SIZE), part_index)
        assert scores[row, column, part_index].item() == expected
        assert votes.sum().item() == expected
