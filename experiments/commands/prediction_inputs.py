"""The images that `partwise predict` reads, and the names and ids that they get in `predictions.json`."""

import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from partwise.errors import InputError, wrap_read_errors
from partwise.io.coco import CocoFile, get_annotated_size
from partwise.io.coco_matching import assign_images, format_names, match_file_names, match_labels
from partwise.io.files import read_json
from partwise.io.images import Size, find_images, inspect_image
from partwise.io.outputs import find_output_files
from partwise.runtime.threads import map_in_threads

logger = logging.getLogger("partwise")


class InputImage(NamedTuple):
    """An image to predict on.

    Attributes:
        path: Its absolute path.
        relative_path: The path from the inputs' common directory, with forward slashes. It is unique.
        file_name: Its name in `predictions.json`.
        image_id: Its id there.
        annotated_size: The width and height that the annotations state, if any.
    """

    path: Path
    relative_path: str
    file_name: str
    image_id: int | str
    annotated_size: Size | None = None


def _find_input_images(directory: Path) -> list[Path]:
    """Return the images below `directory` without Partwise's output. Occluded sets count if there is nothing else."""
    paths = find_images(directory)
    command_by_path = find_output_files(directory, paths)
    user_paths = [path for path in paths if path not in command_by_path]
    occluded_paths = [path for path, command in command_by_path.items() if command == "occlude"]
    if not user_paths and not occluded_paths:
        qualifier = ", other than Partwise's own output" if paths else ""
        raise InputError(f"{directory}: holds no image{qualifier}")
    return user_paths or occluded_paths


def collect_images(input_paths: Sequence[Path]) -> list[InputImage]:
    """Return each image among files and directories once, with its relative path as both name and id."""
    # Path.resolve would replace the name of a symbolic link by that of its target.
    absolute_paths = [Path(os.path.abspath(path.expanduser())) for path in input_paths]  # noqa: PTH100
    image_paths = []
    for path in absolute_paths:
        image_paths += _find_input_images(path) if path.is_dir() else [path]
    common_directory = os.path.commonpath([path if path.is_dir() else path.parent for path in absolute_paths])
    name_by_path = {path: path.relative_to(common_directory).as_posix() for path in image_paths}
    return [InputImage(path, name, name, name) for path, name in name_by_path.items()]


def read_annotation_file(path: Path) -> CocoFile:
    """Read a COCO file, which may lack `annotations` as those of unlabeled test sets do."""
    document = read_json(path)
    if isinstance(document, dict):
        document.setdefault("annotations", [])
    return CocoFile.parse(document, path)


def _apply_annotations(image: InputImage, coco_file: CocoFile, image_index: int) -> InputImage:
    entry = coco_file.images[image_index]
    with wrap_read_errors(coco_file.path, "COCO file"):
        annotated_size = get_annotated_size(entry)
    return image._replace(file_name=entry["file_name"], image_id=entry["id"], annotated_size=annotated_size)


def select_annotated_images(images: Sequence[InputImage], coco_file: CocoFile) -> list[InputImage]:
    """Return the `images` that `coco_file` lists, with its names and ids. pycocotools rejects results for others."""
    matches = match_file_names([str(image.path) for image in images], coco_file)
    index_by_path = assign_images(matches, coco_file, "--annotations")
    annotated_names = [str(entry.get("file_name", "")) for entry in coco_file.images]
    selected_images = []
    unlisted_names = []
    for image in images:
        image_index = index_by_path.get(str(image.path))
        if image_index is None:
            unlisted_names.append(image.relative_path)
        else:
            selected_images.append(_apply_annotations(image, coco_file, image_index))

    if not selected_images:
        raise InputError(
            f"{coco_file.path} lists none of the images ({format_names(unlisted_names)}), but "
            f"{format_names(annotated_names) or 'no image'}; pass their own file as --annotations, or omit that option"
        )
    if unlisted_names:
        logger.warning("Skipping the images that %s does not list: %s", coco_file.path, format_names(unlisted_names))
    found_indices = set(index_by_path.values())
    missing_names = [name for index, name in enumerate(annotated_names) if index not in found_indices]
    if missing_names:
        logger.warning("%s also lists images that are no input: %s", coco_file.path, format_names(missing_names))
    return selected_images


def get_category_ids(part_names: Collection[str], coco_file: CocoFile, model_path: Path) -> dict[str, int | str]:
    """Return the id of each part that is a category of `coco_file`."""
    index_by_name = match_labels(part_names, coco_file, str(model_path))
    unknown_names = [name for name in part_names if name not in index_by_name]
    if unknown_names:
        logger.warning("Omitting the parts that are no category of %s: %s", coco_file.path, format_names(unknown_names))
    return {name: coco_file.categories[index]["id"] for name, index in index_by_name.items()}


def _check_annotated_size(image: InputImage, size: Size) -> None:
    """Reject an image whose detections would have other coordinates than its annotations."""
    if image.annotated_size is None or image.annotated_size == size:
        return
    annotated_width, annotated_height = image.annotated_size
    is_transposed = image.annotated_size == size[::-1]
    remedy = "`partwise test` scores annotations of unrotated images" if is_transposed else "pass the annotated image"
    raise InputError(
        f"{image.path}: its size is {size[0]} x {size[1]} after any EXIF rotation, but --annotations states "
        f"{annotated_width} x {annotated_height}, so their boxes are not comparable; {remedy}"
    )


def _get_image_error(image: InputImage) -> str | None:
    try:
        _check_annotated_size(image, inspect_image(image.path).size)
    except InputError as error:
        return str(error)
    return None


def select_valid_images(images: Sequence[InputImage]) -> list[InputImage]:
    """Return the `images` that can be decoded and have their annotated size. Log an error for each of the others."""
    messages = map_in_threads(_get_image_error, images, "Checking images")
    for message in filter(None, messages):
        logger.error("%s", message)
    return [image for image, message in zip(images, messages, strict=True) if message is None]
