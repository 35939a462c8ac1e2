"""`partwise compare`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from experiments.results.images import (
    ImageDifference,
    ImageOutcome,
    SampleKey,
    find_differing_images,
    has_outcomes,
    read_image_scores,
    read_test_images,
)
from experiments.tables import format_percent, print_table
from experiments.training.run_directory import RunDirectory
from experiments.training.tested_samples import Sample, load_sample_image, load_tested_samples
from partwise.errors import InputError, check_argument
from partwise.features.cache import compute_cache_key
from partwise.inference.detections import Detections
from partwise.io.files import format_json, read_json
from partwise.io.images import rescale_image
from partwise.io.output_directory import OutputDirectory
from partwise.ops import boxes as box_ops
from partwise.scenes import DetectionSample
from partwise.visualization.comparison import Panel, draw_panels
from partwise.visualization.detections import draw_detections

CATEGORY_IMAGE_SIDE_PIXELS = 480


def _check_runs(run_paths: Sequence[Path], level: int | None) -> None:
    for run_path in run_paths:
        if not RunDirectory(run_path).is_finished:
            raise InputError(f"{run_path}: is not the directory of a finished run or test, since it has no result.json")
        if not has_outcomes(run_path):
            raise InputError(
                f"{run_path}: has no per-image outcomes; run `partwise test` on it, and compare that directory"
            )
    scores_a, scores_b = (read_image_scores(run_path) for run_path in run_paths)
    common_levels = sorted({sample_level for _, sample_level in scores_a.keys() & scores_b.keys()})
    if not common_levels:
        raise InputError(f"{run_paths[0]} and {run_paths[1]} have no test image in common at the same level")
    check_argument(level in (None, *common_levels), "--level", level, f"one that both runs tested, {common_levels}")


def _load_samples(run_a: Path, run_b: Path, overrides: Sequence[str]) -> list[dict[SampleKey, Sample]]:
    """Return the test samples of each run. They differ if the runs used other occluders."""
    samples_a = load_tested_samples(run_a, overrides)
    fingerprints = {read_json(RunDirectory(path).result_path)["test_fingerprint"] for path in (run_a, run_b)}
    return [samples_a, samples_a if len(fingerprints) == 1 else load_tested_samples(run_b, overrides)]


def _draw_truth(sample: Sample, part_names: Sequence[str]) -> Panel:
    image = load_sample_image(sample)
    if not isinstance(sample, DetectionSample):
        return Panel(_rescale_category_image(image), "Ground truth", sample.labels)
    parts = [part for part in sample.parts if not part.difficult]
    boxes = box_ops.as_boxes([part.box for part in parts])
    truth = Detections(boxes, np.ones(len(parts)), tuple(part.name for part in parts))
    return Panel(draw_detections(image, truth, part_names, -np.inf), "Ground truth")


def _rescale_category_image(image: Image.Image) -> Image.Image:
    return rescale_image(image, CATEGORY_IMAGE_SIDE_PIXELS / max(image.size))


def _draw_predictions(sample: Sample, outcome: ImageOutcome, run_name: str, part_names: Sequence[str]) -> Panel:
    image = load_sample_image(sample)
    heading = f"Score {format_percent(outcome.score)}, {run_name}"
    if not isinstance(sample, DetectionSample):
        notes = [f"{prediction.score:+.2f}  {prediction.label}" for prediction in outcome.predictions]
        return Panel(_rescale_category_image(image), heading, notes)
    detections = Detections(
        box_ops.as_boxes([prediction.box for prediction in outcome.predictions if prediction.box is not None]),
        np.array([prediction.score for prediction in outcome.predictions]),
        tuple(prediction.label for prediction in outcome.predictions),
    )
    return Panel(draw_detections(image, detections, part_names, -np.inf), heading)


def _get_run_names(run_paths: Sequence[Path]) -> list[str]:
    """Return the paths without the directories that they have in common."""
    absolute_paths = [path.absolute() for path in run_paths]
    common_directory = os.path.commonpath([path.parent for path in absolute_paths])
    return [
        f"{letter}: {path.relative_to(common_directory)}" for letter, path in zip("AB", absolute_paths, strict=True)
    ]


def _list_part_names(samples: Sequence[Mapping[SampleKey, Sample]], outcomes: Sequence[ImageOutcome]) -> list[str]:
    names = {prediction.label for outcome in outcomes for prediction in outcome.predictions}
    for sample in samples[0].values():
        if isinstance(sample, DetectionSample):
            names.update(part.name for part in sample.parts)
    return sorted(names)


def _write_figures(
    run_paths: Sequence[Path], differences: Sequence[ImageDifference], overrides: Sequence[str], output_directory: Path
) -> list[Path]:
    """Draw each of `differences` with its ground truth and both runs' predictions, and return the files."""
    output = OutputDirectory(output_directory, "compare")
    figure_paths = [output_directory / f"{rank:02}.jpg" for rank in range(1, len(differences) + 1)]
    output.check_paths(figure_paths)
    samples = _load_samples(run_paths[0], run_paths[1], overrides)
    outcomes = [{(image.key, image.level): image for image in read_test_images(path)} for path in run_paths]
    part_names = _list_part_names(samples, [*outcomes[0].values(), *outcomes[1].values()])

    output.delete_files()
    for difference, figure_path in zip(differences, figure_paths, strict=True):
        sample_key = (difference.key, difference.level)
        panels = [_draw_truth(samples[0][sample_key], part_names)]
        for run_name, run_samples, run_outcomes in zip(_get_run_names(run_paths), samples, outcomes, strict=True):
            panels.append(_draw_predictions(run_samples[sample_key], run_outcomes[sample_key], run_name, part_names))
        level_suffix = f", L{difference.level}" if isinstance(samples[0][sample_key], DetectionSample) else ""
        with output.write_file(figure_path) as temporary_path:
            draw_panels(difference.file_name + level_suffix, panels).save(temporary_path, quality=90)
    return figure_paths


def compare_runs(
    run_a: Path,
    run_b: Path,
    level: int | None = None,
    count: int = 12,
    output_directory: Path | None = None,
    as_json: bool = False,
    overrides: Sequence[str] = (),
) -> None:
    """Draw and list the `count` test images on which two runs' scores differ most. No model is run.

    Args:
        run_a: The directory of a run or a test.
        run_b: Another, with test images in common.
        level: An occlusion level, or None for all.
        count: The maximum number of images.
        output_directory: For the figures. By default, one in `run_a/comparisons`.
        as_json: Print JSON instead of a table.
        overrides: Settings that locate a dataset that has moved, such as `--data.root`.
    """
    check_argument(count > 0, "--count", count, "positive")
    _check_runs([run_a, run_b], level)
    if output_directory is None:
        output_directory = run_a / "comparisons" / compute_cache_key(os.fsencode(run_b.resolve()), str(level))[:8]
    differences = find_differing_images([run_a], [run_b], level, count)
    figure_paths = _write_figures([run_a, run_b], differences, overrides, output_directory) if differences else []

    figures = list(zip(differences, figure_paths, strict=True))
    if as_json:
        print(format_json([difference._asdict() | {"figure": str(path)} for difference, path in figures]), end="")
    elif not figures:
        print("The runs have the same score on every test image")
    else:
        rows = [
            [
                image.file_name,
                f"L{image.level}",
                format_percent(image.score_a),
                format_percent(image.score_b),
                path.name,
            ]
            for image, path in figures
        ]
        print_table("The scores of single images, in %", ["Image", "Level", "Score of A", "Score of B", "Figure"], rows)
        print(f"The figures are in {output_directory}")
