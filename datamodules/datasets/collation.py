"""Batches from a map-style Dataset."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch.utils.data import Dataset, default_collate

from partwise.data import BatchDataset, BatchRequest


class SampleDataset(Dataset[Any]):
    """A map-style Dataset with one item for each of `samples`."""

    def __init__(self, samples: Sequence[Any]) -> None:
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    @staticmethod
    def collate(items: list[Any]) -> Any:
        """Combine `items` into a batch. It can be passed to a DataLoader as `collate_fn`."""
        return tuple(default_collate(items))


class CollatedDataset(BatchDataset):
    """Loads and collates the requested items of `dataset`."""

    def __init__(self, dataset: SampleDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, request: BatchRequest) -> Any:
        # The random transforms of torchvision and timm use the global generators. Seeding those for each batch makes
        # it independent of the worker that builds it.
        with isolate_rng(include_cuda=False):
            random.seed(request.seed)
            np.random.seed(request.seed % 2**32)
            torch.default_generator.manual_seed(request.seed)
            items = [self.dataset[index] for index in request.indices]
        return self.dataset.collate(items)
