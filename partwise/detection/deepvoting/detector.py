"""DeepVoting: voting on the whole image, rescaled by ScaleNet's estimate of the object's size."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from partwise.backbones import Backbone
from partwise.detection.base import DetectionOutput, VotingViews, to_uint8_images
from partwise.detection.deepvoting.head import VotingHead
from partwise.detection.deepvoting.likelihood_voting import LikelihoodVoting
from partwise.detection.deepvoting.scale import ScaleModel
from partwise.detection.deepvoting.single_concept import SingleConceptVoting
from partwise.detection.voting import Voting, VotingLayer
from partwise.detection.voting_detector import PartCandidates, VotingConfig, VotingDetector, to_index_tensor
from partwise.features.extraction import batch_by_size
from partwise.io.images import Size
from partwise.ops.resampling import crop_and_resize, get_image_boxes
from partwise.runtime.precision import autocast_to
from partwise.scenes import ObjectInstance
from partwise.transforms.crop import MAX_PIXELS, MIN_SIDE_PIXELS

VOTING_CLASSES: dict[str, type[Voting]] = {
    "learned": VotingLayer,
    "single": SingleConceptVoting,
    "likelihood": LikelihoodVoting,
}


class DeepVotingDetector(VotingDetector):
    """Detects the parts of the main object of each image.

    Args:
        backbone: Computes the features that concepts are matched against.
        scale: Estimates the object's size. It may share the backbone.
        parts: Each part's category id by its name, in the order of the head's channels.
        config: The head's shape and the decoding settings.
        voting_type: A key of `VOTING_CLASSES`.
    """

    head: VotingHead

    def __init__(
        self,
        backbone: Backbone,
        scale: ScaleModel,
        parts: Mapping[str, int | str],
        config: VotingConfig,
        voting_type: str = "learned",
    ) -> None:
        super().__init__(backbone, parts, config)
        self.scale = scale
        self.voting_type = voting_type
        self.head = VotingHead(backbone.channels, len(parts), config, VOTING_CLASSES[voting_type])

    @property
    def max_input_pixels(self) -> int:
        return MAX_PIXELS

    def get_scale_factors(self, instance: ObjectInstance) -> float:
        return self.config.object_size / instance.short_edge

    def _compute_input_sizes(self, image_sizes: Tensor, object_sizes: Tensor) -> list[Size]:
        """Apply `compute_scaled_size` to (B, 2) `image_sizes`, in tensor operations that can be exported."""
        stride = self.backbone.stride
        max_scales = (MAX_PIXELS / (image_sizes[:, 0] * image_sizes[:, 1])).sqrt()
        scales = (self.config.object_size / object_sizes).minimum(max_scales)
        min_cell_count = math.ceil(MIN_SIDE_PIXELS / stride)
        cell_counts = (image_sizes * scales[:, None] / stride).round().clamp_min(min_cell_count).long()
        input_sizes = []
        for column_count, row_count in cell_counts.tolist():
            torch._check(column_count >= min_cell_count)
            torch._check(row_count >= min_cell_count)
            input_sizes.append((column_count * stride, row_count * stride))
        return input_sizes

    def forward(self, images: Sequence[Tensor], object_sizes: Tensor | None = None) -> DetectionOutput:
        """Detect parts in (3, H, W) `images`. The (B,) `object_sizes`, in pixels, replace ScaleNet's estimates."""
        images = to_uint8_images(images)
        image_boxes = get_image_boxes(images)
        if object_sizes is None:
            object_sizes = self.scale(images)
        input_sizes = self._compute_input_sizes(image_boxes[:, 2:], object_sizes)
        weights = torch.ones_like(object_sizes)

        activations_by_image: dict[int, Tensor] = {}
        candidate_batches = []
        for batch_indices in batch_by_size(input_sizes, self.device):
            pixels = crop_and_resize([images[index] for index in batch_indices], input_sizes[batch_indices[0]])
            features = self.backbone(pixels)
            image_indices = to_index_tensor(batch_indices, self.device)
            windows = image_boxes[image_indices]
            with autocast_to(torch.float32, self.device):  # Half-precision votes would tie.
                activations = self.head(features)
                half_activations = activations.half()
                predict_deltas = partial(self.head.regression, activations)
                batch = self.decode_votes(half_activations, predict_deltas, windows, weights[image_indices], windows)
            candidate_batches.append(batch._replace(view_indices=image_indices[batch.view_indices]))
            activations_by_image.update(zip(batch_indices, half_activations.unbind(), strict=True))

        candidates = PartCandidates.concatenate(candidate_batches)
        all_indices = list(range(len(images)))
        peaks = torch.stack([candidates.view_indices, candidates.cell_indices], dim=1)
        views = VotingViews(
            [activations_by_image[index] for index in all_indices], image_boxes, weights, all_indices, peaks
        )
        return DetectionOutput(
            candidates.boxes,
            candidates.scores,
            candidates.labels,
            candidates.view_indices,
            object_sizes=object_sizes,
            views=views,
        )
