"""matplotlib charts of a scale model's errors, and of a categorizer's training and parts."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from partwise.visualization.text import collapse_whitespace

MAX_LABEL_LENGTH = 24
PART_TYPE_COLORS = {"own": "tab:blue", "other": "tab:red", "context": "tab:green"}
SCALE_RATIO_RANGE = (0.5, 1.5)
SCALE_TOLERANCE = 0.1


def draw_scale_ratios(ratios_by_level: Mapping[int, NDArray[np.float64]]) -> Figure:
    """Draw a histogram of predicted over true object size for each occlusion level (DeepVoting, Figure 4).

    Ratios outside `SCALE_RATIO_RANGE` are counted in the outermost bins.
    """
    level_count = len(ratios_by_level)
    figure = Figure(figsize=(1.2 + 2.8 * level_count, 3.2), layout="constrained")
    [level_axes] = figure.subplots(1, level_count, sharey=True, squeeze=False)
    bin_edges = np.linspace(*SCALE_RATIO_RANGE, 21)
    for axes, (level, ratios) in zip(level_axes, ratios_by_level.items(), strict=True):
        axes.axvspan(1 - SCALE_TOLERANCE, 1 + SCALE_TOLERANCE, color="0.92")
        percent_weights = np.full(len(ratios), 100 / len(ratios))
        axes.hist(ratios.clip(*SCALE_RATIO_RANGE), bin_edges, weights=percent_weights, rwidth=0.9)
        accurate_percent = 100 * np.mean(np.abs(ratios - 1) <= SCALE_TOLERANCE)
        axes.set_title(f"L{level}: {accurate_percent:.0f} % within {100 * SCALE_TOLERANCE:.0f} %", fontsize=11)
        axes.set_xlabel("Predicted over true size")
    level_axes[0].set_ylabel("Images, %")
    return figure


def draw_curves(history: Sequence[Mapping[str, float]]) -> Figure:
    """Draw the training error and the number of used parts from the logged metrics of each boosting round."""
    rounds = [metrics["step"] for metrics in history]
    error_percents = [100 * metrics["train/error"] for metrics in history]
    part_counts = [metrics["train/num_parts"] for metrics in history]

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    error_axes, part_axes = figure.subplots(1, 2)
    error_axes.plot(rounds, error_percents, clip_on=False)
    error_axes.set(xlabel="Round", ylabel="Training error, %", ylim=(0, None))
    part_axes.plot(rounds, part_counts, color="tab:green", drawstyle="steps-post")
    part_axes.set(xlabel="Round", ylabel="Parts that the trees use", ylim=(0, None))
    return figure


def draw_box_agreement(histograms: Mapping[str, Sequence[float]]) -> Figure:
    """Draw importance against the overlap of parts with objects as stacked bars (No Spare Parts, Figure 7).

    Args:
        histograms: For each part type, its fraction of the total importance in equal bins of overlap from 0 to 1.
    """
    heights = 100 * np.array(list(histograms.values()))
    bottoms = heights.cumsum(axis=0) - heights
    bin_count = heights.shape[1]
    bin_starts = np.arange(bin_count) / bin_count

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for part_type, type_heights, type_bottoms in zip(histograms, heights, bottoms, strict=True):
        axes.bar(
            bin_starts,
            type_heights,
            width=0.94 / bin_count,
            bottom=type_bottoms,
            align="edge",
            color=PART_TYPE_COLORS[part_type],
            label=f"{part_type.capitalize()}: {type_heights.sum():.0f} %",
        )
    max_height = heights.sum(axis=0).max()
    axes.set(xlabel="Fraction of the part inside an object's box", ylabel="Importance, %", ylim=(0, 1.05 * max_height))
    axes.legend(frameon=False, loc="upper center")
    return figure


def draw_sharing(
    categories: Sequence[str], shared_importance: NDArray[np.float64], source_importance: NDArray[np.float64]
) -> Figure:
    """Draw two heatmaps of how categories share parts.

    Args:
        categories: The C category names.
        shared_importance: (C, C) fraction of importance that two categories assign to the same parts.
        source_importance: (C, C) fraction of a row's importance in parts from images of the column's category.
    """
    category_count = len(categories)
    side_inches = float(np.clip(2.5 + 0.2 * category_count, 5, 18))
    tick_labels = [collapse_whitespace(category)[:MAX_LABEL_LENGTH] for category in categories]
    tick_style = {"fontsize": min(9, 45 * side_inches / category_count), "parse_math": False}
    off_diagonal_importance = np.ma.array(shared_importance, mask=np.eye(category_count, dtype=bool))
    matrices_by_title = {
        "Importance that two categories\ngive to the same parts": off_diagonal_importance,
        "A row's importance, by the labels\nof its parts' source images": source_importance,
    }

    figure = Figure(figsize=(2 * side_inches + 1, side_inches), layout="constrained")
    for axes, (title, fractions) in zip(figure.subplots(1, 2), matrices_by_title.items(), strict=True):
        heatmap = axes.imshow(100 * fractions, cmap="Blues", vmin=0)
        figure.colorbar(heatmap, shrink=0.7, label="%")
        axes.set_title(title, fontsize=11)
        axes.set_xticks(range(category_count), tick_labels, rotation=90, **tick_style)
        axes.set_yticks(range(category_count), tick_labels, **tick_style)
    return figure
