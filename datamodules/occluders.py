"""Occluders to paste over objects: from VOC or COCO masks, from transparent PNGs, or generated."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from datamodules.readers import DatasetDirectory
from datamodules.readers.parts import coco
from datamodules.readers.parts.masks import create_mask_loader
from partwise.errors import InputError
from partwise.io.coco import CocoFile
from partwise.io.images import open_image, read_image
from partwise.ops import boxes as box_ops
from partwise.runtime.threads import map_in_threads
from partwise.transforms.textures import generate_blob_mask, generate_texture

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip
VOC_CLASS_BY_MASK_VALUE = dict(enumerate(VOC_CLASSES, 1))
VOC_BACKGROUND_VALUE = 0
VOC_VOID_VALUE = 255
VEHICLES_AND_PEOPLE = (
    "aeroplane", "airplane", "bicycle", "boat", "bus", "car", "motorbike", "motorcycle", "person", "train", "truck",
)  # fmt: skip
MAX_SOURCE_IMAGE_COUNT = 600  # A larger collection is subsampled, so that it fits in memory.
MAX_SIDE_PIXELS = 512
MIN_AREA_PIXELS = 1500  # A smaller object of a dataset would be blurred once it is enlarged.
MIN_OPAQUE_ALPHA = 128
GENERATED_OCCLUDER_COUNT = 120
GENERATED_SIDE_RANGE_PIXELS = (140, 260)
VALIDATION_INTERVAL = 4  # Every fourth source image is used for validation, and the others for testing.

OccluderSplit = Literal["val", "test"]


class Occluder(NamedTuple):
    """An `rgb` image and its grayscale `alpha` of the same size, both cropped to the occluder."""

    name: str
    rgb: Image.Image
    alpha: Image.Image


SourceLoader = Callable[[], list[Occluder]]  # Returns all occluders of one source image.


def _crop_occluder(name: str, image: Image.Image, mask: NDArray[np.bool_]) -> Occluder:
    mask_size = mask.shape[::-1]
    if mask_size != image.size:
        raise InputError(f"{name}: the mask has size {mask_size}, but its image has size {image.size}")
    bounds = box_ops.to_pixel_bounds(box_ops.from_mask(mask))
    rgb = image.crop(bounds)
    alpha = Image.fromarray(mask).convert("L").crop(bounds)
    for crop in (rgb, alpha):
        crop.thumbnail((MAX_SIDE_PIXELS, MAX_SIDE_PIXELS), Image.Resampling.BILINEAR)
    return Occluder(name, rgb, alpha)


def _load_voc_occluders(instance_mask_path: Path, excluded_classes: Collection[str]) -> list[Occluder]:
    voc_directory = instance_mask_path.parent.parent
    with open_image(instance_mask_path) as image:
        instance_ids = np.asarray(image)
    with open_image(voc_directory / "SegmentationClass" / instance_mask_path.name) as image:
        class_ids = np.asarray(image)
    if instance_ids.ndim != 2 or class_ids.shape != instance_ids.shape:
        raise InputError(f"{instance_mask_path}: it and its class mask must be palette images of one size, as in VOC")

    occluders = []
    image_id = instance_mask_path.stem
    image_path = voc_directory / "JPEGImages" / f"{image_id}.jpg"
    for instance_id in np.setdiff1d(instance_ids, (VOC_BACKGROUND_VALUE, VOC_VOID_VALUE)):
        mask = instance_ids == instance_id
        majority_class_id = int(np.bincount(class_ids[mask]).argmax())
        class_name = VOC_CLASS_BY_MASK_VALUE.get(majority_class_id, "object")
        if class_name not in excluded_classes and mask.sum() >= MIN_AREA_PIXELS:
            occluders.append(_crop_occluder(f"{image_id}/{class_name}-{instance_id}", read_image(image_path), mask))
    return occluders


def _load_coco_occluders(coco_file: CocoFile, image_path: Path, annotation_indices: Sequence[int]) -> list[Occluder]:
    image = read_image(image_path)
    occluders = []
    for index in annotation_indices:
        load_mask = create_mask_loader(coco_file.annotations[index].get("segmentation"), coco_file.path)
        if load_mask is None:
            continue
        mask = load_mask(image.size)
        if mask.sum() >= MIN_AREA_PIXELS:
            class_name = coco_file.category_names[coco_file.category_indices[index]]
            occluders.append(_crop_occluder(f"{image_path.stem}/{class_name}-{index}", image, mask))
    return occluders


def _load_png_occluders(path: Path) -> list[Occluder]:
    with open_image(path) as image:
        alpha = ImageOps.exif_transpose(image).convert("RGBA").getchannel("A")
        mask = np.asarray(alpha) >= MIN_OPAQUE_ALPHA
        if not image.has_transparency_data or not mask.any():
            raise InputError(f"{path}: an occluder must be an opaque object on a transparent background")
    return [_crop_occluder(path.stem, read_image(path), mask)]


def _generate_occluders(seed: int) -> list[Occluder]:
    rng = np.random.default_rng(seed)
    width = int(rng.integers(*GENERATED_SIDE_RANGE_PIXELS))
    height = int(rng.integers(*GENERATED_SIDE_RANGE_PIXELS))
    texture = generate_texture(rng, (width, height))
    mask = generate_blob_mask(rng, (width, height))
    return [_crop_occluder(f"generated-{seed}", texture, mask)]


def _create_coco_sources(
    coco_file: CocoFile, image_paths: Sequence[Path], excluded_classes: Collection[str]
) -> dict[Path, SourceLoader]:
    annotation_indices_by_image = defaultdict(list)
    for annotation_index, image_index in enumerate(coco_file.image_indices):
        class_name = coco_file.category_names[coco_file.category_indices[annotation_index]]
        if class_name.lower() not in excluded_classes and not coco_file.difficult[annotation_index]:
            annotation_indices_by_image[image_paths[image_index]].append(annotation_index)
    return {
        image_path: partial(_load_coco_occluders, coco_file, image_path, annotation_indices)
        for image_path, annotation_indices in annotation_indices_by_image.items()
    }


def _find_sources(directory: DatasetDirectory, excluded_classes: Collection[str]) -> list[SourceLoader]:
    """Return a loader for each source image of the first format found: VOC masks, COCO masks or transparent PNGs."""
    png_paths = directory.find_files(".png")
    instance_mask_paths = [path for path in png_paths if path.parent.name == "SegmentationObject"]
    if instance_mask_paths:
        return [partial(_load_voc_occluders, path, excluded_classes) for path in instance_mask_paths]

    json_paths = directory.find_files(".json")
    # COCO's own archive also has keypoints, captions and stuff for the same images.
    instance_paths = [path for path in json_paths if path.name.startswith("instances")]
    coco_files = coco.read_coco_files(instance_paths or json_paths, directory)
    if not coco_files:
        return [partial(_load_png_occluders, path) for path in png_paths]
    source_by_image: dict[Path, SourceLoader] = {}
    for coco_file in coco_files:
        source_by_image |= _create_coco_sources(coco_file, coco.locate_images(coco_file, directory), excluded_classes)
    return list(source_by_image.values())


def _select_sources(sources: Sequence[SourceLoader], split: OccluderSplit) -> list[SourceLoader]:
    split_sources = []
    for source_number, source in enumerate(sources, 1):
        source_split = "val" if source_number % VALIDATION_INTERVAL == 0 else "test"
        if source_split == split:
            split_sources.append(source)
    sampled_indices = np.random.default_rng(0).permutation(len(split_sources))[:MAX_SOURCE_IMAGE_COUNT]
    return [split_sources[index] for index in np.sort(sampled_indices)]


def load_occluders(
    root: str | None, split: OccluderSplit, excluded_classes: Collection[str] = VEHICLES_AND_PEOPLE
) -> list[Occluder]:
    """Return the occluders of `split`. Validation and testing never share a source image.

    Args:
        root: A directory of VOC masks, COCO masks or transparent PNGs. If it is None, occluders are generated.
        split: The split that they are for.
        excluded_classes: VOC or COCO classes to omit, in any letter case.
    """
    sources: list[SourceLoader]
    if root is None:
        sources = [partial(_generate_occluders, seed) for seed in range(GENERATED_OCCLUDER_COUNT)]
    else:
        sources = _find_sources(DatasetDirectory(root), {name.lower() for name in excluded_classes})
    occluders_by_source = map_in_threads(lambda load: load(), _select_sources(sources, split), "Loading occluders")
    occluders = [occluder for source_occluders in occluders_by_source for occluder in source_occluders]
    if not occluders:
        raise InputError(
            f"{root}: found no {split} occluder. It must contain VOC masks, COCO masks or transparent PNGs, "
            "of classes outside --data.occluder_exclude; every fourth image is reserved for validation."
        )
    return occluders
