"""Identifying a run's test samples independently of their paths, and finding them in the dataset again."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from datamodules.copies import find_copy_groups
from experiments.config import Config, load_config
from experiments.results.images import SampleKey, SampleRecord
from experiments.training.run_directory import RUN_FORMAT, RunDirectory
from experiments.training.splits import find_training_images, restore_splits
from partwise.errors import InputError
from partwise.features.cache import compute_cache_key
from partwise.io.files import read_json
from partwise.scenes import CategorizationSample, DetectionSample

KEY_LENGTH = 12

Sample = DetectionSample | CategorizationSample


def _find_source_ids(originals: Sequence[Sample]) -> dict[Path, str]:
    """Return, for the path of each of `originals`, the least digest among its copies."""
    group_indices = find_copy_groups(originals)
    digests_by_group: dict[int, str] = {}
    for sample, group_index in zip(originals, group_indices, strict=True):
        digests_by_group[group_index] = min(sample.digest, digests_by_group.get(group_index, sample.digest))
    return {
        sample.path: digests_by_group[group_index][:KEY_LENGTH]
        for sample, group_index in zip(originals, group_indices, strict=True)
    }


def describe_samples(samples: Sequence[Sample], root: str) -> list[SampleRecord]:
    """Return the record of each of the test `samples` of the dataset in `root`."""
    # A stored occluded image has the path of its original and another digest. The lowest level comes first.
    originals_by_path = {sample.path: sample for sample in reversed(samples)}
    source_ids = _find_source_ids(list(originals_by_path.values()))
    occurrence_counts: Counter[tuple[str, int]] = Counter()
    records = []
    for sample in samples:
        if isinstance(sample, DetectionSample):
            content_key, level = originals_by_path[sample.path].digest, sample.level
        else:
            content_key, level = sample.key, 0
        occurrence_counts[content_key, level] += 1
        key = compute_cache_key(content_key, str(occurrence_counts[content_key, level]))[:KEY_LENGTH]
        file_name = Path(os.path.relpath(sample.path, root)).as_posix()
        records.append(SampleRecord(key, file_name, level, source_ids[sample.path]))
    return records


def load_sample_image(sample: Sample) -> Image.Image:
    """Return the pixels that the model was tested on, with any occluders."""
    return sample.load_image() if isinstance(sample, DetectionSample) else sample.load()


def exclude_training_images(config: Config, trained_run: RunDirectory, trained_config: Config) -> None:
    """Keep the training images of `trained_run` out of the unread test data of `config`."""
    tests_on_val = config.flat_settings.get("data.test_on") == "val"
    config.data.training_images = find_training_images(trained_run, trained_config.data, tests_on_val)


def load_tested_samples(run_path: Path, overrides: Sequence[str] = ()) -> dict[SampleKey, Sample]:
    """Read the samples of a finished run's test from its dataset, or raise `InputError` if they have changed.

    Args:
        run_path: The directory of a run, or of a test of one.
        overrides: Command-line arguments, such as the new `--data.root` of a dataset that has moved.
    """
    run = RunDirectory(run_path)
    result = read_json(run.result_path)
    config = load_config(run.config_path, overrides)
    if "trained_run" in result:
        trained_run = RunDirectory((run_path / result["trained_run"]).resolve())
        exclude_training_images(config, trained_run, load_config(trained_run.config_path))
    else:
        restore_splits(run, config.data)
    if config.data.compute_fingerprint(("test",), RUN_FORMAT) != result.get("test_fingerprint"):
        raise InputError(
            f"{config.data.root}: the test images or their labels have changed since {run_path} was tested"
        )
    samples = config.data.test_samples
    records = describe_samples(samples, config.data.root)
    return {(record.key, record.level): sample for record, sample in zip(records, samples, strict=True)}
