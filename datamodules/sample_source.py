"""The samples of a dataset's splits. Reading them does not import torch, so that `partwise check` starts quickly."""

from collections.abc import Collection, Sequence
from typing import Any

from datamodules.copies import TrainingImages
from datamodules.splitting import SampleSplitter, Split
from datamodules.stored_splits import IdenticalFileSplitter
from partwise.errors import check_argument
from partwise.scenes import compute_data_fingerprint


class SampleSource[S]:
    """The settings of a DataModule, and its lists of samples of type `S`. `PartSource` describes the arguments.

    Attributes:
        synthetic: Whether the images are generated. Results on them are marked.
        training_images: If it is set before any samples are read, these images and their copies are not tested on,
            and a dataset without splits is tested on all its other images.
        groups_copies: False reproduces the splits of a stored run that recognized only identical files as copies.
    """

    synthetic = False

    def __init__(
        self,
        root: str,
        val_fraction: float,
        test_fraction: float,
        seed: int,
        batch_size: int,
        num_workers: int | None,
        min_epoch_size: int = 0,
    ) -> None:
        super().__init__()
        check_argument(0 <= val_fraction < 1, "val_fraction", val_fraction, "at least 0 and less than 1")
        check_argument(0 < test_fraction <= 1, "test_fraction", test_fraction, "more than 0 and at most 1")
        check_argument(seed >= 0, "seed", seed, "zero or more")
        check_argument(batch_size > 0, "batch_size", batch_size, "positive")
        check_argument(num_workers is None or num_workers >= 0, "num_workers", num_workers, "zero or more, or null")
        self.root = str(root)
        self.val_fraction = val_fraction
        self.test_fraction = test_fraction
        self.seed = seed
        self.batch_size = batch_size
        self.num_workers = num_workers
        self.min_epoch_size = min_epoch_size
        self.training_images: TrainingImages | None = None
        self.groups_copies = True

    def _create_splitter(self, *args: Any, **kwargs: Any) -> SampleSplitter[Any]:
        """Return a `SampleSplitter` with this DataModule's settings and the given remaining arguments."""
        splitter_class: type[SampleSplitter[Any]] = SampleSplitter if self.groups_copies else IdenticalFileSplitter
        return splitter_class(
            self.root, self.val_fraction, self.test_fraction, self.seed, self.training_images, *args, **kwargs
        )

    def find_training_images(self, digests: Collection[str]) -> TrainingImages:
        """Return `digests` together with this dataset's samples that have one of them."""
        return TrainingImages(digests)

    @property
    def train_samples(self) -> list[S]:
        raise NotImplementedError

    @property
    def val_samples(self) -> list[S]:
        raise NotImplementedError

    @property
    def test_samples(self) -> list[S]:
        raise NotImplementedError

    def get_samples(self, split: Split) -> list[S]:
        """Return the samples of `split`. They are read and validated on first use."""
        samples: list[S] = getattr(self, f"{split}_samples")
        return samples

    def compute_fingerprint(self, splits: Sequence[Split], run_format: int) -> str:
        """Hash the samples of `splits`, in the way that a run directory of `run_format` records them."""
        return compute_data_fingerprint(sample for split in splits for sample in self.get_samples(split))
