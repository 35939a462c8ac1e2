import numpy as np
import pytest
import torch

from partwise.detection.two_stage.object_decoding import (
    MAX_VOTERS,
    ScoredBoxes,
    decode_objects,
    select_voters,
    suppress_duplicates,
)

OBJECT_BOXES = np.array([[0.0, 0, 10, 8], [14, 2, 18, 6], [2, 12, 9, 19]])


def make_cells(voter_counts, seed=0):
    """Return the probabilities, boxes and log errors of 100 cells, of which `voter_counts` vote for `OBJECT_BOXES`."""
    rng = np.random.default_rng(seed)
    errors = rng.choice([0.05, 0.6], (100, 4))
    background_count = 100 - sum(voter_counts)
    boxes = np.vstack([OBJECT_BOXES, [30, 30, 40, 40]]).repeat([*voter_counts, background_count], axis=0)
    probabilities = np.repeat([0.9, 0.1], [sum(voter_counts), background_count]) + rng.uniform(0, 0.01, 100)
    fields = (probabilities, boxes + errors * np.abs(rng.normal(size=(100, 4))), np.log(errors))
    return [torch.from_numpy(values).float()[None] for values in fields]


@pytest.mark.parametrize(("max_objects", "expected_count"), [(1, 1), (2, 2), (9, 3)])
def test_decode_objects_separates_clusters_and_prefers_precise_edges(max_objects, expected_count):
    objects = decode_objects(select_voters(*make_cells([50, 25, 15])), max_objects)
    np.testing.assert_allclose(objects.boxes[objects.is_valid], OBJECT_BOXES[:expected_count], atol=0.12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_decode_objects_of_batch_equals_each_image_alone(device):
    voter_counts = [[60, 0, 0], [50, 20, 10], [0, 0, 0], [0, 1, 30]]
    cells_by_image = [make_cells(counts, seed) for seed, counts in enumerate(voter_counts)]
    batch_cells = [torch.cat(field_values).to(device) for field_values in zip(*cells_by_image, strict=True)]

    boxes, scores, is_valid = (values.cpu() for values in decode_objects(select_voters(*batch_cells), 9))

    assert is_valid.sum(dim=1).tolist() == [1, 3, 1, 2]
    for image_index, cells in enumerate(cells_by_image):
        expected = decode_objects(select_voters(*cells), 9)
        torch.testing.assert_close(boxes[image_index, is_valid[image_index]], expected.boxes[expected.is_valid])
        torch.testing.assert_close(scores[image_index, is_valid[image_index]], expected.scores[expected.is_valid])


def test_decode_objects_shifts_edges_to_outward_quantiles():
    boxes = OBJECT_BOXES[0] + np.random.default_rng(0).uniform(-1, 1, (101, 4))
    voters = select_voters(torch.ones(1, 101), torch.from_numpy(boxes).float()[None], torch.zeros(1, 101, 4))

    objects = decode_objects(voters, 9, edge_quantile_offset=0.15)

    expected = np.quantile(boxes, [0.35, 0.35, 0.65, 0.65], axis=0, method="inverted_cdf").diagonal()
    np.testing.assert_allclose(objects.boxes[objects.is_valid], [expected], atol=1e-5)


def test_select_voters_subsamples_evenly_by_rank():
    cell_count = 2 * MAX_VOTERS + 1
    probabilities = torch.linspace(0.3, 1, cell_count)[None]
    voters = select_voters(probabilities, torch.zeros(1, cell_count, 4), torch.zeros(1, cell_count, 4))
    torch.testing.assert_close(voters.probabilities[voters.is_valid], probabilities[0].flip(0)[::3])


def test_suppress_duplicates_keeps_first_box_and_small_object_in_front():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [1, 1, 9, 9], [2, 2, 4, 4], [20, 20, 30, 30]]])
    scores = torch.tensor([[0.1, 0.9, 0.9, 0.3]])
    keep_mask = suppress_duplicates(ScoredBoxes(boxes, scores, scores > 0), min_score=0.4)
    assert keep_mask.tolist() == [[True, False, True, False]]
