"""Combines the options of `partwise table`, a sweep's preset and the defaults into a complete view."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from experiments.results.factors import CODE_VERSION_FACTOR, is_data_factor
from experiments.results.metrics import COST_LABELS, split_level
from experiments.results.runs import REPEAT_FACTOR, Run, RunSet, list_factor_values, list_factors, parse_number
from experiments.results.view import LEVEL_AXIS, METRIC_AXIS, SEED_AXIS, UNNAMED_FACTOR, Filters, TableView
from partwise.errors import InputError, check_argument, format_suggestion

BUDGET_FACTOR = "model.budget"
DEFAULT_METRICS = ("test/accuracy", "test/mAP")
MAX_LISTED_CHOICES = 12

Options = Mapping[str, Any]  # Fields of `TableView`


def _list_metric_keys(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.metrics))


def _list_metrics(runs: Sequence[Run]) -> list[str]:
    return list(dict.fromkeys(split_level(key)[0] for key in _list_metric_keys(runs)))


def _list_axis_values(runs: Sequence[Run], axis: str) -> list[str]:
    if axis == SEED_AXIS:
        return list(dict.fromkeys(run.seed for run in runs))
    if axis == LEVEL_AXIS:
        return sorted({level for _, level in map(split_level, _list_metric_keys(runs)) if level is not None})
    return list_factor_values(runs, axis)


def _find_choice(text: str, choices: Sequence[str]) -> str | None:
    """Return the choice that equals `text`, as a string or as a number."""
    if text in choices:
        return text
    number = parse_number(text)
    return next((choice for choice in choices if number is not None and parse_number(choice) == number), None)


def _create_choice_error(option: str, text: str, choices: Sequence[str]) -> InputError:
    listed_choices = ", ".join(choices[:MAX_LISTED_CHOICES]) + (", ..." if len(choices) > MAX_LISTED_CHOICES else "")
    return InputError(f"{option} must be one of {listed_choices}, got '{text}'.{format_suggestion(text, choices)}")


def _match_name(option: str, name: str, choices: Sequence[str]) -> str:
    """Return the choice `name`, which may omit a prefix such as `model.` or `test/`."""
    if name in choices:
        return name
    for prefix in ("model.", "data.", "trainer.", "test/"):
        if prefix + name in choices:
            return prefix + name
    raise _create_choice_error(option, name, choices)


def _match_values(option: str, axis: str, text: str, runs: Sequence[Run]) -> list[str]:
    """Return the values of `axis` in `text`, which is one value or several with commas between them."""
    choices = _list_axis_values(runs, axis)
    values = []
    for item in [text] if text in choices else map(str.strip, text.split(",")):
        value = _find_choice(f"L{item}" if axis == LEVEL_AXIS and item.isdecimal() else item, choices)
        if value is None:
            raise _create_choice_error(f"{option} {axis}", item, choices)
        values.append(value)
    return values


def _name_baseline_factor(baseline: dict[str, str], factors: Sequence[str], runs: Sequence[Run]) -> dict[str, str]:
    """Assign a baseline that is only a value to the first of `factors` that has it, or else to the first one."""
    named_baseline = {}
    for factor, text in baseline.items():
        if factor == UNNAMED_FACTOR:
            matches = [name for name in factors if _find_choice(text, list_factor_values(runs, name)) is not None]
            factor = (matches or factors)[0]
        named_baseline[factor] = text
    return named_baseline


def match_options(options: Options, runs: Sequence[Run]) -> Options:
    """Return `options` with the full names and exact values that `runs` have, or raise `InputError`."""
    factors = list_factors(runs)
    has_levels = bool(_list_axis_values(runs, LEVEL_AXIS))
    data_axes = [*factors, LEVEL_AXIS] if has_levels else factors
    matched = dict(options)
    if "metrics" in options:
        choices = [*_list_metrics(runs), *_list_metric_keys(runs)]
        matched["metrics"] = tuple(_match_name("--metric", name, choices) for name in options["metrics"])
    for key, choices in (
        ("rows", [*data_axes, METRIC_AXIS]),
        ("columns", [*data_axes, METRIC_AXIS]),
        ("merge", factors),
    ):
        if key in options:
            matched[key] = tuple(dict.fromkeys(_match_name(f"--{key}", name, choices) for name in options[key]))
    for axis in matched.get("rows", ()):
        check_argument(axis not in matched.get("columns", ()), "--rows", axis, "different from --columns")
    if "extras" in options:
        matched["extras"] = tuple(_match_name("--extra", name, list(COST_LABELS)) for name in options["extras"])
    if options.get("mean_over") == "none" and "none" not in factors:
        matched["mean_over"] = None
    elif options.get("mean_over") is not None:
        matched["mean_over"] = _match_name("--mean-over", options["mean_over"], data_axes)

    if "filters" in options:
        matched["filters"] = {}
        for name, texts in options["filters"].items():
            axis = _match_name("--filter", name, [*data_axes, SEED_AXIS])
            values = [value for text in texts for value in _match_values("--filter", axis, text, runs)]
            matched["filters"][axis] = (*matched["filters"].get(axis, ()), *values)
    if "baseline" in options:
        matched["baseline"] = {}
        leading_factors = [axis for axis in matched.get("rows", ()) if axis in factors]
        for name, text in _name_baseline_factor(options["baseline"], [*leading_factors, *factors], runs).items():
            factor = _match_name("--baseline", name, factors)
            values = _match_values("--baseline", factor, text, runs)
            check_argument(len(values) == 1, f"--baseline {factor}", text, "one value")
            matched["baseline"][factor] = values[0]
    return matched


def _apply_options(preset: TableView, options: Options) -> TableView:
    """Return `preset` with `options`. An axis that they move or merge leaves its place in the preset."""
    moved_axes = {axis for key in ("rows", "columns", "merge") for axis in options.get(key, ())}
    preset = replace(
        preset,
        rows=preset.rows and tuple(axis for axis in preset.rows if axis not in moved_axes),
        columns=preset.columns and tuple(axis for axis in preset.columns if axis not in moved_axes),
        only_columns=() if options.keys() & {"metrics", "rows", "columns"} else preset.only_columns,
    )
    return replace(replace(preset, **options), filters=preset.filters | options.get("filters", {}))


def _resolve_metrics(view: TableView, runs: Sequence[Run], is_explicit: bool) -> TableView:
    """Return `view` with metrics whose level, if they all name the same one, has become a filter."""
    available_metrics = _list_metrics(runs)
    metric_levels = [split_level(key) for key in view.metrics or ()]
    metrics = tuple(dict.fromkeys(metric for metric, _ in metric_levels))
    if not is_explicit and set(metrics).isdisjoint(available_metrics):
        default_metric = next(name for name in (*DEFAULT_METRICS, *available_metrics) if name in available_metrics)
        return replace(view, metrics=(default_metric,), only_columns=())
    levels = tuple(level for _, level in metric_levels if level is not None)
    level_filter: Filters = {LEVEL_AXIS: levels} if levels else {}
    return replace(view, metrics=metrics, filters=level_filter | view.filters)


def _resolve_axes(view: TableView, runs: Sequence[Run]) -> TableView:
    """Return `view` with its default rows and columns, and without the axes that `runs` lack."""
    available_axes = [factor for factor in list_factors(runs) if factor not in view.merge]
    metrics = view.metrics or ()
    if any(split_level(key)[0] in metrics and split_level(key)[1] for key in _list_metric_keys(runs)):
        available_axes.append(LEVEL_AXIS)
    if len(metrics) > 1:
        available_axes.append(METRIC_AXIS)

    rows = [axis for axis in view.rows or () if axis in available_axes]
    if view.columns is None:
        default_axes = [axis for axis in (LEVEL_AXIS, BUDGET_FACTOR) if axis not in rows]
        columns = [axis for axis in default_axes if axis in available_axes][:1]
    else:
        columns = [axis for axis in view.columns if axis in available_axes]
    if view.rows is None and set(columns) <= {LEVEL_AXIS, METRIC_AXIS}:
        rows = [axis for axis in available_axes if axis not in (LEVEL_AXIS, METRIC_AXIS)][:1]
    if METRIC_AXIS in available_axes and METRIC_AXIS not in rows + columns:
        columns.insert(0, METRIC_AXIS)
    mean_over = view.mean_over if view.mean_over in available_axes else None
    if mean_over is not None and mean_over not in rows + columns:
        rows.append(mean_over)
    return replace(view, rows=tuple(rows), columns=tuple(columns), mean_over=mean_over)


def _resolve_baseline(view: TableView, run_set: RunSet, runs: Sequence[Run]) -> dict[str, str]:
    """Return the baseline by factor. The default is the first value of the first factor that selects a method."""
    factors = [factor for factor in list_factors(runs) if factor not in view.merge]
    row_factors = [axis for axis in view.rows or () if axis in factors]
    column_factors = [axis for axis in view.columns or () if axis in factors]
    other_factors = [factor for factor in factors if factor not in row_factors + column_factors]
    ordered_factors = row_factors + other_factors + column_factors
    if view.baseline is not None:
        baseline = _name_baseline_factor(view.baseline, ordered_factors or [UNNAMED_FACTOR], run_set.runs)
        baseline_tasks = {run.task for run in run_set.runs if run.factors.items() >= baseline.items()}
        if not baseline_tasks or runs[0].task in baseline_tasks:  # A detector is no baseline for categorizers.
            return baseline
    dataset_count = len({run.dataset for run in runs})
    for factor in ordered_factors:
        varies_on_equal_data = len({(run.dataset, run.factors.get(factor)) for run in runs}) > dataset_count
        is_excluded = is_data_factor(factor) or factor in (CODE_VERSION_FACTOR, REPEAT_FACTOR, view.mean_over)
        if varies_on_equal_data and not is_excluded:
            return {factor: list_factor_values(runs, factor)[0]}
    return {}


def resolve_view(run_set: RunSet, task: str, options: Options | None = None) -> TableView:
    """Return the view of the runs of `task` with no field left at None.

    Args:
        run_set: The runs, and the preset of their sweep.
        task: One of `run_set.tasks`.
        options: A result of `match_options`, which overrides the preset.
    """
    options = options or {}
    runs = run_set.get_task_runs(task)
    view = _apply_options(run_set.preset, options)
    view = _resolve_metrics(view, runs, is_explicit="metrics" in options)
    view = _resolve_axes(view, runs)
    return replace(view, baseline=_resolve_baseline(view, run_set, runs))
