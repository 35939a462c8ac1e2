"""Converts a table to the text of its headings and cells, for any output format."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from experiments.results.captions import describe_table, format_axis_name, format_title
from experiments.results.metrics import COST_LABELS, format_metric_label, get_decimal_count, get_display_scale
from experiments.results.runs import MISSING_VALUE, parse_number
from experiments.results.table import MEAN_VALUE, Cell, Key, Table
from experiments.results.view import METRIC_AXIS

MEAN_LABEL = "mean"
MAX_NUMBER_LENGTH = 8  # Longer numbers, as a search samples them, are rounded.


class TextCell(NamedTuple):
    """The parts of "72.0 ± 1.2 ↑ (+3.1 ± 0.8)". Each can be empty."""

    value: str = MISSING_VALUE
    interval: str = ""
    marks: str = ""
    difference: str = ""
    is_bold: bool = False

    @property
    def suffix(self) -> str:
        """All that follows `value`, on one line."""
        difference = f"({self.difference})" if self.difference else ""
        return "".join(f" {part}" for part in (self.interval, self.marks, difference) if part)


class TextRow(NamedTuple):
    labels: list[str]
    cells: list[TextCell]


@dataclass
class TextTable:
    """A table as text.

    Attributes:
        title: The metric and its unit.
        row_headings: The heading of each column of row labels. There is at least one.
        column_headings: The headings of each column of cells, outermost first. All have the same length.
        sections: The groups of rows: experiments, means and costs.
        notes: The sentences of the caption.
    """

    title: str
    row_headings: list[str]
    column_headings: list[tuple[str, ...]]
    sections: list[list[TextRow]]
    notes: list[str]


def _format_number(value: float, metric: str, with_sign: bool = False) -> str:
    sign = "+" if with_sign else "-"
    return f"{value * get_display_scale(metric):{sign}z.{get_decimal_count(metric)}f}"


def _format_interval(half_width: float | None, metric: str) -> str:
    return "" if half_width is None else f"± {_format_number(half_width, metric)}"


def _format_cell(cell: Cell | None, detail: str, marks_seed_intervals: bool, shows_seed_count: bool) -> TextCell:
    if cell is None:
        return TextCell()
    interval = "" if detail == "mean" else _format_interval(cell.estimate.half_width, cell.metric)
    if shows_seed_count:
        interval = f"{interval} [n={cell.estimate.num_seeds}]".strip()
    marks = ""
    difference_text = ""
    if cell.difference is not None:
        if cell.difference.is_significant:
            marks = "↑" if cell.difference.mean > 0 else "↓"
        if marks_seed_intervals and cell.difference.kind == "seeds":
            marks += "†"
        if detail == "difference":
            mean_text = _format_number(cell.difference.mean, cell.metric, with_sign=True)
            difference_text = f"{mean_text} {_format_interval(cell.difference.half_width, cell.metric)}".strip()
    return TextCell(_format_number(cell.estimate.mean, cell.metric), interval, marks, difference_text, cell.is_best)


def compute_cost(cell: Cell, cost: str) -> float | None:
    """Return the mean of `cost`, such as `inference_ms`, over those runs of `cell` that recorded it."""
    runs = [run for experiment in cell.experiments for run in experiment.runs]
    values = [run.metrics[cost] for run in runs if cost in run.metrics]
    return fmean(values) if values else None


def _format_cost(cells: Iterable[Cell | None], cost: str) -> TextCell:
    """Return the `cost` of a row or a column: one value, or the range of its cells' values."""
    values = [compute_cost(cell, cost) for cell in cells if cell is not None]
    texts = [_format_number(value, cost) for value in sorted(value for value in values if value is not None)]
    if not texts:
        return TextCell()
    return TextCell(texts[0] if texts[0] == texts[-1] else f"{texts[0]}\N{EN DASH}{texts[-1]}")


def _format_labels(axis: str, values: Sequence[str], names_numbers: bool) -> list[str]:
    """Return a label for each of the `values` of `axis`. If `names_numbers`, a number follows the name of `axis`."""
    labels: dict[str, str] = {}
    for value in dict.fromkeys(values):
        number = parse_number(value) if "." in axis else None
        label = COST_LABELS.get(value, value.removeprefix("test/")) if axis == METRIC_AXIS else value
        if number is not None and len(value) > MAX_NUMBER_LENGTH and "." in value and f"{number:.4g}" not in values:
            label = f"{number:.4g}" if f"{number:.4g}" not in labels.values() else value
        if names_numbers and (parse_number(value) is not None or value in ("true", "false", "null")):
            label = f"{format_axis_name(axis)} {label}"
        labels[value] = MEAN_LABEL if value == MEAN_VALUE else label
    return [labels[value] for value in values]


def _format_keys(keys: Sequence[Key], axes: Sequence[str], default_label: str, names_numbers: bool) -> list[Key]:
    if not axes:
        return [(default_label,)]
    axis_labels = [_format_labels(axis, [key[index] for key in keys], names_numbers) for index, axis in enumerate(axes)]
    return list(zip(*axis_labels, strict=True))


def _add_costs(text_table: TextTable, table: Table) -> None:
    """Add each extra as a row if the compared methods are columns, and otherwise as a column."""
    rows = [row for section in text_table.sections for row in section]
    cost_rows = []
    for cost in table.view.extras:
        label = format_metric_label(cost)
        if table.compared_column_axis is None:
            text_table.column_headings.append((*[""] * (len(text_table.column_headings[0]) - 1), label))
            for key, row in zip(_sort_mean_rows_last(table), rows, strict=True):
                row.cells.append(_format_cost((table.cells.get((key, column)) for column in table.columns), cost))
        else:
            # The mean row already averages the others.
            keys = [key for key in table.rows if MEAN_VALUE in key] or table.rows
            cells = []
            for column in table.columns:
                column_keys = [key for key in keys if (key, column) in table.cells] or table.rows
                cells.append(_format_cost((table.cells.get((key, column)) for key in column_keys), cost))
            cost_rows.append(TextRow([label, *[""] * (len(text_table.row_headings) - 1)], cells))
    if cost_rows:
        text_table.sections.append(cost_rows)


def _sort_mean_rows_last(table: Table) -> list[Key]:
    return sorted(table.rows, key=lambda key: MEAN_VALUE in key)


def create_text_table(table: Table) -> TextTable:
    cells = table.cells.values()
    marks_seed_intervals = len({cell.difference.kind for cell in cells if cell.difference is not None}) > 1
    max_seed_count = max(cell.estimate.num_seeds for cell in cells)
    row_keys = _sort_mean_rows_last(table)
    row_labels = _format_keys(row_keys, table.row_axes, "All runs", names_numbers=False)

    rows_by_section: dict[bool, list[TextRow]] = {}
    for key, labels in zip(row_keys, row_labels, strict=True):
        text_cells = []
        for column in table.columns:
            cell = table.cells.get((key, column))
            has_fewer_seeds = cell is not None and cell.estimate.num_seeds < max_seed_count
            text_cells.append(_format_cell(cell, table.view.detail, marks_seed_intervals, has_fewer_seeds))
        rows_by_section.setdefault(MEAN_VALUE in key, []).append(TextRow(list(labels), text_cells))

    metric_label = format_metric_label(next(iter(table.levels)))
    text_table = TextTable(
        title=format_title(table),
        row_headings=[format_axis_name(axis) for axis in table.row_axes] or [""],
        column_headings=_format_keys(table.columns, table.column_axes, metric_label, names_numbers=True),
        sections=list(rows_by_section.values()),
        notes=describe_table(table),
    )
    _add_costs(text_table, table)
    return text_table
