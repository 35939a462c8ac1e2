"""Removal of the parameters that a truncated model does not use."""

from typing import NamedTuple

from torch import Tensor, nn


class RemovedParameter(NamedTuple):
    module: nn.Module
    name: str
    parameter: nn.Parameter


def remove_unused_parameters(model: nn.Module, output: Tensor) -> list[RemovedParameter]:
    """Set each parameter of `model` that is not in the autograd graph of `output` to None, and return those.

    Buffers stay. The remaining tensors determine the keys of saved models and `Backbone.digest`, so timm's
    `prune_intermediate_layers`, which removes whole modules and supports only some layers, cannot replace this.
    """
    used_parameter_ids = _get_leaf_tensor_ids(output)
    removed_parameters = []
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if id(parameter) not in used_parameter_ids:
                setattr(module, name, None)
                removed_parameters.append(RemovedParameter(module, name, parameter))
    return removed_parameters


def restore_as_frozen(removed_parameters: list[RemovedParameter]) -> None:
    """Undo `remove_unused_parameters`. The parameters are frozen, since DDP would wait for their gradients."""
    for module, name, parameter in removed_parameters:
        setattr(module, name, parameter.requires_grad_(False))


def _get_leaf_tensor_ids(output: Tensor) -> set[int]:
    """Return the `id` of each leaf tensor in the autograd graph of `output`."""
    leaf_ids = set()
    visited_nodes = set()
    pending_nodes = [output.grad_fn]
    while pending_nodes:
        node = pending_nodes.pop()
        if node is None or node in visited_nodes:
            continue
        visited_nodes.add(node)
        if hasattr(node, "variable"):  # An AccumulateGrad node
            leaf_ids.add(id(node.variable))
        pending_nodes.extend(input_node for input_node, _ in node.next_functions)
    return leaf_ids
