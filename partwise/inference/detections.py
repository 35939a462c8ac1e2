"""A part detector's result for one image."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.errors import InputError, check_argument
from partwise.inference.detection_explanation import DetectionExplanation, ExplanationContext
from partwise.io.coco import CocoRecord
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes

MIN_SCORE = 0.1
MIN_CONFIDENCE = 0.5
VOTE_SUM_TOLERANCE = 1e-3


class ExplanationError(InputError):
    """The votes of a custom voting layer do not add up to its score."""


@dataclass  # Trainer.predict rejects frozen dataclasses.
class Detections:
    """All detections of an image, by descending score. What a model does not estimate is None.

    Attributes:
        boxes: (N, 4) `xyxy`, in the pixels of the EXIF-transposed image.
        scores: (N,) ranking scores. A voting model's are sums of votes, not probabilities.
        labels: The name of each detection's part.
        object_size: The short edge of the main object, in pixels.
        confidences: (N,) probability that each detection is a true positive.
        visible: (N,) whether the part is visible, rather than inferred from the rest of its object.
        objects: (K, 4) boxes of the located objects, including their occluded regions.
    """

    boxes: Boxes
    scores: NDArray[np.float64]
    labels: tuple[str, ...]
    object_size: float | None = None
    confidences: NDArray[np.float64] | None = None
    visible: NDArray[np.bool_] | None = None
    objects: Boxes | None = None
    explanation_context: ExplanationContext | None = field(default=None, repr=False)
    load_image: Callable[[], Image.Image] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def select_top_k(self, count: int) -> Self:
        columns = {name: getattr(self, name) for name in ("boxes", "scores", "labels", "confidences", "visible")}
        return replace(self, **{name: column[:count] for name, column in columns.items() if column is not None})

    @property
    def ranking_scores(self) -> NDArray[np.float64]:
        """The confidences if the model has them, and otherwise the scores."""
        return self.scores if self.confidences is None else self.confidences

    def above(self, threshold: float | None = None) -> Self:
        """Return the detections whose `ranking_scores` reach `threshold`.

        The default is a confidence of 0.5. Without confidences it is half of the image's best score, because
        occlusion lowers all scores of an image.
        """
        if threshold is None and self.confidences is not None:
            threshold = MIN_CONFIDENCE
        elif threshold is None:
            threshold = max(MIN_SCORE, self.scores.max(initial=0) / 2)
        return self.select_top_k(int((self.ranking_scores >= threshold).sum()))

    def explain(self, index: int = 0) -> DetectionExplanation:
        """Return the votes behind one detection; by default, the best."""
        if self.explanation_context is None or self.load_image is None:
            raise InputError("only a voting model, whose voting layer subclasses Voting, can explain its detections")
        check_argument(-len(self) <= index < len(self), "index", index, f"that of one of the {len(self)} detections")
        index %= len(self)
        visible = None if self.visible is None else bool(self.visible[index])
        bias, votes, cells = self.explanation_context.decompose_score(index)
        score = float(self.scores[index])
        vote_sum = bias + votes.sum()
        if abs(vote_sum - score) > VOTE_SUM_TOLERANCE * (1 + np.abs(votes).sum()):
            layer_name = type(self.explanation_context.layer).__name__
            raise ExplanationError(
                f"the votes of {layer_name} sum to {vote_sum:.4g}, but the score is {score:.4g}; "
                "override its compute_votes to match its forward"
            )
        return DetectionExplanation(
            self.labels[index], self.boxes[index], score, visible, bias, votes, cells, self.load_image
        )

    def to_coco(self, image_id: int | str, file_name: str, category_ids: Mapping[str, int | str]) -> list[CocoRecord]:
        """Return the rows of a COCO results list, which also name their file and label."""
        rows: list[CocoRecord] = [
            {"image_id": image_id, "file_name": file_name, "category_id": category_ids[label], "label": label}
            for label in self.labels
        ]
        columns = {
            "bbox": box_ops.to_xywh(self.boxes),
            "score": self.scores,
            "confidence": self.confidences,
            "visible": self.visible,
        }
        for key, column in columns.items():
            if column is not None:
                for row, value in zip(rows, column.tolist(), strict=True):
                    row[key] = value
        return rows
