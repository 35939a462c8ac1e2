"""Tables with a row for each image, as programs and spreadsheets save them."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from datamodules.readers.labels.image_names import ImageNames, has_image_suffix
from partwise.errors import InputError, wrap_read_errors
from partwise.io.files import read_bytes

DELIMITERS = "\t;,|"  # The first has priority on a tie, since `;` implies that numbers may contain commas.
DELIMITER_DECLARATION_PATTERN = re.compile(r'"?sep=([^\r\n])"?[,;\t]*[\r\n]')
SAMPLE_ROW_COUNT = 200
COUNTER_HEADERS = ("epoch", "step", "iteration")  # A training log starts with one, and its numbers name no images.
IMAGE_HEADER_PATTERN = re.compile(
    r"(?:image|img|photo|picture|file)s?(?:file)?(?:name|path|id|index|url)?s?|f?name|paths?|id|idcode"
)


class Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True, eq=False)
class Column:
    """A column's `name`, which is its 1-based index if it has no header, and its cell in each data row."""

    name: str
    cells: list[str]
    has_header: bool

    @property
    def key(self) -> str:
        return create_header_key(self.name)


@dataclass(frozen=True)
class Table:
    """The data rows of a file: their `line_numbers`, the column that names the images, and the other `columns`."""

    path: Path
    line_numbers: list[int]
    image_column: Column
    columns: list[Column]

    @property
    def headers(self) -> list[str]:
        return [column.name for column in (self.image_column, *self.columns)]


def create_header_key(name: str) -> str:
    """Return the same string for `Image ID`, `image_id` and `imageId`."""
    return re.sub(r"[\W_]", "", name.casefold())


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    line_number = 1
    for cells in reader:
        yield Row(line_number, [cell.strip() for cell in cells])
        line_number = reader.line_num + 1


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that divides the most rows into the same number of cells."""
    declaration = DELIMITER_DECLARATION_PATTERN.match(text)
    if declaration is not None:
        return declaration[1]

    def count_regular_rows(delimiter: str) -> int:
        rows = islice(_parse_rows(text[: csv.field_size_limit()], delimiter), SAMPLE_ROW_COUNT)
        width_counts = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(width_counts.values(), default=0)

    return max(DELIMITERS, key=count_regular_rows)


def _parse_delimited_text(text: str) -> list[Row]:
    # The csv module lets an unclosed quote take all later rows, and therefore the empty line that is added here.
    *rows, last_row = _parse_rows(text + "\n\n", _detect_delimiter(text))
    if last_row.cells:
        raise ValueError(f"line {last_row.line_number} opens a quote that is never closed")
    return rows


def _parse_json_lines(text: str) -> list[Row]:
    """Return a header of the objects' keys, and a row for each object."""
    objects = {
        number: json.loads(line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()
    }
    keys = list(dict.fromkeys(key for item in objects.values() for key in item))
    rows = [Row(0, keys)]
    for line_number, item in objects.items():
        values = ["" if item.get(key) is None else item[key] for key in keys]
        rows.append(
            Row(line_number, [value.strip() if isinstance(value, str) else json.dumps(value) for value in values])
        )
    return rows


def _read_rows(path: Path) -> list[Row]:
    """Return the non-empty rows of `path`, padded to one length."""
    with wrap_read_errors(path, "table"):
        try:
            text = read_bytes(path).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise InputError(f"{path}: this table is not UTF-8 text ({error.reason}); save it as 'CSV UTF-8'") from None
        rows = _parse_json_lines(text) if path.suffix == ".jsonl" else _parse_delimited_text(text)
    rows = [row for row in rows if any(row.cells)]
    width = max((len(row.cells) for row in rows), default=0)
    return [Row(row.line_number, row.cells + [""] * (width - len(row.cells))) for row in rows]


def _is_image_header(cell: str) -> bool:
    return IMAGE_HEADER_PATTERN.fullmatch(create_header_key(cell)) is not None


def _find_image_column(rows: Sequence[Row], image_names: ImageNames) -> int | None:
    """Return the index of the column that names the images, or None if there is none."""
    if rows and rows[0].cells[0].casefold() in COUNTER_HEADERS:
        return None
    scores = {}
    for index, cells in enumerate(zip(*(row.cells for row in rows[:SAMPLE_ROW_COUNT]), strict=True)):
        values = set(cells) - {""}
        matches = [value for value in values if value in image_names]
        has_suffixes = any(map(has_image_suffix, values))
        has_header = any(map(_is_image_header, values))
        # Row numbers and class indices also match the stems of files such as `1.jpg`.
        has_text_matches = any(not value.isdecimal() for value in matches)
        are_most_rows_matched = 2 * len(matches) >= len(cells) or (has_text_matches and 2 * len(matches) >= len(values))
        if (has_header and (matches or has_suffixes)) or (matches and are_most_rows_matched):
            scores[index] = (bool(matches), has_suffixes, has_header, has_text_matches, bool(cells[0]), len(matches))
    return max(scores, key=scores.__getitem__, default=None)


def _find_header_index(rows: Sequence[Row], image_index: int, start: int) -> int | None:
    """Return the index of the header among the titles and notes above the first image, which is in row `start`."""
    sample_cells = [row.cells for row in rows[start : start + SAMPLE_ROW_COUNT]]
    data_values = {cell for cells in sample_cells for cell in cells if cell and not cell.isdecimal()}
    min_cell_count = min(sum(map(bool, rows[start].cells)), 2)
    indices = [index for index in range(start) if sum(map(bool, rows[index].cells)) >= min_cell_count]
    named_indices = [index for index in indices if _is_image_header(rows[index].cells[image_index])]
    # A row that has a label is the id of a missing image.
    unnamed_indices = [index for index in indices if data_values.isdisjoint(rows[index].cells)]
    # pandas leaves the header of its index empty.
    partial_indices = [index for index in range(start) if not rows[index].cells[image_index]]
    return max(named_indices or unnamed_indices or partial_indices, default=None)


def _is_note(row: Row, image_index: int) -> bool:
    """Return whether `row` has units, a total or a remark, and not the id of a missing image with its label."""
    return row.cells[image_index].casefold().rstrip(":") in ("total", "sum") or sum(map(bool, row.cells)) == 1


def read_table(path: Path, image_names: ImageNames) -> Table | None:
    """Read a CSV, TSV or JSON Lines file, or return None if none of its columns names images."""
    rows = _read_rows(path)
    image_index = _find_image_column(rows, image_names)
    if image_index is None:
        return None

    image_cells = [row.cells[image_index] for row in rows]
    has_suffixes = any(map(has_image_suffix, image_cells[:SAMPLE_ROW_COUNT]))
    is_image_row = [has_image_suffix(cell) or cell in image_names for cell in image_cells]
    start = is_image_row.index(True)
    header_index = _find_header_index(rows, image_index, start)
    header = [""] * len(rows[0].cells) if header_index is None else rows[header_index].cells
    if header_index is not None and not has_suffixes:
        start = header_index + 1  # An id without an image is reported as missing.

    # Units may precede the data, and totals may follow it.
    while not is_image_row[start] and _is_note(rows[start], image_index):
        start += 1
    stop = len(rows)
    while not is_image_row[stop - 1] and (has_suffixes or _is_note(rows[stop - 1], image_index)):
        stop -= 1
    data_rows = [row for row in rows[start:stop] if row.cells != header and not row.cells[0].startswith("# ")]
    for row in data_rows:
        if not row.cells[image_index]:
            raise InputError(f"{path}: line {row.line_number} names no image in column {image_index + 1}")

    columns = [
        Column(name or str(index + 1), [row.cells[index] for row in data_rows], has_header=bool(name))
        for index, name in enumerate(header)
    ]
    image_column = columns.pop(image_index)
    used_columns = [column for column in columns if column.has_header or any(column.cells)]
    return Table(path, [row.line_number for row in data_rows], image_column, used_columns)
