"""The loaders and hooks that all DataModules share."""

import os
from typing import Any

import torch
from lightning import LightningDataModule, Trainer
from lightning.pytorch.trainer.states import TrainerStatus
from torch.utils.data import DataLoader

from datamodules.datasets import CollatedDataset, DistributedBatchSampler, SampleDataset
from datamodules.sample_source import SampleSource
from datamodules.splitting import Split
from partwise.data import BatchDataset, DatasetProvider, Stage, create_loader


class BaseDataModule[S](SampleSource[S], LightningDataModule):
    """Turns lists of samples of type `S` into loaders of tensor batches.

    While a Trainer runs a `DatasetProvider` on this DataModule, that module builds the batches. Otherwise they come
    from `train_dataset`, `val_dataset` and `test_dataset`.
    """

    def create_sample_dataset(self, split: Split) -> SampleDataset:
        """Return a map-style Dataset of the images and targets of `split`."""
        raise NotImplementedError

    @property
    def train_dataset(self) -> SampleDataset:
        return self.create_sample_dataset("train")

    @property
    def val_dataset(self) -> SampleDataset:
        return self.create_sample_dataset("val")

    @property
    def test_dataset(self) -> SampleDataset:
        return self.create_sample_dataset("test")

    def setup(self, stage: str) -> None:
        """Read and validate the samples that `stage` uses, so that bad input is reported before it starts."""
        if stage == "fit":
            self.get_samples("train")
        self.get_samples("val" if stage in ("fit", "validate") else "test")

    def _get_running_trainer(self) -> Trainer | None:
        # Lightning leaves `self.trainer` set after a run has ended.
        trainer = self.trainer
        if trainer is None or trainer.state.status != TrainerStatus.RUNNING:
            return None
        return trainer if trainer.datamodule is self else None  # type: ignore[attr-defined]

    def _create_loader(self, split: Split, stage: Stage) -> DataLoader[Any]:
        trainer = self._get_running_trainer()
        dataset: BatchDataset
        if trainer is not None and isinstance(trainer.lightning_module, DatasetProvider):
            dataset = trainer.lightning_module.create_dataset(self.get_samples(split), stage)
        else:
            dataset = CollatedDataset(self.create_sample_dataset(split))

        is_training = stage == "train"
        # `seed_everything` sets this variable on every rank. Lightning's own samplers read it too.
        global_seed = int(os.environ.get("PL_GLOBAL_SEED", 0))
        sampler = DistributedBatchSampler(
            dataset,
            self.batch_size,
            shuffle_seed=global_seed if is_training else None,
            min_epoch_size=self.min_epoch_size if is_training else 0,
            num_replicas=1 if trainer is None else trainer.world_size,
            rank=0 if trainer is None else trainer.global_rank,
        )
        device = torch.device("cpu") if trainer is None else trainer.strategy.root_device
        return create_loader(dataset, sampler, device, self.num_workers, persistent_workers=is_training)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._create_loader("train", "train")

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._create_loader("val", "val") if self.val_samples else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._create_loader("test", "test")

    def predict_dataloader(self) -> DataLoader[Any]:
        return self._create_loader("test", "predict")
