"""The validation, test and prediction batches of the detectors and of ScaleNet."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from partwise.data import BatchDataset, BatchRequest
from partwise.data.targets import Target, build_target
from partwise.scenes import DetectionSample
from partwise.transforms.input_image import InputScale, prepare_input_image


class EvaluationBatch(NamedTuple):
    """(3, H, W) uint8 images, their targets in the original images' pixels, and the scale between the two."""

    images: list[Tensor]
    targets: list[Target]
    scales: list[InputScale]


class EvaluationDataset(BatchDataset):
    """Prepares images as a predictor does, so that a test scores what `partwise predict` returns."""

    def __init__(self, samples: Sequence[DetectionSample], part_names: Sequence[str], max_input_pixels: int) -> None:
        self.samples = samples
        self.part_names = part_names
        self.max_input_pixels = max_input_pixels

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, request: BatchRequest) -> EvaluationBatch:
        batch = EvaluationBatch([], [], [])
        for index in request.indices:
            sample = self.samples[index]
            image, scale = prepare_input_image(sample.load_image(), self.max_input_pixels)
            batch.images.append(image)
            batch.targets.append(build_target(sample, self.part_names))
            batch.scales.append(scale)
        return batch
