"""The saved description of a backbone. Frozen weights from the hub are stored as their name and hash."""

from typing import Any

from partwise.backbones import Backbone
from partwise.errors import InputError

Spec = dict[str, Any]


def get_backbone_spec(backbone: Backbone) -> Spec:
    return {
        "name": backbone.name,
        "layer": backbone.layer,
        "fine_tune": backbone.fine_tune,
        "own_size": backbone.is_fixed_size,
        "hub_hash": backbone.digest if backbone.has_hub_weights else None,
        "source_config": backbone.source_config,
        "extractor_version": backbone.extractor_version,
    }


def build_backbone(spec: Spec) -> Backbone:
    """Build a backbone. It has weights only if `spec` has a `hub_hash`."""
    hub_hash = spec["hub_hash"]
    backbone = Backbone(
        spec["name"],
        spec["layer"],
        fine_tune=spec["fine_tune"],
        pretrained=bool(hub_hash),
        is_fixed_size=spec["own_size"],
        source_config=spec.get("source_config"),
        extractor_version=spec.get("extractor_version", 1),
    )
    if hub_hash and backbone.digest != hub_hash:
        raise InputError(f"the hub's weights for '{spec['name']}' are not those that this model was trained on")
    return backbone
