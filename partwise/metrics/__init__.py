"""Detection and categorization metrics."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from partwise.metrics.torch_metrics import AveragePrecision

__all__ = ["AveragePrecision"]


def __getattr__(name: str) -> Any:
    """Import torch only when `AveragePrecision` is requested, so that `partwise score` starts without it."""
    if name == "AveragePrecision":
        from partwise.metrics.torch_metrics import AveragePrecision

        return AveragePrecision
    raise AttributeError(f"module 'partwise.metrics' has no attribute '{name}'")
