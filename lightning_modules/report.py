"""What a module produces after a test, besides its metrics."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from PIL import Image


class Example(NamedTuple):
    """A test image with its predictions. Each of `boxes` is an `xyxy` box, a label and a score."""

    image: Image.Image
    title: str
    note: str
    boxes: list[tuple[Sequence[float], str, float]]


@dataclass
class Report:
    """Figures by file name, example images, and the JSON values of a categorizer's analysis."""

    figures: dict[str, Figure | Image.Image] = field(default_factory=dict)
    examples: list[Example] = field(default_factory=list)
    analysis: dict[str, Any] | None = None
