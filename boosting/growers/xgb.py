"""The XGBoost engine: grows the trees with XGBoost's `hist` method on the binned features.

With the weights as Hessians and the signed weights as gradients, XGBoost's gain is the decrease in Gini impurity. Its
splits can therefore differ from the paper's, which minimize misclassification. XGBoost is imported on first use.
"""

import json
import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from boosting.binning.matrix import MAX_BINS
from boosting.growers.base import Grower
from boosting.trees.layout import NO_FEATURE, get_node_index
from boosting.trees.splits import Splits

if TYPE_CHECKING:
    import xgboost

BYTES_PER_VALUE = 8  # Approximate peak memory of XGBoost while it builds a matrix.


def _copy_tree(tree_json: dict[str, Any], feature: Tensor, bin_threshold: Tensor) -> None:
    """Write the splits of a tree in XGBoost's JSON format into (M,) `feature` and `bin_threshold`."""
    stack = [(0, 0, 0)]  # (XGBoost's node id, level, position)
    while stack:
        node_id, level, position = stack.pop()
        left_child_id = tree_json["left_children"][node_id]
        if left_child_id < 0:
            continue
        node_index = get_node_index(level, position)
        feature[node_index] = tree_json["split_indices"][node_id]
        # XGBoost sends a value left if it is less than the split condition.
        max_left_bin = math.ceil(tree_json["split_conditions"][node_id]) - 1
        bin_threshold[node_index] = min(max(max_left_bin, 0), MAX_BINS - 1)
        stack.append((left_child_id, level + 1, position))
        stack.append((tree_json["right_children"][node_id], level + 1, position + 2**level))


class XGBoostGrower(Grower):
    """Grows one round as the first iteration of a new multi-target XGBoost model."""

    def prepare_columns(self, column_indices: Tensor) -> xgboost.QuantileDMatrix:
        import xgboost

        bins = self.matrix.get_bins(column_indices).T.contiguous().cpu().numpy()
        return xgboost.QuantileDMatrix(bins, max_bin=MAX_BINS, nthread=torch.get_num_threads())

    def _run_xgboost(self, data: xgboost.DMatrix, signed_weights: Tensor, column_indices: Tensor, depth: int) -> Splits:
        """Grow trees on `data`, which holds the columns with `column_indices`."""
        import xgboost

        num_trees = len(signed_weights)
        parameters = {
            "tree_method": "hist",
            "device": str(self.matrix.device),
            "nthread": torch.get_num_threads(),
            "max_depth": depth,
            "num_target": num_trees,
            "base_score": 0,
            "lambda": 0,
            "min_child_weight": 0.5,  # The weights are integers, so this excludes only children of weight 0.
        }
        gradients = signed_weights.T.float().contiguous().cpu().numpy()
        data.set_label(np.zeros_like(gradients))  # Only the shape of the labels is used.
        model = xgboost.Booster(parameters, [data])
        model.boost(data, 0, grad=gradients, hess=np.abs(gradients))

        trees = json.loads(model.save_raw("json"))["learner"]["gradient_booster"]["model"]["trees"]
        splits = Splits.create_empty(num_trees, depth, torch.device("cpu"))
        for tree_json, feature, bin_threshold in zip(trees, splits.feature, splits.bin_threshold, strict=True):
            _copy_tree(tree_json, feature, bin_threshold)
        matrix_columns = torch.where(splits.feature != NO_FEATURE, column_indices[splits.feature], NO_FEATURE)
        return Splits(matrix_columns, splits.bin_threshold).to(self.matrix.device)

    def grow_trees(self, signed_weights: Tensor, column_indices: Tensor, depth: int) -> Splits:
        """If the columns exceed the memory limit, first reduce them to those that each chunk's own trees use."""
        chunk_size = max(1, int(self.matrix.max_bytes // (BYTES_PER_VALUE * self.matrix.num_samples)))
        chunks = column_indices.split(chunk_size)
        if len(chunks) > 1:
            chunk_features = [
                self._run_xgboost(self.prepare_columns(chunk), signed_weights, chunk, depth).feature for chunk in chunks
            ]
            used_features = torch.cat(chunk_features).unique().cpu()
            candidate_columns = used_features[used_features != NO_FEATURE]
            column_indices = candidate_columns if len(candidate_columns) > 0 else chunks[0]
        return self._run_xgboost(self.get_prepared_columns(column_indices), signed_weights, column_indices, depth)
