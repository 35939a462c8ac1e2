"""Resolution of a backbone's `layer` argument to module names."""

from typing import Any

from timm.models.vgg import VGG
from torch import nn

from partwise.errors import InputError, format_suggestion

LAST_LAYER = "last"
BLOCK_PAIR = "pair"
DEFAULT_VGG_LAYER = "pool4"
MAX_DEFAULT_STRIDE = 16
# Depths within a plain transformer, in twelfths. The features of its last blocks degrade under occlusion.
DEFAULT_BLOCK_DEPTHS = (9,)
BLOCK_PAIR_DEPTHS = (7, 9)


def resolve_layer(model: Any, layer: str | None) -> str:
    """Return `LAST_LAYER`, or the comma-separated names of the modules of `model` that `layer` selects.

    Args:
        model: A timm model.
        layer: One of
            - a module name, or comma-separated blocks of a plain transformer, whose outputs are concatenated;
            - `pool1` to `pool5`, for VGG;
            - `last`, the input of the global pooling;
            - None, a mid-level layer;
            - `pair`, two mid-level blocks of a plain transformer, and the same as None for other models.
    """
    module_names = [name for name, _ in model.named_modules()]
    # Some models list stages under names that no module has.
    stage_names = [stage["module"] for stage in getattr(model, "feature_info", [])]
    if layer and (layer in (LAST_LAYER, *stage_names) or set(layer.split(",")) <= set(module_names)):
        return layer

    aliases = _get_pooling_aliases(model) if isinstance(model, VGG) else {}
    if layer is None or layer == BLOCK_PAIR:
        if DEFAULT_VGG_LAYER in aliases:
            return aliases[DEFAULT_VGG_LAYER]
        block_depths = BLOCK_PAIR_DEPTHS if layer == BLOCK_PAIR else DEFAULT_BLOCK_DEPTHS
        return _select_default_layer(model, block_depths)

    if layer not in aliases:
        suggestion = format_suggestion(layer, [*aliases, *module_names])
        raise InputError(f"the backbone has no layer '{layer}'.{suggestion}")
    return aliases[layer]


def _get_pooling_aliases(model: nn.Module) -> dict[str, str]:
    """Map `pool1`, `pool2`, ... to the names of the max pooling modules."""
    pooling_names = [name for name, module in model.named_modules() if isinstance(module, nn.MaxPool2d)]
    return {f"pool{number}": name for number, name in enumerate(pooling_names, start=1)}


def _select_default_layer(model: Any, block_depths: tuple[int, ...]) -> str:
    """Select a plain transformer's blocks at `block_depths`, or else the last stage within `MAX_DEFAULT_STRIDE`."""
    stages = list(getattr(model, "feature_info", []))
    fine_stages = [stage for stage in stages if stage["reduction"] <= MAX_DEFAULT_STRIDE]
    blocks = fine_stages or stages  # A plain transformer with large patches has no other stride to offer.
    if len(blocks) > 3 and blocks[0]["reduction"] == blocks[-1]["reduction"]:
        block_indices = [len(blocks) * depth // 12 - 1 for depth in block_depths]
        return ",".join(blocks[block_index]["module"] for block_index in block_indices)
    if not fine_stages:
        raise InputError(
            f"the backbone has no default layer: it lists no stage with a stride of at most {MAX_DEFAULT_STRIDE}. "
            f"Set layer to a module name or to '{LAST_LAYER}'."
        )
    return fine_stages[-1]["module"]
