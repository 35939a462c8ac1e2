"""Division of a dataset into training, validation and test samples."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from datamodules.copies import TrainingImages, find_copy_groups, remove_leaks, remove_training_images
from partwise.errors import InputError
from partwise.scenes import CategorizationSample, DetectionSample

Split = Literal["train", "val", "test"]

log = logging.getLogger("partwise")


class EmptyHoldoutError(InputError):
    """A dataset without a test split has too few distinct images to hold one out."""


def assign_split_roles[R](splits: Mapping[str, list[R]], test_on_val: bool) -> dict[str, list[R]]:
    """Return the non-empty `splits` under the names of their uses.

    `val` becomes `test` if `test_on_val` is set or there is no `test`. A lone `train` becomes `all`.
    """
    assigned_splits = {name: records for name, records in splits.items() if records}
    if "val" in assigned_splits and (test_on_val or "test" not in assigned_splits):
        assigned_splits["test"] = assigned_splits.pop("val")
    if list(assigned_splits) == ["train"]:
        return {"all": assigned_splits["train"]}
    return assigned_splits


def assign_sample_ids[S: (DetectionSample, CategorizationSample)](samples: Sequence[S]) -> list[S]:
    """Return copies of `samples` whose `id` is their index."""
    return [replace(sample, id=index) for index, sample in enumerate(samples)]


def _sample_holdout_groups(group_indices: Sequence[int], holdout_fraction: float, seed: int) -> set[int]:
    """Sample groups until they hold `holdout_fraction` of the images, each of which has one of `group_indices`.

    A fraction above 0 selects at least one group. A fraction below 1 leaves at least one, which has priority.
    """
    group_sizes = Counter(group_indices)
    min_image_count = max(round(holdout_fraction * len(group_indices)), 1 if holdout_fraction > 0 else 0)
    max_group_count = len(group_sizes) - 1 if holdout_fraction < 1 else len(group_sizes)

    holdout_groups: set[int] = set()
    image_count = 0
    for image_index in np.random.default_rng(seed).permutation(len(group_indices)).tolist():
        if image_count >= min_image_count or len(holdout_groups) == max_group_count:
            break
        group_index = group_indices[image_index]
        if group_index not in holdout_groups:
            holdout_groups.add(group_index)
            image_count += group_sizes[group_index]
    return holdout_groups


@dataclass
class SampleSplitter[S: (DetectionSample, CategorizationSample)]:
    """Builds the samples of each split on first use, and holds out the splits that the dataset lacks.

    The copies of an image stay together in a holdout. Where the dataset's own splits share an image, the test split
    keeps it, or else the validation split.

    Attributes:
        root: The dataset directory, for messages.
        val_fraction: The fraction of the training images to hold out if there is no `val`.
        test_fraction: The fraction of `all` to hold out for testing.
        seed: Seeds the holdouts.
        training_images: If set, these and their copies are never test samples, and all other images of `all` are.
        records: The dataset's own splits, from `assign_split_roles`.
        build_samples: Validates records and converts them to samples.
        get_stratum: Returns a sample's stratum. Each stratum contributes the same fraction to a holdout.
        nested_holdout: Set the test holdout aside unused, and test on a second holdout from the remainder.
    """

    root: str
    val_fraction: float
    test_fraction: float
    seed: int
    training_images: TrainingImages | None
    records: Mapping[str, list[Any]]
    build_samples: Callable[[list[Any]], list[S]]
    get_stratum: Callable[[S], Hashable] | None = None
    nested_holdout: bool = False
    _samples_by_source: dict[str, list[S]] = field(default_factory=dict, init=False)

    def _get_source_name(self, split: Split) -> str:
        """Return the key in `records` from which `split` is taken."""
        if split == "val" and "val" in self.records:
            return "val"
        if "all" in self.records:
            return "all"
        return "test" if split == "test" else "train"

    def _get_source_samples(self, source_name: str) -> list[S]:
        if source_name not in self._samples_by_source:
            self._samples_by_source[source_name] = self.build_samples(self.records.get(source_name, []))
        return self._samples_by_source[source_name]

    def _find_groups(self, samples: Sequence[S]) -> list[int]:
        return find_copy_groups(samples)

    def _split_holdout(self, samples: Sequence[S], holdout_fraction: float) -> tuple[list[S], list[S]]:
        """Return the remaining samples and the held-out samples."""
        if holdout_fraction == 0:
            return list(samples), []
        group_by_digest = dict(zip([sample.digest for sample in samples], self._find_groups(samples), strict=True))
        groups_by_stratum = defaultdict(list)
        for digest, sample in {sample.digest: sample for sample in samples}.items():
            stratum = None if self.get_stratum is None else self.get_stratum(sample)
            groups_by_stratum[stratum].append(group_by_digest[digest])

        holdout_groups: set[int] = set()
        for group_indices in groups_by_stratum.values():
            holdout_groups |= _sample_holdout_groups(group_indices, holdout_fraction, self.seed)
        remaining_samples = [sample for sample in samples if group_by_digest[sample.digest] not in holdout_groups]
        holdout_samples = [sample for sample in samples if group_by_digest[sample.digest] in holdout_groups]
        return remaining_samples, holdout_samples

    @cached_property
    def _automatic_split(self) -> tuple[list[S], list[S]]:
        """The samples of `all` for training and validation, and those for testing."""
        samples = self._get_source_samples("all")
        if self.nested_holdout:
            samples, _ = self._split_holdout(samples, self.test_fraction)
        if self.training_images is None:
            remaining_samples, test_samples = self._split_holdout(samples, self.test_fraction)
        else:
            remaining_samples = [sample for sample in samples if sample.digest in self.training_images.digests]
            test_samples = remove_training_images(samples, self.training_images)
        log.info("%s has no split to test on: testing on %d of %d samples", self.root, len(test_samples), len(samples))
        return remaining_samples, test_samples

    @cached_property
    def _test_samples(self) -> list[S]:
        if "all" in self.records:
            remaining_samples, test_samples = self._automatic_split
            if not test_samples:
                requirement = "two or more" if self.get_stratum is None else "two or more of one class"
                raise EmptyHoldoutError(
                    f"{self.root}: has no image to test on. Holding one out needs {requirement} that are not copies "
                    f"of each other, and there are {len(remaining_samples)} in total; add images or a test split"
                )
            return test_samples
        samples = self._get_source_samples("test")
        if self.training_images is None:
            return samples
        unseen_samples = remove_training_images(samples, self.training_images)
        if len(unseen_samples) < len(samples):
            seen_count = len(samples) - len(unseen_samples)
            log.warning("%d of %d test images are not scored: the model has seen them", seen_count, len(samples))
        return unseen_samples

    @cached_property
    def _train_val_split(self) -> tuple[list[S], list[S]]:
        """The training and validation samples, before copies of the dataset's own later splits are removed."""
        samples = self._automatic_split[0] if "all" in self.records else self._get_source_samples("train")
        if "val" in self.records:
            return samples, self._get_source_samples("val")
        return self._split_holdout(samples, self.val_fraction)

    @cached_property
    def _val_samples(self) -> list[S]:
        samples = self._train_val_split[1]
        return remove_leaks(samples, self._get_source_samples("test"), is_training=False)

    @cached_property
    def _train_samples(self) -> list[S]:
        if "train" not in self.records and "all" not in self.records and self.records:
            first_record = next(iter(self.records.values()))[0]
            named_path = getattr(first_record, "source", first_record.image.parent)
            raise InputError(
                f"{self.root}: has no training split, since names such as {named_path} put all images into validation "
                "or test splits; rename them, or set --data.splits.train"
            )
        scored_samples = self._get_source_samples("val") + self._get_source_samples("test")
        return remove_leaks(self._train_val_split[0], scored_samples, is_training=True)

    def find_training_images(self, digests: Collection[str]) -> TrainingImages:
        """Return `digests` with the samples outside the test split that have one of them."""
        samples = [sample for name in ("all", "train", "val") for sample in self._get_source_samples(name)]
        return TrainingImages(digests, [sample for sample in samples if sample.digest in digests])

    def get_samples(self, split: Split) -> list[S]:
        """Return the samples of `split`, in the dataset's order."""
        samples: list[S] = getattr(self, f"_{split}_samples")
        return samples

    def get_records(self, split: Split) -> list[Any]:
        """Return the records from which the samples of `split` were built, in the dataset's order."""
        image_paths = {sample.path for sample in self.get_samples(split)}
        source_records = self.records.get(self._get_source_name(split), [])
        return [record for record in source_records if record.image in image_paths]
