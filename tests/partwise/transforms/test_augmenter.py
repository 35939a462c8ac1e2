import pickle
from dataclasses import replace

import numpy as np
import pytest

from partwise.ops import boxes as box_ops
from partwise.transforms.augmenter import Augmenter
from partwise.transforms.pasting import render_occlusion_mask

VIEW_KINDS = ["object_crop", "full_view", "mosaic"]


def sample_view(augmenter, kind, instance, seed):
    rng = np.random.default_rng(seed)
    if kind == "object_crop":
        return augmenter.sample_object_crop(instance, (90, 80), lambda box: box + 9 * np.array([-1, -1, 1, 1]), rng)
    if kind == "full_view":
        return augmenter.sample_full_view(instance, (150, 100), rng)
    return augmenter.sample_mosaic(instance, (300, 200), 40, rng)


@pytest.fixture(scope="module")
def occluding_augmenter(instances):
    return Augmenter(instances, occlusion_probability=1, flip=True)


@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_augmenter_transforms_boxes_and_side_labels_with_pixels(instances, kind):
    augmenter = Augmenter(instances, occlusion_probability=0, flip=True)
    augmenter.color_jitter = lambda image, seed: image
    for instance in instances:
        sample = sample_view(augmenter, kind, instance, seed=instance.index)
        image = augmenter.render(sample)

        assert not sample.occluders
        assert len(sample.parts) == 3 * len(sample.object_boxes) > 0
        for part_index, part in enumerate(sample.parts):
            x, y = box_ops.box_center(box_ops.clip_boxes(np.array(part.box), sample.size)).astype(int).tolist()
            assert image.getpixel((x, y)) == ((255, 0, 0) if "lamp" in part.name else (0, 0, 255))
            if "lamp" in part.name:
                object_center_x = box_ops.box_center(sample.object_boxes[part_index // 3])[0]
                assert (x < object_center_x) == ("left" in part.name)


@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_augmenter_image_depends_only_on_seed_after_pickling(instances, occluding_augmenter, kind):
    def render(augmenter, seed):
        return augmenter.render(sample_view(augmenter, kind, instances[0], seed)).tobytes()

    unpickled_augmenter = pickle.loads(pickle.dumps(occluding_augmenter))
    assert render(occluding_augmenter, 0) == render(unpickled_augmenter, 0) != render(occluding_augmenter, 1)


@pytest.mark.parametrize("kind", VIEW_KINDS)
def test_augmenter_occluders_change_only_masked_pixels(instances, occluding_augmenter, kind):
    sample = sample_view(occluding_augmenter, kind, instances[0], seed=0)
    placements = [occluder.placement for occluder in sample.occluders]
    is_occluded = np.asarray(render_occlusion_mask(placements, sample.size)) > 0

    occluded_pixels = np.asarray(occluding_augmenter.render(sample))
    unoccluded_pixels = np.asarray(occluding_augmenter.render(replace(sample, occluders=[])))

    is_changed = (occluded_pixels != unoccluded_pixels).any(axis=2)
    assert is_changed[is_occluded].mean() > 0.95
    assert is_changed[~is_occluded].mean() < 0.15  # The blur extends beyond the mask.
    instance_map = sample.compute_instance_map(is_occluded.shape)
    assert not instance_map[is_occluded].any()
    assert instance_map.any()
