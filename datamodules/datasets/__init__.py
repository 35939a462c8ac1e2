"""Datasets of image tensors, and the sampler that batches them."""

from datamodules.datasets.categorization import CategorizationDataset, ImageTransform, create_default_transform
from datamodules.datasets.collation import CollatedDataset, SampleDataset
from datamodules.datasets.detection import DetectionDataset
from datamodules.datasets.sampler import DistributedBatchSampler

__all__ = [
    "CategorizationDataset",
    "CollatedDataset",
    "DetectionDataset",
    "DistributedBatchSampler",
    "ImageTransform",
    "SampleDataset",
    "create_default_transform",
]
