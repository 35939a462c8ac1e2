"""Export of trained models as ONNX files that map an image to its results."""

from partwise.exporting.writing import export

__all__ = ["export"]
