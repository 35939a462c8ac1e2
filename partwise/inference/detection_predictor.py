"""The predictors of a part detector and of a ScaleNet."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from partwise.detection.base import DetectionOutput, PartDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.detection.voting_detector import VotingDetector
from partwise.inference.batching import ImageBatch
from partwise.inference.detection_explanation import ExplanationContext, ViewActivations
from partwise.inference.detections import Detections
from partwise.inference.predictor import Predictor
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.precision import autocast_on_gpu
from partwise.transforms.input_image import InputScale, prepare_input_image


def _to_host(tensor: Tensor) -> Tensor:
    """Copy to the CPU, with float32 widened to the float64 that results and metrics use."""
    tensor = tensor.detach().cpu()
    return tensor.double() if tensor.dtype == torch.float32 else tensor


def to_image_boxes(boxes: Tensor, scale: InputScale) -> Boxes:
    """Convert (N, 4) `boxes` from a network's input to the original image."""
    return box_ops.clip_boxes(_to_host(boxes).numpy() * scale.reduction, scale.image_size)


def build_detections(model: PartDetector, output: DetectionOutput, scales: Sequence[InputScale]) -> list[Detections]:
    """Split a batch's `output` into one result for each image, in the coordinates of the original images."""
    output = tree_map_only(Tensor, _to_host, output)
    part_names = list(model.parts)
    results = []
    for image_index, scale in enumerate(scales):
        rows = np.flatnonzero(output.image_indices.numpy() == image_index)
        labels = output.labels.numpy()[rows]
        detections = Detections(
            to_image_boxes(output.boxes[rows], scale),
            output.scores.numpy()[rows],
            tuple(part_names[label] for label in labels.tolist()),
            confidences=None if output.confidences is None else output.confidences.numpy()[rows],
            visible=None if output.visible is None else output.visible.numpy()[rows],
        )
        if output.object_sizes is not None:
            detections.object_size = float(output.object_sizes[image_index]) * scale.reduction
        if isinstance(model, VotingDetector) and output.views is not None:
            activations, windows, weights, view_image_indices, all_peaks = output.views
            view_indices = np.flatnonzero(np.equal(view_image_indices, image_index)).tolist()
            views = [
                ViewActivations(activations[index], windows[index].numpy() * scale.reduction, float(weights[index]))
                for index in view_indices
            ]
            peaks = np.column_stack([all_peaks.numpy()[rows] - (view_indices[0], 0), labels])
            if model.can_explain:
                detections.explanation_context = ExplanationContext(model.head.voting, views, peaks)
            if output.object_boxes is not None:
                detections.objects = to_image_boxes(output.object_boxes[view_indices], scale)
        results.append(detections)
    return results


def _prepare_inputs(model: PartDetector | ScaleModel, batch: ImageBatch) -> tuple[list[Tensor], list[InputScale]]:
    inputs = [prepare_input_image(load_image(), model.max_input_pixels) for load_image in batch.loaders]
    device = model.device
    return [image.to(device, non_blocking=True) for image, _ in inputs], [scale for _, scale in inputs]


class DetectionPredictor(Predictor[PartDetector, Detections]):
    """Returns a `Detections` for each image.

    Attributes:
        parts: Each part's category id by its name.
    """

    def __init__(self, model: PartDetector) -> None:
        super().__init__(model)
        self.parts = model.parts
        self.can_explain = isinstance(model, VotingDetector) and model.can_explain

    @torch.no_grad()
    def predict_batch(self, batch: ImageBatch) -> list[Detections]:
        images, scales = _prepare_inputs(self.model, batch)
        with autocast_on_gpu(self.device):
            output = self.model(images)
        results = build_detections(self.model, output, scales)
        for detections, load_image in zip(results, batch.reloaders, strict=True):
            detections.load_image = load_image
        return results


class ScalePredictor(Predictor[ScaleModel, float]):
    """Returns the short edge of each image's object, in pixels."""

    @torch.no_grad()
    def predict_batch(self, batch: ImageBatch) -> list[float]:
        images, scales = _prepare_inputs(self.model, batch)
        with autocast_on_gpu(self.device):
            object_sizes = self.model(images).tolist()
        return [object_size * scale.reduction for object_size, scale in zip(object_sizes, scales, strict=True)]
