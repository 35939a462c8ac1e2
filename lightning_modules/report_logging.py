"""Passing a test's figures, examples and AP table to the Trainer's loggers."""

import io
import logging
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from matplotlib.figure import Figure
from PIL import Image, ImageDraw

from lightning_modules import report_files
from lightning_modules.report import Example, Report
from lightning_modules.report_files import AP_TABLE_COLUMNS, create_thumbnail
from partwise.io.files import write_json

AP_KEY_PATTERN = re.compile(r"test/(?:(?P<level>L\d)/)?AP/(?P<name>.*)", re.DOTALL)
FIGURE_DPI = 120


class RenderedReport(NamedTuple):
    """A `Report` whose figures are all images, with the rows of the AP table."""

    figures: dict[str, Image.Image]
    examples: list[Example]
    analysis: dict[str, Any] | None
    ap_rows: list[list[Any]]


def _render_figure(figure: Figure | Image.Image) -> Image.Image:
    if not isinstance(figure, Figure):
        return figure
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A class name may be in a script that the font lacks.
        figure.savefig(buffer, format="png", dpi=FIGURE_DPI)
    return Image.open(buffer).convert("RGB")


def get_ap_rows(metrics: Mapping[str, Any]) -> list[list[Any]]:
    """Return a row of `AP_TABLE_COLUMNS` for each part or category and occlusion level in the test `metrics`."""
    rows = []
    for key in sorted(metrics):
        match = AP_KEY_PATTERN.fullmatch(key)
        if match:
            rows.append([match["name"], match["level"] or "L0", float(metrics[key])])
    return rows


def _create_wandb_overlay(example: Example, class_names: Sequence[str]) -> dict[str, Any] | None:
    if not class_names:
        return None
    width, height = example.image.size
    box_data = []
    for (left, top, right, bottom), label, score in example.boxes:
        position = {"minX": left / width, "minY": top / height, "maxX": right / width, "maxY": bottom / height}
        box_data.append(
            {
                "position": {name: float(value) for name, value in position.items()},
                "class_id": class_names.index(label),
                "scores": {"score": float(score)},
            }
        )
    return {"found": {"box_data": box_data, "class_labels": dict(enumerate(class_names))}}


def _is_not_image_size_warning(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("Images sizes do not match")


def _log_to_wandb(logger: WandbLogger, report: RenderedReport, step: int) -> None:
    for file_name, image in report.figures.items():
        stem, _, file_type = file_name.rpartition(".")
        logger.log_image(f"figures/{stem}", [image], step, file_type=[file_type])
    if report.examples:
        class_names = sorted({label for example in report.examples for _, label, _ in example.boxes})
        logging.getLogger().addFilter(_is_not_image_size_warning)  # W&B warns about every list of unequal images.
        logger.log_image(
            "examples",
            [create_thumbnail(example.image) for example in report.examples],
            step,
            caption=[example.title for example in report.examples],
            boxes=[_create_wandb_overlay(example, class_names) for example in report.examples],
            file_type=["jpg"] * len(report.examples),
        )
    if report.ap_rows:
        logger.log_table("AP", list(AP_TABLE_COLUMNS), report.ap_rows, step=step)


def _draw_example(example: Example) -> Image.Image:
    thumbnail = create_thumbnail(example.image)
    scale = thumbnail.width / example.image.width
    canvas = ImageDraw.Draw(thumbnail)
    for box, label, score in example.boxes:
        corners = [scale * coordinate for coordinate in box]
        canvas.rectangle(corners, outline="yellow")
        canvas.text((corners[0], corners[1]), f"{label} {score:.2f}", fill="yellow")
    return thumbnail


def _log_to_tensorboard(logger: TensorBoardLogger, report: RenderedReport, step: int) -> None:
    images = {f"figures/{Path(file_name).stem}": image for file_name, image in report.figures.items()}
    images |= {f"examples/{index}": _draw_example(example) for index, example in enumerate(report.examples)}
    for tag, image in images.items():
        logger.experiment.add_image(tag, np.asarray(image), step, dataformats="HWC")
    if report.ap_rows:
        markdown_lines = [" | ".join(AP_TABLE_COLUMNS), "--- | --- | ---"]
        markdown_lines += [f"{name} | {level} | {ap:.4f}" for name, level, ap in report.ap_rows]
        logger.experiment.add_text("AP", "\n".join(markdown_lines), step)


def _write_to_directory(directory: Path, report: RenderedReport) -> None:
    report_files.write_figures(directory / "figures", report.figures)
    if report.examples:
        report_files.write_examples(directory / "examples", report.examples)
    if report.analysis is not None:
        write_json(directory / "analysis.json", report.analysis)
    if report.ap_rows:
        report_files.write_ap_table(directory / "ap.csv", report.ap_rows)


def log_report(loggers: Iterable[Logger], report: Report, metrics: Mapping[str, Any], step: int) -> None:
    """Log `report` and the APs among `metrics`: as media to W&B and TensorBoard, otherwise as files in `log_dir`."""
    figures = {file_name: _render_figure(figure) for file_name, figure in report.figures.items()}
    rendered_report = RenderedReport(figures, report.examples, report.analysis, get_ap_rows(metrics))
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            _log_to_wandb(logger, rendered_report, step)
        elif isinstance(logger, TensorBoardLogger):
            _log_to_tensorboard(logger, rendered_report, step)
        elif logger.log_dir is not None:
            _write_to_directory(Path(logger.log_dir), rendered_report)
