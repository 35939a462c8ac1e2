"""The training dataset of a model that learns from fixed views."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from partwise.data import BatchDataset, BatchRequest
from partwise.features.view_store import ViewStore


class ViewGroup(NamedTuple):
    """One kind of view, such as object crops. The views of one item are consecutive in `store`.

    Attributes:
        store: Holds the views.
        views_per_item: The number of views of each item.
        samples_per_item: How many of an item's views a batch draws, without replacement.
    """

    store: ViewStore
    views_per_item: int
    samples_per_item: int = 1

    def get_first_views(self, item_indices: Sequence[int]) -> dict[str, Any]:
        return self.store.get_batch([item_index * self.views_per_item for item_index in item_indices])

    def sample_views(self, item_indices: Sequence[int], rng: np.random.Generator) -> dict[str, Any]:
        variants = rng.random((len(item_indices), self.views_per_item)).argsort()[:, : self.samples_per_item]
        view_indices = np.array(item_indices)[:, None] * self.views_per_item + variants
        return self.store.get_batch(view_indices.ravel().tolist())


class TrainingViewDataset(BatchDataset):
    """A batch maps the name of each group to random views of the requested items."""

    def __init__(
        self, groups: Mapping[str, ViewGroup], item_count: int, item_sizes: Sequence[float] | None = None
    ) -> None:
        self.groups = groups
        self.item_sizes = item_sizes
        self.item_count = item_count
        self.use_workers = not any(group.store.is_on_device for group in groups.values())

    def __len__(self) -> int:
        return self.item_count

    def __getitem__(self, request: BatchRequest) -> dict[str, dict[str, Any]]:
        rng = np.random.default_rng(request.seed)
        return {name: group.sample_views(request.indices, rng) for name, group in self.groups.items()}
