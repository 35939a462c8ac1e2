"""The interface of the object that `partwise.load` returns."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import nn

from partwise.inference.batching import ImageBatch, ImageInputs, map_image_batches


class Predictor[M: nn.Module, R]:
    """Decodes image files, calls a network on their tensors, and builds one result object for each image.

    Attributes:
        model: The network.
        can_explain: Whether the results have a working `explain` method.
    """

    can_explain = False

    def __init__(self, model: M) -> None:
        self.model = model

    @property
    def device(self) -> torch.device:
        return self.model.device  # type: ignore[return-value]

    def to(self, device: str | torch.device) -> Self:
        self.model.to(device)
        return self

    def predict_batch(self, batch: ImageBatch) -> list[R]:
        raise NotImplementedError

    def stream(self, pictures: ImageInputs) -> Iterator[list[R]]:
        """Yield the results in batches, so that memory does not grow with the number of images."""
        return map_image_batches(self.predict_batch, pictures, self.device)

    def __call__(self, pictures: ImageInputs) -> list[R]:
        """Return one result for each path or PIL image."""
        return [result for results in self.stream(pictures) for result in results]
