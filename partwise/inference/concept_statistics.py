"""What a voting model has learned, measured on images: each concept's best patches, and its votes for each part."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

from partwise.detection.voting_detector import VotingDetector
from partwise.inference.detections import Detections
from partwise.visualization.votes import crop_patch

NUM_PATCHES = 10
NUM_TOP_CONCEPTS = 4
PATCH_SIDE_PIXELS = 40


class ConceptStatistics:
    """Accumulates statistics over a model's results.

    Attributes:
        patches: Each concept's best patches, at most one from an image, by descending activation.
        votes: (V, S) sum of each concept's votes for the confident detections of each part.
    """

    def __init__(self, model: VotingDetector, results: Iterable[Detections]) -> None:
        self.part_names = list(model.parts)
        self.heatmaps = model.head.voting.heatmaps.detach().cpu().numpy()
        num_concepts = self.heatmaps.shape[2]
        self.patches: list[list[Image.Image]] = [[] for _ in range(num_concepts)]
        self.votes = np.zeros((num_concepts, len(self.part_names)))
        self._patch_activations = np.zeros((num_concepts, NUM_PATCHES))
        for detections in results:
            self._collect_patches(detections)
            for index, label in enumerate(detections.above().labels):
                self.votes[:, self.part_names.index(label)] += detections.explain(index).votes.sum(axis=(0, 1))

    def _collect_patches(self, detections: Detections) -> None:
        assert detections.explanation_context is not None and detections.load_image is not None
        view = detections.explanation_context.views[0]
        image = detections.load_image()
        maxima = view.activations.float().flatten(0, 1).max(dim=0)
        activations = maxima.values.numpy()
        cell_boxes = view.get_cell_boxes(*np.divmod(maxima.indices.numpy(), view.activations.shape[1]))
        for concept in np.flatnonzero(activations > self._patch_activations[:, -1]):
            best_activations = self._patch_activations[concept]
            rank = int((best_activations >= activations[concept]).sum())
            best_activations[:] = np.insert(best_activations, rank, activations[concept])[:-1]
            self.patches[concept].insert(rank, crop_patch(image, cell_boxes[concept], PATCH_SIDE_PIXELS))
            del self.patches[concept][NUM_PATCHES:]

    def get_top_concepts(self, part_index: int) -> list[int]:
        """Return the concepts with the most votes for a part; if it was never detected, with the largest weights."""
        totals = self.votes[:, part_index]
        if not totals.any():
            totals = self.heatmaps[..., part_index].max(axis=(0, 1))
        top_concepts = np.argsort(-totals, kind="stable")[:NUM_TOP_CONCEPTS].tolist()
        return [concept for concept in top_concepts if totals[concept] > 0]
