"""Export of a saved model's `forward` as an ONNX file."""

import json
import logging
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn

from partwise import saving
from partwise.categorization.categorizer import Categorizer
from partwise.errors import InputError, check_argument, wrap_read_errors
from partwise.exporting.categorizers import check_categorizer_exportable, compute_categorizer_outputs
from partwise.exporting.detectors import compute_detector_outputs, prepare_detector
from partwise.io.files import write_atomically
from partwise.io.images import Size
from partwise.io.outputs import check_replaceable

MAX_SIDE_PIXELS = 8192
INPUT_NAME = "picture"
LABELS_KEY = "labels"


class _ExportedFunction(nn.Module):
    """Calls a function of a (3, H, W) image on an (H, W, 3) input.

    The model is no submodule, because the tracer's record of module calls breaks when a backbone exits early.
    """

    def __init__(self, compute_outputs: Callable[[Tensor], dict[str, Tensor]]) -> None:
        super().__init__()
        self.compute_outputs = compute_outputs

    def forward(self, image: Tensor) -> dict[str, Tensor]:
        return self.compute_outputs(image.permute(2, 0, 1))


def _is_exported_model(path: Path) -> bool:
    import onnx

    with suppress(InputError), wrap_read_errors(path, "ONNX file"):
        model = onnx.load(path, format="protobuf", load_external_data=False)
        has_labels = any(entry.key == LABELS_KEY for entry in model.metadata_props)
        return has_labels and [graph_input.name for graph_input in model.graph.input] == [INPUT_NAME]
    return False


def export(run: str | Path, path: str | Path, size: Size = (640, 480)) -> tuple[str, ...]:
    """Write a run's model for (H, W, 3) RGB images of one width and height. Return the names of its outputs.

    An existing file at `path` is replaced only if it is an earlier export.
    """
    check_argument(0 < min(size) <= max(size) <= MAX_SIDE_PIXELS, "size", size, f"from 1 to {MAX_SIDE_PIXELS} pixels")
    if find_spec("onnxscript") is None:
        raise InputError("exporting needs onnxscript. Run: pip install onnxscript")
    from onnx_ir.passes.common import DeduplicateHashedInitializersPass

    path = Path(path).expanduser()
    check_replaceable(path, "export", _is_exported_model)
    model = saving.load_model(run).requires_grad_(False)
    if isinstance(model, Categorizer):
        labels = list(model.categories)
        check_categorizer_exportable(model)
        function = _ExportedFunction(partial(compute_categorizer_outputs, model))
    else:
        labels = list(getattr(model, "parts", ()))
        prepare_detector(model)
        function = _ExportedFunction(partial(compute_detector_outputs, model))

    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    example_image = torch.zeros(size[1], size[0], 3, dtype=torch.uint8)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        traced = torch.export.export(function.eval(), (example_image,))
        output_names = tuple(traced.call_spec.out_spec.context)
        program = torch.onnx.export(traced, input_names=[INPUT_NAME], output_names=output_names, verbose=False)
    assert program is not None
    DeduplicateHashedInitializersPass()(program.model)  # Each backbone pass has its own copy of the weights.
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, and so this machine's paths.
    program.model.metadata_props[LABELS_KEY] = json.dumps(labels)
    with write_atomically(path) as temporary_path:
        program.save(temporary_path, external_data=False)
    return output_names
