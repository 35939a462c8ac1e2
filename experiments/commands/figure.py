"""`partwise figure`: the test images that each variant improves and degrades most (No Spare Parts, Figure 6)."""

import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.results.captions import format_axis_name
from experiments.results.comparison import Experiment
from experiments.results.images import ImageDifference, SampleKey, find_differing_images, has_outcomes
from experiments.results.runs import MISSING_VALUE, list_factor_values
from experiments.results.table import Table
from experiments.tables import format_percent
from experiments.training.tested_samples import Sample, load_sample_image, load_tested_samples
from partwise.errors import InputError, check_argument
from partwise.io.files import write_atomically
from partwise.io.outputs import check_replaceable
from partwise.scenes import DetectionSample

SIGNATURE = "Written by partwise figure"
METADATA_KEYS = {".png": "Software", ".pdf": "Creator"}
MAX_ROW_COUNT = 24
MAX_COLUMN_COUNT = 12
MAX_IMAGE_SIDE_PIXELS = 480
PANEL_INCHES = 2.4
MARGIN_INCHES = 0.5
DOTS_PER_INCH = 150
FONT_SIZE = 9
LABEL_WIDTH = 30  # In characters


class FigureRow(NamedTuple):
    """One experiment's images. In each, `score_a` is the baseline's, and `score_b` the experiment's."""

    label: str
    experiment: Experiment
    gains: list[ImageDifference]
    losses: list[ImageDifference]


def _list_directories(experiment: Experiment) -> list[Path]:
    for run in experiment.runs:
        if not has_outcomes(run.directory):
            raise InputError(f"{run.directory}: has no per-image outcomes; run `partwise test` on it or on its sweep")
    return [run.directory for run in experiment.runs]


def _format_row_label(experiment: Experiment, table: Table) -> str:
    labels = []
    for factor, value in experiment.factors.items():
        is_informative = factor in (table.view.baseline or {}) or len(list_factor_values(table.runs, factor)) > 1
        if is_informative and value != MISSING_VALUE:
            labels.append(f"{format_axis_name(factor)}: {value}")
    return ", ".join(labels)


def select_images(table: Table, gain_count: int, loss_count: int) -> list[FigureRow]:
    """Return a row for each experiment of `table` that has a baseline, with its largest gains and losses."""
    levels = {int(level.removeprefix("L")) for metric_levels in table.levels.values() for level in metric_levels}
    rows = []
    for experiment, baseline in table.baselines.items():
        images = find_differing_images(_list_directories(baseline), _list_directories(experiment), count=sys.maxsize)
        images = [image for image in images if not levels or image.level in levels]
        gains = [image for image in images if image.score_b > image.score_a]
        losses = [image for image in images if image.score_b < image.score_a]
        rows.append(
            FigureRow(_format_row_label(experiment, table), experiment, gains[:gain_count], losses[:loss_count])
        )
    return rows


def _draw_image(axes: Axes, sample: Sample, difference: ImageDifference) -> None:
    image = load_sample_image(sample).copy()
    image.thumbnail((MAX_IMAGE_SIDE_PIXELS, MAX_IMAGE_SIDE_PIXELS))
    axes.imshow(image)
    subject = f"L{difference.level}" if isinstance(sample, DetectionSample) else ", ".join(sample.labels)
    lines = [
        f"{format_percent(difference.score_a)} → {format_percent(difference.score_b)}",
        textwrap.shorten(subject, LABEL_WIDTH, placeholder="..."),
        Path(difference.file_name).name[-LABEL_WIDTH:],
    ]
    axes.set_xlabel("\n".join(lines), fontsize=FONT_SIZE, parse_math=False)


def _draw_row(row_axes: Sequence[Axes], row: FigureRow, samples: dict[SampleKey, Sample], gain_count: int) -> None:
    images_by_column = dict(enumerate(row.gains)) | dict(enumerate(row.losses, start=gain_count))
    for column_index, axes in enumerate(row_axes):
        axes.set(xticks=[], yticks=[], frame_on=False, anchor="N")
        image = images_by_column.get(column_index)
        if image is None:
            axes.text(0.5, 0.5, "no such image", ha="center", color="gray", fontsize=FONT_SIZE)
        else:
            _draw_image(axes, samples[image.key, image.level], image)
    row_axes[0].set_ylabel(textwrap.fill(row.label, LABEL_WIDTH), fontweight="bold", parse_math=False)


def _draw_figure(rows: Sequence[FigureRow], gain_count: int, loss_count: int, overrides: Sequence[str]) -> Figure:
    column_count = gain_count + loss_count
    size = (column_count * PANEL_INCHES + MARGIN_INCHES, len(rows) * PANEL_INCHES + MARGIN_INCHES)
    figure = Figure(figsize=size, layout="constrained")
    axes_grid = figure.subplots(len(rows), column_count, squeeze=False)
    samples_by_fingerprint: dict[str, dict[SampleKey, Sample]] = {}
    for row, row_axes in zip(rows, axes_grid, strict=True):
        samples: dict[SampleKey, Sample] = {}
        for run in row.experiment.runs:
            fingerprint = run.record.result["test_fingerprint"]
            if fingerprint not in samples_by_fingerprint:
                samples_by_fingerprint[fingerprint] = load_tested_samples(run.directory, overrides)
            samples |= samples_by_fingerprint[fingerprint]
        _draw_row(row_axes, row, samples, gain_count)
    for column_index, axes in enumerate(axes_grid[0]):
        axes.set_title("Improved" if column_index < gain_count else "Degraded")
    return figure


def write_figure(
    tables: Sequence[Table], output_path: Path, gain_count: int, loss_count: int, overrides: Sequence[str] = ()
) -> None:
    """Draw one row of test images for each experiment that `tables` compare with a baseline. No model is run.

    Args:
        tables: Their filters select the experiments and the occlusion levels.
        output_path: A PNG or PDF file.
        gain_count: The number of images in a row whose mean score over seeds rises most.
        loss_count: The number of those whose score falls most.
        overrides: Settings that locate a dataset that has moved, such as `--data.root`.
    """
    suffix = output_path.suffix.lower()
    check_argument(suffix in METADATA_KEYS, "--out", str(output_path), "a .png or .pdf file")
    is_valid = min(gain_count, loss_count) >= 0 and 1 <= gain_count + loss_count <= MAX_COLUMN_COUNT
    expected = f"non-negative, with a sum from 1 to {MAX_COLUMN_COUNT}"
    check_argument(is_valid, "--gains and --losses", (gain_count, loss_count), expected)
    check_replaceable(output_path, "figure", lambda path: SIGNATURE.encode() in path.read_bytes())
    row_count = sum(len(table.baselines) for table in tables)
    if row_count == 0:
        raise InputError("no run has a finished baseline on the same data; choose one with --baseline")
    if row_count > MAX_ROW_COUNT:
        raise InputError(f"the figure has {row_count} rows, more than the limit of {MAX_ROW_COUNT}; add a --filter")

    rows = [row for table in tables for row in select_images(table, gain_count, loss_count)]
    figure = _draw_figure(rows, gain_count, loss_count, overrides)
    baselines = [
        f"{format_axis_name(factor)}: {value}"
        for table in tables
        if table.baselines
        for factor, value in (table.view.baseline or {}).items()
    ]
    caption = f"Mean score over seeds in %, from the baseline ({', '.join(baselines)}) → the row"
    figure.supxlabel(caption, fontsize=FONT_SIZE, wrap=True, parse_math=False)
    with write_atomically(output_path) as temporary_path:
        figure.savefig(
            temporary_path, format=suffix[1:], dpi=DOTS_PER_INCH, metadata={METADATA_KEYS[suffix]: SIGNATURE}
        )
