"""Images and labels for an image classifier."""

from collections.abc import Callable, Sequence

import torch
from PIL import Image
from timm.data.constants import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor
from torchvision import transforms

from datamodules.datasets.collation import SampleDataset
from partwise.scenes import CategorizationSample

ImageTransform = Callable[[Image.Image], Tensor]


def create_default_transform(image_size: int) -> ImageTransform:
    """Return a transform that resizes the whole image to a square and normalizes it with ImageNet's statistics."""
    transform: ImageTransform = transforms.Compose(
        [
            transforms.Resize((image_size, image_size)),
            transforms.ToTensor(),
            transforms.Normalize(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD),
        ]
    )
    return transform


class CategorizationDataset(SampleDataset):
    """An item is a transformed image and its label.

    Args:
        samples: The images.
        categories: The C category names, in label order.
        multi_label: A label is a (C,) multi-hot float vector instead of an int64 index. Ignored categories are 0.
        transform: Maps an RGB image to a tensor of a fixed shape.
    """

    def __init__(
        self,
        samples: Sequence[CategorizationSample],
        categories: Sequence[str],
        multi_label: bool,
        transform: ImageTransform,
    ) -> None:
        super().__init__(samples)
        self.index_by_category = {name: index for index, name in enumerate(categories)}
        self.multi_label = multi_label
        self.transform = transform

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        sample = self.samples[index]
        if self.multi_label:
            label = torch.tensor([name in sample.labels for name in self.index_by_category], dtype=torch.float32)
        else:
            label = torch.tensor(self.index_by_category[sample.labels[0]])
        return self.transform(sample.load()), label
