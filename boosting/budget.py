"""The limit on the number of distinct features that all categories use together (No Spare Parts, Equation 3)."""

from collections import Counter
from collections.abc import Set as AbstractSet

import torch
from torch import Tensor

from boosting.trees.layout import NO_FEATURE, get_depth, get_level_slice


class Budget:
    """The set of selected features, which may grow to `limit` elements. `limit` may be infinite."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._selected_features: set[int] = set()

    def __len__(self) -> int:
        return len(self._selected_features)

    @property
    def remaining_capacity(self) -> float:
        """The number of features that can still be selected."""
        return self.limit - len(self)

    def get_selected_features(self, additional_features: AbstractSet[int] = frozenset()) -> Tensor:
        """Return the union of the selected features and `additional_features`, sorted ascending."""
        return torch.tensor(sorted(self._selected_features | additional_features), dtype=torch.int64)

    def get_unselected_features(self, features: Tensor) -> set[int]:
        """Return the elements of `features`, of any shape, that are neither selected nor `NO_FEATURE`."""
        return set(features.flatten().tolist()) - self._selected_features - {NO_FEATURE}

    def add_features(self, features: Tensor) -> None:
        """Mark `features` as selected."""
        self._selected_features |= self.get_unselected_features(features)

    def select_within_budget(self, node_features: Tensor, node_gains: Tensor) -> set[int]:
        """Return the highest-ranked unselected features of some trees, up to `remaining_capacity`.

        Features are ranked by level, because a split depends on those above it, and then by their total gain over all
        categories.

        Args:
            node_features: (C, M) feature of each node.
            node_gains: (C, M) gain of each node's split.
        """
        unranked_features = self.get_unselected_features(node_features)
        ranked_features = []
        for level in range(get_depth(node_features.shape[1])):
            level_features = node_features[:, get_level_slice(level)].flatten().tolist()
            level_gains = node_gains[:, get_level_slice(level)].flatten().tolist()
            total_gains: Counter[int] = Counter()
            for feature, gain in zip(level_features, level_gains, strict=True):
                total_gains[feature] += gain
            for feature, _ in total_gains.most_common():
                if feature in unranked_features:
                    unranked_features.remove(feature)
                    ranked_features.append(feature)

        selected_count = int(min(self.remaining_capacity, len(ranked_features)))
        return set(ranked_features[:selected_count])
