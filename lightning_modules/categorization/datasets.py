"""The tensor batches of the categorization modules."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from partwise.categorization.representation.extractors import FeatureBatch
from partwise.categorization.representation.feature_store import FeatureStore
from partwise.data import BatchDataset, BatchRequest
from partwise.scenes import CategorizationSample, get_signed_labels

STEPS_PER_EPOCH = 100


class TrainingBatch(NamedTuple):
    """All N training samples. Their candidate responses can exceed memory, so they are read from the pool in blocks.

    Attributes:
        global_features: (N, G).
        signed_labels: (N, C) +1, -1, or 0 to ignore.
    """

    global_features: Tensor
    signed_labels: Tensor


class TrainingDataset(BatchDataset):
    """Returns the same `batch`, which is already on the device, at every step."""

    use_workers = False
    full_batch_steps = STEPS_PER_EPOCH

    def __init__(self, batch: TrainingBatch) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch.signed_labels)

    def __getitem__(self, request: BatchRequest) -> TrainingBatch:
        return self.batch


class EvaluationBatch(NamedTuple):
    """B samples of a validation or test split.

    Attributes:
        features: The output of the model's representation.
        signed_labels: (B, C) +1, -1, or 0 to ignore.
        sample_indices: (B,) indices in the split.
    """

    features: FeatureBatch
    signed_labels: Tensor
    sample_indices: Tensor


class EvaluationDataset(BatchDataset):
    """Returns the features that `store.precompute(samples)` has cached, on the store's device."""

    use_workers = False

    def __init__(self, store: FeatureStore, samples: Sequence[CategorizationSample], categories: Sequence[str]) -> None:
        self.store = store
        self.samples = samples
        self.signed_labels = torch.from_numpy(get_signed_labels(samples, categories))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, request: BatchRequest) -> EvaluationBatch:
        features = self.store.load_batch([self.samples[index] for index in request.indices])
        sample_indices = torch.tensor(request.indices)
        return EvaluationBatch(features, self.signed_labels[sample_indices], sample_indices)
