"""Tables in LaTeX. They need only the booktabs package."""

import itertools
import re
import unicodedata
from collections.abc import Sequence

from experiments.results.layout import TextCell, TextRow, TextTable

LATEX_SIGNATURE = r"% Written by partwise table. It needs \usepackage{booktabs}."
REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\textasciigrave{}",
    "\N{EN DASH}": "--",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"$\dagger$",
}
# pdfLaTeX can set these accents in its default font encoding. It stops at most other characters outside ASCII.
SUPPORTED_ACCENTS = "\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327"
LAST_LATIN_LETTER = "\u017e"
SUPPORTED_LETTERS = "ßæÆøØœŒłŁ"
# Above this many characters a line, a table spans both columns of a page, and its differences get their own line.
MAX_NARROW_WIDTH = 55
MAX_INLINE_WIDTH = 85
FONT_SIZES = ((75, r"\small"), (100, r"\footnotesize"), (150, r"\scriptsize"))
SMALLEST_FONT_SIZE = r"\tiny"
COLUMN_PADDING = 2


def _escape_character(character: str) -> str:
    if character in REPLACEMENTS:
        return REPLACEMENTS[character]
    base, *accents = list(unicodedata.normalize("NFD", character))
    is_latin = character <= LAST_LATIN_LETTER and base.isascii() and set(accents) <= set(SUPPORTED_ACCENTS)
    if is_latin or character in SUPPORTED_LETTERS:
        return character
    return rf"\ifdefined\Umathcode {character}\else U+{ord(character):04X}\fi{{}}"  # XeLaTeX and LuaLaTeX define it.


def escape_latex(text: str) -> str:
    """Return LaTeX that prints `text` on one line."""
    printable_text = "".join(character if character.isprintable() else " " for character in text)
    printable_text = unicodedata.normalize("NFC", printable_text)
    # Splitting between hyphens prevents a ligature.
    escaped_pieces = ("".join(map(_escape_character, piece)) for piece in re.split(r"(?<=-)(?=-)", printable_text))
    escaped_text = "{}".join(escaped_pieces)
    return f"{{}}{escaped_text}" if escaped_text.lstrip().startswith(("[", "*", "(")) else escaped_text


def _format_numbers(text: str) -> str:
    return escape_latex(text).replace("(-", "($-$") if text else ""


def _format_line(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def _format_headings(table: TextTable) -> list[str]:
    """Return one line for each column axis. Adjacent columns share the headings that they have in common."""
    depth = len(table.column_headings[0])
    lines = []
    for index in range(depth - 1):
        cells = [""] * len(table.row_headings)
        rules = []
        last_column = len(cells)
        for prefix, group in itertools.groupby(headings[: index + 1] for headings in table.column_headings):
            span = len(list(group))
            cells.append(rf"\multicolumn{{{span}}}{{c}}{{{escape_latex(prefix[-1])}}}")
            if prefix[-1]:
                rules.append(rf"\cmidrule(lr){{{last_column + 1}-{last_column + span}}}")
            last_column += span
        lines += [_format_line(cells), " ".join(rules)]
    last_headings = [*table.row_headings, *(headings[-1] for headings in table.column_headings)]
    return [*lines, _format_line([escape_latex(heading) for heading in last_headings])]


def _format_cell(cell: TextCell) -> str:
    value = escape_latex(cell.value)
    if cell.is_bold:
        value = rf"\textbf{{{value}}}"
    if cell.marks and not cell.interval and not cell.difference:  # The mark must not shift the aligned digits.
        return rf"{value}\rlap{{\textsuperscript{{{escape_latex(cell.marks)}}}}}"
    return value + _format_numbers(cell.suffix)


def _format_row(row: TextRow, is_stacked: bool) -> list[str]:
    labels = [escape_latex(label) for label in row.labels]
    if not is_stacked or not any(cell.difference for cell in row.cells):
        return [_format_line([*labels, *map(_format_cell, row.cells)])]
    value_cells = [_format_cell(cell._replace(difference="")) for cell in row.cells]
    difference_cells = [_format_numbers(cell.difference and f"({cell.difference})") for cell in row.cells]
    return [_format_line([*labels, *value_cells]), _format_line([*[""] * len(labels), *difference_cells])]


def _measure_width(table: TextTable, is_stacked: bool) -> int:
    """Return the approximate width of `table` in characters."""
    lines = [[*table.row_headings, *(headings[-1] for headings in table.column_headings)]]
    for row in itertools.chain(*table.sections):
        cells = [cell._replace(difference="") if is_stacked else cell for cell in row.cells]
        lines.append([*row.labels, *(cell.value + cell.suffix for cell in cells)])
    return sum(max(map(len, column)) + COLUMN_PADDING for column in zip(*lines, strict=True))


def format_latex(table: TextTable) -> str:
    """Return a floating table whose caption has the title and the notes."""
    is_stacked = _measure_width(table, is_stacked=False) > MAX_INLINE_WIDTH
    width = _measure_width(table, is_stacked)
    environment = "table*" if width > MAX_NARROW_WIDTH else "table"
    font_size = next((size for max_width, size in FONT_SIZES if width <= max_width), SMALLEST_FONT_SIZE)
    lines = [
        LATEX_SIGNATURE,
        rf"\begin{{{environment}}}",
        r"\centering",
        rf"\caption{{{escape_latex(' '.join([f'{table.title}.', *table.notes]))}}}",
        r"\smallskip",
        font_size + (r"\setlength{\tabcolsep}{2.5pt}" if width > MAX_NARROW_WIDTH else ""),
        rf"\begin{{tabular}}{{{'l' * len(table.row_headings)}{'r' * len(table.column_headings)}}}",
        r"\toprule",
        *_format_headings(table),
    ]
    for section in table.sections:
        lines.append(r"\midrule")
        for row in section:
            lines += _format_row(row, is_stacked)
    lines += [r"\bottomrule", r"\end{tabular}", rf"\end{{{environment}}}"]
    return "\n".join(lines) + "\n"
