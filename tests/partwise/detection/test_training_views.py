import pickle

import pytest
import torch

from datamodules import PartData
from partwise import saving
from partwise.detection.deepvoting.training_views import DeepVotingViews, ScaleViews
from partwise.detection.two_stage.training_views import FullImageViews, ObjectCropViews
from partwise.scenes import get_object_instances
from partwise.transforms.augmenter import Augmenter


@pytest.fixture(scope="module")
def view_sources(shape_dataset, stored_archive):
    instances = get_object_instances(PartData(shape_dataset).train_samples[:4])
    augmenter = Augmenter(instances, occlusion_probability=0.6, flip=True)
    two_stage_detector = saving.load_model(stored_archive / "detect")
    deepvoting_detector = saving.load_model(stored_archive / "deepvoting")
    return {
        "object_crop": ObjectCropViews(augmenter, two_stage_detector, views_per_instance=2, sigma=1),
        "full_image": FullImageViews(augmenter, two_stage_detector, views_per_instance=2),
        "deepvoting": DeepVotingViews(instances, deepvoting_detector, views_per_instance=2, context=0.5, sigma=1),
        "scale": ScaleViews(instances, input_side=224, views_per_instance=2),
    }


@pytest.mark.parametrize("name", ["object_crop", "full_image", "deepvoting", "scale"])
def test_view_source_renders_same_views_after_pickling(view_sources, name):
    source = view_sources[name]
    unpickled_source = pickle.loads(pickle.dumps(source))

    assert len(source.sizes) == 8
    for view_index, size in enumerate(source.sizes):
        expected_image, expected_targets = source.render_view(view_index, (9, 11))
        image, targets = unpickled_source.render_view(view_index, (9, 11))
        assert image.size == size
        assert image.tobytes() == expected_image.tobytes()
        torch.testing.assert_close(targets, expected_targets, atol=0, rtol=0)
