from dataclasses import replace

import numpy as np
import torch

from partwise.data.targets import build_target
from partwise.scenes import AnnotatedObject, Part
from tests.helpers import make_detection_sample

PART_NAMES = ["door", "wheel"]


def create_two_object_sample():
    first_parts = (Part("wheel", (-10, 20, 30, 60), occluded_fraction=0.5), Part("door", (40, 20, 60, 60), True))
    second_parts = (Part("door", (210, 0, 230, 20)), Part("wheel", (120, 20, 150, 50), occluded_fraction=None))
    objects = (
        AnnotatedObject(np.array([0.0, 0, 90, 90]), first_parts),
        AnnotatedObject(np.array([100.0, 0, 200, 90]), second_parts),
    )
    return replace(make_detection_sample(size=(200, 150), level=2, id=7), objects=objects)


def test_build_target_lists_clipped_parts_of_all_objects():
    expected = {
        "boxes": torch.tensor([[0.0, 20, 30, 60], [40, 20, 60, 60], [200, 0, 200, 20], [120, 20, 150, 50]]),
        "labels": torch.tensor([2, 1, 1, 2]),
        "difficult": torch.tensor([False, True, False, False]),
        "occluded_fractions": torch.tensor([0.5, 0, 0, torch.nan]),
        "object_indices": torch.tensor([0, 0, 1, 1]),
        "object_boxes": torch.tensor([[0.0, 0, 90, 90], [100, 0, 200, 90]]),
        "image_id": torch.tensor(7),
        "level": torch.tensor(2),
    }

    torch.testing.assert_close(build_target(create_two_object_sample(), PART_NAMES), expected, equal_nan=True)


def test_build_target_trainable_only_omits_difficult_and_empty_parts():
    target = build_target(create_two_object_sample(), PART_NAMES, trainable_only=True)

    assert target["boxes"].tolist() == [[0, 20, 30, 60], [120, 20, 150, 50]]
    assert target["object_indices"].tolist() == [0, 1]


def test_build_target_of_negative_image_has_empty_tensors():
    target = build_target(make_detection_sample(object_box=None), PART_NAMES)

    assert target["boxes"].shape == target["object_boxes"].shape == (0, 4)
    assert target["labels"].dtype == target["object_indices"].dtype == torch.int64
