"""The selection of a categorizer's outputs for an ONNX file."""

from torch import Tensor

from partwise.categorization.categorizer import Categorizer
from partwise.categorization.representation.extractors import CropFeatureExtractor
from partwise.categorization.representation.regions import SelectiveSearch
from partwise.errors import InputError


def check_categorizer_exportable(model: Categorizer) -> None:
    """Reject a model that crops with Pillow or proposes regions with OpenCV, since neither can be traced."""
    uses_crops = isinstance(model.representation.extractor, CropFeatureExtractor)
    uses_search = isinstance(model.representation.regions, SelectiveSearch) and len(model.parts) > 0
    if uses_crops or uses_search:
        raise InputError("only a categorizer with pooled features and a grid of regions can be exported")


def compute_categorizer_outputs(model: Categorizer, image: Tensor) -> dict[str, Tensor]:
    """Return the named outputs of `model.forward` for one (3, H, W) `image`."""
    return {"scores": model([image]).scores[0].float()}
