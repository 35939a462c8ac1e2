"""Inference through torchvision's RPN and RoI heads, with an NMS that `torch.export` can trace."""

import torch
from torch import Tensor
from torchvision.models.detection.image_list import ImageList
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork, concat_box_prediction_layers
from torchvision.ops import clip_boxes_to_image

from partwise.ops.peaks import nms_by_group

MIN_BOX_SIDE_PIXELS = 1e-2


def _has_min_side(boxes: Tensor, min_side: float) -> Tensor:
    return (boxes[..., 2] - boxes[..., 0] >= min_side) & (boxes[..., 3] - boxes[..., 1] >= min_side)


def _select_by_nms(boxes: Tensor, scores: Tensor, groups: Tensor, is_valid: Tensor, iou_threshold: float) -> Tensor:
    valid_indices = is_valid.nonzero()[:, 0]
    return valid_indices[
        nms_by_group(boxes[valid_indices], scores[valid_indices], groups[valid_indices], iou_threshold)
    ]


def propose_regions(rpn: RegionProposalNetwork, images: ImageList, features: dict[str, Tensor]) -> Tensor:
    """Return (B, P, 4) proposals for images of one size. The last one repeats if NMS leaves fewer than P."""
    feature_maps = list(features.values())
    logit_maps, delta_maps = rpn.head(feature_maps)
    anchor_counts = [logit_map[0].numel() for logit_map in logit_maps]
    logits, deltas = concat_box_prediction_layers(logit_maps, delta_maps)
    batch_size = len(images.image_sizes)
    all_boxes = rpn.box_coder.decode(deltas, rpn.anchor_generator(images, feature_maps)).view(batch_size, -1, 4)
    all_logits = logits.view(batch_size, -1)
    all_levels = torch.cat(
        [torch.full((count,), level, device=logits.device) for level, count in enumerate(anchor_counts)]
    )

    proposals = []
    for image_index, anchor_indices in enumerate(rpn._get_top_n_idx(all_logits, anchor_counts)):
        boxes = clip_boxes_to_image(all_boxes[image_index, anchor_indices], images.image_sizes[image_index])
        scores = all_logits[image_index, anchor_indices].sigmoid()
        is_valid = _has_min_side(boxes, rpn.min_size)
        keep_indices = _select_by_nms(boxes, scores, all_levels[anchor_indices], is_valid, rpn.nms_thresh)
        ranks = torch.arange(rpn.post_nms_top_n(), device=boxes.device).clamp_max(keep_indices.shape[0] - 1)
        proposals.append(boxes[keep_indices[ranks]])
    return torch.stack(proposals)


def classify_regions(
    heads: RoIHeads, images: ImageList, features: dict[str, Tensor], proposals: list[Tensor]
) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return the boxes, scores and 0-based labels of each image's detections, by descending score."""
    logits, deltas = heads.box_predictor(heads.box_head(heads.box_roi_pool(features, proposals, images.image_sizes)))
    proposal_counts = [len(image_proposals) for image_proposals in proposals]
    boxes_by_image = heads.box_coder.decode(deltas, proposals)[:, 1:].split(proposal_counts)
    scores_by_image = logits.softmax(dim=1)[:, 1:].split(proposal_counts)

    detections = []
    for class_boxes, class_scores, size in zip(boxes_by_image, scores_by_image, images.image_sizes, strict=True):
        boxes = clip_boxes_to_image(class_boxes.flatten(0, 1), size)
        scores = class_scores.flatten()
        labels = torch.arange(class_scores.shape[1], device=scores.device).expand_as(class_scores).flatten()
        is_valid = (scores > heads.score_thresh) & _has_min_side(boxes, MIN_BOX_SIDE_PIXELS)
        keep_indices = _select_by_nms(boxes, scores, labels, is_valid, heads.nms_thresh)[: heads.detections_per_img]
        detections.append((boxes[keep_indices], scores[keep_indices], labels[keep_indices]))
    return detections
