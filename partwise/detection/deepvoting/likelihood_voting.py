"""VT: voting by log-likelihood ratios (Wang, Xie, Zhang, Zhu, Xie and Yuille, BMVC 2017)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from partwise.detection.targets import PartAnnotations
from partwise.detection.voting import Voting, get_neighborhood
from partwise.ops import boxes as box_ops

NUM_BINS = 16
MAX_POSITIVE_COUNT = 400
NUM_NEGATIVES = 1000
MIN_NEGATIVE_DISTANCE_CELLS = 5
MASKED_VOTE = -1e4  # The clamp at zero removes it.
HISTOGRAM_SMOOTHING = 1e-2

Example = tuple[Tensor, int, int]  # An (H, W, V) activation map, a row and a column


def _sample_examples(
    activation_maps: Sequence[Tensor],
    annotations: Sequence[PartAnnotations],
    part_index: int,
    generator: torch.Generator,
) -> tuple[list[Example], list[Example]]:
    """Return the cells at a part's centers, and random cells that are far from them."""
    positives: list[Example] = []
    negatives: list[Example] = []
    negatives_per_map = math.ceil(NUM_NEGATIVES / len(activation_maps))
    for activations, (boxes, labels, difficult) in zip(activation_maps, annotations, strict=True):
        is_part = labels == part_index
        shape = torch.tensor(activations.shape[:2])
        center_cells = torch.from_numpy(box_ops.box_center(boxes[is_part])).floor().long().flip(1)
        is_inside = ((center_cells >= 0) & (center_cells < shape)).all(dim=1)
        is_positive = is_inside & torch.from_numpy(~difficult[is_part])
        positives += [(activations, row, column) for row, column in center_cells[is_positive].tolist()]

        random_cells = (torch.rand(negatives_per_map, 2, generator=generator) * shape).long()
        distances = (random_cells[:, None] - center_cells).abs().amax(dim=2)
        is_negative = (distances >= MIN_NEGATIVE_DISTANCE_CELLS).all(dim=1)
        negatives += [(activations, row, column) for row, column in random_cells[is_negative].tolist()]
    return positives[:MAX_POSITIVE_COUNT], negatives


def _gather_neighborhoods(examples: Sequence[Example], kernel_size: int, num_concepts: int) -> Tensor:
    """Return the (N, K K, V) activations around `examples`, or one row of zeros if there are none."""
    if not examples:
        return torch.zeros(1, kernel_size**2, num_concepts)
    return torch.stack([get_neighborhood(*example, kernel_size) for example in examples]).flatten(1, 2)


def _smooth_histograms(counts: Tensor) -> Tensor:
    """Blur (V, ...) histograms along their one or two axes, and normalize each to a sum of one."""
    bin_dims = tuple(range(1, counts.ndim))
    for dim in bin_dims:
        padded = F.pad(counts.transpose(dim, -1), (1, 1))
        counts = (padded[..., :-2] + 4 * padded[..., 1:-1] + padded[..., 2:]).transpose(dim, -1)
    return counts / counts.sum(bin_dims, keepdim=True).clamp_min(1e-9)


def _compute_histograms(activations: Tensor, max_activations: Tensor) -> Tensor:
    """Return the (V, NUM_BINS) distributions of (N, V) `activations`."""
    bin_indices = (activations / max_activations * (NUM_BINS - 1)).round().long()
    return _smooth_histograms(F.one_hot(bin_indices, NUM_BINS).sum(dim=0).float())


def _compute_offset_frequencies(neighborhoods: Tensor, kernel_size: int) -> Tensor:
    """Return how often each concept peaks at each offset, as (K K, V) multiples of the uniform frequency."""
    peak_activations, peak_offsets = neighborhoods.max(dim=1)
    counts = torch.zeros(neighborhoods.shape[2], kernel_size**2)
    counts.scatter_add_(1, peak_offsets.T, (peak_activations.T > 0).float())
    return _smooth_histograms(counts.view(-1, kernel_size, kernel_size)).flatten(1).T * kernel_size**2


class LikelihoodVoting(Voting):
    """Each supporting concept of a part gives its best vote, clamped at zero, and the votes are summed.

    A vote is the sum of a spatial term and an appearance term, which `fit` has weighted.

    Attributes:
        heatmaps: (K, K, V, S) log frequency of an offset, relative to the uniform one.
        ratios: (V, S, NUM_BINS) log-likelihood ratio of an activation, from zero to `max_activations`.
        max_activations: (V,) each concept's highest training activation.
        supporting: (V, S) whether a concept votes for a part.
    """

    ratios: Tensor
    max_activations: Tensor
    supporting: Tensor

    def __init__(self, num_concepts: int, num_parts: int, kernel_size: int) -> None:
        super().__init__(num_concepts, num_parts, kernel_size)
        self.register_buffer("heatmaps", torch.zeros(kernel_size, kernel_size, num_concepts, num_parts))
        self.register_buffer("bias", torch.zeros(num_parts))
        self.register_buffer("ratios", torch.zeros(num_concepts, num_parts, NUM_BINS))
        self.register_buffer("max_activations", torch.ones(num_concepts))
        self.register_buffer("supporting", torch.zeros(num_concepts, num_parts, dtype=torch.bool))

    def _interpolate_ratios(self, activations: Tensor, concept_indices: Tensor, part_indices: Tensor) -> Tensor:
        """Return the log-likelihood ratios of (..., N) `activations`, for N pairs of a concept and a part."""
        positions = (activations / self.max_activations[concept_indices]).clamp(max=1) * (NUM_BINS - 1)
        lower_bins = positions.long().clamp(max=NUM_BINS - 2)
        lower_ratios = self.ratios[concept_indices, part_indices, lower_bins]
        upper_ratios = self.ratios[concept_indices, part_indices, lower_bins + 1]
        return torch.lerp(lower_ratios, upper_ratios, positions - lower_bins).masked_fill(activations <= 0, MASKED_VOTE)

    def forward(self, activations: Tensor) -> Tensor:
        concept_indices, part_indices = self.supporting.nonzero().T
        kernel_size = len(self.heatmaps)
        radius = kernel_size // 2
        _, height, width, _ = activations.shape
        ratios = self._interpolate_ratios(activations[..., concept_indices], concept_indices, part_indices)
        padded_ratios = F.pad(ratios, (0, 0, radius, radius, radius, radius), value=MASKED_VOTE)
        spatial_terms = self.heatmaps[:, :, concept_indices, part_indices]

        best_votes = torch.zeros_like(ratios)
        for row in range(kernel_size):
            for column in range(kernel_size):
                votes = padded_ratios[:, row : row + height, column : column + width] + spatial_terms[row, column]
                best_votes = torch.maximum(best_votes, votes)
        return best_votes @ F.one_hot(part_indices, len(self.bias)).to(best_votes.dtype)

    def compute_votes(self, neighborhood: Tensor, part_index: int) -> Tensor:
        concept_indices = torch.arange(neighborhood.shape[2], device=self.bias.device)
        part_indices = torch.full_like(concept_indices, part_index)
        ratios = self._interpolate_ratios(neighborhood.to(self.bias.device), concept_indices, part_indices)
        candidate_votes = (ratios + self.heatmaps[..., part_index]).flatten(0, 1)
        best_votes, best_offsets = candidate_votes.max(dim=0)
        votes = torch.zeros_like(candidate_votes)
        votes[best_offsets, concept_indices] = best_votes.clamp_min(0) * self.supporting[:, part_index]
        return votes.view_as(neighborhood).to(neighborhood.device)

    def fit(
        self,
        activation_maps: Sequence[Tensor],
        annotations: Sequence[PartAnnotations],
        num_supporting: int,
        spatial_weight: float,
        seed: int,
    ) -> None:
        """Estimate all buffers from the (H, W, V) CPU `activation_maps` of training crops and their parts."""
        generator = torch.Generator().manual_seed(seed)
        kernel_size, _, num_concepts, num_parts = self.heatmaps.shape
        map_maxima = torch.stack([activations.amax(dim=(0, 1)) for activations in activation_maps])
        max_activations = map_maxima.amax(dim=0).clamp_min(1e-6)
        self.max_activations.copy_(max_activations)
        self.supporting.zero_()
        for part_index in range(num_parts):
            positive_examples, negative_examples = _sample_examples(activation_maps, annotations, part_index, generator)
            positives = _gather_neighborhoods(positive_examples, kernel_size, num_concepts)
            negatives = _gather_neighborhoods(negative_examples, kernel_size, num_concepts)

            frequencies = _compute_offset_frequencies(positives, kernel_size)
            is_frequent = frequencies > 1
            spatial_terms = torch.where(is_frequent, spatial_weight * frequencies.log(), MASKED_VOTE)
            self.heatmaps[..., part_index] = spatial_terms.view(kernel_size, kernel_size, -1)

            positive_density = _compute_histograms((positives * is_frequent).amax(dim=1), max_activations)
            negative_density = _compute_histograms((negatives * is_frequent).amax(dim=1), max_activations)
            ratios = ((positive_density + HISTOGRAM_SMOOTHING) / (negative_density + HISTOGRAM_SMOOTHING)).log()
            # A higher activation never counts less.
            self.ratios[:, part_index] = (1 - spatial_weight) * ratios.cummax(dim=1).values

            roc_aucs = (positive_density * (negative_density.cumsum(dim=1) - negative_density / 2)).sum(dim=1)
            self.supporting[roc_aucs.topk(min(num_supporting, num_concepts)).indices, part_index] = True
