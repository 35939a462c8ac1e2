"""The metrics of one validation or test pass of a detector, by part and by occlusion level."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from partwise.metrics import voc_ap
from partwise.metrics.outcomes import Outcomes, compute_metrics
from partwise.metrics.rankings import compute_group_aps
from partwise.metrics.torch_metrics import AveragePrecision, RowAccumulator
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import OBJECT_SIZE, POINT_SIZE

FloatArray = NDArray[np.float64]

LEVELS = range(4)
MATCH_IOU = 0.5
MIN_CALIBRATED_CONFIDENCE = 0.1  # The many detections below it would make the calibration error look small.
MAX_CONFIDENT_BOXES = 30
# Each selects parts by the fraction of their box that occluders cover.
VISIBILITY_FILTERS: dict[str, Callable[[FloatArray], NDArray[np.bool_]]] = {
    "mAP_visible": lambda fractions: fractions < 0.1,
    "mAP_partly_hidden": lambda fractions: (fractions >= 0.1) & (fractions < 0.9),
    "mAP_fully_hidden": lambda fractions: fractions >= 0.9,
}
MAP_METRIC_NAMES = ("mAP", "mAP_100px", "mAP_true_proposals", *VISIBILITY_FILTERS)
ROW_WIDTHS = {"scale_ratios": 1, "proposal_recall": 1, "confidences": 2, "visibility_accuracy": 1}


class DetectionResult(Protocol):
    boxes: Boxes
    scores: FloatArray
    labels: tuple[str, ...]
    confidences: FloatArray | None
    visible: NDArray[np.bool_] | None

    @property
    def ranking_scores(self) -> FloatArray: ...

    def above(self) -> Self: ...


class ImageAnnotations(NamedTuple):
    """An image's target dict in NumPy. The `groups` of `ground_truth` are the evaluator's class indices."""

    image_id: int
    level: int
    ground_truth: voc_ap.GroundTruth
    occluded_fractions: FloatArray
    object_indices: NDArray[np.int64]
    object_boxes: Boxes

    @property
    def object_sizes(self) -> FloatArray:
        return box_ops.box_size(self.object_boxes).min(axis=1)


def _compute_sample_scores(
    sample_ids: NDArray[np.int64], rankings: Mapping[str, NDArray[np.int64]], tables: Mapping[str, FloatArray]
) -> FloatArray:
    """Return each sample's own mAP, or for a model without detections, one minus its mean scale error."""
    ranking = np.concatenate([rankings[f"L{level}/mAP"] for level in LEVELS])
    if len(ranking):
        num_classes = int(ranking[:, 1].max()) + 1
        groups = np.searchsorted(sample_ids, ranking[:, 0]) * num_classes + ranking[:, 1]
        aps = compute_group_aps(groups, ranking[:, 2], len(sample_ids) * num_classes)
        scored_groups = np.flatnonzero(np.isfinite(aps))
        sample_indices = scored_groups // num_classes
        scores = aps[scored_groups]
    else:
        row_sample_ids, ratios = np.concatenate([tables[f"L{level}/scale_ratios"] for level in LEVELS]).T
        sample_indices = np.searchsorted(sample_ids, row_sample_ids)
        scores = (1 - np.abs(ratios - 1)).clip(min=0)
    score_counts = np.bincount(sample_indices, minlength=len(sample_ids))
    score_sums = np.bincount(sample_indices, scores, len(sample_ids))
    return np.asarray(score_sums / np.where(score_counts > 0, score_counts, np.nan))


def _to_point_boxes(boxes: Boxes, labels: NDArray[np.int64], annotations: ImageAnnotations) -> tuple[Boxes, Boxes]:
    """Replace detected and true boxes by the paper's squares, whose side is proportional to their object's size.

    A detection takes the side of the nearest true box of its class, the only one that it could match.
    """
    true_centers = box_ops.box_center(annotations.ground_truth.boxes)
    true_sides = POINT_SIZE * annotations.object_sizes[annotations.object_indices] / OBJECT_SIZE
    centers = box_ops.box_center(boxes)
    sides = np.ones(len(boxes))
    for label in np.unique(annotations.ground_truth.groups):
        is_true_box = annotations.ground_truth.groups == label
        distances = np.abs(centers[labels == label, None] - true_centers[is_true_box]).max(axis=2)
        sides[labels == label] = true_sides[is_true_box][(distances / true_sides[is_true_box]).argmin(axis=1)]
    return box_ops.from_centers(centers, sides[:, None]), box_ops.from_centers(true_centers, true_sides[:, None])


class DetectionEvaluator:
    """Accumulates results, each image once. Every rank must call `compute`, and all get the same values.

    Args:
        data_part_names: The names of the targets' labels, from label 1 on. A part that the model lacks scores zero.
        model_part_names: The parts that the model detects.
        device: Where the ranks exchange their results.

    Attributes:
        scale_ratios: After `compute`, predicted over true object sizes by level (DeepVoting, Figure 4).
        outcomes: After `compute`, those of the samples of all ranks.
    """

    def __init__(self, data_part_names: Sequence[str], model_part_names: Iterable[str], device: torch.device) -> None:
        class_names = [*data_part_names, *(name for name in model_part_names if name not in data_part_names)]
        self.class_indices = {name: index for index, name in enumerate(class_names)}
        self.ap_metrics = [
            {name: AveragePrecision(len(class_names)).to(device) for name in MAP_METRIC_NAMES} for _ in LEVELS
        ]
        self.rows = [{name: RowAccumulator(width).to(device) for name, width in ROW_WIDTHS.items()} for _ in LEVELS]
        self.predictions = RowAccumulator(6).to(device)
        self.samples = RowAccumulator(1).to(device)  # One row each, also for an image without any other row
        self.scale_ratios: dict[int, FloatArray] = {}
        self.outcomes: Outcomes | None = None

    @staticmethod
    def read_target(target: Mapping[str, Tensor]) -> ImageAnnotations:
        arrays = {key: value.cpu().numpy() for key, value in target.items()}
        return ImageAnnotations(
            int(arrays["image_id"]),
            int(arrays["level"]),
            voc_ap.GroundTruth(arrays["boxes"].astype(float), arrays["labels"] - 1, arrays["difficult"]),
            arrays["occluded_fractions"].astype(float),
            arrays["object_indices"],
            arrays["object_boxes"].astype(float),
        )

    def _get_labels(self, detections: DetectionResult) -> NDArray[np.int64]:
        return np.array([self.class_indices[name] for name in detections.labels], np.int64)

    def _add_predictions(self, image_id: int, detections: DetectionResult, is_match: NDArray[np.bool_]) -> None:
        """Keep the confident detections, and the true positives among the others, which also raise an image's score."""
        confident_count = min(len(detections.above().scores), MAX_CONFIDENT_BOXES)
        is_displayed = is_match | (np.arange(len(is_match)) < confident_count)
        rows = np.column_stack([self._get_labels(detections), detections.ranking_scores, detections.boxes])
        self.predictions.update(image_id, rows[is_displayed])

    def add_detections(self, annotations: ImageAnnotations, detections: DetectionResult) -> None:
        image_id = annotations.image_id
        self.samples.update(image_id, annotations.level)
        ground_truth = annotations.ground_truth
        labels = self._get_labels(detections)

        def update_ap(name: str, boxes: Boxes, true_boxes: voc_ap.GroundTruth) -> None:
            self.ap_metrics[annotations.level][name].update(image_id, boxes, detections.scores, labels, *true_boxes)

        update_ap("mAP", detections.boxes, ground_truth)
        point_boxes, true_point_boxes = _to_point_boxes(detections.boxes, labels, annotations)
        update_ap("mAP_100px", point_boxes, ground_truth._replace(boxes=true_point_boxes))
        if annotations.level > 0:
            for name, select_parts in VISIBILITY_FILTERS.items():
                is_ignored = ground_truth.difficult | ~select_parts(annotations.occluded_fractions)
                update_ap(name, detections.boxes, ground_truth._replace(difficult=is_ignored))

        rows = self.rows[annotations.level]
        outcomes = voc_ap.match_detections(detections.boxes, detections.scores, labels, ground_truth)
        is_match = outcomes == voc_ap.TRUE_POSITIVE
        self._add_predictions(image_id, detections, is_match)
        if detections.confidences is not None:
            is_counted = (outcomes != voc_ap.IGNORED) & (detections.confidences >= MIN_CALIBRATED_CONFIDENCE)
            rows["confidences"].update(image_id, np.column_stack([detections.confidences, outcomes])[is_counted])
        if detections.visible is not None and not np.isnan(annotations.occluded_fractions).any():
            matched_indices, _ = voc_ap.find_best_ground_truth(
                detections.boxes[is_match], labels[is_match], ground_truth
            )
            is_visible = annotations.occluded_fractions[matched_indices] < 0.5
            rows["visibility_accuracy"].update(image_id, detections.visible[is_match] == is_visible)

    def add_proposals(
        self, annotations: ImageAnnotations, proposals: Boxes, oracle_detections: DetectionResult
    ) -> None:
        """Add the terms of DeepVoting's Table 2. `oracle_detections` had the true boxes among their proposals."""
        self.samples.update(annotations.image_id, annotations.level)
        ground_truth = annotations.ground_truth
        ious = box_ops.box_iou(ground_truth.boxes[~ground_truth.difficult, None], proposals)
        self.rows[annotations.level]["proposal_recall"].update(annotations.image_id, (ious >= MATCH_IOU).any(axis=1))
        labels = self._get_labels(oracle_detections)
        metric = self.ap_metrics[annotations.level]["mAP_true_proposals"]
        metric.update(annotations.image_id, oracle_detections.boxes, oracle_detections.scores, labels, *ground_truth)

    def add_object_sizes(self, annotations: ImageAnnotations, predicted_sizes: FloatArray | float) -> None:
        """Add the predicted short edge of each annotated object, or one for all of them."""
        self.samples.update(annotations.image_id, annotations.level)
        self.rows[annotations.level]["scale_ratios"].update(
            annotations.image_id, predicted_sizes / annotations.object_sizes
        )

    def _gather_outcomes(self) -> Outcomes:
        sample_ids = self.samples.gather_table()[:, 0].astype(np.int64)
        rankings: dict[str, NDArray[np.int64]] = {}
        tables: dict[str, FloatArray] = {}
        for level in LEVELS:
            rankings |= {f"L{level}/{name}": metric.gather_ranking() for name, metric in self.ap_metrics[level].items()}
            tables |= {f"L{level}/{name}": rows.gather_table() for name, rows in self.rows[level].items()}
        sample_scores = _compute_sample_scores(sample_ids, rankings, tables)
        predictions = self.predictions.gather_table()
        return Outcomes(list(self.class_indices), sample_ids, sample_scores, rankings, tables, predictions)

    def compute(self, stage: str) -> dict[str, float]:
        """Return fractions under keys such as `test/L2/mAP`. `test/mAP` is the mean over the levels."""
        self.outcomes = self._gather_outcomes()
        ratios_by_level = {level: self.outcomes.tables[f"L{level}/scale_ratios"][:, 1] for level in LEVELS}
        self.scale_ratios = {level: ratios for level, ratios in ratios_by_level.items() if len(ratios)}
        return compute_metrics(self.outcomes, stage)
