"""Tables of results on stdout. Names from the user's data are rendered as text, never as markup."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

SUMMARY_METRIC_LABELS = {
    "mAP": "mAP",
    "mAP_11point": "mAP, 11-point",
    "mAP_100px": "mAP, 100 px boxes",
    "mAP_visible": "mAP, visible parts",
    "mAP_partly_hidden": "mAP, partly occluded",
    "mAP_fully_hidden": "mAP, fully occluded",
    "mAP_true_proposals": "mAP, ground-truth proposals",
    "proposal_recall": "Proposal recall",
    "visibility_accuracy": "Visibility accuracy",
    "calibration_error": "Calibration error",
    "accuracy": "Accuracy",
    "scale_within_10pct": "Scale within 10 %",
}
DETECTOR_METRIC_PATTERN = re.compile(r"test/(?P<level>L\d)/(?P<name>.*)", re.DOTALL)
CATEGORIZER_METRIC_PATTERN = re.compile(r"test/(?P<level>)(?P<name>.*)", re.DOTALL)

Rows = Iterable[Sequence[str]]


def _create_plain_text(text: str) -> Text:
    return Text("".join(character if character.isprintable() else " " for character in text))


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def create_table(title: str, headings: Sequence[str], *sections: Rows, is_numeric: bool = True) -> Table:
    """Return a table with the rows of each section. If `is_numeric`, all columns but the first are right-aligned."""
    table = Table(title=_create_plain_text(title), title_justify="left", box=box.SIMPLE_HEAD, min_width=len(title))
    for column_index, heading in enumerate(headings):
        is_right_aligned = is_numeric and column_index > 0
        heading_text = Text("\n").join(map(_create_plain_text, heading.split("\n")))
        table.add_column(heading_text, justify="right" if is_right_aligned else "left", overflow="fold")
    for rows in sections:
        for row in rows:
            table.add_row(*(_create_plain_text(cell) for cell in row))
        table.add_section()
    return table


def print_table(title: str, headings: Sequence[str], *sections: Rows, is_numeric: bool = True) -> None:
    Console().print(create_table(title, headings, *sections, is_numeric=is_numeric))


def _format_result_title(result: Mapping[str, Any]) -> str:
    if result.get("scale"):
        title = f"Test scores in %, at the {result['scale']} scale"
    else:
        title = f"Test scores in %, with {result['num_parts']:,} parts"
    if result["synthetic"]:
        title += ", on synthetic data"
    return title


def print_result(result: Mapping[str, Any]) -> None:
    """Print the test metrics of a run's result.json. A detector gets one column per occlusion level."""
    is_detector = "scale" in result
    metric_pattern = DETECTOR_METRIC_PATTERN if is_detector else CATEGORIZER_METRIC_PATTERN
    level_values: dict[str, dict[str, float]] = defaultdict(dict)
    for key, value in result["metrics"].items():
        match = metric_pattern.fullmatch(key)
        if match is not None:
            level_values[match["name"]][match["level"]] = value
    levels = sorted({level for values in level_values.values() for level in values})

    def format_row(label: str, metric_name: str) -> list[str]:
        return [label, *(format_percent(level_values[metric_name].get(level)) for level in levels)]

    class_rows = [format_row(name.removeprefix("AP/"), name) for name in level_values if name.startswith("AP/")]
    summary_rows = [format_row(label, name) for name, label in SUMMARY_METRIC_LABELS.items() if name in level_values]
    first_heading = "AP" if class_rows else ""
    print_table(_format_result_title(result), [first_heading, *levels], class_rows, summary_rows)
