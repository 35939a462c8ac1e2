"""`partwise check`."""

import json
import os
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.report import DatasetReport, Sample, create_report
from experiments.data_loading import load_data
from experiments.tables import print_table
from partwise.io.outputs import check_contact_sheet_path, save_contact_sheet
from partwise.scenes import DetectionSample

COORDINATE_DECIMALS = 2
SHEET_SAMPLES_PER_SPLIT = {"train": 12, "val": 4, "test": 8}
MAX_EXAMPLE_FILE_COUNT = 3
MAX_REASON_COUNT = 20


def _get_class_names(sample: Sample) -> list[str]:
    """Return the name of each part or label of `sample`."""
    return [part.name for part in sample.parts] if isinstance(sample, DetectionSample) else list(sample.labels)


def _format_json(report: DatasetReport) -> dict[str, Any]:
    entries: dict[tuple[str, Path], dict[str, Any]] = {}
    for split, samples in report.samples.items():
        for sample in samples:  # An image has several samples if each is one person's box.
            entry = entries.setdefault(
                (split, sample.path), {"file_name": report.get_file_name(sample.path), "split": split}
            )
            if isinstance(sample, DetectionSample):
                entry.setdefault("boxes", []).extend(
                    [part.name, *(round(float(value), COORDINATE_DECIMALS) for value in part.box)]
                    for part in sample.parts
                )
            else:
                entry["labels"] = sorted({*entry.get("labels", ()), *sample.labels})
    skipped = [
        {"file_name": report.get_file_name(path), "reason": reason} for path, reason in report.skipped_files.items()
    ]
    return {"classes": report.classes, "images": list(entries.values()), "skipped": skipped}


def _print_counts(report: DatasetReport) -> None:
    split_samples = report.samples.values()
    class_counts = [
        Counter(name for sample in samples for name in _get_class_names(sample)) for samples in split_samples
    ]
    class_rows = [[name, *(f"{counts[name]:,}" for counts in class_counts)] for name in report.classes]

    has_parts = any(isinstance(samples[0], DetectionSample) for samples in split_samples if samples)
    image_counts = [len({sample.path for sample in samples}) for samples in split_samples]
    total_rows = [["Images", *(f"{count:,}" for count in image_counts)]]
    empty_counts = [sum(not _get_class_names(sample) for sample in samples) for samples in split_samples]
    if any(empty_counts):
        heading = "Images without a box" if has_parts else "Images without a label"
        total_rows.append([heading, *(f"{count:,}" for count in empty_counts)])
    title = "Boxes by class and split" if has_parts else "Labels by class and split"
    print_table(title, ["Class", *report.samples], class_rows, total_rows)


def _print_skipped_files(report: DatasetReport) -> None:
    if not report.skipped_files:
        print("No file is skipped.")
        return
    paths_by_reason = defaultdict(list)
    for path, reason in report.skipped_files.items():
        paths_by_reason[reason].append(path)

    rows = []
    for reason, paths in sorted(paths_by_reason.items(), key=lambda item: -len(item[1]))[:MAX_REASON_COUNT]:
        file_names = [report.get_file_name(path) for path in paths[:MAX_EXAMPLE_FILE_COUNT]]
        ellipsis = ["..."] if len(paths) > MAX_EXAMPLE_FILE_COUNT else []
        rows.append([f"{len(paths):,}", reason, ", ".join(file_names + ellipsis)])
    title = f"Skipped files: {len(report.skipped_files):,} (--json lists each)"
    print_table(title, ["Count", "Reason", "Files"], rows, is_numeric=False)


def _print_report(report: DatasetReport) -> None:
    print(f"Root: {report.root}")
    print(f"Layout: {report.layout or 'read by the DataModule'}")
    if report.held_out_splits:
        print(f"Held out at random from the training images: {', '.join(report.held_out_splits)}")
    _print_counts(report)
    _print_skipped_files(report)


def _select_sheet_samples(samples: Sequence[Sample], sample_count: int) -> list[Sample]:
    """Return `sample_count` random samples, preferring those that show a class that no earlier one shows."""
    shown_classes: set[str] = set()
    preferred_samples = []
    other_samples = []
    for index in np.random.default_rng(0).permutation(len(samples)).tolist():
        class_names = _get_class_names(samples[index])
        if shown_classes.issuperset(class_names):
            other_samples.append(samples[index])
        else:
            shown_classes.update(class_names)
            preferred_samples.append(samples[index])
    return (preferred_samples + other_samples)[:sample_count]


def _write_contact_sheet(report: DatasetReport, path: Path) -> None:
    from partwise.visualization.samples import draw_sample_sheet  # `--json` alone does not need matplotlib.

    samples = []
    captions = []
    for split, sample_count in SHEET_SAMPLES_PER_SPLIT.items():
        for sample in _select_sheet_samples(report.samples[split], sample_count):
            names = _get_class_names(sample)
            if isinstance(sample, DetectionSample):
                description = "1 box" if len(names) == 1 else f"{len(names):,} boxes"
            else:
                description = ", ".join(names) or "no label"
            samples.append(sample)
            captions.append((f"{split}: {description}", report.get_file_name(sample.path)))
    save_contact_sheet(draw_sample_sheet(samples, captions, report.classes), path)


def _create_temporary_sheet_path() -> Path:
    descriptor, name = tempfile.mkstemp(prefix="partwise-check-", suffix=".jpg")
    os.close(descriptor)
    return Path(name)


def check_dataset(recipe_path: Path, overrides: Sequence[str], output_path: Path | None, as_json: bool) -> None:
    """Print what a recipe would read, and draw a contact sheet of it.

    Args:
        recipe_path: The recipe file.
        overrides: Settings, as command-line arguments.
        output_path: The contact sheet. By default it is a temporary file, or is omitted if `as_json` is set.
        as_json: Print the classes, the images and the skipped files as JSON, and nothing else.
    """
    if output_path is not None:
        check_contact_sheet_path(output_path)
    with redirect_stdout(sys.stderr):  # A user's DataModule may print.
        report = create_report(load_data(recipe_path, overrides))

    if as_json:
        if output_path is not None:
            _write_contact_sheet(report, output_path)
        print(json.dumps(_format_json(report)))
        return
    _print_report(report)
    output_path = output_path or _create_temporary_sheet_path()
    _write_contact_sheet(report, output_path)
    print(f"The contact sheet is {output_path}")
