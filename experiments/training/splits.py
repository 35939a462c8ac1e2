"""Keeping a run's training images out of its test set, when it is resumed or tested again."""

import copy
from contextlib import suppress
from typing import Any

from datamodules.base import BaseDataModule
from datamodules.copies import TrainingImages
from datamodules.splitting import Split
from experiments.training.run_directory import RunDirectory
from partwise.errors import InputError
from partwise.io.files import read_json

SPLITS: tuple[Split, ...] = ("train", "val", "test")


def _groups_copies(run: RunDirectory) -> bool:
    return not run.data_path.exists() or bool(read_json(run.data_path).get("groups_copies"))


def restore_splits(run: RunDirectory, data: BaseDataModule[Any]) -> BaseDataModule[Any]:
    """Make the unread `data` train on the images that `run` began with.

    Returns:
        The DataModule that has the run's fingerprint. It differs from `data` for a run that may have put copies of
        its training images into its test set, since `data` does not score those.
    """
    if _groups_copies(run):
        return data
    data.groups_copies = False
    recorded_data = copy.copy(data)
    data.training_images = recorded_data.find_training_images(run.read_training_image_hashes())
    return recorded_data


def find_training_images(run: RunDirectory, training_data: BaseDataModule[Any], tests_on_val: bool) -> TrainingImages:
    """Return the images on which `run` must not be scored.

    Args:
        run: A trained run.
        training_data: Its DataModule, unread. The files may have been changed or removed since.
        tests_on_val: The user asked for a score on the validation images, so those are not included.
    """
    digests = run.read_training_image_hashes()
    training_data.groups_copies = _groups_copies(run)
    if tests_on_val:
        with suppress(InputError):
            run.check_data(lambda run_format: training_data.compute_fingerprint(SPLITS, run_format))
            digests = {sample.digest for sample in training_data.train_samples}
    with suppress(InputError):
        return training_data.find_training_images(digests)
    return TrainingImages(digests)
