"""The DataModule for images with annotated semantic parts, in any supported format."""

from datamodules.base import BaseDataModule
from datamodules.datasets import DetectionDataset
from datamodules.part_source import PartSource
from datamodules.splitting import Split
from partwise.scenes import DetectionSample


class PartData(PartSource, BaseDataModule[DetectionSample]):
    """Images with annotated parts: unoccluded for training, and at four occlusion levels for testing.

    A batch is `(images, targets)` as torchvision's detectors take them, unless the running module builds its own.
    `PartSource` describes the arguments, and provides the samples.
    """

    def create_sample_dataset(self, split: Split) -> DetectionDataset:
        return DetectionDataset(self.get_samples(split), self.part_names, trainable_only=split == "train")
