"""Faster R-CNN's training batches, which are augmented anew at every step."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partwise.data import BatchDataset, BatchRequest
from partwise.detection.faster_rcnn.detector import get_input_size
from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.scenes import ObjectInstance, get_part_boxes
from partwise.transforms.augmented_sample import AugmentedSample
from partwise.transforms.augmenter import Augmenter

LOG_ASPECT_FACTOR_RANGE = (0.0, 0.5)
LOG_SCALE_RANGE = (-0.3, 0.05)
SIZE_MULTIPLE = 32


class AugmentedImageDataset(BatchDataset):
    """A batch is (B, 3, H, W) uint8 full views of one random size, and their targets as torchvision takes them."""

    def __init__(self, augmenter: Augmenter, part_names: Sequence[str], short_edge: int) -> None:
        self.augmenter = augmenter
        self.labels = {name: label for label, name in enumerate(part_names, 1)}
        self.short_edge = short_edge

    def __len__(self) -> int:
        return len(self.augmenter.instances)

    def _sample_size(self, instances: Sequence[ObjectInstance], rng: np.random.Generator) -> Size:
        input_sizes = [get_input_size(instance.sample.size, self.short_edge) for instance in instances]
        log_size = np.log(input_sizes).mean(axis=0)
        log_size[0] += rng.uniform(*LOG_ASPECT_FACTOR_RANGE)
        log_size += rng.uniform(*LOG_SCALE_RANGE)
        width, height = (SIZE_MULTIPLE * np.round(np.exp(log_size) / SIZE_MULTIPLE).clip(min=2)).astype(int).tolist()
        return width, height

    def _build_target(self, sample: AugmentedSample) -> dict[str, Tensor]:
        parts = [part for part in sample.parts if part.name in self.labels and not part.difficult]
        boxes = box_ops.clip_boxes(get_part_boxes(parts), sample.size)
        labels = np.array([self.labels[part.name] for part in parts], np.int64)
        keep_mask = (box_ops.box_size(boxes) >= 1).all(axis=1)
        return {"boxes": torch.from_numpy(boxes[keep_mask]).float(), "labels": torch.from_numpy(labels[keep_mask])}

    def __getitem__(self, request: BatchRequest) -> tuple[Tensor, list[dict[str, Tensor]]]:
        rng = np.random.default_rng(request.seed)
        instances = [self.augmenter.instances[index] for index in request.indices]
        size = self._sample_size(instances, rng)
        samples = [self.augmenter.sample_full_view(instance, size, rng) for instance in instances]
        pixels = np.stack([np.asarray(self.augmenter.render(sample)) for sample in samples])
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), [self._build_target(sample) for sample in samples]
