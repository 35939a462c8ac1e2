"""Conversion of a forest to an XGBoost model, through XGBoost's JSON format."""

import json
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from boosting.trees.forest import Forest
from boosting.trees.layout import NO_FEATURE, compute_split_gains, compute_subtree_sums, get_node_index

if TYPE_CHECKING:
    import xgboost

NO_PARENT = 2**31 - 1
NO_CHILD = -1
MAX_FLOAT32 = float(np.finfo(np.float32).max)
CATEGORICAL_SPLIT_KEYS = ("categories", "categories_nodes", "categories_segments", "categories_sizes")


class _Tree(NamedTuple):
    """One tree as lists. `value` and `cover` list the M internal nodes and then the L leaves; the others only M."""

    feature: list[int]
    threshold: list[float]
    gain: list[float]
    value: list[float]
    cover: list[float]


def _list_trees(forest: Forest) -> list[_Tree]:
    """Return the trees of `forest`, ordered by round and then by category."""
    gains = compute_split_gains(forest.balance.double())
    values = torch.cat(forest.compute_node_values(), dim=-1)
    covers = torch.cat(compute_subtree_sums(forest.cover), dim=-1)
    fields = [field.flatten(0, 1).tolist() for field in (forest.feature, forest.threshold, gains, values, covers)]
    return [_Tree(*tree_fields) for tree_fields in zip(*fields, strict=True)]


def _convert_nodes(tree: _Tree) -> list[dict[str, float]]:
    """Return XGBoost's attributes of each reachable node, in breadth-first order."""
    num_internal_nodes = len(tree.feature)
    nodes = []
    queue = [(0, 0, NO_PARENT)]  # (level, position, parent id). A node's id is its index in the queue.
    for node_id, (level, position, parent_id) in enumerate(queue):
        node_index = get_node_index(level, position)
        node = {
            "parents": parent_id,
            "base_weights": tree.value[node_index],
            "sum_hessian": tree.cover[node_index],
            "default_left": 0,
            "split_type": 0,
        }
        if node_index < num_internal_nodes and tree.feature[node_index] != NO_FEATURE:
            node["left_children"] = len(queue)
            node["right_children"] = len(queue) + 1
            node["loss_changes"] = tree.gain[node_index]
            node["split_indices"] = tree.feature[node_index]
            node["split_conditions"] = min(tree.threshold[node_index], MAX_FLOAT32)
            queue.append((level + 1, position, node_id))
            queue.append((level + 1, position + 2**level, node_id))
        else:
            node["left_children"] = NO_CHILD
            node["right_children"] = NO_CHILD
            node["loss_changes"] = 0.0
            node["split_indices"] = 0
            # XGBoost stores a leaf's output in this field. All samples reach the leftmost leaf below the node.
            node["split_conditions"] = tree.value[num_internal_nodes + position]
        nodes.append(node)
    return nodes


def _convert_tree(tree: _Tree, tree_id: int, num_features: int) -> dict[str, Any]:
    nodes = _convert_nodes(tree)
    return {
        "id": tree_id,
        "tree_param": {
            "num_nodes": str(len(nodes)),
            "num_feature": str(num_features),
            "num_deleted": "0",
            "size_leaf_vector": "1",
        },
        **{key: [node[key] for node in nodes] for key in nodes[0]},
        **{key: [] for key in CATEGORICAL_SPLIT_KEYS},
    }


def convert_to_xgboost(forest: Forest, num_features: int, feature_names: list[str]) -> xgboost.Booster:
    """Return a model with one output per category, which predicts the margins of `forest`.

    Args:
        forest: The trees.
        num_features: Number of input columns.
        feature_names: Their names, which XGBoost compares with those of its input, or an empty list.
    """
    import xgboost  # Deferred, because the native engine does not need it.

    num_rounds, num_categories = forest.alpha.shape
    trees = [_convert_tree(tree, tree_id, num_features) for tree_id, tree in enumerate(_list_trees(forest))]
    model = {
        "gbtree_model_param": {"num_trees": str(len(trees)), "num_parallel_tree": "1"},
        "iteration_indptr": list(range(0, len(trees) + 1, num_categories)),
        "tree_info": list(range(num_categories)) * num_rounds,
        "trees": trees,
    }
    learner = {
        "attributes": {},
        "feature_names": feature_names,
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {
            "num_feature": str(num_features),
            "num_target": str(num_categories),
            "num_class": "0",
            "base_score": "0",
            "boost_from_average": "0",
        },
        "objective": {"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
    }
    # XGBoost does not decode Unicode escapes in feature names.
    model_json = json.dumps({"learner": learner, "version": [3, 0, 0]}, ensure_ascii=False)
    return xgboost.Booster(model_file=bytearray(model_json, "utf-8"))
