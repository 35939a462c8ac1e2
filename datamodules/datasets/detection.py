"""Images and part targets for torchvision's detectors."""

from collections.abc import Sequence

from torch import Tensor
from torchvision.transforms.functional import to_tensor

from datamodules.datasets.collation import SampleDataset
from partwise.data.targets import Target, build_target
from partwise.scenes import DetectionSample


class DetectionDataset(SampleDataset):
    """An item is a (3, H, W) float image in [0, 1] and its target dict, which `build_target` describes.

    Args:
        samples: The images.
        part_names: Label k stands for `part_names[k - 1]`.
        trainable_only: Omit difficult parts and those without an area inside the image.
    """

    def __init__(
        self, samples: Sequence[DetectionSample], part_names: Sequence[str], trainable_only: bool = False
    ) -> None:
        super().__init__(samples)
        self.part_names = part_names
        self.trainable_only = trainable_only

    def __getitem__(self, index: int) -> tuple[Tensor, Target]:
        sample = self.samples[index]
        return to_tensor(sample.load_image()), build_target(sample, self.part_names, self.trainable_only)

    @staticmethod
    def collate(items: list[tuple[Tensor, Target]]) -> tuple[list[Tensor], list[Target]]:
        """Return a list of images, whose sizes may differ, and a list of targets."""
        return [image for image, _ in items], [target for _, target in items]
