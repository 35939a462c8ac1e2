"""The selection of a detector's outputs for an ONNX file."""

from dataclasses import replace

from torch import Tensor

from partwise.detection.base import PartDetector
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.detection.two_stage.detector import TwoStageDetector


def prepare_detector(model: PartDetector | ScaleModel) -> None:
    """Limit `detect` to one crop of the main object, since a graph cannot loop over a data-dependent count."""
    if isinstance(model, TwoStageDetector):
        model.config = replace(model.config, max_objects=1, max_reframings=0)


def compute_detector_outputs(model: PartDetector | ScaleModel, image: Tensor) -> dict[str, Tensor]:
    """Return the named outputs of `model.forward` for one (3, H, W) `image`."""
    if isinstance(model, ScaleModel):
        return {"object_size": model([image])[0]}
    output = model([image])
    outputs = {"boxes": output.boxes, "scores": output.scores, "labels": output.labels}
    if output.object_boxes is not None:
        outputs |= {"confidences": output.confidences, "visible": output.visible, "object": output.object_boxes[0]}
    elif output.object_sizes is not None:
        outputs["object_size"] = output.object_sizes[0]
    return outputs
