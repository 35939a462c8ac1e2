"""The roles of a label table's columns: which hold the classes, and which holds the split."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from datamodules.readers.labels.class_names import create_class_key
from datamodules.readers.labels.label_cells import FRACTION_PATTERN, normalize_cell, parse_flag
from datamodules.readers.labels.spreadsheets import Column, Table, create_header_key
from datamodules.readers.split_names import SPLIT_BY_KEYWORD, KeywordSplits
from partwise.errors import InputError, format_suggestion

# These patterns match `Column.key`.
LABEL_HEADER_PATTERN = re.compile(
    r"(?:image|finding|true|class)?(?:labels?|class(?:es)?|category|categories|targets?|tags?|choices?|groundtruth)"
    r"(?:names?|ids?|idx|index|text)?"
)
SUBJECT_HEADER_PATTERN = re.compile(r"species|breed|diagnosis|dx|disease|type|kind")
METADATA_HEADER_PATTERN = re.compile(
    r"(?:(?:image|img|file|original)?(?:width|height|size|format|path|id|url))|(?:file|image)name|index|idx|unnamed\d+|k?fold"
    r"|annotator|annotationid|(?:created|updated)at|leadtime|author|photographer|licen[cs]e|source|date|time(?:stamp)?"
    r"|captions?|text|description|notes?|comments?|remarks?|confidence|[xy](?:min|max|1|2)|md5|sha\d+|hash"
)
SPLIT_HEADER_PATTERN = re.compile(r"(?:data(?:set)?)?split|subset|partition|traintest(?:split)?")
SPLIT_FLAG_HEADER_PATTERN = re.compile(rf"is({'|'.join(SPLIT_BY_KEYWORD)})(?:image|img|set)?")
MIN_ROW_COUNT_FOR_REPEATS = 10  # A column of classes both varies and repeats within this many rows.


def _parse_split_names(column: Column) -> dict[str, str | None]:
    values = set(column.cells)
    if len(values) > len(SPLIT_BY_KEYWORD):
        return dict.fromkeys(values)
    keyword_splits = KeywordSplits(values)
    return {value: keyword_splits.infer_split([value]) for value in values}


def find_split_column(table: Table) -> tuple[Column, list[str]] | None:
    """Return the column that gives the splits, and the split of each row. Return None if there is no such column."""
    for column in table.columns:
        flag_match = SPLIT_FLAG_HEADER_PATTERN.fullmatch(column.key)
        if flag_match is not None:
            flagged_split = SPLIT_BY_KEYWORD[flag_match[1]]
            other_split = "test" if flagged_split == "train" else "train"
            splits = [flagged_split if parse_flag(cell) else other_split for cell in column.cells]
            # An `is_valid` that is mostly true is about the images' quality.
            if flagged_split != "val" or 2 * splits.count("val") <= len(splits):
                return column, splits
            continue
        if LABEL_HEADER_PATTERN.fullmatch(column.key) or not any(column.cells):
            continue
        split_by_cell = _parse_split_names(column)
        named_count = sum(split_by_cell[cell] is not None for cell in column.cells)
        # In a column of `bus` and `train`, `train` is a class.
        has_several_splits = len(set(split_by_cell.values()) - {None}) > 1
        has_split_values = has_several_splits and 2 * named_count > len(column.cells) and len(table.columns) > 1
        if has_split_values or named_count == len(column.cells) or SPLIT_HEADER_PATTERN.fullmatch(column.key):
            for line_number, cell in zip(table.line_numbers, column.cells, strict=True):
                if split_by_cell[cell] is None:
                    raise InputError(
                        f"{table.path}: line {line_number} has '{cell}' in the column '{column.name}', "
                        "which gives the split; write train, val or test"
                    )
            return column, [str(split_by_cell[cell]) for cell in column.cells]
    return None


def is_flag_column(column: Column) -> bool:
    """Return whether `column` has a header, and every cell is empty or a flag such as 0 or 1."""
    return column.has_header and all(parse_flag(cell) is not None for cell in set(column.cells) - {""})


def matches_directories(column: Column, image_paths: Sequence[Path]) -> bool:
    """Return whether most cells of `column` are the name of their image's directory."""
    pair_counts = Counter(zip(column.cells, (path.parent.name for path in image_paths), strict=True))
    match_count = sum(
        count for (cell, name), count in pair_counts.items() if create_class_key(cell) == create_class_key(name)
    )
    return 2 * match_count > len(image_paths)


def _could_hold_classes(column: Column) -> bool:
    values = set(column.cells) - {""}
    if not values or METADATA_HEADER_PATTERN.fullmatch(column.key) or any(map(FRACTION_PATTERN.fullmatch, values)):
        return False
    is_constant = len(set(column.cells)) == 1
    is_unique = len(values) == len(column.cells)
    return not (is_constant or is_unique) or len(column.cells) < MIN_ROW_COUNT_FOR_REPEATS


def _remove_index_columns(columns: Sequence[Column]) -> list[Column]:
    """Return `columns` without those that only number the values of another, as `class_id` does for `class_name`."""
    text_columns = [column for column in columns if not all(normalize_cell(cell).isdecimal() for cell in column.cells)]

    def is_index(column: Column, text_column: Column) -> bool:
        pairs = set(zip(column.cells, text_column.cells, strict=True))
        return len(pairs) == len(set(column.cells)) == len(set(text_column.cells))

    return [
        column
        for column in columns
        if column in text_columns or not any(is_index(column, text_column) for text_column in text_columns)
    ]


def _raise_ambiguous_columns(table: Table, columns: Sequence[Column], alternative: str = "") -> NoReturn:
    names = " or ".join(f"'{column.name}'" for column in columns)
    raise InputError(
        f"{table.path}: the classes could be in the column {names}{alternative}; select one with --data.label_column "
        "NAME or several with '[NAME, NAME]', or take the classes from the directory names with --data.layout folders"
    )


def _check_flag_columns(table: Table, flag_columns: Sequence[Column], other_columns: Sequence[Column]) -> None:
    """Raise `InputError` if one of `other_columns` could be a mistyped 0/1 column, or hold the classes itself."""
    for column in other_columns:
        rows = zip(table.line_numbers, column.cells, strict=True)
        line_number, cell = next((row for row in rows if row[1] and parse_flag(row[1]) is None), (0, ""))
        names = ", ".join(flag_column.name for flag_column in flag_columns)
        raise InputError(
            f"{table.path}: line {line_number} has '{cell}' in the column '{column.name}', beside columns of 0 and 1; "
            f"correct it, or select the classes with --data.label_column '{column.name}' "
            f"or --data.label_column '[{names}]'"
        )


def detect_label_columns(table: Table, columns: Sequence[Column], image_paths: Sequence[Path]) -> list[Column]:
    """Return the one column of class names, or the 0/1 column of each class, or none if `table` has no labels.

    Args:
        table: The table.
        columns: Its columns, without the split column.
        image_paths: The image of each row.
    """
    if any(column.has_header for column in columns):
        # Before the header's first name are row numbers.
        first_index = next(index for index, column in enumerate(columns) if column.has_header)
        columns = columns[first_index:]
    flag_columns = [column for column in columns if is_flag_column(column)]
    named_columns = [column for column in columns if LABEL_HEADER_PATTERN.fullmatch(column.key)]
    if named_columns:
        candidates = _remove_index_columns(named_columns)
        if len(flag_columns) > 2 and candidates[0] in flag_columns:
            # `target` or `tag` may be one of the classes.
            _raise_ambiguous_columns(table, candidates, ", or in all the columns of 0 and 1")
    else:
        candidates = [column for column in columns if _could_hold_classes(column)]
        # An empty column of notes is no class.
        flag_columns = [
            column for column in flag_columns if any(column.cells) or not METADATA_HEADER_PATTERN.fullmatch(column.key)
        ]
        if len(flag_columns) > 1 and any(any(column.cells) for column in flag_columns):
            _check_flag_columns(table, flag_columns, [column for column in candidates if column not in flag_columns])
            return flag_columns
        candidates = _remove_index_columns(candidates)

    directory_columns = [column for column in candidates if matches_directories(column, image_paths)]
    if len(candidates) > 1 and not directory_columns:
        _raise_ambiguous_columns(table, candidates)
    if candidates and not (named_columns or directory_columns):
        [column] = candidates
        directory_names = {path.parent.name for path in image_paths}
        keyword_splits = KeywordSplits(directory_names)
        class_names = sorted(name for name in directory_names if keyword_splits.infer_split([name]) is None)
        if len(class_names) > 1 and column.has_header and not SUBJECT_HEADER_PATTERN.fullmatch(column.key):
            _raise_ambiguous_columns(table, candidates, f", or be the directories such as '{class_names[0]}'")
    return (directory_columns or candidates)[:1]


def select_label_columns(table: Table, names: Sequence[str]) -> list[Column]:
    """Return the columns that `data.label_column` names, or none if `table` has none of them."""
    column_by_key = {column.key: column for column in table.columns}
    column_by_name = {column.name: column for column in table.columns}
    columns = [column_by_name.get(name) or column_by_key.get(create_header_key(name)) for name in names]
    if not any(columns):
        return []
    for name, column in zip(names, columns, strict=True):
        if column is None:
            raise InputError(f"{table.path}: has no column '{name}'.{format_suggestion(name, column_by_name)}")
    return [column for column in columns if column is not None]
