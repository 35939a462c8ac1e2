"""The decomposition of a category's score among the parts and the image regions that they match."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.categorization.part_bank import PartBank
from partwise.ops import boxes as box_ops
from partwise.visualization.explanations import RegionCue, draw_explanation

DEFAULT_NUM_REGIONS = 5
MIN_CLUSTER_IOU = 0.3


class Region(NamedTuple):
    """A cluster of parts whose best matches overlap.

    Attributes:
        box: `xyxy` of the best match of `part`.
        contribution: The sum of the contributions of `part_ids`.
        part: The part with the largest contribution of the same sign as that sum.
        part_ids: The indices of the parts in the cluster.
    """

    box: list[float]
    contribution: float
    part: int
    part_ids: list[int]


@dataclass(frozen=True)
class CategoryExplanation:
    """`score` equals `bias` + `whole_image` + the sum of `contributions`.

    Attributes:
        category: The explained category.
        score: The category's score in the prediction.
        bias: The score of an average training image.
        whole_image: The contribution of the global feature.
        contributions: (S,) the contribution of each part.
        responses: (S,) the response of each part.
        boxes: (S, 4) each part's best match, as `xyxy` in pixels of the EXIF-transposed image.
        parts: The model's parts, with their sources and thumbnails.
    """

    category: str
    score: float
    bias: float
    whole_image: float
    contributions: NDArray[np.float64]
    responses: NDArray[np.float32]
    boxes: NDArray[np.float32]
    parts: PartBank = field(repr=False)
    _load_image: Callable[[], Image.Image] = field(repr=False)

    @property
    def present(self) -> NDArray[np.bool_]:
        """(S,) whether each response exceeds its training mean. An absent part's contribution has no location."""
        return self.responses > self.parts.mean_response.cpu().numpy()

    def regions(self) -> list[Region]:
        """Cluster the present parts by their best matches, in descending order of absolute contribution."""
        boxes = self.boxes.astype(float)
        remaining_indices = np.flatnonzero(self.present & (self.contributions != 0))
        magnitudes = np.abs(self.contributions[remaining_indices])
        remaining_indices = remaining_indices[np.argsort(-magnitudes, kind="stable")]

        regions = []
        while len(remaining_indices):
            is_in_cluster = box_ops.box_iou(boxes[remaining_indices[0]], boxes[remaining_indices]) >= MIN_CLUSTER_IOU
            is_in_cluster[0] = True  # An empty box has an IoU of 0 with itself.
            part_indices = remaining_indices[is_in_cluster]
            remaining_indices = remaining_indices[~is_in_cluster]
            contribution = float(self.contributions[part_indices].sum())
            main_part = int(part_indices[np.argmax(self.contributions[part_indices] * contribution)])
            regions.append(Region(boxes[main_part].tolist(), contribution, main_part, part_indices.tolist()))
        return sorted(regions, key=lambda region: -abs(region.contribution))

    def _get_remaining_terms(self, omitted_regions: list[Region]) -> dict[str, float]:
        return {
            "other_regions": sum(region.contribution for region in omitted_regions),
            "absent_parts": float(self.contributions[~self.present].sum()),
            "whole_image": self.whole_image,
            "bias": self.bias,
        }

    def to_dict(self, num_regions: int = DEFAULT_NUM_REGIONS) -> dict[str, Any]:
        """Return JSON values. The contributions of the `num_regions` regions and four other terms sum to the score."""
        regions = self.regions()
        region_records = [
            {
                "bbox": box_ops.to_xywh(np.array(region.box)).tolist(),
                "contribution": region.contribution,
                "num_parts": len(region.part_ids),
                "part": region.part,
                "source": self.parts.sources[region.part].file_name,
                "source_labels": self.parts.sources[region.part].labels,
            }
            for region in regions[:num_regions]
        ]
        remaining_terms = self._get_remaining_terms(regions[num_regions:])
        return {"category": self.category, "score": self.score, "regions": region_records, **remaining_terms}

    def figure(self, num_regions: int = DEFAULT_NUM_REGIONS, image: Image.Image | None = None) -> Image.Image:
        """Draw the top `num_regions` regions beside their parts. Passing `image` avoids decoding it."""
        regions = self.regions()
        cues = [
            RegionCue(
                np.array(region.box),
                region.contribution,
                len(region.part_ids),
                self.parts.get_thumbnail(region.part),
                ", ".join(self.parts.sources[region.part].labels),
            )
            for region in regions[:num_regions]
        ]
        remaining_terms = self._get_remaining_terms(regions[num_regions:])
        return draw_explanation(image or self._load_image(), self.category, self.score, cues, remaining_terms)
