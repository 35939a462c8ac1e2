import shutil

import numpy as np
import pytest
import torch

from partwise import InputError
from partwise.backbones import Backbone
from partwise.data import BatchRequest
from partwise.features import feature_pass
from partwise.features.cache import TensorCache
from partwise.features.feature_pass import create_view_store
from partwise.features.view_dataset import TrainingViewDataset, ViewGroup
from partwise.features.view_store import CachedViewStore, DeviceViewStore, ImageViewStore, add_features
from tests.helpers import BACKBONE, make_noise_image


class NoiseViews:
    """Six views of two sizes, whose targets identify the view."""

    sizes = [(128, 96), (96, 112)] * 3

    def render_view(self, view_index, shape):
        targets = {
            "view_index": torch.tensor(view_index),
            "valid_mask": torch.ones(shape, dtype=torch.bool),
            "boxes": torch.ones(view_index, 4),
        }
        return make_noise_image(view_index, self.sizes[view_index]), targets


@pytest.fixture(scope="module")
def backbone(backbone_weights_path):
    return Backbone(BACKBONE)


@pytest.fixture
def cache(tmp_path):
    return TensorCache(tmp_path / "cache")


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("store_class", [CachedViewStore, DeviceViewStore, ImageViewStore])
def test_view_store_returns_padded_features_and_targets(backbone, cache, store_class, num_workers, monkeypatch):
    monkeypatch.setattr(feature_pass, "VIEWS_PER_REQUEST", 4)
    monkeypatch.setattr(feature_pass, "_fits_on_gpu", lambda *arguments: store_class is DeviceViewStore)
    store = create_view_store(NoiseViews(), backbone, None if store_class is ImageViewStore else cache, num_workers)
    view_indices = [5, 0, 2]

    batch = add_features(store.get_batch(view_indices), backbone)

    assert type(store) is store_class
    assert batch["view_index"].tolist() == view_indices
    assert batch["boxes"][..., 0].sum(dim=1).tolist() == view_indices
    assert batch["features"].shape == (3, 7, 8, backbone.channels)
    assert not batch["features"][~batch["valid_mask"]].any()
    for view_index, features, valid_mask in zip(view_indices, batch["features"], batch["valid_mask"], strict=True):
        pixels = torch.from_numpy(np.array(make_noise_image(view_index, NoiseViews.sizes[view_index])))
        torch.testing.assert_close(features[valid_mask], backbone(pixels.permute(2, 0, 1)[None]).flatten(0, 2))


def test_view_store_of_fine_tuned_backbone_gives_differentiable_features(cache):
    backbone = Backbone(BACKBONE, fine_tune=True)

    batch = add_features(create_view_store(NoiseViews(), backbone, cache).get_batch([0, 1]), backbone)

    assert batch["features"].requires_grad
    assert not cache.root.exists()


def test_view_store_without_gpu_storage_is_readable_by_workers(backbone, cache, monkeypatch):
    monkeypatch.setattr(feature_pass, "_fits_on_gpu", lambda *arguments: True)

    store = create_view_store(NoiseViews(), backbone, cache, num_workers=0, allow_gpu_storage=False)

    assert TrainingViewDataset({"views": ViewGroup(store, views_per_item=3)}, item_count=2).use_workers


def test_cached_view_store_reports_deleted_features(backbone, cache):
    store = create_view_store(NoiseViews(), backbone, cache, num_workers=0)
    shutil.rmtree(cache.root)

    with pytest.raises(InputError, match="features were deleted during training"):
        store.get_batch([0])


def test_training_view_dataset_samples_distinct_views_of_each_item_by_seed(backbone, cache):
    store = create_view_store(NoiseViews(), backbone, cache, num_workers=0)
    dataset = TrainingViewDataset({"views": ViewGroup(store, views_per_item=3, samples_per_item=2)}, item_count=2)

    def sample_view_indices(seed):
        return dataset[BatchRequest([1, 0], seed)]["views"]["view_index"].tolist()

    samples = [sample_view_indices(seed) for seed in range(10)]

    assert samples == [sample_view_indices(seed) for seed in range(10)]
    assert all(len(set(view_indices)) == 4 for view_indices in samples)
    assert {index for view_indices in samples for index in view_indices[:2]} == {3, 4, 5}
    assert {index for view_indices in samples for index in view_indices[2:]} == {0, 1, 2}


@pytest.mark.gpu
def test_view_store_uses_cache_if_features_exceed_gpu_memory_limit(cache, monkeypatch):
    backbone = Backbone(BACKBONE).cuda()
    device_store = create_view_store(NoiseViews(), backbone, cache, num_workers=2)
    monkeypatch.setattr(feature_pass, "MAX_GPU_MEMORY_FRACTION", 0)

    cached_store = create_view_store(NoiseViews(), backbone, cache, num_workers=2)

    assert isinstance(device_store, DeviceViewStore)
    assert isinstance(cached_store, CachedViewStore)
    torch.testing.assert_close(
        cached_store.get_batch([5, 0]), device_store.get_batch([5, 0]), rtol=0, atol=2e-3, check_device=False
    )
