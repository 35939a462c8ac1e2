from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from partwise.detection.losses import compute_box_loss, compute_dice_loss, compute_voting_loss
from partwise.detection.regression import BoxRegression
from partwise.ops.box_coder import encode_boxes
from partwise.ops.padding import pad_and_stack
from tests.partwise.detection.builders import MAP_SHAPE, make_targets

ANCHORS = torch.tensor([[4.0, 2.0], [3.0, 3.0]])


def collate_targets(*image_targets):
    return {key: pad_and_stack([targets[key] for targets in image_targets]) for key in image_targets[0]}


def test_dice_loss_per_image_matches_paper_equation():
    vote_maps, target_maps = torch.rand(2, 3, 4, 5, 2)
    coefficients = []
    for image_index, part_index in np.ndindex(3, 2):
        votes = vote_maps[image_index, ..., part_index]
        targets = target_maps[image_index, ..., part_index]
        coefficients.append(2 * (votes * targets).sum() / (votes**2 + targets**2).sum())

    actual = compute_dice_loss(vote_maps, target_maps, "image")

    assert actual.item() == pytest.approx(1 - np.mean(coefficients), abs=1e-6)


@pytest.mark.parametrize(("scope", "is_penalized"), [("image", False), ("batch", True)])
def test_dice_loss_penalizes_votes_for_absent_part_only_in_batch_scope(scope, is_penalized):
    vote_maps = torch.rand(2, 4, 4, 1, requires_grad=True)
    target_maps = torch.zeros(2, 4, 4, 1)
    target_maps[0, 1, 1] = 1
    compute_dice_loss(vote_maps, target_maps, scope).backward()
    assert bool((vote_maps.grad[1] > 0).all()) == is_penalized


def test_voting_loss_ignores_votes_at_difficult_part():
    targets = collate_targets(make_targets([[2, 1, 7, 4]], [0], difficult=True), make_targets([[2, 1, 7, 4]], [0]))
    vote_maps = torch.rand(2, *MAP_SHAPE, 2, requires_grad=True)
    compute_voting_loss(vote_maps, targets, "batch").backward()
    assert vote_maps.grad[0, 2, 4, 0] == 0
    assert vote_maps.grad[0, 9, 11, 0] > 0


def test_box_loss_is_zero_without_parts():
    predict_deltas = partial(BoxRegression(3, 2, 5), torch.randn(1, *MAP_SHAPE, 3))
    assert compute_box_loss(predict_deltas, collate_targets(make_targets([], [])), ANCHORS) == 0


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("noise_std", [0, 1])
def test_box_loss_expectation_equals_weighted_mean_over_cells(noise_std, device):
    targets = collate_targets(
        make_targets([[0.5, 0.2, 4, 3.1], [6.2, 5, 11, 8.5], [6, 5.5, 10, 8]], [0, 0, 1]),
        make_targets([], []),
        make_targets([[0, 0, 1, 1]], [0]),
    )
    deltas = torch.randn(3, *MAP_SHAPE, 2, 4)
    errors = []
    weights = []
    for cell in map(tuple, targets["box_indices"].nonzero().tolist()):
        image_index, row, column, part_index = cell
        box = targets["part_boxes"][image_index, int(targets["box_indices"][cell])]
        target_deltas = encode_boxes(box, torch.tensor([column, row]) + 0.5, ANCHORS[part_index])
        deltas[cell] = target_deltas + noise_std * (1 + 2 * part_index) * torch.randn(4)
        errors.append(F.smooth_l1_loss(deltas[cell], target_deltas, reduction="sum", beta=0.1).item())
        weights.append(targets["target_maps"][cell].item())

    def predict_deltas(cell_indices):
        return deltas.flatten(0, 2)[cell_indices.cpu(), torch.arange(2)[:, None]].to(device)

    targets = {key: values.to(device) for key, values in targets.items()}
    losses = [compute_box_loss(predict_deltas, targets, ANCHORS.to(device)).item() for _ in range(400)]

    assert np.mean(losses) == pytest.approx(np.average(errors, weights=weights), rel=0.03, abs=1e-6)
