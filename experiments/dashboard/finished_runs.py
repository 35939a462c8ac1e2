"""The page's data about finished runs: everything that does not depend on the selected view."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from experiments.dashboard.images import ExampleStore, embed_figures
from experiments.dashboard.outcomes import OutcomeStore, RunPair, embed_replicates
from experiments.results.bootstrap import INTERVAL_LABELS
from experiments.results.collecting import RunRecord
from experiments.results.comparison import compute_t_interval_factor
from experiments.results.defaults import resolve_view
from experiments.results.factors import format_value, is_data_factor
from experiments.results.metrics import (
    COST_LABELS,
    format_metric_label,
    get_decimal_count,
    get_display_scale,
    is_lower_better,
    split_level,
)
from experiments.results.runs import Run, RunSet, list_factor_values, list_factors
from experiments.results.table import compute_table
from experiments.results.view import Filters, TableView


def describe_curves(record: RunRecord) -> dict[str, Any]:
    return {"curves": {key: curve._asdict() for key, curve in record.curves.items()}, "curveError": record.curve_error}


def _list_metric_keys(runs: Iterable[Run]) -> list[str]:
    return list(dict.fromkeys(key for run in runs for key in run.metrics))


def _list_metrics(runs: Iterable[Run]) -> list[str]:
    """Return the metrics without their levels. The per-class APs come last."""
    metrics = dict.fromkeys(split_level(key)[0] for key in _list_metric_keys(runs))
    return sorted(metrics, key=lambda metric: "/AP/" in metric)


def _describe_metric(metric: str) -> dict[str, Any]:
    return {
        "label": format_metric_label(metric),
        "scale": get_display_scale(metric),
        "decimalCount": get_decimal_count(metric),
        "isLowerBetter": is_lower_better(metric),
        "isCost": metric in COST_LABELS,
    }


def _format_filters(filters: Filters) -> list[str]:
    return [f"{axis}={value}" for axis, values in filters.items() for value in values]


def _describe_task(name: str, runs: Sequence[Run], view: TableView) -> dict[str, Any]:
    return {
        "name": name,
        "metrics": _list_metrics(runs),
        "levels": sorted({level for _, level in map(split_level, _list_metric_keys(runs)) if level is not None}),
        "factorValues": [(factor, list_factor_values(runs, factor)) for factor in list_factors(runs)],
        "onlyColumns": [_format_filters(filters) for filters in view.only_columns],
        "defaultView": {
            "metric": view.metrics or (),
            "rows": view.rows or (),
            "columns": view.columns or (),
            "baseline": [f"{factor}={value}" for factor, value in (view.baseline or {}).items()],
            "filter": _format_filters(view.filters),
            "meanOver": [view.mean_over] if view.mean_over else [],
            "merge": view.merge,
            "extra": view.extras,
            "expanded": [],
        },
    }


def _list_compared_pairs(run_set: RunSet, views: Mapping[str, TableView]) -> list[RunPair]:
    """Return the runs that the differences of the default tables open, and then the neighbors with equal seeds."""
    pairs = []
    for task, view in views.items():
        # Without metrics, the table has its baselines but no cells to compute.
        table = compute_table(run_set, task, TableView((), baseline=view.baseline, merge=view.merge))
        for experiment, baseline in table.baselines.items():
            seed_pairs = [(first, second) for first in baseline.runs for second in experiment.runs]
            pairs.append(next((pair for pair in seed_pairs if pair[0].seed == pair[1].seed), seed_pairs[0]))
    for task in views:
        first_run, *other_runs = run_set.get_task_runs(task)
        pairs += [(first_run, run) for run in other_runs]
    return pairs


def _get_differing_settings(runs: Sequence[Run]) -> list[dict[str, str]]:
    """Return the formatted config of each run, without the settings that are equal in all runs."""
    configs = [{key: format_value(value) for key, value in run.record.config.items()} for run in runs]
    common_items = set.intersection(*(set(config.items()) for config in configs)) if configs else set()
    return [{key: value for key, value in config.items() if (key, value) not in common_items} for config in configs]


def _compute_t_quantiles(runs: Sequence[Run]) -> dict[int, float]:
    """Return the quantile of a 95 % t interval by sample count, for the counts of seeds and images that can occur."""
    seed_counts = range(2, len({run.seed for run in runs}) + 1)
    image_counts = {replicates.num_images for run in runs for replicates in run.replicates.values()}
    return {count: compute_t_interval_factor(count) * math.sqrt(count) for count in {*seed_counts, *image_counts}}


def describe_finished_runs(run_set: RunSet) -> dict[str, Any]:
    """Return the fields of the page's `DATA` that change only when a run finishes."""
    runs = run_set.runs
    views = {task: resolve_view(run_set, task) for task in run_set.tasks}
    # Under a size limit, one seed of every experiment comes before a second seed of any.
    prioritized_runs = sorted(runs, key=lambda run: (len(run.seed), run.seed))
    figures = embed_figures([run.directory for run in prioritized_runs])
    example_store = ExampleStore()
    examples = {run.name: example_store.add_run(run.directory) for run in prioritized_runs}
    outcome_store = OutcomeStore(prioritized_runs)
    test_sets = outcome_store.embed_test_sets(_list_compared_pairs(run_set, views))
    default_metrics = [metric for view in views.values() for metric in view.metrics or ()]
    replicates, omitted_replicate_keys = embed_replicates(runs, default_metrics)

    metric_key_indices: dict[tuple[str, ...], int] = {}
    run_descriptions = [
        {
            "name": run.name,
            "seed": run.seed,
            "task": run.task,
            "dataset": run.dataset,
            "sourceHash": run.source_hash,
            "isSynthetic": run.is_synthetic,
            "isDuplicate": run.duplicate_of is not None,
            "factors": list(run.factors.items()),
            "config": settings,
            "metricKeysIndex": metric_key_indices.setdefault(tuple(run.metrics), len(metric_key_indices)),
            "metricValues": [value if math.isfinite(value) else None for value in run.metrics.values()],
            "replicates": replicates.get(run.name),
            "outcomes": outcome_store.run_outcomes[run.name],
            "figures": figures[run.directory],
            **examples[run.name],
            **describe_curves(run.record),
        }
        for run, settings in zip(runs, _get_differing_settings(runs), strict=True)
    ]
    metrics = dict.fromkeys([*_list_metrics(runs), *default_metrics])
    tasks = [_describe_task(task, run_set.get_task_runs(task), view) for task, view in views.items()]
    return {
        "runs": run_descriptions,
        "tasks": tasks or [_describe_task("", [], TableView())],
        "metricKeyLists": list(metric_key_indices),
        "metrics": [(metric, _describe_metric(metric)) for metric in metrics],
        "classNames": [metric.removeprefix("test/AP/") for metric in metrics if metric.startswith("test/AP/")],
        "dataFactors": [factor for factor in list_factors(runs) if is_data_factor(factor)],
        "sweptFactors": run_set.swept_factors,
        "exampleImages": example_store.images,
        "testSets": test_sets,
        "omittedReplicateKeys": omitted_replicate_keys,
        "tQuantiles": _compute_t_quantiles(runs),
        "intervalLabels": INTERVAL_LABELS,
    }
