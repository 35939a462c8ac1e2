"""The annotations of a detection sample as tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from partwise.ops import boxes as box_ops
from partwise.scenes import DetectionSample, get_part_boxes

Target = dict[str, Tensor]


def build_target(sample: DetectionSample, part_names: Sequence[str], trainable_only: bool = False) -> Target:
    """Return the target dict of an image with N parts and K objects, in the form of torchvision's detectors.

    Args:
        sample: The image.
        part_names: Label k stands for `part_names[k - 1]`. Label 0 is the background.
        trainable_only: Omit difficult parts and those without an area inside the image.

    Returns:
        `boxes` (N, 4), clipped to the image; `labels` (N,); `difficult` (N,); `occluded_fractions` (N,), NaN where
        unknown; `object_indices` (N,), the rows of `object_boxes` (K, 4); and the scalars `image_id` and `level`.
    """
    parts = sample.parts
    label_by_name = {name: label for label, name in enumerate(part_names, 1)}
    part_counts = [len(annotated_object.parts) for annotated_object in sample.objects]
    part_fields = {
        "boxes": torch.from_numpy(box_ops.clip_boxes(get_part_boxes(parts), sample.size)).float(),
        "labels": torch.tensor([label_by_name[part.name] for part in parts], dtype=torch.int64),
        "difficult": torch.tensor([part.difficult for part in parts], dtype=torch.bool),
        "occluded_fractions": torch.from_numpy(np.array([part.occluded_fraction for part in parts], np.float32)),
        "object_indices": torch.from_numpy(np.repeat(np.arange(len(part_counts)), part_counts)),
    }
    if trainable_only:
        boxes = part_fields["boxes"]
        keep_mask = (boxes[:, 2:] > boxes[:, :2]).all(dim=1) & ~part_fields["difficult"]
        part_fields = {key: values[keep_mask] for key, values in part_fields.items()}

    object_boxes = box_ops.as_boxes([annotated_object.box for annotated_object in sample.objects])
    return part_fields | {
        "object_boxes": torch.from_numpy(object_boxes).float(),
        "image_id": torch.tensor(sample.id),
        "level": torch.tensor(sample.level),
    }
