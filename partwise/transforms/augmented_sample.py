"""The parameters and annotations of an augmented training image."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from partwise.io.images import Size
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import ObjectInstance, Part
from partwise.transforms.crop import CropTransform
from partwise.transforms.occlusion import SyntheticOccluder
from partwise.transforms.pasting import render_occlusion_mask

MAX_VISIBLE_CELL_OCCLUSION = 0.4


class MosaicTile(NamedTuple):
    """A crop of an instance's image, and the position of its top left corner in the augmented image."""

    instance: ObjectInstance
    crop: CropTransform
    corner: tuple[int, int] = (0, 0)

    def to_output_coordinates(self, boxes: Boxes) -> Boxes:
        return self.crop.to_output_coordinates(boxes) + np.tile(self.corner, 2)


@dataclass(frozen=True, eq=False)
class AugmentedSample:
    """Crops of training images on a background, under occluders. `Augmenter.render` makes its pixels.

    Attributes:
        size: The width and height.
        tiles: The crops.
        occluders: What is pasted over them.
        object_boxes: (K, 4) boxes of the objects, including their occluded regions.
        parts: Their parts.
        seed: Seeds the background and the color jitter.
    """

    size: Size
    tiles: list[MosaicTile]
    occluders: list[SyntheticOccluder]
    object_boxes: Boxes
    parts: tuple[Part, ...]
    seed: int

    def compute_instance_map(self, shape: tuple[int, int]) -> NDArray[np.int64]:
        """Return, for each cell of an (H, W) map, the 1-based index of the smallest object box around its center.

        Background cells and occluded cells are 0.
        """
        row_count, column_count = shape
        center_ys = (np.arange(row_count) + 0.5) * self.size[1] / row_count
        center_xs = (np.arange(column_count) + 0.5) * self.size[0] / column_count
        instance_map = np.zeros(shape, np.int64)
        for object_index in np.argsort(-box_ops.box_area(self.object_boxes)):
            left, top, right, bottom = self.object_boxes[object_index]
            is_inside = np.outer((center_ys > top) & (center_ys < bottom), (center_xs > left) & (center_xs < right))
            instance_map[is_inside] = object_index + 1

        if self.occluders:
            occlusion_mask = render_occlusion_mask((occluder.placement for occluder in self.occluders), self.size)
            cell_occlusion = np.asarray(occlusion_mask.resize((column_count, row_count), Image.Resampling.BOX))
            instance_map[cell_occlusion >= MAX_VISIBLE_CELL_OCCLUSION * 255] = 0
        return instance_map
