"""Batch sampling that is reproducible for any number of ranks and workers."""

import math
from collections.abc import Iterator

import numpy as np
from torch.utils.data import DistributedSampler

from partwise.data import BatchDataset, BatchRequest

BATCHES_PER_BUCKET = 4  # Larger buckets would pad less, but would repeat the batch composition in every epoch.


class DistributedBatchSampler(DistributedSampler[BatchRequest]):
    """Assigns whole batches to ranks, so that the batches are the same for any number of ranks.

    The first batches are repeated until all ranks have equally many; Partwise's metrics drop the repeated samples.
    Lightning leaves a DistributedSampler in place and calls its `set_epoch`.

    Args:
        dataset: Gives the number of items and their sizes.
        batch_size: Items in a batch.
        shuffle_seed: None keeps a fixed order.
        min_epoch_size: A smaller dataset is repeated until an epoch has at least this many items.
        num_replicas: The number of ranks.
        rank: This process's rank.
    """

    def __init__(
        self,
        dataset: BatchDataset,
        batch_size: int,
        shuffle_seed: int | None = None,
        min_epoch_size: int = 0,
        num_replicas: int = 1,
        rank: int = 0,
    ) -> None:
        self.item_count = len(dataset)
        self.batch_size = batch_size
        self.shuffle_seed = shuffle_seed
        self.full_batch_steps = dataset.full_batch_steps
        repeat_count = max(1, math.ceil(min_epoch_size / max(1, self.item_count)))
        item_sizes = np.zeros(self.item_count) if dataset.item_sizes is None else dataset.item_sizes
        self.item_sizes = np.tile(item_sizes, repeat_count)
        if self.full_batch_steps is None:
            batch_count = math.ceil(len(self.item_sizes) / batch_size)
        else:
            batch_count = self.full_batch_steps * num_replicas
        super().__init__(range(batch_count), num_replicas, rank, shuffle=False)  # type: ignore[arg-type]

    def _split_into_batches(self, order: np.ndarray) -> list[list[int]]:
        indices = (order % self.item_count).tolist()
        return [indices[start : start + self.batch_size] for start in range(0, len(indices), self.batch_size)]

    def _create_requests(self) -> list[BatchRequest]:
        if self.full_batch_steps is not None:
            return [BatchRequest(list(range(self.item_count)))] * self.total_size
        if self.shuffle_seed is None:
            order = np.argsort(self.item_sizes, kind="stable")
            return [BatchRequest(indices) for indices in self._split_into_batches(order)]

        rng = np.random.default_rng([self.shuffle_seed, self.epoch])
        order = rng.permutation(len(self.item_sizes))
        bucket_indices = np.arange(len(order)) // (self.batch_size * BATCHES_PER_BUCKET)
        batches = self._split_into_batches(order[np.lexsort((self.item_sizes[order], bucket_indices))])
        return [BatchRequest(batches[index], int(rng.integers(2**63))) for index in rng.permutation(len(batches))]

    def __iter__(self) -> Iterator[BatchRequest]:
        requests = self._create_requests()
        self.epoch += 1  # A loop that never calls `set_epoch` still gets a new order in each epoch.
        for batch_index in np.fromiter(super().__iter__(), int):
            yield requests[batch_index]
