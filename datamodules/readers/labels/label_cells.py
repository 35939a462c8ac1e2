"""The values in a label table's cells: flags, class names, and lists of class names."""

import ast
import re
from collections import Counter
from collections.abc import Collection, Sequence

POSITIVE_FLAGS = ("1", "true", "yes", "y", "x", "✓", "✔", "wahr", "vrai", "verdadero")
NEGATIVE_FLAGS = ("0", "-1", "false", "no", "n", "-", "falsch", "faux", "falso")
# pandas writes `1.0` in a column that has an empty cell, a spreadsheet `1,00`, and NumPy `1.0e+00`.
WHOLE_NUMBER_PATTERN = re.compile(r"(-?\d+)(?:\.0+|,0{1,2})|(-?\d(?:\.\d+)?[eE]\+0\d)")
FRACTION_PATTERN = re.compile(r"-?\d*\.\d*[1-9]\d*(?:e-\d+)?", re.IGNORECASE)
MISSING_VALUES = ("na", "n/a", "nan", "null", "none", "-", "?")  # Among class names, these are names too.
SPREADSHEET_ERRORS = ("#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!")


def normalize_cell(cell: str) -> str:
    """Return `cell` with a whole number written as an integer."""
    match = WHOLE_NUMBER_PATTERN.fullmatch(cell)
    if match is None:
        return cell
    return match[1] or f"{float(match[2]):.15g}"


def clear_missing_indices(cells: Sequence[str]) -> list[str]:
    """Return `cells` with values such as `NA` made empty, if all the others are class indices."""
    values = set(cells) - {""}
    missing_values = {value for value in values if value.casefold() in MISSING_VALUES}
    indices = {value for value in values if normalize_cell(value).isdecimal()}
    are_indices = len(indices) > 1 and values == indices | missing_values
    return ["" if are_indices and cell in missing_values else cell for cell in cells]


def parse_flag(cell: str) -> bool | None:
    """Return the value of a cell such as `1`, `0.0` or `TRUE`, or None if it is empty or not a flag."""
    text = normalize_cell(cell).casefold()
    if text in POSITIVE_FLAGS:
        return True
    return False if text in NEGATIVE_FLAGS else None


def _parse_list_literal(cell: str) -> list[str] | None:
    """Parse `['a', 'b']` as pandas writes it, or Label Studio's `{"choices": ["a", "b"]}`."""
    if not cell.startswith(("[", "{")):
        return None
    try:
        value = ast.literal_eval(cell)
    except ValueError, SyntaxError, TypeError:
        return None
    if isinstance(value, dict):
        value = value.get("choices")
    if isinstance(value, list) and all(isinstance(item, str | int) for item in value):
        return [str(item) for item in value]
    return None


def _split_cell(cell: str, separator: str) -> list[str]:
    return [name.strip() for name in cell.split(separator) if name.strip()]


def _is_separator(separator: str, cells: Collection[str], has_plural_header: bool) -> bool:
    """Return whether a comma or space separates names, rather than being part of one, as in `hot dog`."""
    piece_sets = [set(_split_cell(cell, separator)) for cell in cells]
    piece_counts = Counter(piece for pieces in piece_sets for piece in pieces)
    if all(piece in cells or piece.isdecimal() for piece in piece_counts):
        return True
    do_pieces_recur = 2 * sum(count > 1 for count in piece_counts.values()) > len(piece_counts)
    if separator == " ":  # `red car`, `red bus` and `blue car` recur too, but all have two words.
        return has_plural_header and do_pieces_recur and len(set(map(len, piece_sets))) > 1
    contains_class = [any(piece in cells for piece in pieces) for pieces in piece_sets if len(pieces) > 1]
    return do_pieces_recur or 2 * sum(contains_class) >= len(contains_class) > 0


def _detect_separator(cells: Collection[str], has_plural_header: bool) -> str | None:
    """Return the character between the class names in the distinct `cells`, or None if each cell is one name."""
    for separator in "|;, ":
        is_present = any(separator in cell for cell in cells)
        if is_present and (separator in "|;" or _is_separator(separator, cells, has_plural_header)):
            return separator
    return None


def parse_label_cells(cells: Collection[str], has_plural_header: bool) -> dict[str, tuple[str, ...]]:
    """Return the class names in each of the distinct, non-empty `cells` of a dataset's label columns.

    Args:
        cells: The cells of all the dataset's tables, so that every split is parsed alike.
        has_plural_header: Whether a header such as `labels` or `tags` says that a cell may have several names.
    """
    literals = {cell: _parse_list_literal(cell) for cell in cells}
    has_literals = any(names is not None for names in literals.values())
    separator = None if has_literals else _detect_separator(set(map(normalize_cell, cells)), has_plural_header)
    names_by_cell = {}
    for cell, names in literals.items():
        if names is None:
            names = [normalize_cell(cell)] if separator is None else _split_cell(cell, separator)
        names_by_cell[cell] = tuple(map(normalize_cell, names))
    return names_by_cell
