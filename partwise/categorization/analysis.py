"""Statistics of how a categorizer's categories share its parts (No Spare Parts, Experiment 2)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray

from partwise.categorization.categorizer import Categorizer
from partwise.categorization.part_bank import PartSource

FloatArray = NDArray[np.float64]

NUM_OVERLAP_BINS = 10
NUM_TOP_CATEGORIES = 5


def compute_importance_fractions(model: Categorizer) -> FloatArray:
    """Return (C, S) importances that sum to 1 for each category that uses a part."""
    return F.normalize(model.compute_importances(), p=1, dim=1).numpy()


def compute_category_overlaps(importances: FloatArray) -> FloatArray:
    """Return the (C, C) histogram intersections of the categories' (C, S) `importances`."""
    return np.stack([np.minimum(row, importances).sum(axis=1) for row in importances])


def compute_source_fractions(
    importances: FloatArray, sources: Sequence[PartSource], categories: Sequence[str]
) -> FloatArray:
    """Return (C, C) each category's importance, summed by the labels of the parts' source images.

    A part whose source image has several labels is divided equally among them.
    """
    has_label = np.array([[category in origin.labels for category in categories] for origin in sources], float)
    return importances @ (has_label / has_label.sum(axis=1, keepdims=True).clip(min=1))


def compute_box_agreement(
    importances: FloatArray, sources: Sequence[PartSource], categories: Sequence[str]
) -> dict[str, list[float]]:
    """Return histograms of `object_overlap` for own, other and context parts, weighted by importance (Figure 7).

    The result is empty if no important part comes from an image with annotated objects.
    """
    is_annotated = np.array([origin.object_overlap is not None for origin in sources])
    total_importance = importances[:, is_annotated].sum()
    if not total_importance:
        return {}
    is_context = is_annotated & np.array([origin.object_category is None for origin in sources])
    is_own = np.array([[origin.object_category == category for origin in sources] for category in categories])
    masks = {"own": is_own, "other": is_annotated & ~is_context & ~is_own, "context": is_context}

    overlaps = [origin.object_overlap or 0 for origin in sources]
    histograms = {}
    for part_type, mask in masks.items():
        weights = (importances * mask).sum(axis=0) / total_importance
        histogram, _ = np.histogram(overlaps, NUM_OVERLAP_BINS, (0, 1), weights=weights)
        histograms[part_type] = histogram.tolist()
    return histograms


def get_top_categories(part_importances: FloatArray, categories: Sequence[str]) -> dict[str, float]:
    """Return the largest positive values of one part's (C,) importances, by category and in descending order."""
    top_indices = np.argsort(-part_importances, kind="stable")[:NUM_TOP_CATEGORIES]
    return {categories[index]: float(part_importances[index]) for index in top_indices if part_importances[index] > 0}


def analyze_parts(model: Categorizer) -> dict[str, Any]:
    """Return the JSON values of a run's `analysis.json`."""
    importances = compute_importance_fractions(model)
    sources = model.parts.sources
    categories = model.categories
    part_records = [
        {
            "file_name": origin.file_name,
            "labels": origin.labels,
            "box": origin.box,
            "agreement": origin.object_overlap,
            "object": origin.object_category,
            "importance": get_top_categories(part_importances, categories),
        }
        for origin, part_importances in zip(sources, importances.T, strict=True)
    ]
    return {
        "categories": categories,
        "overlap": compute_category_overlaps(importances).tolist(),
        "sources": compute_source_fractions(importances, sources, categories).tolist(),
        "box_agreement": compute_box_agreement(importances, sources, categories),
        "parts": part_records,
    }
