"""The label of each part after a horizontal flip, and a check that the training data agrees with it."""

import logging
import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from partwise.ops import boxes as box_ops
from partwise.scenes import ObjectInstance, get_part_boxes

OPPOSITE_SIDES = {"left": "right", "right": "left", "l": "r", "r": "l"}
SIDE_PATTERN = re.compile(r"left|right|(?<![a-z])[lr]", re.IGNORECASE)  # PASCAL-Part has `leye` and `reye`.
MAX_COMPARED_OBJECTS = 400
MAX_POSITION_ERROR = 0.3  # A fraction of the object's box. A part that is this far off counts as a missing one.
MAX_EXCESS_ERROR = 0.35
MAX_STANDARD_ERRORS = 3

log = logging.getLogger("partwise")


def get_flip_label_map(part_names: Sequence[str]) -> dict[str, str]:
    """Map each name to that of the same part on the other side, or to itself."""
    name_by_lowercase = {name.lower(): name for name in part_names}

    def get_opposite_name(name: str) -> str:
        for match in SIDE_PATTERN.finditer(name):
            swapped_name = name[: match.start()] + OPPOSITE_SIDES[match[0].lower()] + name[match.end() :]
            if swapped_name.lower() in name_by_lowercase:
                return name_by_lowercase[swapped_name.lower()]
        return name

    return {name: get_opposite_name(name) for name in part_names}


def _compute_layout(instance: ObjectInstance, part_names: Sequence[str]) -> NDArray[np.float64]:
    """Return the (S, 2) mean position of each part as a fraction of the object's box; NaN for a missing part."""
    centers = box_ops.box_center(get_part_boxes(instance.parts))
    positions = (centers - instance.box[:2]) / box_ops.box_size(instance.box)
    membership = np.array(
        [[part.name == name and not part.difficult for part in instance.parts] for name in part_names], float
    )
    with np.errstate(invalid="ignore"):
        return membership @ positions / membership.sum(1, keepdims=True)


def _compute_layout_errors(layouts: NDArray[np.float64], real_layouts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (N, S) error of each part, from 0 to 1, against the most similar real layout of another object."""
    nearest_errors = []
    for layout_index, layout in enumerate(layouts):
        other_layouts = np.delete(real_layouts, layout_index, axis=0)
        errors = np.minimum(np.linalg.norm(other_layouts - layout, axis=2) / MAX_POSITION_ERROR, 1)
        is_missing_in_one = np.isnan(other_layouts[..., 0]) != np.isnan(layout[:, 0])
        errors = np.where(np.isnan(errors), is_missing_in_one, errors)
        nearest_errors.append(errors[errors.sum(1).argmin()])
    return np.array(nearest_errors)


def infer_flip_label_map(instances: Sequence[ObjectInstance]) -> dict[str, str] | None:
    """Return each part's name after a flip, or None if flipped images would have wrong labels.

    A name such as `driver door` does not show that the part has a side, so flipped layouts must resemble real ones.
    """
    part_names = sorted({part.name for instance in instances for part in instance.parts})
    label_map = get_flip_label_map(part_names)
    annotated_instances = [instance for instance in instances if instance.parts]
    if len(annotated_instances) < 3:
        return None

    step = math.ceil(len(annotated_instances) / MAX_COMPARED_OBJECTS)
    real_layouts = np.array([_compute_layout(instance, part_names) for instance in annotated_instances[::step]])
    opposite_indices = [part_names.index(label_map[name]) for name in part_names]
    flipped_layouts = real_layouts[:, opposite_indices] * [-1, 1] + [1, 0]
    baseline_errors = _compute_layout_errors(real_layouts, real_layouts)
    excess_errors = _compute_layout_errors(flipped_layouts, real_layouts) - baseline_errors

    for part_index, name in enumerate(part_names):
        is_present = ~np.isnan(flipped_layouts[:, part_index, 0])
        part_errors = excess_errors[is_present, part_index]
        if len(part_errors) <= 2:
            continue
        standard_error = part_errors.std() / np.sqrt(len(part_errors))
        if part_errors.mean() > max(MAX_EXCESS_ERROR, MAX_STANDARD_ERRORS * standard_error):
            log.info("Training without horizontal flips, which would put '%s' on the wrong side", name)
            return None
    return label_map
