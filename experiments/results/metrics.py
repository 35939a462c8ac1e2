"""The names, units and directions of metrics. A metric is a key of result.json without its occlusion level."""

import re
from collections.abc import Iterable

DETECTION = "detection"
CATEGORIZATION = "categorization"
LEVEL_PATTERN = re.compile(r"(?P<split>test|val)/(?P<level>L\d)/")
LOWER_IS_BETTER_PATTERN = re.compile(r"error|loss|seconds|_ms$|^num_")
COST_LABELS = {
    "num_parts": "Parts",
    "num_parameters": "Parameters, M",
    "num_trainable_parameters": "Trainable parameters, M",
    "inference_ms": "Inference, ms",
    "seconds": "Run time, s",
}


def split_level(metric_key: str) -> tuple[str, str | None]:
    """Return `("test/mAP", "L2")` for "test/L2/mAP". The level of a key that has none is None."""
    match = LEVEL_PATTERN.match(metric_key)
    if match is None:
        return metric_key, None
    return f"{match['split']}/{metric_key[match.end() :]}", match["level"]


def insert_level(metric: str, level: str | None) -> str:
    """Return the inverse of `split_level`."""
    return metric if level is None else metric.replace("/", f"/{level}/", 1)


def get_task(metric_keys: Iterable[str]) -> str:
    """Only detectors report metrics by occlusion level."""
    return DETECTION if any(map(LEVEL_PATTERN.match, metric_keys)) else CATEGORIZATION


def is_lower_better(metric: str) -> bool:
    return "/AP/" not in metric and LOWER_IS_BETTER_PATTERN.search(metric) is not None


def is_percentage(metric: str) -> bool:
    """Return whether `metric` is stored as a fraction, and shown in percent."""
    return "/AP/" in metric or ("/" in metric and "loss" not in metric)


def get_display_scale(metric: str) -> float:
    """Return the factor from the stored unit of `metric` to the unit of its label."""
    if is_percentage(metric):
        return 100
    return 1e-6 if metric.endswith("_parameters") else 1


def get_decimal_count(metric: str) -> int:
    if metric in COST_LABELS:
        return 2 if metric.endswith("_parameters") else 1
    return 1 if is_percentage(metric) else 3


def format_metric_label(metric: str) -> str:
    """Return the name of `metric` with the unit in which it is shown."""
    return f"{metric}, %" if is_percentage(metric) else COST_LABELS.get(metric, metric)
