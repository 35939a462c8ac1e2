"""The command line, recipes, run directories, sweeps and experiment tracking."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.results.rows import load_results

__all__ = ["load_results"]


def __getattr__(name: str) -> Any:
    """Import `load_results` on first use, since every command imports this package."""
    if name != "load_results":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from experiments.results.rows import load_results

    return load_results
