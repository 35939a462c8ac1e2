"""The figures and example images of a tested detector."""

import logging
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch.utilities import move_data_to_device
from PIL import Image

from lightning_modules.report import Example, Report
from partwise.data import BatchRequest
from partwise.detection.voting_detector import VotingDetector
from partwise.inference.concept_statistics import ConceptStatistics
from partwise.inference.detections import Detections, ExplanationError
from partwise.metrics.detection_evaluator import MATCH_IOU, VISIBILITY_FILTERS, DetectionEvaluator
from partwise.ops import boxes as box_ops
from partwise.scenes import DetectionSample
from partwise.visualization import charts
from partwise.visualization.concepts import ConceptHeatmap, draw_concepts, draw_heatmaps
from partwise.visualization.detections import draw_contact_sheet, draw_detections
from partwise.visualization.explanations import stack_images

EXAMPLES_PER_LEVEL = 4
NUM_CONCEPT_IMAGES = 100
MAX_EXAMPLE_BOXES = 20
BATCH_SIZE = 8

logger = logging.getLogger("partwise")


class SampleResult(NamedTuple):
    sample: DetectionSample
    detections: Detections


class _Match(NamedTuple):
    score: float
    occluded_fraction: float
    detections: Detections
    detection_index: int


def _predict_samples(module: Any, level: int, max_count: int) -> Iterator[SampleResult]:
    """Predict the first test samples of an occlusion level."""
    samples = [sample for sample in module.data.test_samples if sample.level == level][:max_count]
    dataset = module.create_dataset(samples, "predict")
    for indices in batched(range(len(samples)), BATCH_SIZE):  # noqa: B911
        batch = move_data_to_device(dataset[BatchRequest(list(indices))], module.device)
        with torch.no_grad(), module.trainer.precision_plugin.forward_context():
            results = module.detect_parts(batch)
        for index, detections in zip(indices, results, strict=True):
            detections.load_image = samples[index].load_image
            yield SampleResult(samples[index], detections)


def _create_example(sample: DetectionSample, detections: Detections) -> Example:
    confident = detections.above().select_top_k(MAX_EXAMPLE_BOXES)
    boxes = list(zip(confident.boxes.tolist(), confident.labels, confident.ranking_scores.tolist(), strict=True))
    title = f"{sample.path.name}, L{sample.level}"
    return Example(sample.load_image(), title, f"{len(sample.parts)} parts are annotated", boxes)


def _draw_detection_sheet(module: Any, results_by_level: dict[int, list[SampleResult]]) -> Image.Image:
    part_names = list(module.model.parts)
    columns = [
        [draw_detections(sample.load_image(), detections, part_names) for sample, detections in results]
        for results in results_by_level.values()
    ]
    suffix = " (synthetic)" if module.data.synthetic else ""
    rows = list(zip(*columns, strict=False))  # With stored occlusion, levels differ in their number of images.
    return draw_contact_sheet(rows, [f"L{level}{suffix}" for level in results_by_level])


def _draw_best_explanations(results: Sequence[SampleResult]) -> list[Image.Image]:
    """Explain the best detection of a visible, of a partly occluded and of a fully occluded part."""
    matches = []
    for sample, detections in results:
        for part in sample.parts:
            is_match = box_ops.box_iou(detections.boxes, np.array(part.box)) >= MATCH_IOU
            for index in np.flatnonzero(is_match).tolist():
                if detections.labels[index] == part.name:
                    matches.append(_Match(detections.scores[index], part.occluded_fraction or 0.0, detections, index))

    figures = []
    for select_parts in VISIBILITY_FILTERS.values():
        selected_matches = [match for match in matches if select_parts(np.array(match.occluded_fraction))]
        if selected_matches:
            best_match = max(selected_matches, key=lambda match: match.score)
            figures.append(best_match.detections.explain(best_match.detection_index).figure())
    return figures


def _draw_concept_figures(module: Any, level: int) -> dict[str, Image.Image]:
    results = _predict_samples(module, level, NUM_CONCEPT_IMAGES)
    statistics = ConceptStatistics(module.model, (result.detections for result in results))
    heatmaps_by_part = {
        name: [
            ConceptHeatmap(concept, statistics.heatmaps[:, :, concept, part_index], statistics.patches[concept])
            for concept in statistics.get_top_concepts(part_index)
        ]
        for part_index, name in enumerate(statistics.part_names)
    }
    return {"concepts.jpg": draw_concepts(statistics.patches), "heatmaps.jpg": draw_heatmaps(heatmaps_by_part)}


def _draw_vote_figures(module: Any, results: Sequence[SampleResult], level: int) -> dict[str, Image.Image]:
    """Return the figures that rest on explanations, or none if a custom voting layer cannot give them."""
    if not module.model.can_explain:
        return {}
    try:
        explanations = _draw_best_explanations(results)
        concept_figures = _draw_concept_figures(module, level)
    except ExplanationError as error:
        logger.warning("Omitting the figures of votes and concepts: %s", error)
        return {}
    vote_figures = {"votes.jpg": stack_images(explanations)} if explanations else {}
    return vote_figures | concept_figures


def create_scale_report(evaluator: DetectionEvaluator) -> Report:
    report = Report()
    if evaluator.scale_ratios:
        report.figures["scale.png"] = charts.draw_scale_ratios(evaluator.scale_ratios)
    return report


def create_detection_report(module: Any) -> Report:
    """Return the report of a `PartDetectionModule` whose test has just ended."""
    levels = sorted({sample.level for sample in module.data.test_samples})
    results_by_level = {level: list(_predict_samples(module, level, EXAMPLES_PER_LEVEL)) for level in levels}
    results = [result for level_results in results_by_level.values() for result in level_results]

    report = create_scale_report(module.evaluator)
    report.examples = [_create_example(*result) for result in results]
    report.figures["detections.jpg"] = _draw_detection_sheet(module, results_by_level)
    if isinstance(module.model, VotingDetector):
        report.figures.update(_draw_vote_figures(module, results, levels[0]))
    return report
