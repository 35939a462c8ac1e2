import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import torch.nn.functional as F
from torchvision.models import vgg

from partwise import InputError
from partwise.backbones import Backbone
from partwise.backbones.extractors import BlockExtractor, StageExtractor
from partwise.backbones.pretrained import create_timm_model
from partwise.runtime.precision import autocast_to, get_compute_dtype
from tests.helpers import BACKBONE

TRACEABLE_BACKBONES = [("vgg11", None), ("test_resnet", None), ("test_vit", None), ("test_vit2", "pair")]


def make_pixels(height, width, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (1, 3, height, width), dtype=torch.uint8, generator=generator)


def initialize_parameters(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        fan_in = parameter[0].numel()
        parameter.data.normal_(std=fan_in**-0.5, generator=generator)
    return model


def create_random_backbone(name, layer=None):
    return initialize_parameters(Backbone(name, layer, pretrained=False))


def create_model_and_backbone(name, layer, directory):
    """Return a complete timm model, and a backbone with the same weights."""
    model = initialize_parameters(create_timm_model(name, None)).eval()
    weights_path = directory / "weights.pth"
    torch.save(model.state_dict(), weights_path)
    return model, Backbone(name, layer, str(weights_path))


@torch.no_grad()
def compute_module_outputs(model, backbone, pixels):
    """Run the complete `model`, and concatenate the outputs of the backbone's modules on the last dimension."""
    outputs = []
    for name in backbone.layer.split(","):
        model.get_submodule(name).register_forward_hook(lambda _module, _inputs, output: outputs.append(output.clone()))
    model((pixels - backbone.mean) / backbone.std)
    return torch.cat(outputs, dim=-1)


def assert_close_after_normalization(actual, expected):
    torch.testing.assert_close(F.normalize(actual.float(), dim=-1), F.normalize(expected, dim=-1), atol=2e-3, rtol=0)


def test_backbone_default_vgg_layer_matches_torchvision_pool4():
    reference = vgg.make_layers(vgg.cfgs["D"])[:24]
    backbone = Backbone("vgg16.tv_in1k", pretrained=False)
    backbone.model.features.load_state_dict(reference.state_dict())  # Strict, so later parameters must be removed.
    mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
    std = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
    pixels = make_pixels(64, 96)

    expected = F.normalize(reference((pixels / 255 - mean) / std)).permute(0, 2, 3, 1)

    torch.testing.assert_close(backbone(pixels).float(), expected, atol=1e-3, rtol=0)
    assert (backbone.stride, backbone.channels) == (16, 512)


@pytest.mark.parametrize(
    "name", ["test_resnet", "test_convnext", "test_efficientnet", "mobilenetv3_small_050", "regnetx_002"]
)
def test_stage_extractor_matches_module_output(name, tmp_path):
    model, backbone = create_model_and_backbone(name, None, tmp_path)
    pixels = make_pixels(64, 96)

    expected = compute_module_outputs(model, backbone, pixels).permute(0, 2, 3, 1)

    assert isinstance(backbone._extractor, StageExtractor)
    assert (backbone.stride, backbone.channels) == (16, expected.shape[-1])
    assert not backbone.has_hub_weights
    assert_close_after_normalization(backbone(pixels), expected)


@pytest.mark.parametrize(
    ("name", "layer", "expected_layer", "uses_feature_api"),
    [
        ("test_vit", "blocks.2", "blocks.2", True),
        ("test_vit", "pair", "blocks.2,blocks.3", True),
        ("test_vit", "blocks.3,blocks.1", "blocks.3,blocks.1", True),
        ("eva02_tiny_patch14_224", "blocks.1", "blocks.1", True),
        ("test_vit", "blocks.1.mlp,blocks.2", "blocks.1.mlp,blocks.2", False),
    ],
)
def test_backbone_splits_transformer_tokens(name, layer, expected_layer, uses_feature_api, tmp_path):
    model, backbone = create_model_and_backbone(name, layer, tmp_path)
    pixels = make_pixels(4 * backbone.patch_size, 6 * backbone.patch_size)

    tokens = compute_module_outputs(model, backbone, pixels)
    feature_map, class_token = backbone.compute_activations(pixels)

    assert backbone.layer == expected_layer
    assert backbone.stride == backbone.patch_size
    assert isinstance(backbone._extractor, BlockExtractor) == uses_feature_api
    assert_close_after_normalization(feature_map, tokens[:, 1:].unflatten(1, (4, 6)))
    assert_close_after_normalization(class_token, tokens[:, 0])


@pytest.mark.parametrize(
    ("name", "layer", "stride", "is_channels_last"),
    [
        ("test_resnet", "layer2.0.conv1", 8, False),
        ("test_convnext", "stages.1.blocks.0.mlp", 8, True),  # Its 32 channels equal the example's 32 columns.
        ("swin_tiny_patch4_window7_224", "layers.1", 8, True),
    ],
)
def test_backbone_returns_arbitrary_module_in_either_layout(name, layer, stride, is_channels_last, tmp_path):
    model, backbone = create_model_and_backbone(name, layer, tmp_path)
    pixels = make_pixels(112, 176)

    output = compute_module_outputs(model, backbone, pixels)
    expected = output if is_channels_last else output.permute(0, 2, 3, 1)

    assert backbone.stride == stride
    assert_close_after_normalization(backbone(pixels), expected)
    assert torch.equal(copy.deepcopy(backbone)(pixels), backbone(pixels))


def test_backbone_last_layer_follows_declared_output_format():
    backbone = create_random_backbone("test_mambaout", "last")
    assert backbone(make_pixels(64, 96)).shape == (1, 2, 3, timm.create_model("test_mambaout").num_features)


def test_backbone_pair_is_default_layer_of_convolutional_network():
    assert Backbone(BACKBONE, "pair").layer == Backbone(BACKBONE).layer


def test_backbone_uses_cached_hub_weights_without_request(monkeypatch, backbone_weights_path):
    monkeypatch.setattr("partwise.backbones.sources.hf_hub_download", lambda *_: pytest.fail("hub was contacted"))
    digest = Backbone(BACKBONE).digest
    assert digest == Backbone(BACKBONE, weights=str(backbone_weights_path)).digest
    assert digest != Backbone(BACKBONE, "layer2").digest


def test_backbone_fine_tuning_trains_all_parameters_and_freezes_batch_statistics():
    backbone = Backbone(BACKBONE, fine_tune=True).train()
    expected_buffers = [buffer.clone() for buffer in backbone.buffers()]

    backbone(make_pixels(64, 64)).sum().backward()

    assert all(parameter.grad is not None for parameter in backbone.parameters())
    torch.testing.assert_close(list(backbone.buffers()), expected_buffers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("resnet18.a1_in1k",), "cannot get the pretrained weights"),
        (("resnet18.nothing",), "cannot get the pretrained weights"),
        (("vgg61",), "no backbone 'vgg61'"),
        ((BACKBONE, "layr3"), "Did you mean 'layer3'"),
        ((BACKBONE, "fc"), "no feature map at layer 'fc'"),
        ((BACKBONE, "layer1,layer2"), "only the blocks of a plain transformer"),
        ((BACKBONE, None, "absent.pth"), "absent.pth.*missing"),
    ],
)
def test_backbone_rejects_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Backbone(*arguments)


@pytest.mark.parametrize("layer", ["pair", "blocks.1.mlp,blocks.3.mlp"])
def test_backbone_is_thread_safe(layer):
    backbone = create_random_backbone("test_vit", layer)
    inputs = [make_pixels(32, 16 * (2 + seed % 3), seed) for seed in range(24)]
    expected = [backbone(pixels) for pixels in inputs]

    with ThreadPoolExecutor(4) as executor:
        actual = list(executor.map(backbone, inputs))

    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(("name", "layer"), TRACEABLE_BACKBONES)
def test_backbone_runs_on_meta_device_and_compiles_without_graph_breaks(name, layer):
    backbone = create_random_backbone(name, layer)
    pixels = make_pixels(32, 48)

    def compute_features(pixels):
        with autocast_to(get_compute_dtype(pixels.device), pixels.device):
            return backbone(pixels)

    expected = compute_features(pixels)
    torch.compiler.reset()
    actual = torch.compile(compute_features, fullgraph=True, backend="aot_eager")(pixels)
    torch.testing.assert_close(actual, expected, atol=0.03, rtol=0)

    backbone.to("meta")
    assert compute_features(pixels.to("meta")).shape == expected.shape


class DataDependentCrop(torch.nn.Module):
    """Runs a backbone on a crop whose size in cells is read from a tensor."""

    def __init__(self, backbone):
        super().__init__()
        self.backbone = backbone

    def forward(self, pixels, grid_shape):
        for dim, cell_count in zip((2, 3), grid_shape.tolist(), strict=True):
            torch._check(cell_count >= 2)
            pixels = pixels.index_select(dim, torch.arange(cell_count * self.backbone.stride))
        return self.backbone(pixels)


@pytest.mark.parametrize(("name", "layer"), TRACEABLE_BACKBONES)
def test_backbone_exports_with_data_dependent_input_size(name, layer):
    model = DataDependentCrop(create_random_backbone(name, layer))
    pixels = make_pixels(160, 160)

    exported_model = torch.export.export(model, (pixels, torch.tensor([3, 4]))).module()

    for grid_shape in torch.tensor([[3, 4], [5, 2], [10, 10]]):  # The last is the size of the position embedding.
        torch.testing.assert_close(exported_model(pixels, grid_shape), model(pixels, grid_shape), atol=1e-3, rtol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "layer"), TRACEABLE_BACKBONES)
def test_backbone_on_gpu_matches_cpu_without_synchronization(name, layer):
    backbone = create_random_backbone(name, layer)
    pixels = make_pixels(64, 96)
    expected = backbone(pixels)
    backbone.cuda()
    pixels = pixels.cuda()

    torch.cuda.set_sync_debug_mode("error")
    try:
        with autocast_to(get_compute_dtype(pixels.device), pixels.device):
            actual = backbone(pixels)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    assert F.cosine_similarity(actual.float().cpu(), expected.float(), dim=-1).min() > 0.98
