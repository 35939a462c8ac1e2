import math
import sys
from types import ModuleType

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from sklearn.mixture import GaussianMixture

from datamodules import CategoryData
from partwise import InputError
from partwise.backbones import LAST_LAYER, Backbone, googlenet
from partwise.backbones.pretrained import get_fixed_input_size
from partwise.categorization.representation.backbone_extractors import PooledRegionExtractor, WarpedCropExtractor
from partwise.categorization.representation.feature_store import FeatureStore
from partwise.categorization.representation.fisher import FisherVector
from partwise.categorization.representation.hog import compute_hog
from partwise.categorization.representation.regions import GridRegions, SelectiveSearch
from partwise.categorization.representation.representation import Representation
from partwise.categorization.representation.resizing import image_to_tensor, resize_image
from partwise.features.cache import TensorCache
from partwise.ops import boxes as box_ops
from partwise.scenes import InMemoryImage
from tests.helpers import BACKBONE, make_color_class_image, make_noise_image


def extract_features(extractor, image, boxes):
    pixels = resize_image(image_to_tensor(image), extractor.get_input_size(image.size))
    return extractor.create_batch(extractor.encode([pixels], [boxes]), [boxes], [image.size])


@pytest.mark.parametrize("size", [(500, 375), (333, 500), (1, 1), (9000, 12)])
def test_grid_covers_image_at_every_scale(size):
    boxes = GridRegions((0.2, 0.5)).propose(InMemoryImage(torch.zeros(3, size[1], size[0])))
    assert boxes[0].tolist() == [0, 0, *size]
    assert len(np.unique(boxes, axis=0)) == len(boxes) < 1000
    np.testing.assert_allclose(boxes, box_ops.clip_boxes(boxes, size))
    for scale in (0.2, 0.5):
        expected_size = np.minimum(scale * math.sqrt(math.prod(size)), size)
        has_scale = np.isclose(box_ops.box_size(boxes), expected_size).all(1)
        np.testing.assert_allclose(box_ops.get_enclosing_box(boxes[has_scale]), [0, 0, *size])


def test_selective_search_is_deterministic_and_finds_object_at_any_size():
    image, object_boxes = make_color_class_image(0, ["red"])
    object_box = np.array(object_boxes["red"])
    source = InMemoryImage(image_to_tensor(image))
    boxes = SelectiveSearch().propose(source)
    assert np.array_equal(SelectiveSearch().propose(source), boxes)
    assert box_ops.box_iou(boxes, object_box).max() > 0.7

    limited_boxes = SelectiveSearch(max_regions=5).propose(source)
    assert len(limited_boxes) == 5
    assert set(map(tuple, limited_boxes)) < set(map(tuple, boxes))

    large_source = InMemoryImage(image_to_tensor(image.resize((1280, 960))))
    assert box_ops.box_iou(SelectiveSearch().propose(large_source), 10 * object_box).max() > 0.7


def test_selective_search_without_opencv_contrib_names_install_command(monkeypatch):
    opencv = ModuleType("cv2")
    opencv.ximgproc = ModuleType("cv2.ximgproc")  # The empty package that an overwritten build leaves
    monkeypatch.setitem(sys.modules, "cv2", opencv)
    monkeypatch.delitem(sys.modules, "cv2.ximgproc", raising=False)
    with pytest.raises(InputError, match=r"pip install .*opencv-contrib-python-headless"):
        SelectiveSearch()


def test_pooled_region_is_mean_of_covered_cells():
    backbone = Backbone(BACKBONE, "layer2")
    image = make_noise_image(0, (256, 144))
    boxes = np.array([[0, 0, 256, 144], [8, 16, 24, 40], [3, 5, 50, 21.0]])
    feature_map = backbone.compute_activations(image_to_tensor(image)[None])[0][0]
    pixel_features = feature_map.repeat_interleave(8, 0).repeat_interleave(8, 1)
    means = [pixel_features[top:bottom, left:right].mean((0, 1)) for left, top, right, bottom in boxes.astype(int)]

    features = extract_features(PooledRegionExtractor(backbone, 192, half_precision=False), image, boxes)

    torch.testing.assert_close(features.region_features[0], F.normalize(torch.stack(means)), atol=1e-3, rtol=0)
    torch.testing.assert_close(features.global_features[0], features.region_features[0, 0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["test_vit.r160_in1k", "test_resnet.r160_in1k", "mixer_s32_224"])
def test_warped_crop_features_match_timm(tmp_path, name):
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    backbone = Backbone(name, LAST_LAYER, str(tmp_path / "weights.pth"), is_fixed_size=None)
    side = get_fixed_input_size(backbone.model) or 160
    image = make_noise_image(0, (200, 150))
    crop = image_to_tensor(image.resize((side, side), box=(20, 30, 120, 90)))[None]
    output = model.forward_features((crop - backbone.mean) / backbone.std).detach()[0]
    vectors = [output[0], output[1:].mean(0)] if "vit" in name else [output.mean(0 if "mixer" in name else (1, 2))]
    expected = F.normalize(torch.cat([F.normalize(vector, dim=0) for vector in vectors]), dim=0)

    features = extract_features(WarpedCropExtractor(backbone, side, False), image, np.array([[20.0, 30, 120, 90]]))

    torch.testing.assert_close(features.region_features[0, 0], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("extractor_class", [PooledRegionExtractor, WarpedCropExtractor])
def test_representation_batch_matches_single_images_and_pads_with_last_region(extractor_class):
    representation = Representation(GridRegions((0.6,)), extractor_class(Backbone(BACKBONE, "layer2"), 96, False))
    images = [image_to_tensor(make_noise_image(0, size)) for size in [(200, 150), (60, 300), (202, 150), (90, 90)]]
    batch = representation(images)
    assert len(set(batch.region_counts)) > 1
    for index, image in enumerate(images):
        single = representation([image])
        rows = torch.arange(batch.boxes.shape[1]).clamp_max(single.region_counts[0] - 1)
        assert torch.equal(batch.boxes[index], single.boxes[0, rows])
        torch.testing.assert_close(batch.region_features[index], single.region_features[0, rows], atol=1e-3, rtol=0)


@pytest.mark.parametrize("extractor_class", [PooledRegionExtractor, WarpedCropExtractor])
def test_feature_store_matches_forward_and_half_precision_is_close(color_class_dataset, tmp_path, extractor_class):
    backbone = Backbone(BACKBONE, LAST_LAYER)
    regions = GridRegions((0.5,))
    samples = CategoryData(color_class_dataset).train_samples[:1]
    images = [image_to_tensor(samples[0].load())]
    store = FeatureStore(regions, extractor_class(backbone, 128), TensorCache(tmp_path))
    expected = Representation(regions, store.extractor)(images).region_features

    store.precompute(samples)

    assert torch.equal(store.load_batch(samples).region_features, expected)
    full_precision = Representation(regions, extractor_class(backbone, 128, half_precision=False))(images)
    assert (full_precision.region_features * expected).sum(2).min() > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(96, 64), (400, 300)])
def test_resize_image_on_gpu_is_close_to_pillow(size):
    image = image_to_tensor(make_color_class_image(0, ["red"])[0])
    errors = resize_image(image.cuda(), size).cpu().float() - resize_image(image, size)
    assert errors.abs().mean() < 0.5


def test_googlenet_matches_torchvision_and_downloads_once(monkeypatch, tmp_path):
    def download(url, path, **_):
        torch.save(model.state_dict(), path)
        requested_urls.append(url)

    torch.manual_seed(0)
    requested_urls = []
    model = torchvision.models.GoogLeNet(transform_input=True, init_weights=False)
    with torch.no_grad():
        for layer in model.modules():
            layer.momentum = 1
        model(torch.randn(4, 3, 96, 96))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    Backbone(googlenet.NAME, LAST_LAYER)
    backbone = Backbone(googlenet.NAME, LAST_LAYER)

    pixels = image_to_tensor(make_noise_image(0, (96, 96)))[None]
    preprocess = torchvision.models.GoogLeNet_Weights.IMAGENET1K_V1.transforms(crop_size=96, resize_size=96)
    model.fc = torch.nn.Identity()
    expected = model.eval()(preprocess(pixels))
    torch.testing.assert_close(backbone.compute_activations(pixels)[0].mean((1, 2)), expected, atol=1e-3, rtol=1e-3)
    assert len(requested_urls) == 1
    assert backbone.channels == 1024


def test_googlenet_download_failure_suggests_alternative(monkeypatch, tmp_path):
    def download(*_, **__):
        raise OSError("no route")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", download)
    with pytest.raises(InputError, match=r"no route.*--model\.backbone inception_v3"):
        Backbone(googlenet.NAME, LAST_LAYER)


def compute_naive_hog(pixels):
    """Return the HOG features of (24, 32, 3) pixels, one pixel at a time."""
    padded = np.pad(pixels.astype(float), ((1, 1), (1, 1), (0, 0)), "edge")
    signed = np.zeros((3, 4, 18))
    for y, x in np.ndindex(24, 32):
        dx = padded[y + 1, x + 2] - padded[y + 1, x]
        dy = padded[y + 2, x + 1] - padded[y, x + 1]
        channel = np.argmax(np.hypot(dx, dy))
        bin_distances = (np.degrees(np.arctan2(dy[channel], dx[channel])) / 20 - np.arange(18) + 9) % 18 - 9
        signed[y // 8, x // 8] += np.hypot(dx[channel], dy[channel]) * (1 - np.abs(bin_distances)).clip(min=0)
    unsigned = signed[..., :9] + signed[..., 9:]
    energies = np.pad((unsigned**2).sum(2), 1, "edge")
    features = np.zeros((3, 4, 31))
    for y, x, block_y, block_x in np.ndindex(3, 4, 2, 2):
        norm = np.sqrt(energies[y + block_y : y + block_y + 2, x + block_x : x + block_x + 2].sum() + 1)
        clipped = (np.r_[signed[y, x], unsigned[y, x]] / norm).clip(max=0.2)
        features[y, x, :27] += clipped / 2
        features[y, x, 27 + 2 * block_y + block_x] = clipped[:18].sum() / np.sqrt(18)
    return features


def test_hog_matches_naive_implementation():
    image = make_noise_image(3, (32, 24))
    actual = compute_hog(image_to_tensor(image)[None])[0]
    np.testing.assert_allclose(actual, compute_naive_hog(np.asarray(image)), atol=1e-5)


def test_fisher_vector_matches_definition():
    rng = np.random.default_rng(0)
    encoder = FisherVector(6, num_components=3, num_gaussians=2)
    encoder.fit((rng.normal(size=(400, 6)) + 3 * rng.integers(0, 2, (400, 1))).astype(np.float32))
    descriptors = torch.tensor(rng.normal(1.5, 2, (30, 6)), dtype=torch.float32)

    deviations = encoder.standard_deviations.double().numpy()
    mixture = GaussianMixture(2, covariance_type="diag")
    mixture.weights_ = encoder.mixture_weights.double().numpy()
    mixture.means_ = encoder.means.double().numpy()
    mixture.precisions_cholesky_ = 1 / deviations
    points = ((descriptors - encoder.pca_mean) @ encoder.pca_components).double().numpy()
    posteriors = mixture.predict_proba(points)[..., None]
    z_scores = (points[:, None] - mixture.means_) / deviations
    gradients = np.hstack([(posteriors * z_scores).sum(0), (posteriors * (z_scores**2 - 1)).sum(0) / 2**0.5])
    vector = (gradients / mixture.weights_[:, None] ** 0.5).ravel()
    expected = np.sign(vector) * (abs(vector) / abs(vector).sum()) ** 0.5

    np.testing.assert_allclose(encoder(descriptors), expected, atol=1e-4)
