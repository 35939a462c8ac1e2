"""Partwise's models in plain PyTorch. `partwise.load` loads a trained model."""

from typing import TYPE_CHECKING, Any

from partwise.errors import InputError

if TYPE_CHECKING:
    from partwise.saving import load

__all__ = ["InputError", "load"]


def __getattr__(name: str) -> Any:
    """Import `load` lazily, so that commands that need no model do not import torch."""
    if name == "load":
        from partwise.saving import load

        return load
    raise AttributeError(f"module 'partwise' has no attribute '{name}'")
