"""Datasets that return whole tensor batches, and the DataLoader that runs them in worker processes."""

from partwise.data.batch_dataset import BatchDataset, BatchRequest, DatasetProvider, Stage
from partwise.data.loader import create_loader, get_default_worker_count

__all__ = ["BatchDataset", "BatchRequest", "DatasetProvider", "Stage", "create_loader", "get_default_worker_count"]
