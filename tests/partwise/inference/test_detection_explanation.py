import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image

import partwise
from partwise.detection.voting import VotingLayer
from partwise.inference.concept_statistics import NUM_PATCHES, ConceptStatistics
from partwise.ops import boxes as box_ops
from tests.helpers import load_json


class TrainedRun(NamedTuple):
    directory: Path
    test_image_paths: list[Path]


@pytest.fixture(
    params=[("deepvoting_run", "vehicle_dataset"), ("detect_run", "shape_dataset")], ids=["deepvoting", "detect"]
)
def run(request):
    run_directory, dataset_root = map(request.getfixturevalue, request.param)
    return TrainedRun(run_directory, sorted((dataset_root / "test").iterdir()))


def compute_best_peak_score(model, context, activations):
    """Return the score at the best detection's cell, if its view had these (H, W, V) `activations`."""
    view_index, cell_index, part_index = context.peaks[0]
    vote_map = model.head.voting(activations.float()[None])[0, ..., part_index]
    return context.views[view_index].weight * vote_map.flatten()[cell_index].item()


def compute_score_after_erasing(model, image, detections, cell_boxes):
    """Return the best detection's score in the same view of `image`, with `cell_boxes` filled with gray."""
    erased_image = image.convert("RGB")
    for box in cell_boxes:
        erased_image.paste((120, 120, 120), box_ops.to_pixel_bounds(box))
    pixels = torch.from_numpy(np.array(erased_image)).permute(2, 0, 1)
    if detections.objects is None:
        output = model([pixels], object_sizes=torch.tensor([detections.object_size]))
    else:
        output = model([pixels], object_boxes=[torch.from_numpy(detections.objects).float()])
    context = detections.explanation_context
    return compute_best_peak_score(model, context, output.views.activations[context.peaks[0, 0]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_explanation_votes_sum_to_score(run, device):
    for detections in partwise.load(run.directory, device)(run.test_image_paths[:3]):
        explanations = map(detections.explain, range(len(detections)))
        vote_sums = [explanation.bias + explanation.votes.sum() for explanation in explanations]
        assert len(detections) > 3
        np.testing.assert_allclose(vote_sums, detections.scores, atol=1e-5 if device == "cpu" else 5e-3)


def test_explanation_vote_equals_score_drop_without_its_activation(run):
    predictor = partwise.load(run.directory, "cpu")
    [detections] = predictor(run.test_image_paths[0])
    explanation = detections.explain()
    [cue] = explanation.get_cues(1)
    context = detections.explanation_context
    view = context.views[context.peaks[0, 0]]
    activations = view.activations.clone()
    cell_size = box_ops.box_size(view.window) / (activations.shape[1], activations.shape[0])
    column, row = ((box_ops.box_center(cue.cell) - view.window[:2]) / cell_size).astype(int)

    activations[row, column, cue.concept] = 0

    score_drop = explanation.score - compute_best_peak_score(predictor.model, context, activations)
    assert score_drop == pytest.approx(explanation.votes[..., cue.concept].max(), abs=1e-5)
    assert score_drop > 0


def test_erasing_strongest_cells_lowers_score_more_than_erasing_random_cells(run):
    predictor = partwise.load(run.directory, "cpu")
    rng = np.random.default_rng(0)
    score_drops = {"strongest": [], "random": []}
    for path in run.test_image_paths:
        image = Image.open(path)
        [detections] = predictor(path)
        explanation = detections.explain()
        cell_votes = explanation.votes.sum(axis=2).ravel()
        cell_indices = {
            "strongest": np.argsort(-cell_votes)[:6],
            "random": rng.choice(np.flatnonzero(cell_votes), 6, replace=False),
        }
        baseline_score = compute_score_after_erasing(predictor.model, image, detections, [])
        for name, indices in cell_indices.items():
            cell_boxes = explanation.cells.reshape(-1, 4)[indices]
            score = compute_score_after_erasing(predictor.model, image, detections, cell_boxes)
            score_drops[name].append(baseline_score - score)
    assert np.mean(score_drops["strongest"]) > 1.3 * max(0, np.mean(score_drops["random"]))


def test_predict_command_explains_drawn_detections_and_keeps_all_rows(cli, run, tmp_path):
    image_path = run.test_image_paths[0]
    figure_heights = {}
    for name, flags in (("plain", []), ("explained", ["--explain"])):
        exit_code, _, _ = cli("predict", run.directory, image_path, "--out", tmp_path / name, *flags)
        assert exit_code == 0
        figure_heights[name] = Image.open(next((tmp_path / name / "pictures").iterdir())).height

    rows = load_json(tmp_path / "explained" / "predictions.json")
    explained_rows = [row for row in rows if "explanation" in row]
    [detections] = partwise.load(run.directory)(image_path)
    assert len(explained_rows) == len(detections.above()) > 0
    for row in explained_rows:
        explanation = row.pop("explanation")
        cue_votes = sum(cue["vote"] for cue in explanation["cues"])
        assert cue_votes + explanation["other_concepts"] + explanation["bias"] == pytest.approx(row["score"], abs=1e-5)
    assert rows == load_json(tmp_path / "plain" / "predictions.json")
    assert figure_heights["explained"] > figure_heights["plain"] + 300 * len(explained_rows)


def test_concept_statistics_takes_patches_from_images_with_highest_activations(deepvoting_run, vehicle_dataset):
    predictor = partwise.load(deepvoting_run, "cpu")
    results = predictor(sorted((vehicle_dataset / "train").iterdir())[:14])
    for image_index, detections in enumerate(results):
        detections.load_image = lambda red=image_index: Image.new("RGB", (2000, 2000), (red, 0, 0))
    maxima = torch.stack([result.explanation_context.views[0].activations.amax(dim=(0, 1)) for result in results])

    statistics = ConceptStatistics(predictor.model, results)

    for activations, patches in zip(maxima.float().T, statistics.patches, strict=True):
        top_indices = activations.argsort(descending=True, stable=True)[:NUM_PATCHES].tolist()
        expected = [image_index for image_index in top_indices if activations[image_index] > 0]
        assert [patch.getpixel((20, 20))[0] for patch in patches] == expected


def test_training_writes_paper_figures(run):
    file_names = {path.name for path in (run.directory / "figures").iterdir()}
    assert file_names == {"concepts.jpg", "detections.jpg", "heatmaps.jpg", "scale.png", "votes.jpg"}


def test_explain_accepts_negative_index_and_rejects_index_out_of_range(run):
    [detections] = partwise.load(run.directory)(run.test_image_paths[0])
    assert json.dumps(detections.explain(-1).to_dict()) == json.dumps(detections.explain(len(detections) - 1).to_dict())
    with pytest.raises(partwise.InputError, match="one of the 2 detections"):
        detections.select_top_k(2).explain(2)


class DoubledVoting(VotingLayer):
    def forward(self, activations):
        return super().forward(2 * activations)


def test_explain_rejects_custom_layer_whose_votes_do_not_sum_to_score(detect_run, shape_dataset):
    predictor = partwise.load(detect_run, "cpu")
    predictor.model.head.voting.__class__ = DoubledVoting

    [detections] = predictor(shape_dataset / "test" / "0.png")

    with pytest.raises(partwise.InputError, match=r"DoubledVoting sum to .* override its compute_votes"):
        detections.explain()


def test_detector_predicts_with_voting_layer_that_cannot_explain(detect_run, shape_dataset):
    predictor = partwise.load(detect_run, "cpu")
    [expected] = predictor(shape_dataset / "test" / "0.png")
    predictor.model.head.voting = torch.nn.Sequential(predictor.model.head.voting)

    [actual] = predictor(shape_dataset / "test" / "0.png")

    np.testing.assert_array_equal(actual.scores, expected.scores)
    with pytest.raises(partwise.InputError, match="subclasses Voting"):
        actual.explain()
