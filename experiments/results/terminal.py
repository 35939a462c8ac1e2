"""The table that a sweep prints when it ends."""

import itertools
import logging
import shutil
from pathlib import Path

from experiments.results.captions import BOLD_NOTE
from experiments.results.layout import TextTable, create_text_table
from experiments.results.runs import load_run_set
from experiments.results.table import compute_tables
from experiments.tables import print_table
from partwise.errors import InputError

COLUMN_PADDING = 3

logger = logging.getLogger("partwise")


def _split_columns(table: TextTable, max_width: int) -> list[list[int]]:
    """Return the indices of the columns in blocks, each of which fits in `max_width` beside the row labels."""
    rows = list(itertools.chain(*table.sections))
    label_columns = zip(table.row_headings, *(row.labels for row in rows), strict=True)
    label_width = sum(max(map(len, column)) + COLUMN_PADDING for column in label_columns)
    blocks: list[list[int]] = []
    remaining_width = 0
    for index, headings in enumerate(table.column_headings):
        texts = [*headings, *(row.cells[index].value + row.cells[index].suffix for row in rows)]
        width = max(map(len, texts)) + COLUMN_PADDING
        if width > remaining_width:
            blocks.append([])
            remaining_width = max_width - label_width - 1
        blocks[-1].append(index)
        remaining_width -= width
    return blocks


def _print_text_table(table: TextTable) -> None:
    for indices in _split_columns(table, shutil.get_terminal_size().columns):
        headings = ["\n".join(filter(None, table.column_headings[index])) for index in indices]
        sections = [
            [[*labels, *(cells[index].value + cells[index].suffix for index in indices)] for labels, cells in section]
            for section in table.sections
        ]
        print_table(table.title, [*table.row_headings, *headings], *sections)
    print(*(note for note in table.notes if note != BOLD_NOTE), sep="\n")


def print_sweep_tables(sweep_root: Path) -> None:
    """Print the tables of `partwise table sweep_root`. If there is none, log the reason."""
    try:
        tables = compute_tables(load_run_set([sweep_root]))
    except InputError as error:
        logger.warning("There is no results table: %s", error)
        return
    for table in tables:
        _print_text_table(create_text_table(table))
