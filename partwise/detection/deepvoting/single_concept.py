"""The voting layer of KVC and DVC, which detect each part by a single concept."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partwise.detection.targets import PartAnnotations
from partwise.detection.voting import Voting
from partwise.metrics import voc_ap
from partwise.ops import boxes as box_ops
from partwise.ops.peaks import find_peaks, get_cell_centers

PEAKS_PER_CROP = 4


def _find_concept_peaks(activations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (N,) concepts, (N, 2) centers and (N,) scores of the highest peaks of (H, W, V) `activations`."""
    scores, cell_indices = find_peaks(activations[None], PEAKS_PER_CROP)
    is_positive = scores > 0
    concept_indices = is_positive.nonzero()[:, 1]
    return concept_indices, get_cell_centers(cell_indices[is_positive], activations.shape[1]), scores[is_positive]


class SingleConceptVoting(Voting):
    """A part's score map is one concept's activations. `heatmaps` is 1 x 1, with a single 1 for each part."""

    def __init__(self, num_concepts: int, num_parts: int, kernel_size: int) -> None:
        super().__init__(num_concepts, num_parts, kernel_size)
        self.register_buffer("heatmaps", torch.zeros(1, 1, num_concepts, num_parts))
        self.register_buffer("bias", torch.zeros(num_parts))

    def forward(self, activations: Tensor) -> Tensor:
        return activations @ self.heatmaps[0, 0]

    def fit(self, activation_maps: Sequence[Tensor], annotations: Sequence[PartAnnotations], anchors: Tensor) -> None:
        """Select for each part the concept with the best training AP when its peaks get the part's anchor.

        Args:
            activation_maps: The (H, W, V) activations of each training crop, on the CPU.
            annotations: The parts of each crop.
            anchors: (S, 2) anchor sizes in cells.
        """
        num_concepts = self.heatmaps.shape[2]
        peaks = [_find_concept_peaks(activations) for activations in activation_maps]
        concept_indices, centers, scores = (torch.cat(field).numpy() for field in zip(*peaks, strict=True))
        crop_indices = np.arange(len(peaks))
        peak_crop_indices = np.repeat(crop_indices, [len(crop_concepts) for crop_concepts, _, _ in peaks])
        peak_groups = num_concepts * peak_crop_indices + concept_indices
        boxes, labels, difficult = (np.concatenate(field) for field in zip(*annotations, strict=True))
        box_crop_indices = np.repeat(crop_indices, [len(crop.boxes) for crop in annotations])

        self.heatmaps.zero_()
        for part_index, anchor in enumerate(anchors.cpu().double().numpy()):
            # Every concept is scored as a class of its own, with a copy of the part's boxes.
            box_indices = np.flatnonzero(labels == part_index)
            copy_indices = box_indices.repeat(num_concepts)
            box_groups = num_concepts * box_crop_indices[copy_indices] + np.arange(len(copy_indices)) % num_concepts
            ground_truth = voc_ap.GroundTruth(boxes[copy_indices], box_groups, difficult[copy_indices])
            outcomes = voc_ap.match_detections(box_ops.from_centers(centers, anchor), scores, peak_groups, ground_truth)
            box_counts = np.full(num_concepts, max(1, (~difficult[box_indices]).sum()))
            concept_aps = voc_ap.compute_average_precisions(scores, concept_indices, outcomes, box_counts)
            self.heatmaps[0, 0, concept_aps.argmax(), part_index] = 1
