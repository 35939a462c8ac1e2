"""The result of categorizing one image."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from PIL import Image

from partwise.categorization.categorizer import Categorizer, CategorizerOutput
from partwise.categorization.heads import Head
from partwise.categorization.part_bank import PartBank
from partwise.errors import InputError, format_suggestion
from partwise.inference.category_explanation import CategoryExplanation
from partwise.runtime.precision import autocast_to


@dataclass  # Trainer.predict rejects frozen dataclasses.
class Prediction:
    """An image's categories.

    Attributes:
        scores: By category: logits of a logistic model, or margins of trees or an SVM.
        label: The category with the highest score.
        labels: For a multi-label model, the categories with a positive score, in descending order. Otherwise `label`.
    """

    scores: dict[str, float]
    label: str
    labels: tuple[str, ...]
    _create_explanation: Callable[[str], CategoryExplanation] = field(repr=False, compare=False)

    def explain(self, category: str | None = None) -> CategoryExplanation:
        """Return the decomposition of the score of `category`, which defaults to `label`."""
        if category is None:
            category = self.label
        if category not in self.scores:
            raise InputError(f"the model has no category '{category}'.{format_suggestion(category, self.scores)}")
        return self._create_explanation(category)

    def to_row(self, file_name: str) -> dict[str, Any]:
        """Return the image's record in `predictions.json`."""
        return {"file_name": file_name, "label": self.label, "labels": self.labels, "scores": self.scores}


def _create_explanation(
    head: Head,
    parts: PartBank,
    categories: list[str],
    image_output: CategorizerOutput,
    load_image: Callable[[], Image.Image],
    category: str,
) -> CategoryExplanation:
    category_index = categories.index(category)
    with torch.no_grad(), autocast_to(torch.float32, parts.detectors.device):
        decomposition = head.decompose_scores(image_output.global_features, image_output.responses)
    return CategoryExplanation(
        category=category,
        score=float(image_output.scores[category_index]),
        bias=float(decomposition.bias[category_index]),
        whole_image=float(decomposition.global_term[category_index]),
        contributions=decomposition.part_terms[category_index].numpy(),
        responses=image_output.responses.numpy(),
        boxes=image_output.boxes.numpy(),
        parts=parts,
        _load_image=load_image,
    )


def create_predictions(
    model: Categorizer, output: CategorizerOutput, image_loaders: Sequence[Callable[[], Image.Image]]
) -> list[Prediction]:
    """Convert a batch's `output` to one prediction for each image.

    Args:
        model: The network that computed `output`.
        output: On any device.
        image_loaders: Read the images again for a figure, so that predictions need not hold their pixels.
    """
    if not model.is_trained:
        raise InputError("this model is untrained: fit it, or load a checkpoint")
    cpu_tensors = [tensor.detach().cpu() for tensor in output]
    predictions = []
    for image_index, load_image in enumerate(image_loaders):
        image_output = CategorizerOutput(*(tensor[image_index] for tensor in cpu_tensors))
        scores = dict(zip(model.categories, image_output.scores.tolist(), strict=True))
        ranking = sorted(scores, key=scores.__getitem__, reverse=True)
        labels = [category for category in ranking if scores[category] > 0] if model.multi_label else ranking[:1]
        explain = partial(_create_explanation, model.head, model.parts, model.categories, image_output, load_image)
        predictions.append(Prediction(scores, ranking[0], tuple(labels), explain))
    return predictions
