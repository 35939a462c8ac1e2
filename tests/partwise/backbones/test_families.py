"""Backbones of timm's other families and from its other sources."""

import json
import shutil

import pytest
import safetensors.torch
import timm
import torch

from partwise import InputError
from partwise.backbones import Backbone
from partwise.backbones.sources import make_name_absolute
from partwise.saving.backbones import build_backbone, get_backbone_spec
from tests.helpers import BACKBONE
from tests.partwise.backbones.test_backbone import (
    assert_close_after_normalization,
    create_model_and_backbone,
    initialize_parameters,
    make_pixels,
)

REGISTER_VIT = "test_vit2"  # One register token and no class token, as the `reg1_gap` models have


def write_model_directory(directory, model, **model_args):
    """Write `model` as timm writes it for the hub, and return its `local-dir:` name."""
    timm.models.save_for_hf(model, directory, model_args=model_args, safe_serialization=True)
    return f"local-dir:{directory}"


@pytest.mark.parametrize(
    ("architecture", "model_args"),
    [
        ("xcit_nano_12_p16_224", {"depth": 4}),  # Its patch size is an integer.
        ("hiera_tiny_224", {"embed_dim": 8}),  # Its blocks permute the tokens.
        ("volo_d1_224", {"mlp_ratio": 0.25}),  # It has a fixed size, and its channels are last.
        ("pit_ti_224", {"depth": [1, 1, 1]}),  # Its stages return tuples.
        ("twins_svt_small", {"depths": [1, 1, 1, 1]}),  # Its stages are not modules.
    ],
)
@torch.no_grad()
def test_backbone_matches_feature_api_of_timm(architecture, model_args, tmp_path):
    model = initialize_parameters(timm.create_model(architecture, **model_args)).eval()
    backbone = Backbone(write_model_directory(tmp_path, model, **model_args), is_fixed_size=None)
    pixels = make_pixels(224, 224)
    stage_index = [stage["module"] for stage in model.feature_info].index(backbone.layer)

    inputs = (pixels - backbone.mean) / backbone.std
    [expected] = model.forward_intermediates(inputs, indices=[stage_index], intermediates_only=True)

    assert backbone.stride == model.feature_info[stage_index]["reduction"]
    assert_close_after_normalization(backbone(pixels), expected.permute(0, 2, 3, 1))


def test_backbone_runs_xcit_at_any_size():
    backbone = initialize_parameters(Backbone("xcit_nano_12_p16_224", pretrained=False))
    assert backbone(make_pixels(48, 80)).shape == (1, 3, 5, 128)


def test_backbone_keeps_unused_layers_that_run_before_its_own(tmp_path):
    _, backbone = create_model_and_backbone("test_resnet", "layer2.0.downsample", tmp_path)
    assert backbone(make_pixels(64, 96)).shape[1:3] == (8, 12)


@pytest.mark.parametrize("layer", ["blocks.2", "blocks.2.mlp", "last"])
def test_backbone_takes_register_for_class_token_only_in_model_saved_that_way(layer):
    backbone = Backbone(REGISTER_VIT, layer, pretrained=False)
    spec = get_backbone_spec(initialize_parameters(backbone))
    released_spec = {key: spec[key] for key in ("name", "layer", "fine_tune", "own_size", "hub_hash")}
    released_backbone = build_backbone(released_spec)
    released_backbone.load_state_dict(backbone.state_dict())

    assert backbone.compute_activations(make_pixels(32, 48)).class_token is None
    assert not build_backbone(spec).has_class_token
    assert released_backbone.has_class_token
    assert build_backbone(get_backbone_spec(released_backbone)).has_class_token
    assert released_backbone.cache_key == backbone.digest != backbone.cache_key


@pytest.mark.parametrize("prefix", ["hf-hub:", "hf_hub:"])
def test_backbone_reads_hub_name_from_cache(prefix, backbone_weights_path):
    config = {"architecture": "test_resnet", "pretrained_cfg": timm.get_pretrained_cfg(BACKBONE).to_dict()}
    backbone_weights_path.with_name("config.json").write_text(json.dumps(config))

    backbone = Backbone(f"{prefix}timm/{BACKBONE}")

    assert backbone.has_hub_weights
    assert backbone.digest == Backbone(BACKBONE).digest == build_backbone(get_backbone_spec(backbone)).digest


def test_backbone_from_local_directory_is_rebuilt_without_it(tmp_path, monkeypatch):
    model_args = {"channels": [8, 16, 24, 32]}
    write_model_directory(tmp_path / "tuned.v1", timm.create_model("test_resnet", **model_args), **model_args)
    monkeypatch.chdir(tmp_path)
    backbone = Backbone(make_name_absolute("local-dir:tuned.v1"))
    spec = json.loads(json.dumps(get_backbone_spec(backbone)))
    shutil.rmtree(tmp_path / "tuned.v1")

    rebuilt = build_backbone(spec)
    rebuilt.load_state_dict(backbone.state_dict())

    assert spec["name"] == f"local-dir:{tmp_path / 'tuned.v1'}"
    assert spec["hub_hash"] is None
    assert torch.equal(rebuilt(make_pixels(64, 64)), backbone(make_pixels(64, 64)))


def test_backbone_loads_state_dict_of_weights_ported_from_jax(tmp_path):
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    state_dict = timm.create_model(name).state_dict()
    safetensors.torch.save_file(state_dict, tmp_path / "model.safetensors")

    backbone = Backbone(name, "blocks.0", str(tmp_path / "model.safetensors"))

    assert torch.equal(backbone.model.pos_embed, state_dict["pos_embed"])


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet50.typo", "no tag 'typo' for resnet50"),
        ("timm/resnet50.a1_in1k", "Use 'hf-hub:timm/resnet50.a1_in1k'"),
        ("hf-hub:", "no model id"),
        ("hf-hub:timm/absent", "cannot get the config.json"),
        ("local-dir:absent", "has no config.json"),
    ],
)
def test_backbone_rejects_invalid_name_in_one_line(name, message, pretrained):
    with pytest.raises(InputError, match=message) as raised:
        Backbone(name, pretrained=pretrained)
    assert "\n" not in str(raised.value)


def test_backbone_rejects_model_of_other_library(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["ResNetForImageClassification"]}')
    with pytest.raises(InputError, match="not a timm model"):
        Backbone(f"local-dir:{tmp_path}")


def test_backbone_rejects_fixed_size_model_where_any_size_is_needed():
    with pytest.raises(InputError, match="accepts only inputs of 224 x 224"):
        Backbone("gmlp_ti16_224", pretrained=False)


def test_backbone_rejects_output_that_is_not_a_grid():
    with pytest.raises(InputError, match="not a grid over the image"):
        Backbone("test_vit", "blocks.1.attn.q_norm", pretrained=False)
