"""Writing a test's report into a directory."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_modules.report import Example
from partwise.features.cache import compute_cache_key
from partwise.io.files import write_atomically, write_json, write_text

AP_TABLE_COLUMNS = ("name", "level", "AP")
MAX_THUMBNAIL_SIDE_PIXELS = 480


def create_thumbnail(image: Image.Image) -> Image.Image:
    thumbnail = image.copy()
    thumbnail.thumbnail((MAX_THUMBNAIL_SIDE_PIXELS, MAX_THUMBNAIL_SIDE_PIXELS))
    return thumbnail


def write_figures(directory: Path, figures: Mapping[str, Image.Image]) -> None:
    for file_name, image in figures.items():
        with write_atomically(directory / file_name) as temporary_path:
            image.save(temporary_path, quality=90)


def write_examples(directory: Path, examples: Sequence[Example]) -> None:
    """Write a thumbnail of each example, and `examples.json` with its predictions for the dashboard to draw."""
    records = []
    for example_index, example in enumerate(examples):
        file_name = f"{example_index}.jpg"
        thumbnail = create_thumbnail(example.image)
        with write_atomically(directory / file_name) as temporary_path:
            thumbnail.save(temporary_path, quality=80)
        boxes = [
            {"box": [round(coordinate, 1) for coordinate in box], "label": label, "score": round(score, 3)}
            for box, label, score in example.boxes
        ]
        record = {
            "file": file_name,
            "picture": compute_cache_key(thumbnail.tobytes())[:16],  # Equal in all runs tested on the same pixels
            "size": example.image.size,
            "title": example.title,
            "note": example.note,
            "boxes": boxes,
        }
        records.append(record)
    write_json(directory / "examples.json", records)


def write_ap_table(path: Path, rows: Sequence[Sequence[Any]]) -> None:
    buffer = io.StringIO()
    csv.writer(buffer).writerows([AP_TABLE_COLUMNS, *rows])
    write_text(path, buffer.getvalue())
