"""The layout of a results table, as `partwise table` and the `table` of a sweep file give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from experiments.results.factors import format_value
from experiments.results.metrics import COST_LABELS
from partwise.errors import InputError, check_argument, format_suggestion

LEVEL_AXIS = "level"
METRIC_AXIS = "metric"
SEED_AXIS = "seed"
DETAILS = ("mean", "interval", "difference")
CONFIG_KEYS = (
    "metric",
    "rows",
    "columns",
    "baseline",
    "filters",
    "mean_over",
    "merge",
    "extras",
    "only_columns",
    "detail",
)
UNNAMED_FACTOR = ""  # The key of a baseline that is given only by its value

Filters = dict[str, tuple[str, ...]]  # The accepted values by axis


@dataclass(frozen=True)
class TableView:
    """What a table shows. An axis is a factor, `level` or `metric`. None stands for the default.

    Attributes:
        metrics: The metrics in the cells.
        rows: The leading axes of the rows. Every other factor that varies is appended.
        columns: The axes of the columns, outermost first.
        baseline: The baseline's value of one or more factors. If it is empty, there are no differences.
        filters: The values to show, of factors, `level` and `seed`.
        mean_over: An axis that gets a last row or column with the mean over its values.
        merge: Factors whose values share a mean.
        extras: Costs to show beside the scores, such as `num_parameters`.
        only_columns: If there are any, a column must match one of them.
        detail: `mean`; `interval` adds the confidence interval, and `difference` also the difference.
    """

    metrics: tuple[str, ...] | None = None
    rows: tuple[str, ...] | None = None
    columns: tuple[str, ...] | None = None
    baseline: dict[str, str] | None = None
    filters: Filters = field(default_factory=dict)
    mean_over: str | None = None
    merge: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    only_columns: tuple[Filters, ...] = ()
    detail: str = "difference"


def _parse_names(table: Mapping[str, Any], key: str) -> tuple[str, ...] | None:
    value = table.get(key)
    if value is None:
        return None
    names = value if isinstance(value, list) else [value]
    is_valid = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    check_argument(is_valid, f"table.{key}", value, "a name or a list of distinct names")
    return tuple(names)


def _parse_filters(value: Any, name: str) -> Filters:
    check_argument(isinstance(value, dict), name, value, "a mapping of factors to their values")
    return {
        str(axis): tuple(map(format_value, values if isinstance(values, list) else [values]))
        for axis, values in value.items()
    }


def _parse_baseline(value: Any) -> dict[str, str] | None:
    if value is None:
        return None
    values = value if isinstance(value, dict) else {UNNAMED_FACTOR: value}
    return {str(factor): format_value(factor_value) for factor, factor_value in values.items()}


def parse_table_config(table: Any) -> TableView:
    """Return the view that the `table` of a sweep file describes."""
    check_argument(isinstance(table, dict), "table", table, "a mapping")
    for key in table:
        if key not in CONFIG_KEYS:
            known_keys = [f"table.{known_key}" for known_key in CONFIG_KEYS]
            raise InputError(f"unknown key 'table.{key}' in the sweep.{format_suggestion(f'table.{key}', known_keys)}")
    table = {key: value for key, value in table.items() if value is not None and str(value).strip() != ""}

    mean_over = table.get("mean_over")
    check_argument(isinstance(mean_over, str | None), "table.mean_over", mean_over, "the name of a factor, or level")
    only_columns = table.get("only_columns", [])
    check_argument(isinstance(only_columns, list), "table.only_columns", only_columns, "a list of filters")
    detail = table.get("detail", TableView.detail)
    check_argument(detail in DETAILS, "table.detail", detail, f"one of {', '.join(DETAILS)}")
    extras = _parse_names(table, "extras") or ()
    check_argument(set(extras) <= COST_LABELS.keys(), "table.extras", list(extras), f"among {', '.join(COST_LABELS)}")
    return TableView(
        metrics=_parse_names(table, "metric") or None,
        rows=_parse_names(table, "rows"),
        columns=_parse_names(table, "columns"),
        baseline=_parse_baseline(table.get("baseline")),
        filters=_parse_filters(table.get("filters", {}), "table.filters"),
        mean_over=mean_over,
        merge=_parse_names(table, "merge") or (),
        extras=extras,
        only_columns=tuple(_parse_filters(filters, "an item of table.only_columns") for filters in only_columns),
        detail=detail,
    )


def check_table_config(table: Any, grid: Mapping[str, Sequence[Any]]) -> None:
    """Raise `InputError` unless `table` is a valid layout for a sweep.

    Args:
        table: The `table` of the sweep file.
        grid: The values or variant names of each factor. Those of a searched setting are empty.
    """
    view = parse_table_config(table)
    axes_by_key = {
        "rows": view.rows or (),
        "columns": view.columns or (),
        "mean_over": [view.mean_over] if view.mean_over else [],
        "filters": [axis for axis in view.filters if axis != SEED_AXIS],
        "only_columns": [axis for filters in view.only_columns for axis in filters],
    }
    for key, axes in axes_by_key.items():
        for axis in axes:
            if axis not in (LEVEL_AXIS, METRIC_AXIS, *grid):
                raise InputError(f"table.{key} is '{axis}', which is not swept.{format_suggestion(axis, grid)}")
    for axis in view.rows or ():
        check_argument(axis not in (view.columns or ()), "table.rows", axis, "different from table.columns")

    for factor, filter_values in view.filters.items():
        values = [format_value(grid_value) for grid_value in grid.get(factor, ())]
        is_valid = not values or set(filter_values) <= set(values)
        check_argument(is_valid, f"table.filters.{factor}", list(filter_values), f"among the swept values {values}")
    for factor, value in (view.baseline or {}).items():
        factors = list(grid) if factor == UNNAMED_FACTOR else [factor]
        values = [format_value(grid_value) for name in factors for grid_value in grid.get(name, ())]
        check_argument(value in values, "table.baseline", table["baseline"], f"one of the swept values {values}")
