"""The samples of images with annotated semantic parts, in any supported format. Reading them does not import torch."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from datamodules.copies import TrainingImages
from datamodules.migration import build_format_1_samples, compute_format_1_fingerprint
from datamodules.occluders import VEHICLES_AND_PEOPLE, Occluder, OccluderSplit, load_occluders
from datamodules.occlusion import LEVELS, count_out_of_range_objects, occlude_sample
from datamodules.readers import Annotations, Layout, SplitPaths, read_annotations
from datamodules.readers.records import group_record_indices
from datamodules.sample_source import SampleSource
from datamodules.splitting import SampleSplitter, Split, assign_sample_ids, assign_split_roles
from datamodules.stored_occlusion import load_stored_samples
from datamodules.validation import build_detection_samples
from partwise.errors import InputError, check_argument
from partwise.io.coco import normalize_name
from partwise.runtime.threads import map_in_threads
from partwise.scenes import DetectionSample

log = logging.getLogger("partwise")


def _validate_levels(name: str, levels: Sequence[int]) -> list[int]:
    is_valid = len(levels) > 0 and set(levels) <= {0, *LEVELS}
    check_argument(is_valid, name, levels, "a list of levels from 0 to 3")
    return sorted(set(levels))


class PartSource(SampleSource[DetectionSample]):
    """The samples of `PartData`, without its loaders.

    Args:
        root: The dataset directory.
        layout: The annotation format.
        object_class: The class of objects to use where there are several. In COCO and flat VOC XML, the category whose
            boxes are whole objects; without one, an object's box is the union of its parts.
        occluders: A directory of VOC masks, COCO masks or transparent PNGs. Without one, occluders are generated.
        occluder_exclude: Classes that are never occluders, in addition to `object_class`.
        levels: The occlusion levels to test at.
        val_levels: The occlusion levels to validate at.
        val_fraction: The fraction of the training images to validate on, unless the dataset has three splits.
        test_fraction: The fraction of the images to test on, if the dataset has no test or validation split.
        part_size: Replace each part's box by a square of this many pixels, on an object with a short edge of 224.
        batch_size: Items in a batch, for each process.
        min_epoch_size: A smaller training set is repeated until an epoch has at least this many items.
        seed: Seeds the splits and occlusions. It is separate from the run's seed, so that all runs have one test set.
        num_workers: Loader processes. By default it depends on the device and the number of cores.
        splits: The files or directories of `train`, `val` and `test`, relative to `root`. By default, names decide.
    """

    def __init__(
        self,
        root: str,
        layout: Layout = "auto",
        object_class: str | None = None,
        occluders: str | None = None,
        occluder_exclude: Sequence[str] = VEHICLES_AND_PEOPLE,
        levels: Sequence[int] = (0, 1, 2, 3),
        val_levels: Sequence[int] = (0,),
        val_fraction: float = 0.1,
        test_fraction: float = 0.2,
        part_size: float | None = None,
        batch_size: int = 8,
        min_epoch_size: int = 300,
        seed: int = 0,
        num_workers: int | None = None,
        splits: SplitPaths | None = None,
    ) -> None:
        super().__init__(root, val_fraction, test_fraction, seed, batch_size, num_workers, min_epoch_size)
        check_argument(part_size is None or part_size > 0, "part_size", part_size, "positive")
        self.layout = layout
        self.splits = splits
        self.object_class = None if object_class is None else normalize_name(object_class)
        self.occluders = None if occluders is None else str(occluders)
        self.occluder_exclude = occluder_exclude
        self.levels = _validate_levels("levels", levels)
        self.val_levels = _validate_levels("val_levels", val_levels)
        self.part_size = part_size

    def read(self) -> Annotations:
        """Return the records of the annotation files. Override this to read another format."""
        return read_annotations(self.root, self.layout, self.object_class, self.splits)

    @cached_property
    def annotations(self) -> Annotations:
        """The result of `read`, with each split under the name of its use."""
        annotations = self.read()
        # Some benchmarks withhold the labels of their test split.
        has_test_parts = any(record.parts for record in annotations.splits.get("test", []))
        splits = assign_split_roles(annotations.splits, test_on_val=not has_test_parts)

        train_image_paths = {record.image for record in splits.get("train", [])}
        for record in splits.get("test", []):
            if record.image in train_image_paths and not annotations.is_benchmark:
                raise InputError(f"{record.image}: is annotated both for training and, in {record.source}, for testing")
        return replace(annotations, splits=splits)

    @cached_property
    def part_names(self) -> list[str]:
        """The sorted part names. Label k in a target is `part_names[k - 1]`, and 0 is the background."""
        splits = self.annotations.splits.values()
        return sorted({part.name for records in splits for record in records for part in record.parts})

    @property
    def category_ids(self) -> dict[str, int | str]:
        """The COCO category id of each part name: the dataset's ids if they are unique, otherwise the labels."""
        dataset_ids = self.annotations.category_ids
        ids = {name: dataset_ids[name] for name in self.part_names if name in dataset_ids}
        if len(set(ids.values())) == len(self.part_names):
            return ids
        return {name: label for label, name in enumerate(self.part_names, 1)}

    @cached_property
    def _splitter(self) -> SampleSplitter[DetectionSample]:
        build_samples = partial(build_detection_samples, annotations=self.annotations, part_size=self.part_size)
        return self._create_splitter(self.annotations.splits, build_samples)

    def find_training_images(self, digests: Collection[str]) -> TrainingImages:
        return self._splitter.find_training_images(digests)

    def _check_has_parts(self, split: Split, purpose: str) -> None:
        samples = self._splitter.get_samples(split)
        if all(part.difficult for sample in samples for part in sample.parts):
            raise InputError(
                f"{self.root}: found no annotated part for {purpose}: the {len(samples)} images of its {split} split "
                "have no boxes, or only difficult ones or those of data.object_class; annotate parts in them, "
                "or choose other images with --data.splits"
            )

    @cached_property
    def train_samples(self) -> list[DetectionSample]:
        """One sample for each training image."""
        self._check_has_parts("train", "training")
        return assign_sample_ids(self._splitter.get_samples("train"))

    @cached_property
    def unoccluded_val_samples(self) -> list[DetectionSample]:
        """One sample for each validation image, regardless of `val_levels`."""
        return assign_sample_ids(self._splitter.get_samples("val"))

    @cached_property
    def val_samples(self) -> list[DetectionSample]:
        """The validation images at each of `val_levels`, ordered by level."""
        return self._build_evaluation_samples("val")

    @cached_property
    def test_samples(self) -> list[DetectionSample]:
        """The test images at each of `levels`, ordered by level."""
        self._check_has_parts("test", "testing")
        return self._build_evaluation_samples("test")

    def uses_stored_occlusion(self) -> bool:
        """Return whether the occluded test images are read from VehicleOcclusion's files."""
        test_records = self.annotations.splits.get("test", [])
        return self.occluders is None and any(record.occluded_image_paths for record in test_records)

    def load_occluders(self, split: OccluderSplit) -> list[Occluder]:
        """Return the occluders of `split`, none of which is of the dataset's object class."""
        excluded_classes = [*self.occluder_exclude, self.annotations.object_class or ""]
        return load_occluders(self.occluders, split, excluded_classes)

    def _build_evaluation_samples(self, split: OccluderSplit) -> list[DetectionSample]:
        record_indices = group_record_indices(self._splitter.get_records(split))
        samples = self._apply_levels(split, self._splitter.get_samples(split), record_indices)
        out_of_range_count = count_out_of_range_objects(samples)
        if out_of_range_count:
            log.warning(
                "%d occluded %s objects are outside the range of their level, so their parts are not scored there",
                out_of_range_count,
                split,
            )
        return assign_sample_ids(samples)

    def _apply_levels(
        self, split: OccluderSplit, samples: list[DetectionSample], record_indices: Sequence[Sequence[int]]
    ) -> list[DetectionSample]:
        """Return `samples` at each occlusion level of `split`.

        Args:
            split: Selects the levels and the occluders.
            samples: Its unoccluded samples.
            record_indices: For each sample, the indices of its records in the split. The first seeds its occluders.
        """
        levels = self.levels if split == "test" else self.val_levels
        unoccluded_samples = samples if 0 in levels else []
        jobs = [(level, sample_index) for level in levels if level > 0 for sample_index in range(len(samples))]
        if not jobs:
            return unoccluded_samples

        if split == "test" and self.uses_stored_occlusion():
            records = self._splitter.get_records(split)
            return unoccluded_samples + load_stored_samples(samples, records, record_indices, levels)

        occluders = self.load_occluders(split)

        def run_job(job: tuple[int, int]) -> DetectionSample:
            level, sample_index = job
            rng = np.random.default_rng([self.seed, int(split == "test"), level, record_indices[sample_index][0]])
            return occlude_sample(samples[sample_index], level, occluders, rng)

        return unoccluded_samples + map_in_threads(run_job, jobs, "Placing occluders")

    def compute_fingerprint(self, splits: Sequence[Split], run_format: int) -> str:
        if run_format > 1:
            return super().compute_fingerprint(splits, run_format)
        object_samples = []
        for split in splits:
            records = self._splitter.get_records(split)
            image_samples = self._splitter.get_samples(split)
            samples = build_format_1_samples(records, image_samples, self.annotations, self.part_size)
            if split != "train":
                samples = self._apply_levels(split, samples, [[index] for index in range(len(samples))])
            object_samples += samples
        return compute_format_1_fingerprint(object_samples)
