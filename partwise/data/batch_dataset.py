"""The interface between a DataModule and a model that needs crops or cached features."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from torch.utils.data import Dataset

Stage = Literal["train", "val", "test", "predict"]


class BatchRequest(NamedTuple):
    """The items of one batch.

    Attributes:
        indices: Positions in the dataset.
        seed: Seeds every random choice in the batch, so that it does not depend on the worker that builds it.
    """

    indices: list[int]
    seed: int = 0


class BatchDataset(Dataset[Any]):
    """A picklable dataset that maps a `BatchRequest` to a batch of tensors. `len` is its number of items.

    Attributes:
        use_workers: False if the tensors are already in device memory, so that the main process only indexes them.
        item_sizes: If set, items of similar size are batched together to limit padding.
        full_batch_steps: If set, an epoch has this many steps on every rank, and each step requests all items.
    """

    use_workers: bool = True
    item_sizes: Sequence[float] | None = None
    full_batch_steps: int | None = None

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, request: BatchRequest) -> Any:
        raise NotImplementedError


@runtime_checkable
class DatasetProvider(Protocol):
    """A LightningModule whose batches are not plain images. Partwise's DataModules call it to build their loaders."""

    def create_dataset(self, samples: Sequence[Any], stage: Stage) -> BatchDataset: ...
