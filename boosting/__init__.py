"""AdaBoost under a feature budget that all categories share. The package works on matrices and labels only."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boosting.estimator import PartBudgetClassifier
    from boosting.samplers import EpsilonGreedy, Offer, Progress, Sampler, Uniform

__all__ = ["EpsilonGreedy", "Offer", "PartBudgetClassifier", "Progress", "Sampler", "Uniform"]


def __getattr__(name: str) -> Any:
    """Import the exports lazily, so that importing a submodule does not also load scikit-learn or torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module_name = "boosting.estimator" if name == "PartBudgetClassifier" else "boosting.samplers"
    return getattr(import_module(module_name), name)
