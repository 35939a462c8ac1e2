"""Engines that grow the trees of one round. They are independent of the budget."""

from boosting.growers.base import Grower
from boosting.growers.native import NativeGrower
from boosting.growers.xgb import XGBoostGrower

GROWERS: dict[str, type[Grower]] = {"native": NativeGrower, "xgboost": XGBoostGrower}

__all__ = ["GROWERS", "Grower", "NativeGrower", "XGBoostGrower"]
