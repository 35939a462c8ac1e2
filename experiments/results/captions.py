"""The title of a table, and the sentences that state how it was computed and what it leaves out."""

from collections.abc import Iterable, Sequence

from experiments.results.bootstrap import INTERVAL_LABELS, Difference
from experiments.results.factors import CODE_VERSION_FACTOR, DATA_VERSION_FACTOR
from experiments.results.metrics import format_metric_label
from experiments.results.runs import format_names, list_factor_values, list_factors
from experiments.results.table import MEAN_VALUE, Table
from experiments.results.view import LEVEL_AXIS

BOLD_NOTE = "Bold: the best comparable value."


def format_axis_name(axis: str) -> str:
    """Return `axis` without its section."""
    section, _, name = axis.partition(".")
    return name if name and section in ("model", "data", "trainer") else axis


def _format_range(counts: Iterable[int]) -> str:
    low, *_, high = sorted([*counts] * 2)
    return f"{low:,}" if low == high else f"{low:,} to {high:,}"


def format_title(table: Table) -> str:
    phrases = ["; ".join(map(format_metric_label, table.levels))]
    levels = sorted({level for metric_levels in table.levels.values() for level in metric_levels})
    if levels and LEVEL_AXIS not in (*table.row_axes, *table.column_axes):
        phrases.append(f"at {levels[0]}" if len(levels) == 1 else f"mean over {', '.join(levels)}")
    if any(run.is_synthetic for run in table.runs):
        is_all_synthetic = all(run.is_synthetic for run in table.runs)
        phrases.append("on synthetic data" if is_all_synthetic else "partly on synthetic data")
    return ", ".join(phrases)


def _describe_means(table: Table) -> list[str]:
    seed_counts = {cell.estimate.num_seeds for cell in table.cells.values()}
    if seed_counts == {1}:
        return ["Each value is from n = 1 seed."]
    interval = "" if table.view.detail == "mean" else " ± the half-width of its 95 % confidence interval (Student's t)"
    return [f"Mean over n = {_format_range(seed_counts)} seeds{interval}."]


def _describe_differences(differences: Sequence[Difference], detail: str) -> list[str]:
    kinds = [kind for kind in INTERVAL_LABELS if any(difference.kind == kind for difference in differences)]
    labels = []
    for kind in kinds:
        image_counts = {entry.num_images for entry in differences if entry.kind == kind and entry.num_images}
        label = INTERVAL_LABELS[kind] + (f" ({_format_range(image_counts)} images)" if image_counts else "")
        labels.append(f"†, {label}" if kind == "seeds" and len(kinds) > 1 else label)

    sentences = ["In parentheses: the difference from it."] if detail == "difference" else []
    has_arrows = any(difference.num_seeds > 1 for difference in differences)
    if has_arrows or (detail == "difference" and kinds != ["none"]):
        sentences.append(f"95 % intervals of differences: {'; '.join(labels)}.")
    if has_arrows:
        sentences.append("↑ and ↓: above and below the baseline, with an interval that excludes zero.")
    return sentences


def _describe_baseline(table: Table) -> list[str]:
    cells = table.cells.values()
    if not table.view.baseline or all(cell.is_baseline for cell in cells):
        return []
    baseline = ", ".join(f"{format_axis_name(factor)} = {value}" for factor, value in table.view.baseline.items())
    differences = [cell.difference for cell in cells if cell.difference is not None]
    if not differences:
        return [f"No differences: the baseline, {baseline}, has no finished run that is comparable."]

    visibility = "" if any(cell.is_baseline for cell in cells) else " (hidden by the filters)"
    has_equal_data = all(experiment.datasets == other.datasets for experiment, other in table.baselines.items())
    sentences = [
        f"Baseline: {baseline}{visibility}, on {'the same' if has_equal_data else 'other test'} data.",
        *_describe_differences(differences, table.view.detail),
    ]
    uncompared_count = sum(cell.difference is None and not cell.is_baseline for cell in cells)
    if uncompared_count > 0:
        sentences.append(f"{uncompared_count:,} of the cells have no comparable baseline, or more than one.")
    return sentences


def _describe_selection(table: Table) -> list[str]:
    sentences = []
    filters = [f"{format_axis_name(axis)} = {', '.join(values)}" for axis, values in table.view.filters.items()]
    sentences.append(f"Filters: {'; '.join(filters) or 'none'}.")
    if table.view.merge:
        sentences.append(f"Averaged regardless of {', '.join(table.view.merge)}.")

    mean_axis = table.view.mean_over
    if mean_axis is not None:
        sentences.append(f"Mean: over the shown values of {format_axis_name(mean_axis)}, for seeds that have them all.")
    counted_names = {
        run.name
        for (row, column), cell in table.cells.items()
        if MEAN_VALUE not in row + column
        for experiment in cell.experiments
        for run in experiment.runs
        if run.seed in cell.seeds
    }
    omitted_names = [run.name for run in table.runs if run.name not in counted_names]
    if omitted_names and not table.view.only_columns:
        reason = "the metric, or one of the levels" if any(table.levels.values()) else "the metric"
        sentences.append(f"Left out, since they lack {reason}: {format_names(omitted_names)}.")
    return sentences


def _describe_hidden_differences(table: Table) -> list[str]:
    sentences = []
    labeled_axes = (*table.row_axes, *table.column_axes, *table.view.merge)
    hidden_factors = [
        format_axis_name(factor)
        for factor in list_factors(table.runs)
        if factor not in labeled_axes and len(list_factor_values(table.runs, factor)) > 1
    ]
    if DATA_VERSION_FACTOR in (*table.row_axes, *table.column_axes):
        sentences.append("Each data version is a different set of images or labels.")
    if hidden_factors:
        sentences.append(f"The cells also differ in {', '.join(hidden_factors)}.")
    compared_runs = [*table.runs, *(run for baseline in table.baselines.values() for run in baseline.runs)]
    code_version_count = len({run.source_hash for run in compared_runs})
    if code_version_count > 1:
        is_split = CODE_VERSION_FACTOR in table.row_axes
        remedy = f' To average over them, add --merge "{CODE_VERSION_FACTOR}".' if is_split else ""
        sentences.append(f"The runs are from {code_version_count} versions of the model code.{remedy}")
    mixed_names = [run.name for run in table.runs if "source_hashes" in run.record.result]
    if mixed_names:
        sentences.append(f"The model code changed between the start and the test of {format_names(mixed_names)}.")
    if "inference_ms" in (*table.levels, *table.view.extras):
        devices = {str(run.record.result.get("hardware", {}).get("device", "an unknown device")) for run in table.runs}
        sentences.append(f"Inference time is for one image, on {' or '.join(sorted(devices))}.")
    return sentences


def describe_table(table: Table) -> list[str]:
    """Return sentences that state n, the intervals, the baseline, the filters, and what `table` leaves out."""
    best_notes = [BOLD_NOTE] if any(cell.is_best for cell in table.cells.values()) else []
    return [
        *_describe_means(table),
        *_describe_baseline(table),
        *best_notes,
        *_describe_selection(table),
        *_describe_hidden_differences(table),
        *table.run_notes,
    ]
