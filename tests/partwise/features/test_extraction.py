import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from partwise.backbones import Backbone
from partwise.features.cache import TensorCache
from partwise.features.extraction import CPU_BATCH_PIXELS, batch_by_size, use_feature_cache
from tests.helpers import BACKBONE, make_noise_image

DAMAGE_FUNCTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-9],
    "changed_values": lambda content: content[:-2] + b"xy",
    "overwritten": lambda content: b"x" * len(content),
}


@pytest.fixture
def backbone():
    return Backbone(BACKBONE)


@pytest.fixture
def cache(tmp_path):
    return TensorCache(tmp_path)


def create_pixels(*seeds):
    images = [np.asarray(make_noise_image(seed, (96, 96))) for seed in seeds]
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)


def compute_cached_features(backbone, cache, *seeds):
    with use_feature_cache(backbone, cache):
        return backbone(create_pixels(*seeds))


def list_entries(cache):
    return list(cache.root.rglob("*.safetensors"))


def test_batch_by_size_groups_equal_sizes_within_pixel_limit():
    large_size = (CPU_BATCH_PIXELS // 200, 100)
    sizes = [large_size, (96, 96), large_size, large_size, (96, 96), (4000, 3000)]

    assert list(batch_by_size(sizes, torch.device("cpu"))) == [[0, 2], [3], [1, 4], [5]]
    assert list(batch_by_size(sizes, torch.device("cuda"))) == [[0, 2, 3], [1, 4], [5]]


def test_feature_cache_computes_only_missing_images(backbone, cache):
    expected = torch.cat([backbone(create_pixels(seed)) for seed in (1, 2, 0)])
    batch_sizes = []
    backbone.model.conv1.register_forward_pre_hook(lambda layer, inputs: batch_sizes.append(len(inputs[0])))

    first_features = compute_cached_features(backbone, cache, 0, 1)
    features = compute_cached_features(backbone, cache, 1, 2, 0)

    assert batch_sizes == [2, 1]
    torch.testing.assert_close(features[[2, 0]], first_features, rtol=0, atol=0)
    torch.testing.assert_close(features, expected)


def test_feature_cache_key_depends_on_pixels_layer_and_precision(backbone, cache):
    compute_cached_features(backbone, cache, 0, 1)
    compute_cached_features(Backbone(BACKBONE, "layer2"), cache, 0)
    with torch.autocast("cpu", torch.bfloat16):
        compute_cached_features(backbone, cache, 0)

    assert len(list_entries(cache)) == 4


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_feature_cache_recomputes_damaged_entry(backbone, cache, damage):
    expected = compute_cached_features(backbone, cache, 0)
    [path] = list_entries(cache)
    content = path.read_bytes()
    path.write_bytes(DAMAGE_FUNCTIONS[damage](content))

    torch.testing.assert_close(compute_cached_features(backbone, cache, 0), expected)
    assert path.read_bytes() == content


def test_feature_cache_skips_fine_tuned_backbone(cache):
    features = compute_cached_features(Backbone(BACKBONE, fine_tune=True), cache, 0)

    assert features.requires_grad
    assert list_entries(cache) == []


def test_feature_cache_is_disabled_after_error_in_context(backbone, cache):
    with pytest.raises(KeyError), use_feature_cache(backbone, cache):
        raise KeyError

    backbone(create_pixels(0))

    assert list_entries(cache) == []


def test_concurrent_cache_users_compute_each_entry_once(cache):
    keys = [f"{index:02}key" for index in range(6)]
    computed_keys = []

    def get_values(requested_keys):
        def compute_entries(missing_indices):
            missing_keys = [requested_keys[index] for index in missing_indices]
            computed_keys.extend(missing_keys)
            time.sleep(0.02)
            return [{"value": torch.tensor([keys.index(key)])} for key in missing_keys]

        return [int(entry["value"]) for entry in cache.get_or_compute(requested_keys, compute_entries)]

    with ThreadPoolExecutor(3) as pool:
        values = list(pool.map(get_values, [keys, keys[::-1], keys[2:]]))

    assert sorted(computed_keys) == keys
    assert values == [[0, 1, 2, 3, 4, 5], [5, 4, 3, 2, 1, 0], [2, 3, 4, 5]]
