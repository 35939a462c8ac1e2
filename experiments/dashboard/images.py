"""Embeds the runs' figures and example images within size limits. A file that is left out is reported in the page."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import read_json

MAX_EXAMPLE_IMAGES = 160
MAX_EXAMPLE_BOX_BYTES = 3_000_000
MAX_FIGURE_BYTES = 8_000_000
MEDIA_TYPES = {".jpg": "image/jpeg", ".png": "image/png"}
REDRAWN_FIGURES = ("curves", "detections")  # The page draws these from the data.

# An image is {"url": data_url}, or {"error": reason} if it is not embedded.
EmbeddedImage = dict[str, str]


def to_data_url(content: bytes, media_type: str = "image/jpeg") -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _embed_image(path: Path) -> EmbeddedImage:
    try:
        with wrap_read_errors(path, "image"):
            return {"url": to_data_url(path.read_bytes(), MEDIA_TYPES.get(path.suffix, "image/jpeg"))}
    except InputError as error:
        return {"error": str(error)}


def embed_figures(run_directories: Sequence[Path]) -> dict[Path, dict[str, EmbeddedImage | None]]:
    """Return the figures of each run by name. They are None from the run that exceeds `MAX_FIGURE_BYTES` on."""
    run_figures: dict[Path, dict[str, EmbeddedImage | None]] = {}
    total_bytes = 0
    for run_directory in run_directories:
        paths = [
            path
            for path in sorted(run_directory.glob("figures/[!.]*"))
            if path.suffix in MEDIA_TYPES and path.stem not in REDRAWN_FIGURES
        ]
        total_bytes += sum(path.stat().st_size for path in paths if path.exists())
        is_embedded = total_bytes <= MAX_FIGURE_BYTES
        run_figures[run_directory] = {path.stem: _embed_image(path) if is_embedded else None for path in paths}
    return run_figures


def _parse_example(example: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of an entry of examples.json that the page draws. A malformed entry raises an exception."""
    width, height = (max(1, int(length)) for length in example["size"])
    detections = []
    for detection in example["boxes"]:
        left, top, right, bottom = map(float, detection["box"])
        label = str(detection["label"])
        detections.append({"box": [left, top, right, bottom], "label": label, "score": float(detection["score"])})
    return {
        # The id becomes a JavaScript property name, so a string from a file is not used directly.
        "imageId": hashlib.sha256(example["picture"].encode()).hexdigest()[:12],
        "size": [width, height],
        "title": str(example["title"]),
        "note": str(example["note"]),
        "boxes": detections,
    }


class ExampleStore:
    """Embeds each example image once, however many runs were tested on it.

    Attributes:
        images: By id. At most `MAX_EXAMPLE_IMAGES` of them have a URL.
    """

    def __init__(self) -> None:
        self.images: dict[str, EmbeddedImage] = {}
        self._embedded_count = 0
        self._box_bytes = 0

    def _add_image(self, image_id: str, path: Path) -> None:
        if "url" in self.images.get(image_id, {}):
            return
        if self._embedded_count >= MAX_EXAMPLE_IMAGES:
            self.images.setdefault(image_id, {"error": f"The page embeds only {MAX_EXAMPLE_IMAGES} images. See {path}"})
            return
        self.images[image_id] = _embed_image(path)
        self._embedded_count += "url" in self.images[image_id]

    def add_run(self, run_directory: Path) -> dict[str, Any]:
        """Return the run's `examples`, and as `examplesError` the reason if they are left out."""
        index_path = run_directory / "examples" / "examples.json"
        if not index_path.exists():
            return {"examples": []}
        if self._box_bytes > MAX_EXAMPLE_BOX_BYTES:
            return {"examples": [], "examplesError": "The page has reached its size limit for predictions."}
        try:
            with wrap_read_errors(index_path, "list of examples"):
                entries = read_json(index_path)
                examples = [_parse_example(entry) for entry in entries]
                image_paths = [index_path.parent / Path(entry["file"]).name for entry in entries]
                self._box_bytes += len(json.dumps(examples, allow_nan=False))
        except InputError as error:
            return {"examples": [], "examplesError": str(error)}
        for example, image_path in zip(examples, image_paths, strict=True):
            self._add_image(example["imageId"], image_path)
        return {"examples": examples}
