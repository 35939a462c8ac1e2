"""Arranges experiments in the rows and columns of a table. The dashboard's script is tested against this module."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from experiments.results.bootstrap import Difference, compare_groups
from experiments.results.comparison import (
    Experiment,
    MeanInterval,
    collect_estimates,
    compute_mean_interval,
    find_baseline,
    group_experiments,
)
from experiments.results.defaults import match_options, resolve_view
from experiments.results.factors import DATA_VERSION_FACTOR, is_data_factor
from experiments.results.metrics import insert_level, is_lower_better, split_level
from experiments.results.runs import Run, RunSet, list_factor_values
from experiments.results.view import LEVEL_AXIS, METRIC_AXIS, SEED_AXIS, Filters, TableView
from partwise.errors import InputError

MEAN_VALUE = "\0mean"  # The NUL keeps it distinct from the value of any factor.

Key = tuple[str, ...]  # The value of each axis of the rows, or of the columns


@dataclass
class Cell:
    """One metric of one experiment, or its mean over levels or experiments, in the metric's stored unit.

    Attributes:
        metric: The metric, without a level.
        experiments: The averaged experiments.
        seeds: The seeds that have a value.
        estimate: The mean over them.
        is_baseline: Whether the experiments have the baseline's values.
        difference: From the baseline, if there is one.
        is_best: Whether no comparable cell has a better mean, and one has a worse mean.
    """

    metric: str
    experiments: list[Experiment]
    seeds: list[str]
    estimate: MeanInterval
    is_baseline: bool = False
    difference: Difference | None = None
    is_best: bool = False


@dataclass
class Table:
    """The results of one task.

    Attributes:
        task: `detection` or `categorization`.
        view: The layout, with no field left at None.
        runs: The runs that pass the filters.
        row_axes: The axes of `view.rows`, and the other factors that vary.
        levels: The shown or averaged occlusion levels of each metric.
        baselines: The baseline of each shown experiment that has one.
        run_notes: Sentences about the runs that no table includes.
        rows: The keys of the rows, in order.
        columns: The keys of the columns, in order.
        cells: By row and column. Combinations without a value are absent.
    """

    task: str
    view: TableView
    runs: list[Run]
    row_axes: tuple[str, ...]
    levels: dict[str, list[str]]
    baselines: dict[Experiment, Experiment]
    run_notes: list[str]
    rows: list[Key] = field(default_factory=list)
    columns: list[Key] = field(default_factory=list)
    cells: dict[tuple[Key, Key], Cell] = field(default_factory=dict)

    @property
    def column_axes(self) -> tuple[str, ...]:
        return self.view.columns or ()

    @property
    def compared_column_axis(self) -> str | None:
        """The factor whose values are compared side by side, or None if the comparison is between rows."""
        if self.view.baseline:
            return next((axis for axis in self.column_axes if axis in self.view.baseline), None)
        axes = [axis for axis in (*self.row_axes, *self.column_axes) if axis not in (LEVEL_AXIS, METRIC_AXIS)]
        compared_axis = next((axis for axis in axes if not is_data_factor(axis)), None)
        return compared_axis if compared_axis in self.column_axes else None


def _matches_filters(values: Mapping[str, str], filters: Filters) -> bool:
    """Return whether `values` pass `filters`. A filter of an axis that `values` lack does not apply."""
    return all(values[axis] in accepted for axis, accepted in filters.items() if axis in values)


def _select_row_axes(experiments: Sequence[Experiment], view: TableView) -> tuple[str, ...]:
    """Return `view.rows`, and each other factor that has several values in one column."""
    row_axes = list(view.rows or ())
    for factor in experiments[0].factors if experiments else ():
        fixed_axes = list(view.columns or ())
        if factor == DATA_VERSION_FACTOR and view.mean_over is not None:  # Each averaged dataset has its own version.
            fixed_axes.append(view.mean_over)
        groups = [tuple(experiment.factors.get(axis) for axis in fixed_axes) for experiment in experiments]
        group_values = {(group, entry.factors[factor]) for group, entry in zip(groups, experiments, strict=True)}
        if factor not in row_axes and len(group_values) > len(set(groups)):
            row_axes.append(factor)
    return tuple(row_axes)


def _find_levels(runs: Sequence[Run], view: TableView) -> dict[str, list[str]]:
    """Return the levels at which any of `runs` has each metric, among those that pass the filters."""
    levels: dict[str, list[str]] = {metric: [] for metric in view.metrics or ()}
    for metric, level in map(split_level, sorted({key for run in runs for key in run.metrics})):
        if metric in levels and level is not None and _matches_filters({LEVEL_AXIS: level}, view.filters):
            levels[metric].append(level)
    return levels


def _find_baselines(
    shown_experiments: Sequence[Experiment], experiments: Sequence[Experiment], view: TableView, swept: Sequence[str]
) -> dict[Experiment, Experiment]:
    baseline_values = view.baseline or {}
    candidates = [experiment for experiment in experiments if experiment.has_values(baseline_values)]
    baselines = {}
    for experiment in shown_experiments:
        if not experiment.has_values(baseline_values):
            baseline = find_baseline(experiment, candidates, baseline_values, swept)
            if baseline is not None:
                baselines[experiment] = baseline
    return baselines


def _iterate_metric_keys(table: Table) -> Iterator[tuple[dict[str, str], list[str]]]:
    """Yield the metric and level of each cell of an experiment, with the metric keys that the cell averages."""
    has_level_axis = LEVEL_AXIS in (*table.row_axes, *table.column_axes)
    for metric, levels in table.levels.items():
        level_keys = [insert_level(metric, level) for level in levels]
        if not levels:
            is_filtered = LEVEL_AXIS in table.view.filters and metric.startswith("test/")
            if not is_filtered:
                yield {METRIC_AXIS: metric, LEVEL_AXIS: ""}, [metric]
            continue
        if has_level_axis:
            for level, key in zip(levels, level_keys, strict=True):
                yield {METRIC_AXIS: metric, LEVEL_AXIS: level}, [key]
        if not has_level_axis or table.view.mean_over == LEVEL_AXIS:
            yield {METRIC_AXIS: metric, LEVEL_AXIS: MEAN_VALUE}, level_keys


def _iterate_groups(
    table: Table, experiments: Sequence[Experiment]
) -> Iterator[tuple[dict[str, str], list[Experiment]]]:
    """Yield the factors of each experiment, and then of each complete mean over a factor, with the experiments."""
    for experiment in experiments:
        yield experiment.factors, [experiment]
    mean_factor = table.view.mean_over
    if mean_factor is None or mean_factor == LEVEL_AXIS:
        return
    other_axes = [axis for axis in (*table.row_axes, *table.column_axes) if axis != mean_factor]
    groups = defaultdict(list)
    for experiment in experiments:
        groups[tuple(experiment.factors.get(axis) for axis in other_axes)].append(experiment)
    value_count = len({experiment.factors.get(mean_factor) for experiment in experiments})
    for group in groups.values():
        if len(group) == value_count:
            yield group[0].factors | {mean_factor: MEAN_VALUE}, group


def _compute_cell(table: Table, experiments: list[Experiment], metric: str, metric_keys: list[str]) -> Cell | None:
    baselines = [table.baselines[experiment] for experiment in experiments if experiment in table.baselines]
    has_baseline = len(baselines) == len(experiments)
    estimates = collect_estimates(experiments, metric_keys, with_replicates=has_baseline)
    if not estimates:
        return None
    mean_interval = compute_mean_interval([estimate.value for estimate in estimates.values()])
    cell = Cell(metric, experiments, list(estimates), mean_interval)
    if has_baseline:
        cell.difference = compare_groups(estimates, collect_estimates(baselines, metric_keys, with_replicates=True))
    elif table.view.baseline:
        cell.is_baseline = all(experiment.has_values(table.view.baseline) for experiment in experiments)
    return cell


def _fill_cells(table: Table, experiments: Sequence[Experiment]) -> None:
    groups = _iterate_groups(table, experiments)
    for (factors, group), (metric_values, metric_keys) in itertools.product(groups, _iterate_metric_keys(table)):
        values = factors | metric_values
        only_columns = table.view.only_columns
        if only_columns and not any(_matches_filters(values, filters) for filters in only_columns):
            continue
        cell = _compute_cell(table, group, values[METRIC_AXIS], metric_keys)
        if cell is not None:
            row = tuple(values[axis] for axis in table.row_axes)
            table.cells[row, tuple(values[axis] for axis in table.column_axes)] = cell


def _sort_keys(keys: set[Key], axes: Sequence[str], table: Table, all_runs: Sequence[Run]) -> list[Key]:
    ranks = []
    for axis in axes:
        if axis == LEVEL_AXIS:
            values = ["", *sorted({level for levels in table.levels.values() for level in levels})]
        else:
            values = list(table.levels) if axis == METRIC_AXIS else list_factor_values(all_runs, axis)
        ranks.append({value: index for index, value in enumerate([*values, MEAN_VALUE])})
    return sorted(keys, key=lambda key: [rank[value] for rank, value in zip(ranks, key, strict=True)])


def _mark_best_cells(table: Table) -> None:
    """Compare cells of equal metric, level and data: along the compared column axis, or else within a column."""
    axes = (*table.row_axes, *table.column_axes)
    if table.compared_column_axis is None:
        fixed_axes = [axis for axis in axes if axis in (*table.column_axes, LEVEL_AXIS, METRIC_AXIS)]
    else:
        fixed_axes = [axis for axis in axes if axis != table.compared_column_axis]
    groups = defaultdict(list)
    for (row, column), cell in table.cells.items():
        values = dict(zip(axes, row + column, strict=True))
        datasets = frozenset().union(*(experiment.datasets for experiment in cell.experiments))
        groups[datasets, MEAN_VALUE in row + column, *(values[axis] for axis in fixed_axes)].append(cell)
    for cells in groups.values():
        means = {cell.estimate.mean for cell in cells}
        best_mean = min(means) if is_lower_better(cells[0].metric) else max(means)
        for cell in cells:
            cell.is_best = len(means) > 1 and cell.estimate.mean == best_mean


def compute_table(run_set: RunSet, task: str, view: TableView) -> Table:
    """Return the table of the runs of `task`, for a `view` from `resolve_view`."""
    task_runs = run_set.get_task_runs(task)
    runs = [run for run in task_runs if _matches_filters({SEED_AXIS: run.seed}, view.filters)]
    merged_filters = {axis: values for axis, values in view.filters.items() if axis in view.merge}
    experiments = group_experiments([run for run in runs if _matches_filters(run.factors, merged_filters)], view.merge)
    shown_experiments = [experiment for experiment in experiments if _matches_filters(experiment.factors, view.filters)]
    shown_runs = [run for experiment in shown_experiments for run in experiment.runs]
    table = Table(
        task,
        view,
        shown_runs,
        row_axes=_select_row_axes(shown_experiments, view),
        levels=_find_levels(shown_runs, view),
        baselines=_find_baselines(shown_experiments, experiments, view, run_set.swept_factors),
        run_notes=run_set.notes,
    )
    _fill_cells(table, shown_experiments)
    table.rows = _sort_keys({row for row, _ in table.cells}, table.row_axes, table, task_runs)
    table.columns = _sort_keys({column for _, column in table.cells}, table.column_axes, table, task_runs)
    _mark_best_cells(table)
    return table


def compute_tables(run_set: RunSet, options: Mapping[str, Any] | None = None) -> list[Table]:
    """Return one table for each task that has values, since detectors and categorizers are not comparable.

    Args:
        run_set: The runs.
        options: Fields of `TableView` that override the preset of `run_set`. Factors can have short names.
    """
    options = match_options(options or {}, run_set.runs)
    tables = [compute_table(run_set, task, resolve_view(run_set, task, options)) for task in run_set.tasks]
    if not any(table.cells for table in tables):
        raise InputError("no run that passes the filters has the metric at every selected level; change --filter")
    return [table for table in tables if table.cells]
