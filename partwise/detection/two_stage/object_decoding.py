"""Clustering of the locator's per-cell boxes into objects, for a batch of images at once."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torchvision.ops import box_iou

from partwise.detection.two_stage.locator import PRECISION_EXPONENT
from partwise.ops.box_coder import clip_to_boxes

MAX_VOTERS = 400
MIN_VOTER_PROBABILITY = 0.2
PROBABILITY_EXPONENT = 6
CLUSTER_IOU = 0.2
CLUSTER_ITERATIONS = 3
NUM_SCORING_VOTERS = 3
MIN_CLUSTER_SCORE = 0.25  # Of every object but an image's first
DUPLICATE_OVERLAP = 0.6
MIN_DUPLICATE_AREA_FRACTION = 1 / 8


class Voters(NamedTuple):
    """The cells that vote for objects, by descending probability. M is `MAX_VOTERS`.

    Attributes:
        probabilities: (B, M) probability that the cell shows an object.
        boxes: (B, M, 4) its predicted box.
        log_errors: (B, M, 4) log of each edge's expected error.
        is_valid: (B, M) False for padding.
    """

    probabilities: Tensor
    boxes: Tensor
    log_errors: Tensor
    is_valid: Tensor

    @classmethod
    def concatenate(cls, batches: Sequence[Self], order: Tensor) -> Self:
        return cls(*(torch.cat(field_values)[order] for field_values in zip(*batches, strict=True)))


class ScoredBoxes(NamedTuple):
    """(B, C, 4) boxes, (B, C) scores in [0, 1], and a (B, C) mask. The first box of each image is valid."""

    boxes: Tensor
    scores: Tensor
    is_valid: Tensor


def select_voters(probabilities: Tensor, boxes: Tensor, log_errors: Tensor) -> Voters:
    """Subsample the probable ones of (B, N) cells evenly by rank. Every image keeps at least one."""
    thresholds = (probabilities.amax(dim=1, keepdim=True) / 2).clamp_max(MIN_VOTER_PROBABILITY)
    counts = (probabilities > thresholds).sum(dim=1, keepdim=True).clamp_min(1)
    ranks = torch.arange(MAX_VOTERS, device=counts.device) * ((counts + MAX_VOTERS - 1) // MAX_VOTERS)
    cell_indices = probabilities.argsort(dim=1, descending=True).gather(1, ranks.minimum(counts - 1))
    edge_indices = cell_indices[..., None].expand(-1, -1, 4)
    return Voters(
        probabilities.gather(1, cell_indices) + 1e-9,
        boxes.gather(1, edge_indices),
        log_errors.gather(1, edge_indices),
        ranks < counts,
    )


def _compute_cluster_scores(probabilities: Tensor, is_member: Tensor) -> Tensor:
    """Return the (B,) mean probability of the three most probable members. A missing member counts as zero."""
    is_scoring = is_member & (is_member.long().cumsum(dim=1) <= NUM_SCORING_VOTERS)
    return (probabilities * is_scoring).sum(dim=1) / NUM_SCORING_VOTERS


def cluster_boxes(voters: Voters, edge_quantile_offset: float = 0.0, first_only: bool = False) -> ScoredBoxes:
    """Greedily group the voters whose boxes agree, starting with the best-supported box.

    Args:
        voters: The cells of B images.
        edge_quantile_offset: A cluster's edge is the weighted quantile this far outward from its members' median.
        first_only: Return one cluster for each image, without any host synchronization.
    """
    probabilities, boxes, log_errors, is_unassigned = voters
    log_weights = PROBABILITY_EXPONENT * probabilities.log()[..., None] - PRECISION_EXPONENT * log_errors
    sorted_edges, edge_order = boxes.sort(dim=1)
    voter_indices = torch.arange(MAX_VOTERS, device=boxes.device)
    is_far_edge = torch.arange(4, device=boxes.device) >= 2
    quantiles = 0.5 + edge_quantile_offset * (2 * is_far_edge.float() - 1)
    pairwise_ious = box_iou(boxes, boxes)

    clusters = []
    while True:
        support = (pairwise_ious @ (probabilities * is_unassigned)[..., None])[..., 0] * is_unassigned
        seed_indices = support.argmax(dim=1, keepdim=True)
        cluster_box = boxes.gather(1, seed_indices[..., None].expand(-1, -1, 4))
        for _ in range(CLUSTER_ITERATIONS):
            is_overlapping = box_iou(cluster_box, boxes)[:, 0] > CLUSTER_IOU
            is_member = (is_unassigned & is_overlapping) | (voter_indices == seed_indices)
            weights = log_weights.masked_fill(~is_member[..., None], -torch.inf).softmax(dim=1)
            cumulative_weights = weights.gather(1, edge_order).cumsum(dim=1)
            cluster_box = sorted_edges.gather(1, (cumulative_weights < quantiles).sum(dim=1, keepdim=True))
        scores = _compute_cluster_scores(probabilities, is_member)
        clusters.append((cluster_box[:, 0], scores, is_unassigned.any(dim=1)))

        is_unassigned = is_unassigned & ~is_member
        if first_only or not (_compute_cluster_scores(probabilities, is_unassigned) >= MIN_CLUSTER_SCORE).any():
            return ScoredBoxes(*(torch.stack(field_values, dim=1) for field_values in zip(*clusters, strict=True)))


def _compute_areas(boxes: Tensor) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def suppress_duplicates(objects: ScoredBoxes, min_score: float) -> Tensor:
    """Return the (B, C) mask of each image's first box, and of the later ones that reach `min_score` and are new.

    A box is not new if it mostly overlaps an earlier kept one. A much smaller box may be an object in front of it.
    """
    boxes, scores, is_valid = objects
    areas = _compute_areas(boxes)
    keep_masks = [is_valid[:, 0]]
    for index in range(1, boxes.shape[1]):
        earlier_areas = areas[:, :index]
        intersections = _compute_areas(clip_to_boxes(boxes[:, :index], boxes[:, index, None]))
        is_overlapping = intersections > DUPLICATE_OVERLAP * earlier_areas.minimum(areas[:, index, None])
        is_large = intersections > MIN_DUPLICATE_AREA_FRACTION * earlier_areas
        is_duplicate = (is_overlapping & is_large & torch.stack(keep_masks, dim=1)).any(dim=1)
        keep_masks.append(is_valid[:, index] & (scores[:, index] >= min_score) & ~is_duplicate)
    return torch.stack(keep_masks, dim=1)


def decode_objects(voters: Voters, max_objects: int, edge_quantile_offset: float = 0.0) -> ScoredBoxes:
    """Return the distinct objects of each image, the best-supported first. At most `max_objects` are valid."""
    clusters = cluster_boxes(voters, edge_quantile_offset, first_only=max_objects == 1)
    keep_mask = suppress_duplicates(clusters, MIN_CLUSTER_SCORE)
    return clusters._replace(is_valid=keep_mask & (keep_mask.long().cumsum(dim=1) <= max_objects))
