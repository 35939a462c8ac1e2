"""Label tables: CSV files with one column of class names, or with a 0/1 column for each class."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.labels import label_columns, path_lists
from datamodules.readers.labels.class_names import (
    LABEL_FILE_PATTERN,
    UNLABELED_NAMES,
    create_class_key,
    read_names_table,
)
from datamodules.readers.labels.image_names import ImageNames
from datamodules.readers.labels.label_cells import (
    FRACTION_PATTERN,
    SPREADSHEET_ERRORS,
    clear_missing_indices,
    normalize_cell,
    parse_flag,
    parse_label_cells,
)
from datamodules.readers.labels.label_entries import Entry, combine_entries, infer_entry_splits, infer_file_split
from datamodules.readers.labels.spreadsheets import Column, Table, read_table
from datamodules.readers.records import Labels
from partwise.errors import InputError, format_suggestion

TABLE_SUFFIXES = (".csv", ".tsv")
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
OUTPUT_FILE_PATTERN = re.compile("submission|predictions", re.IGNORECASE)
PLURAL_HEADER_PATTERN = re.compile(".*(?:labels|classes|categories|tags|targets|ids|names)")

_RowLabels = list[tuple[str, ...] | None]  # None for a row that is not labeled


class _LabelTable(NamedTuple):
    table: Table
    image_paths: list[Path]
    splits: list[str | None]
    columns: list[Column]  # Those that hold the labels

    @property
    def has_flags(self) -> bool:
        return len(self.columns) > 1 and all(map(label_columns.is_flag_column, self.columns))


def _find_table_paths(directory: DatasetDirectory) -> list[Path]:
    paths = []
    for path in directory.files:
        if path.suffix.lower() in TABLE_SUFFIXES or path.name == "metadata.jsonl":
            if OUTPUT_FILE_PATTERN.search(path.stem):
                directory.mark_skipped(path, "holds predictions or a sample submission, not labels")
            elif read_names_table(path) is None:
                paths.append(path)
    return paths


def _check_no_workbook(directory: DatasetDirectory) -> None:
    for path in directory.files:
        if path.suffix.lower() in WORKBOOK_SUFFIXES and LABEL_FILE_PATTERN.search(path.stem):
            raise InputError(
                f"{path}: workbooks are not read; save it as 'CSV UTF-8', "
                "or take the classes from the directory names with --data.layout folders"
            )


def _raise_no_label_column(table: Table) -> NoReturn:
    headers = ", ".join(table.headers)
    raise InputError(
        f"{table.path}: found no classes in its columns ({headers}); select one with --data.label_column NAME, "
        "or take the classes from the directory names with --data.layout folders"
    )


def _interpret_table(
    directory: DatasetDirectory,
    table: Table,
    image_names: ImageNames,
    column_names: Sequence[str],
    main_table: _LabelTable | None,
) -> _LabelTable | None:
    """Find the table's images, splits and label columns. Return None if it gives neither labels nor splits.

    The label columns are `column_names`, or else those of `main_table` if it has the same headers.
    """
    if not column_names and main_table is not None and main_table.table.headers == table.headers:
        column_names = [column.name for column in main_table.columns]
    split_column, row_splits = label_columns.find_split_column(table) or (None, None)
    other_columns = [column for column in table.columns if column is not split_column]
    names = image_names.add_directory_names(table.image_column.cells, (column.cells for column in other_columns))
    image_paths = image_names.locate(names, table.path, row_splits)
    if column_names:
        columns = label_columns.select_label_columns(table, column_names)
    else:
        columns = label_columns.detect_label_columns(table, other_columns, image_paths)
    if not columns and row_splits is None and infer_file_split(directory, table.path) is None:
        if not column_names and LABEL_FILE_PATTERN.search(table.path.stem):
            _raise_no_label_column(table)
        directory.mark_skipped(table.path, "has no label column; name one with --data.label_column")
        return None

    directory.mark_used(table.path)
    if len(columns) == 1:
        columns[0].cells[:] = clear_missing_indices(columns[0].cells)
    class_names = columns[0].cells if len(columns) == 1 else []
    splits = infer_entry_splits(directory, table.path, image_paths, class_names, row_splits)
    return _LabelTable(table, image_paths, splits, columns)


def _parse_flag_rows(label_table: _LabelTable) -> _RowLabels:
    """Return the headers of each row's positive columns."""
    values = {normalize_cell(cell) for column in label_table.columns for cell in set(column.cells)}
    if values >= {"0", "-1"}:
        raise InputError(
            f"{label_table.table.path}: its class columns have both 0 and -1, of which one may mean uncertain; "
            "write 1 for present and 0 for absent"
        )
    flag_by_cell = {cell: parse_flag(cell) for column in label_table.columns for cell in set(column.cells)}
    has_negative_flags = False in flag_by_cell.values()
    row_labels: _RowLabels = []
    for cells in zip(*(column.cells for column in label_table.columns), strict=True):
        pairs = zip(label_table.columns, cells, strict=True)
        names = tuple(column.name for column, cell in pairs if flag_by_cell[cell])
        row_labels.append(None if has_negative_flags and not any(cells) else names)
    return row_labels


def _check_name_cells(table: Table, column: Column) -> None:
    """Raise `InputError` if a cell of `column` cannot be a class name, or continues in a column without a header."""
    values = set(column.cells)
    fractions = {value for value in values if FRACTION_PATTERN.fullmatch(value)}
    # A few such values may be names, as `1.5` is among grades.
    invalid_values = fractions if 2 * len(fractions) > len(column.cells) else set()
    invalid_values |= {value for value in values if "\n" in value or value in SPREADSHEET_ERRORS}
    for line_number, cell in zip(table.line_numbers, column.cells, strict=True):
        if cell in invalid_values:
            raise InputError(
                f"{table.path}: line {line_number} has {cell!r} in the column '{column.name}', which is no class name; "
                "correct it, or select another column with --data.label_column"
            )
    for next_column in table.columns[table.columns.index(column) + 1 :][:1]:
        if column.has_header and not next_column.has_header:
            line_number = table.line_numbers[[bool(cell) for cell in next_column.cells].index(True)]
            raise InputError(
                f"{table.path}: line {line_number} has a cell after the column '{column.name}' that has no header; "
                "add a header, or put quotes around a label that contains the delimiter"
            )


def _parse_names(label_tables: Sequence[_LabelTable]) -> dict[str, tuple[str, ...]]:
    """Return the class names in each distinct cell of the tables' label columns."""
    cells: set[str] = set()
    has_plural_header = False
    directory_names = set()
    for label_table in label_tables:
        for column in [] if label_table.has_flags else label_table.columns:
            _check_name_cells(label_table.table, column)
            cells.update(column.cells)
            has_plural_header |= PLURAL_HEADER_PATTERN.fullmatch(column.key) is not None
            if label_columns.matches_directories(column, label_table.image_paths):
                directory_names.update(column.cells)
    cells.discard("")
    return parse_label_cells(cells, has_plural_header) | {name: (name,) for name in directory_names - {""}}


def _parse_name_rows(label_table: _LabelTable, names_by_cell: Mapping[str, tuple[str, ...]]) -> _RowLabels:
    """Return each row's class names. An empty cell means no class if other cells have several, or else no label."""
    is_multi_label = any(len(names) != 1 for names in names_by_cell.values())
    rows = list(zip(*(column.cells for column in label_table.columns), strict=True))
    labeled_splits = {split for split, cells in zip(label_table.splits, rows, strict=True) if any(cells)}
    row_labels: _RowLabels = []
    for split, cells in zip(label_table.splits, rows, strict=True):
        names = tuple(name for cell in cells if cell for name in names_by_cell[cell])
        row_labels.append(names if any(cells) or (is_multi_label and split in labeled_splits) else None)
    return row_labels


def _check_annotators_agree(label_table: _LabelTable, row_labels: _RowLabels) -> None:
    """Raise `InputError` if Label Studio's rows for one image differ: they are alternative annotations."""
    if not any(column.key == "annotator" for column in label_table.table.columns):
        return
    first_labels: dict[Path, set[str]] = {}
    rows = zip(label_table.table.line_numbers, label_table.image_paths, row_labels, strict=True)
    for line_number, path, labels in rows:
        if labels is not None and first_labels.setdefault(path, set(labels)) != set(labels):
            raise InputError(
                f"{label_table.table.path}: line {line_number} labels {path.name} as {sorted(labels)}, and an earlier "
                f"annotation as {sorted(first_labels[path])}; keep one annotation for each image"
            )


def _create_entries(
    directory: DatasetDirectory, label_table: _LabelTable, names_by_cell: Mapping[str, tuple[str, ...]]
) -> list[Entry]:
    """Return an entry for each image and split. The rows of one image add up."""
    source = label_table.table.path
    keys = list(zip(label_table.image_paths, label_table.splits, strict=True))
    if not label_table.columns:
        return [Entry(path, None, split, source) for path, split in keys]

    row_labels = (
        _parse_flag_rows(label_table) if label_table.has_flags else _parse_name_rows(label_table, names_by_cell)
    )
    _check_annotators_agree(label_table, row_labels)
    unlabeled_rows = {labels for labels in set(row_labels) if labels and create_class_key(labels[0]) in UNLABELED_NAMES}
    labels_by_key: dict[tuple[Path, str | None], list[str]] = defaultdict(list)
    for key, labels in zip(keys, row_labels, strict=True):
        if labels is not None and labels not in unlabeled_rows:
            labels_by_key[key] += labels
    for path in set(label_table.image_paths).difference(path for path, _ in labels_by_key):
        directory.mark_skipped(path, f"has no label in {source.name}")
    return [Entry(path, tuple(dict.fromkeys(labels)), split, source) for (path, split), labels in labels_by_key.items()]


def read_labels(directory: DatasetDirectory, label_column: str | Sequence[str] | None = None) -> Labels | None:
    """Read the label tables below `directory`, with any lists that split them.

    Args:
        directory: The dataset.
        label_column: The header of the column of class names, or the headers of several columns. By default they are
            detected.
    """
    column_names = [label_column] if isinstance(label_column, str) else list(label_column or [])
    table_paths = _find_table_paths(directory)
    if not table_paths:
        _check_no_workbook(directory)
        if column_names:
            raise InputError(f"data.label_column is '{column_names[0]}', but {directory.root} has no CSV or TSV file")
        return None
    image_names = ImageNames(directory)
    tables = list(filter(None, (read_table(path, image_names) for path in table_paths)))
    # The longest table has the most evidence of which columns hold the labels.
    tables.sort(key=lambda table: len(table.line_numbers), reverse=True)
    label_tables: list[_LabelTable] = []
    for table in tables:
        label_table = _interpret_table(directory, table, image_names, column_names, next(iter(label_tables), None))
        if label_table is not None:
            label_tables.append(label_table)
    if tables and column_names and not any(label_table.columns for label_table in label_tables):
        headers = [column.name for column in tables[0].columns]
        raise InputError(
            f"data.label_column is '{column_names[0]}', but {tables[0].path} has the columns {', '.join(headers)}."
            + format_suggestion(column_names[0], headers)
        )
    if not label_tables:
        if tables and len({path.parent for path in directory.image_files}) == 1:
            _raise_no_label_column(tables[0])
        return None

    names_by_cell = _parse_names(label_tables)
    entries = [
        entry for label_table in label_tables for entry in _create_entries(directory, label_table, names_by_cell)
    ]
    if not entries:
        _raise_no_label_column(label_tables[0].table)
    entries += path_lists.read_entries(directory, image_names)
    return combine_entries(directory, entries, may_omit_images=bool(column_names))
