"""The selected parts: their detectors, thumbnails and source regions."""

import io
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from partwise.categorization.candidates.pool import CandidatePool
from partwise.categorization.lazy_buffers import LazyBufferModule
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.runtime.threads import map_in_threads
from partwise.scenes import CategorizationSample

THUMBNAIL_JPEG_QUALITY = 85


class PartSource(NamedTuple):
    """The training region from which a part was taken.

    Attributes:
        file_name: The image's file name, without its directories.
        labels: The image's categories.
        box: `xyxy` in that image.
        object_overlap: The largest fraction of `box` inside one annotated object; None if the image has no objects.
        object_category: That object's category; None if the overlap is 0 or None.
    """

    file_name: str
    labels: Sequence[str]
    box: Sequence[float]
    object_overlap: float | None
    object_category: str | None

    @classmethod
    def from_sample(cls, sample: CategorizationSample, box: Boxes) -> Self:
        object_overlap = None
        object_category = None
        if sample.objects:
            object_boxes = box_ops.as_boxes([annotation.box for annotation in sample.objects])
            overlaps = box_ops.box_intersection(box, object_boxes) / box_ops.box_area(box)
            # Among nested objects that all contain the part, the smallest is the most specific.
            tied_indices = np.flatnonzero(overlaps >= overlaps.max() - 1e-9)
            object_index = tied_indices[box_ops.box_area(object_boxes[tied_indices]).argmin()]
            object_overlap = min(float(overlaps[object_index]), 1.0)
            if object_overlap > 0:
                object_category = sample.objects[object_index].name
        return cls(Path(sample.path).name, list(sample.labels), box.tolist(), object_overlap, object_category)


class PartBank(LazyBufferModule):
    """S parts. They work without the training data, but their thumbnails contain crops of it."""

    buffer_names = ("detectors", "background_mean", "mean_response", "thumbnail_bytes", "thumbnail_offsets")

    detectors: Tensor  # (S, D)
    background_mean: Tensor  # (D,) subtracted from region features before the detectors are applied
    mean_response: Tensor  # (S,) over the training images
    thumbnail_bytes: Tensor  # The concatenated JPEG files
    thumbnail_offsets: Tensor  # (S + 1,)

    def __init__(self, sources: Sequence[PartSource] = (), **buffers: Tensor) -> None:
        super().__init__(**buffers)
        self.sources = sources

    def __len__(self) -> int:
        return len(self.sources)

    def get_thumbnail(self, part_index: int) -> Image.Image:
        start, stop = self.thumbnail_offsets[part_index : part_index + 2].tolist()
        jpeg_bytes = self.thumbnail_bytes[start:stop].cpu().numpy().tobytes()
        return Image.open(io.BytesIO(jpeg_bytes)).convert("RGB")


class PartBankBuilder:
    """Builds a `PartBank` from a pool's candidates. It caches thumbnails, since boosting only extends a selection.

    Args:
        pool: The candidates.
        render_thumbnail: Maps an image and a (4,) box to the thumbnail of that region.
    """

    def __init__(self, pool: CandidatePool, render_thumbnail: Callable[[Image.Image, Boxes], Image.Image]) -> None:
        self.pool = pool
        self.render_thumbnail = render_thumbnail
        self._thumbnails: dict[int, bytes] = {}

    def _get_source_sample(self, candidate_index: int) -> CategorizationSample:
        return self.pool.samples[self.pool.candidates.sample_indices[candidate_index]]

    def _encode_thumbnails(self, candidate_indices: list[int]) -> None:
        """Cache the thumbnails of candidates that have the same source sample."""
        image = self._get_source_sample(candidate_indices[0]).load()
        for candidate_index in candidate_indices:
            thumbnail = self.render_thumbnail(image, self.pool.candidates.boxes[candidate_index])
            jpeg_file = io.BytesIO()
            thumbnail.save(jpeg_file, "JPEG", quality=THUMBNAIL_JPEG_QUALITY)
            self._thumbnails[candidate_index] = jpeg_file.getvalue()

    def build(self, selected_indices: Tensor) -> PartBank:
        """Return the bank of the (S,) sorted candidates in `selected_indices`, on the pool's device."""
        candidates = self.pool.candidates
        candidate_indices = selected_indices.tolist()
        missing_by_sample = defaultdict(list)
        for candidate_index in candidate_indices:
            if candidate_index not in self._thumbnails:
                missing_by_sample[candidates.sample_indices[candidate_index]].append(candidate_index)
        map_in_threads(self._encode_thumbnails, missing_by_sample.values())

        thumbnails = [self._thumbnails[index] for index in candidate_indices]
        sources = [
            PartSource.from_sample(self._get_source_sample(index), candidates.boxes[index])
            for index in candidate_indices
        ]
        part_bank = PartBank(
            sources,
            detectors=self.pool.load_detectors(selected_indices),
            background_mean=self.pool.background.mean.clone(),
            mean_response=self.pool.load_responses(selected_indices).mean(dim=1),
            thumbnail_bytes=torch.tensor(np.frombuffer(b"".join(thumbnails), np.uint8)),
            thumbnail_offsets=torch.tensor([0, *map(len, thumbnails)]).cumsum(dim=0),
        )
        return part_bank.to(self.pool.device)
