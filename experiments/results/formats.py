"""Tables as Markdown, LaTeX or CSV. Names from the user's data stay text in each format."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from experiments.results.bootstrap import INTERVAL_LABELS
from experiments.results.latex import format_latex
from experiments.results.layout import MEAN_LABEL, TextCell, TextTable, compute_cost, create_text_table
from experiments.results.metrics import format_metric_label, get_display_scale
from experiments.results.runs import MISSING_VALUE
from experiments.results.table import MEAN_VALUE, Cell, Table
from experiments.results.view import LEVEL_AXIS, METRIC_AXIS

FORMULA_PATTERN = re.compile(r"\s*[=+\-@\t\r]")
NUMBER_PATTERN = re.compile(r"[-+]?\d*\.?\d+([eE][-+]?\d+)?")
MARKDOWN_SPECIAL_PATTERN = re.compile(r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])")  # `_` within a word is literal.
MARKDOWN_SIGNATURE = "<!-- Written by partwise table -->"
SIGNIFICANT_DIGITS = 10


def _format_csv_value(value: Any) -> Any:
    """Prefix text that a spreadsheet would evaluate with an apostrophe."""
    is_formula = isinstance(value, str) and FORMULA_PATTERN.match(value) and not NUMBER_PATTERN.fullmatch(value)
    return f"'{value}" if is_formula else value


def format_csv(records: Sequence[Mapping[str, Any]], columns: Iterable[str]) -> str:
    """Return a header and one line for each of `records`. A missing value is empty."""
    columns = list(columns)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(map(_format_csv_value, columns))
    writer.writerows([_format_csv_value(record.get(column)) for column in columns] for record in records)
    return buffer.getvalue()


def _scale_value(value: float | None, metric: str) -> float | None:
    return None if value is None else float(f"{value * get_display_scale(metric):.{SIGNIFICANT_DIGITS}g}")


def _describe_cell(cell: Cell, table: Table) -> dict[str, Any]:
    difference = cell.difference
    baseline = ", ".join(f"{factor}={value}" for factor, value in (table.view.baseline or {}).items())
    statistics = {
        METRIC_AXIS: format_metric_label(cell.metric),
        "mean": _scale_value(cell.estimate.mean, cell.metric),
        "half_interval": _scale_value(cell.estimate.half_width, cell.metric),
        "seeds": cell.estimate.num_seeds,
        "baseline": difference and baseline,
        "difference": difference and _scale_value(difference.mean, cell.metric),
        "difference_half_interval": difference and _scale_value(difference.half_width, cell.metric),
        "difference_interval": difference and INTERVAL_LABELS[difference.kind],
        "significant": difference and difference.is_significant,
    }
    costs = {format_metric_label(cost): _scale_value(compute_cost(cell, cost), cost) for cost in table.view.extras}
    return statistics | costs


def _format_cells_as_csv(tables: Sequence[Table]) -> str:
    """Return one line for each cell, so that every number has a column of its own."""
    records = []
    label_columns: dict[str, None] = {}
    for table in tables:
        axes = (*table.row_axes, *table.column_axes)
        for row, column in itertools.product(table.rows, table.columns):
            cell = table.cells.get((row, column))
            if cell is None:
                continue
            statistics = _describe_cell(cell, table)
            labels = {LEVEL_AXIS: "+".join(table.levels[cell.metric])} if table.levels[cell.metric] else {}
            for axis, value in zip(axes, row + column, strict=True):
                if axis != METRIC_AXIS:
                    name = f"factor.{axis}" if axis in statistics else axis
                    labels.pop(name, None)  # The level follows the order of the axes.
                    labels[name] = {MEAN_VALUE: MEAN_LABEL, MISSING_VALUE: ""}.get(value, value)
            label_columns |= dict.fromkeys(labels)
            records.append(labels | statistics)
    return format_csv(records, label_columns | dict.fromkeys(itertools.chain(*records)))


def _escape_markdown(text: str) -> str:
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    return MARKDOWN_SPECIAL_PATTERN.sub(r"\\\g<0>", printable_text)


def _format_markdown_cell(cell: TextCell) -> str:
    return (f"**{cell.value}**" if cell.is_bold else cell.value) + cell.suffix


def format_markdown(table: TextTable) -> str:
    """Return the title, a table whose columns are aligned as plain text too, and the notes."""
    column_headings = [" ".join(filter(None, headings)) for headings in table.column_headings]
    lines = [[_escape_markdown(heading) for heading in (*table.row_headings, *column_headings)]]
    for row in itertools.chain(*table.sections):
        lines.append([*map(_escape_markdown, row.labels), *map(_format_markdown_cell, row.cells)])

    padded_columns = []
    for index, (heading, *cells) in enumerate(zip(*lines, strict=True)):
        width = max(len("---"), *map(len, (heading, *cells)))
        is_label = index < len(table.row_headings)
        rule = "-" * width if is_label else ":".rjust(width, "-")
        padded_columns.append(
            [text.ljust(width) if is_label else text.rjust(width) for text in (heading, rule, *cells)]
        )
    body = "".join(f"| {' | '.join(cells)} |\n" for cells in zip(*padded_columns, strict=True))
    notes = "\n".join(map(_escape_markdown, table.notes))
    return f"{_escape_markdown(table.title)}\n\n{body}\n{notes}\n"


def format_tables(tables: Sequence[Table], format_name: str) -> str:
    """Return `tables` as `markdown`, `latex` or `csv`."""
    if format_name == "csv":
        return _format_cells_as_csv(tables)
    format_table = format_latex if format_name == "latex" else format_markdown
    return "\n".join(format_table(create_text_table(table)) for table in tables)
