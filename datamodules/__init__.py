"""DataModules, and the readers and occlusion protocol behind them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datamodules.categories import CUB, MIT67, VOC, CategoryData, ClassFolders, WillowActions
    from datamodules.parts import PartData
    from datamodules.synthetic.datamodules import SyntheticBodies, SyntheticVehicles
    from datamodules.vehicles import VehicleOcclusion, VehicleSemanticPart

__all__ = [
    "CUB",
    "MIT67",
    "VOC",
    "CategoryData",
    "ClassFolders",
    "PartData",
    "SyntheticBodies",
    "SyntheticVehicles",
    "VehicleOcclusion",
    "VehicleSemanticPart",
    "WillowActions",
]
_MODULE_NAMES = ("categories", "parts", "synthetic.datamodules", "vehicles")


def __getattr__(name: str) -> Any:
    """Import the DataModules lazily, so that the readers do not import torch.

    All are imported together, since a command line finds a class by its short name only among the imported ones.
    """
    if name not in __all__:
        raise AttributeError(f"module 'datamodules' has no attribute '{name}'")
    modules = [import_module(f"datamodules.{module_name}") for module_name in _MODULE_NAMES]
    return next(getattr(module, name) for module in modules if hasattr(module, name))
