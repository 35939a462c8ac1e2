"""A detection's score, decomposed into votes by concept and position (DeepVoting, section 4.5)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from partwise.detection.voting import Voting, get_neighborhood
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.visualization.votes import VoteCue, draw_votes

NUM_CUES = 6
TITLE_SUFFIXES = {None: "", True: ", visible", False: ", inferred"}


class ViewActivations(NamedTuple):
    """The (H, W, V) concept activations of one view, the (4,) image region that it spans, and its votes' factor."""

    activations: Tensor
    window: Boxes
    weight: float

    def get_cell_boxes(self, rows: NDArray[np.int64], columns: NDArray[np.int64]) -> Boxes:
        """Return the (..., 4) boxes of cells, in image pixels."""
        row_count, column_count, _ = self.activations.shape
        cell_size = box_ops.box_size(self.window) / (column_count, row_count)
        return box_ops.from_centers(self.window[:2] + (np.stack([columns, rows], axis=-1) + 0.5) * cell_size, cell_size)


class ExplanationContext:
    """What an image's detections were computed from.

    Args:
        layer: The model's voting layer.
        views: One for each object.
        peaks: (N, 3) each detection's view, flat cell index and part.
    """

    def __init__(self, layer: Voting, views: Sequence[ViewActivations], peaks: NDArray[np.int64]) -> None:
        self.layer = layer
        self.views = views
        self.peaks = peaks

    @torch.no_grad()
    def decompose_score(self, index: int) -> tuple[float, NDArray[np.float64], Boxes]:
        """Return a detection's bias, its (K, K, V) votes, and the (K, K, 4) boxes of their cells."""
        view_index, cell_index, part_index = self.peaks[index].tolist()
        view = self.views[view_index]
        row, column = divmod(cell_index, view.activations.shape[1])
        kernel_size = len(self.layer.heatmaps)
        neighborhood = get_neighborhood(view.activations.float(), row, column, kernel_size)
        votes = self.layer.compute_votes(neighborhood, part_index).double().numpy()
        row_offsets, column_offsets = np.indices((kernel_size, kernel_size)) - kernel_size // 2
        cells = view.get_cell_boxes(row + row_offsets, column + column_offsets)
        return view.weight * float(self.layer.bias[part_index]), view.weight * votes, cells


@dataclass(frozen=True)
class DetectionExplanation:
    """`score` is `bias` plus the sum of `votes`.

    Attributes:
        label: The part's name.
        box: (4,) `xyxy` in image pixels.
        score: The detection's score.
        visible: The detection's visibility, if the model estimates it.
        bias: The part's score where nothing votes.
        votes: (K, K, V) contribution of each concept from each cell of the voting kernel.
        cells: (K, K, 4) boxes of those cells, in image pixels.
    """

    label: str
    box: Boxes
    score: float
    visible: bool | None
    bias: float
    votes: NDArray[np.float64] = field(repr=False)
    cells: Boxes = field(repr=False)
    _load_image: Callable[[], Image.Image] = field(repr=False)

    def get_cues(self, count: int = NUM_CUES) -> list[VoteCue]:
        """Return the concepts with the largest positive sums of votes, each at the cell of its strongest vote."""
        concept_totals = self.votes.sum(axis=(0, 1))
        strongest_cells = self.cells.reshape(-1, 4)[self.votes.reshape(-1, len(concept_totals)).argmax(axis=0)]
        top_concepts = np.argsort(-concept_totals, kind="stable")[:count].tolist()
        return [
            VoteCue(concept, strongest_cells[concept], float(concept_totals[concept]))
            for concept in top_concepts
            if concept_totals[concept] > 0
        ]

    def _get_remaining_terms(self, cues: Sequence[VoteCue]) -> dict[str, float]:
        return {"other_concepts": float(self.votes.sum()) - sum(cue.vote for cue in cues), "bias": self.bias}

    def to_dict(self, num_cues: int = NUM_CUES) -> dict[str, Any]:
        """Return JSON values. The cues' votes, `other_concepts` and `bias` sum to the score."""
        cues = self.get_cues(num_cues)
        cue_rows = [
            {"concept": cue.concept, "position": box_ops.box_center(cue.cell).tolist(), "vote": cue.vote}
            for cue in cues
        ]
        return {"cues": cue_rows} | self._get_remaining_terms(cues)

    def figure(self, num_cues: int = NUM_CUES, image: Image.Image | None = None) -> Image.Image:
        """Draw the strongest cues with arrows to the part (Figure 6). Passing `image` avoids decoding it again."""
        cues = self.get_cues(num_cues)
        title = self.label + TITLE_SUFFIXES[self.visible]
        cell_votes = (self.cells.reshape(-1, 4), self.votes.sum(axis=2).ravel())
        remaining_terms = self._get_remaining_terms(cues)
        return draw_votes(image or self._load_image(), title, self.box, self.score, cues, remaining_terms, cell_votes)
