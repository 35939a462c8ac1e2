"""The DataModules for images with image-level labels."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

from datamodules.base import BaseDataModule
from datamodules.copies import TrainingImages
from datamodules.datasets import CategorizationDataset, ImageTransform, create_default_transform
from datamodules.readers import LabeledImageRecord, LabelLayout, Labels, SplitPaths, read_labels
from datamodules.splitting import SampleSplitter, Split, assign_sample_ids, assign_split_roles
from datamodules.validation import build_categorization_samples
from partwise.errors import InputError, check_argument, format_suggestion
from partwise.scenes import CategorizationSample


def _get_first_label(sample: CategorizationSample) -> tuple[str, ...]:
    return sample.labels[:1]


class CategoryData(BaseDataModule[CategorizationSample]):
    """Images with one category each, or with any number of them, in any supported format.

    A batch is `(images, labels)` as a timm classifier takes them, unless the running module builds its own, as
    Partwise's categorizers do. Those ignore `image_size`, `transform` and `train_transform`.

    Args:
        root: The dataset directory.
        layout: The annotation format.
        test_on: `val` leaves the test split unread, for choosing settings: it scores the dataset's validation split,
            or else a fraction of the training images.
        val_fraction: The fraction of the training images to validate on, if the dataset has no split for that.
        test_fraction: The fraction of each category to test on, if the dataset has no split for that.
        seed: Seeds the splits. It is separate from the run's seed, so that all runs have one test set.
        image_size: The side, in pixels, of the square to which the default transform resizes an image.
        batch_size: Images in a batch, for each process.
        num_workers: Loader processes. By default it depends on the device and the number of cores.
        transform: Maps an RGB Pillow image to a tensor, in place of the default resizing and ImageNet normalization.
        train_transform: Replaces `transform` for the training images.
        splits: The files or directories of `train`, `val` and `test`, relative to `root`. By default, names decide.
        label_column: The column of a label table that holds the classes, or its 0/1 columns. By default it is detected.
    """

    def __init__(
        self,
        root: str,
        layout: LabelLayout = "auto",
        test_on: Literal["test", "val"] = "test",
        val_fraction: float = 0.0,
        test_fraction: float = 0.2,
        seed: int = 0,
        image_size: int = 224,
        batch_size: int = 32,
        num_workers: int | None = None,
        transform: ImageTransform | None = None,
        train_transform: ImageTransform | None = None,
        splits: SplitPaths | None = None,
        label_column: str | list[str] | None = None,
    ) -> None:
        super().__init__(root, val_fraction, test_fraction, seed, batch_size, num_workers)
        check_argument(image_size > 0, "image_size", image_size, "positive")
        self.layout = layout
        self.splits = splits
        self.label_column = label_column
        self.test_on = test_on
        self.image_size = image_size
        self.transform = create_default_transform(image_size) if transform is None else transform
        self.train_transform = self.transform if train_transform is None else train_transform

    def read(self) -> Labels:
        """Return the labels of the annotation files. Override this to read another format."""
        return read_labels(self.root, self.layout, self.splits, self.label_column)

    @cached_property
    def annotations(self) -> Labels:
        """The result of `read`."""
        return self.read()

    @cached_property
    def _records(self) -> dict[str, list[LabeledImageRecord]]:
        """The dataset's splits, under the names of their uses."""
        splits = assign_split_roles(self.annotations.splits, test_on_val=self.test_on == "val")
        if self.test_on == "val" and not self.annotations.splits.get("val"):
            return {"all": splits.get("train") or splits.get("all", [])}
        if self.annotations.trains_on_val and "val" in splits:
            splits["train"] = splits.get("train", []) + splits.pop("val")
        return splits

    @cached_property
    def _splitter(self) -> SampleSplitter[CategorizationSample]:
        has_own_splits = "all" not in assign_split_roles(self.annotations.splits, test_on_val=False)
        return self._create_splitter(
            self._records,
            build_categorization_samples,
            get_stratum=_get_first_label,
            # Settings must not be chosen on the images that a later run with `test_on="test"` holds out.
            nested_holdout=self.test_on == "val" and not has_own_splits,
        )

    def find_training_images(self, digests: Collection[str]) -> TrainingImages:
        return self._splitter.find_training_images(digests)

    @cached_property
    def train_samples(self) -> list[CategorizationSample]:
        return assign_sample_ids(self._splitter.get_samples("train"))

    @cached_property
    def val_samples(self) -> list[CategorizationSample]:
        return assign_sample_ids(self._splitter.get_samples("val"))

    @cached_property
    def test_samples(self) -> list[CategorizationSample]:
        samples = self._splitter.get_samples("test")
        if not samples:
            raise InputError(f"{self.root}: has no image to test on; add images or a test split")
        return assign_sample_ids(samples)

    @cached_property
    def multi_label(self) -> bool:
        """Whether any image has no label or several labels."""
        return any(len(record.labels) != 1 for records in self._records.values() for record in records)

    @cached_property
    def categories(self) -> list[str]:
        """The sorted names of the categories that have a training image. A label is an index into this list."""
        names = sorted({name for sample in self.train_samples for name in sample.labels})
        min_category_count = 1 if self.multi_label else 2
        if len(names) < min_category_count:
            description = f"only '{names[0]}'" if names else "none"
            raise InputError(
                f"{self.root}: training needs two classes or more, each in its own directory or named in a label "
                f"table, and found {description}"
            )
        if self.multi_label:
            return names
        for sample in self.val_samples + self.test_samples:
            [name] = sample.labels
            if name not in names:
                suggestion = format_suggestion(name, names)
                raise InputError(f"{sample.path}: its class '{name}' has no training image.{suggestion}")
        return names

    def create_sample_dataset(self, split: Split) -> CategorizationDataset:
        transform = self.train_transform if split == "train" else self.transform
        return CategorizationDataset(self.get_samples(split), self.categories, self.multi_label, transform)


class VOC(CategoryData):
    """PASCAL VOC's 20 object classes. 2007 trains on `trainval` and tests on `test`; 2012, on `train` and `val`.

    Args:
        root: The dataset directory.
        year: Selects one, if `root` contains both.
    """

    def __init__(self, root: str, year: Literal[2007, 2012] | None = None, **kwargs: Any) -> None:
        layout_by_year: dict[int | None, LabelLayout] = {None: "voc", 2007: "voc2007", 2012: "voc2012"}
        check_argument(year in layout_by_year, "year", year, "2007 or 2012")
        super().__init__(root, layout=layout_by_year[year], **kwargs)


class MIT67(CategoryData):
    """MIT's 67 indoor scenes, split by `TrainImages.txt` and `TestImages.txt`."""

    def __init__(self, root: str, **kwargs: Any) -> None:
        super().__init__(root, layout="lists", **kwargs)


class WillowActions(CategoryData):
    """Willow's seven actions. A sample is one person's box."""

    def __init__(self, root: str, **kwargs: Any) -> None:
        super().__init__(root, layout="willow", **kwargs)


class CUB(CategoryData):
    """The bird species of CUB-200-2011, from uncropped images."""

    def __init__(self, root: str, **kwargs: Any) -> None:
        super().__init__(root, layout="cub", **kwargs)


class ClassFolders(CategoryData):
    """A directory for each class, with or without `train`, `val` and `test` directories."""

    def __init__(self, root: str, **kwargs: Any) -> None:
        super().__init__(root, layout="folders", **kwargs)
