"""The DataModules of the DeepVoting paper's benchmark."""

from typing import Any, Literal

from datamodules.parts import PartData

VehicleClass = Literal["aeroplane", "bicycle", "bus", "car", "motorbike", "train"]


class VehicleSemanticPart(PartData):
    """One class of VehicleSemanticPart. Partwise generates the occlusions of levels 1 to 3.

    Args:
        root: The directory that contains PASCAL3D+ and the part annotations.
        object_class: The vehicle class. The paper trains one model for each.
    """

    def __init__(self, root: str, object_class: VehicleClass = "car", **kwargs: Any) -> None:
        super().__init__(root=root, layout="vehicles", object_class=object_class, **kwargs)

    def uses_stored_occlusion(self) -> bool:
        return False


class VehicleOcclusion(VehicleSemanticPart):
    """VehicleSemanticPart, with VehicleOcclusion's stored images as levels 1 to 3 of the test split."""

    def uses_stored_occlusion(self) -> bool:
        return True
