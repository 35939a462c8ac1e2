"""The DataLoader behind every DataModule and feature pass."""

import gc
import shutil
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from partwise.data.batch_dataset import BatchDataset, BatchRequest
from partwise.data.packing import PackedBatch
from partwise.errors import InputError
from partwise.runtime.threads import get_core_count

MAX_WORKER_COUNT = 16
CORES_PER_WORKER_ON_CPU = 8
MIN_SHARED_MEMORY_BYTES = 2**30


def get_default_worker_count(device: torch.device) -> int:
    """Return the number of loader workers for a model on `device`.

    It is 0 without `fork`, where workers would run the user's script again, and with a small /dev/shm, as in a
    default Docker container.
    """
    if sys.platform != "linux" or shutil.disk_usage("/dev/shm").total < MIN_SHARED_MEMORY_BYTES:
        return 0
    core_count = get_core_count()
    if core_count <= 1:
        return 0
    if device.type == "cpu":
        return max(1, core_count // CORES_PER_WORKER_ON_CPU)
    return min(core_count - 1, MAX_WORKER_COUNT)


class _WorkerDataset(Dataset[Any]):
    """In a worker, packs each batch and returns input errors as values, since torch would add a traceback to them."""

    def __init__(self, dataset: BatchDataset) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, request: BatchRequest) -> Any:
        if get_worker_info() is None:
            return self.dataset[request]
        try:
            return PackedBatch.from_batch(self.dataset[request])
        except (InputError, OSError) as error:
            return error


class BatchLoader(DataLoader[Any]):
    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        # As a generator, it prefetches nothing before the first `next`. On resuming, Lightning creates the iterator
        # before it tells the sampler the epoch.
        iterator: Any = super().__iter__()
        for batch in iterator:
            if isinstance(batch, Exception):
                # The traceback keeps the iterator alive, and its garbage collection would wait 5 s for each worker.
                iterator._shutdown_workers()
                self._iterator = None
                raise batch
            yield batch.unpack() if isinstance(batch, PackedBatch) else batch


def _keep_batch(batch: Any) -> Any:
    return batch


def _freeze_inherited_objects(worker_id: int) -> None:
    """Keep a forked worker from collecting its parent's garbage, since freeing a CUDA tensor there would abort it."""
    gc.freeze()


def create_loader(
    dataset: BatchDataset,
    requests: Iterable[BatchRequest],
    device: torch.device,
    num_workers: int | None = None,
    persistent_workers: bool = False,
) -> BatchLoader:
    """Return a loader that yields `dataset[request]` for each of `requests`, in order.

    Args:
        dataset: Builds the batches.
        requests: A sized iterable, such as a sampler or a list.
        device: Where the batches will be sent. For a GPU, workers' batches arrive in pinned memory.
        num_workers: Worker processes; None for `get_default_worker_count(device)`.
        persistent_workers: Keep the workers between epochs.
    """
    if not dataset.use_workers:
        num_workers = 0
    elif num_workers is None:
        num_workers = min(get_default_worker_count(device), len(requests) - 1)  # type: ignore[arg-type]
    has_workers = num_workers > 0
    return BatchLoader(
        _WorkerDataset(dataset),
        batch_size=None,
        sampler=requests,
        collate_fn=_keep_batch,
        worker_init_fn=_freeze_inherited_objects,
        num_workers=max(num_workers, 0),
        pin_memory=has_workers and device.type == "cuda",
        persistent_workers=has_workers and persistent_workers,
        multiprocessing_context="fork" if has_workers and sys.platform == "linux" else None,
        # Drawing the workers' base seed from the global generator would shift dropout in a resumed run.
        generator=torch.Generator(),
    )
