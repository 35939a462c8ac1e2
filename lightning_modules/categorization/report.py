"""The figures, analysis and example images of a tested categorizer."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image

from lightning_modules.report import Example, Report
from partwise.categorization.analysis import analyze_parts, compute_importance_fractions, get_top_categories
from partwise.categorization.categorizer import Categorizer
from partwise.categorization.representation.feature_store import FeatureStore
from partwise.inference.category_prediction import Prediction, create_predictions
from partwise.runtime.threads import map_in_threads
from partwise.scenes import CategorizationSample
from partwise.visualization import charts
from partwise.visualization.regions import GalleryEntry, crop_thumbnail, draw_gallery

NUM_EXAMPLES = 8
REGIONS_PER_EXAMPLE = 3
NUM_GALLERY_PARTS = 21
MATCHES_PER_PART = 3
MIN_CAPTION_IMPORTANCE_FRACTION = 1 / 3  # Of the part's importance for its top category


def _create_example(sample: CategorizationSample, prediction: Prediction) -> Example:
    regions = prediction.explain().regions()[:REGIONS_PER_EXAMPLE]
    predicted_labels = ", ".join(prediction.labels) or "nothing"
    true_labels = ", ".join(sample.labels) or "nothing"
    return Example(
        sample.load(),
        sample.path.name,
        f"Predicted {predicted_labels}; labeled {true_labels}",
        [(region.box, prediction.label, region.contribution) for region in regions],
    )


def _draw_part_gallery(model: Categorizer, store: FeatureStore, samples: Sequence[CategorizationSample]) -> Image.Image:
    """Draw the categories' most important parts, round-robin, each with its best matches in `samples`."""
    importances = compute_importance_fractions(model)
    part_rankings = np.argsort(-importances, axis=1, kind="stable")
    category_order = np.argsort(-importances.max(axis=1), kind="stable")
    interleaved_parts = part_rankings[category_order].T.flatten().tolist()
    part_indices = list(dict.fromkeys(interleaved_parts))[:NUM_GALLERY_PARTS]

    response_batches = []
    box_batches = []
    for features in store.iterate_batches(samples):
        output = model.classify_features(features)
        response_batches.append(output.responses[:, part_indices].cpu())
        box_batches.append(output.boxes[:, part_indices].cpu())
    boxes = torch.cat(box_batches).numpy()
    best_samples = torch.cat(response_batches).topk(min(MATCHES_PER_PART, len(samples)), dim=0).indices.T.tolist()

    def create_entry(entry_index: int) -> GalleryEntry:
        part_index = part_indices[entry_index]
        top_categories = get_top_categories(importances[:, part_index], model.categories)
        min_importance = MIN_CAPTION_IMPORTANCE_FRACTION * max(top_categories.values(), default=0)
        names = [name for name, importance in top_categories.items() if importance >= min_importance]
        matches = [
            crop_thumbnail(samples[sample_index].load(), boxes[sample_index, entry_index])
            for sample_index in best_samples[entry_index]
        ]
        return GalleryEntry(f"Used by {', '.join(names)}", model.parts.get_thumbnail(part_index), matches)

    return draw_gallery(map_in_threads(create_entry, range(len(part_indices))))


@torch.no_grad()
def create_categorization_report(
    model: Categorizer, store: FeatureStore, samples: Sequence[CategorizationSample]
) -> Report:
    """Return the report of `model` on the test `samples`, whose features `store` provides."""
    example_samples = samples[:: math.ceil(len(samples) / NUM_EXAMPLES)]
    output = model.classify_features(store.load_batch(example_samples))
    predictions = create_predictions(model, output, [sample.load for sample in example_samples])
    examples = [
        _create_example(sample, prediction) for sample, prediction in zip(example_samples, predictions, strict=True)
    ]
    if not len(model.parts):
        return Report(examples=examples)

    analysis = analyze_parts(model)
    report = Report(examples=examples, analysis=analysis)
    category_overlaps = np.array(analysis["overlap"])
    source_fractions = np.array(analysis["sources"])
    report.figures["sharing.png"] = charts.draw_sharing(model.categories, category_overlaps, source_fractions)
    if analysis["box_agreement"]:
        report.figures["box_agreement.png"] = charts.draw_box_agreement(analysis["box_agreement"])
    report.figures["gallery.jpg"] = _draw_part_gallery(model, store, samples)
    return report
