"""VOC XML: objects that contain `<part>` elements, or a flat list of boxes as LabelImg and CVAT write it."""

import math
import re
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.parts.merging import merge_images
from datamodules.readers.parts.pairing import ImagePairing
from datamodules.readers.parts.shapes import ImageAnnotation, Shape, create_annotations
from datamodules.readers.parts.split_lists import apply_split_lists
from datamodules.readers.records import Annotations, Record
from partwise.errors import wrap_read_errors
from partwise.io.box_formats import NUMBER_PATTERN, enclose_rotated_box, parse_angle
from partwise.io.coco import normalize_name
from partwise.io.files import read_bytes
from partwise.ops import boxes as box_ops
from partwise.ops.boxes import Boxes
from partwise.scenes import Part

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")
ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")
# Expat rejects a declaration of a multi-byte encoding, such as GB2312 or Shift_JIS.
ENCODING_DECLARATION_PATTERN = re.compile(rb"""<\?xml[^>]*encoding=["']([\w.-]+)""")


def _read_document(path: Path) -> Element:
    with wrap_read_errors(path, "XML file"):
        content = read_bytes(path)
        declaration = ENCODING_DECLARATION_PATTERN.match(content)
        return ElementTree.fromstring(content.decode(declaration[1].decode()) if declaration else content)


def _get_required_text(element: Element, child_path: str) -> str:
    text = element.findtext(child_path, "").strip()
    if not text:
        raise ValueError(f"an <{element.tag}> has no <{child_path}>")
    return text


def _parse_numbers(element: Element, box_tag: str, tags: tuple[str, ...]) -> list[float]:
    # Only direct children are searched, since the <bndbox> of a nested <part> may come first.
    numbers = [float(_get_required_text(element, f"{box_tag}/{tag}")) for tag in tags]
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"a '{element.findtext('name')}' has NaN or infinity in its box")
    return numbers


def _parse_box(element: Element) -> Boxes:
    """Return the (4,) box that encloses an `<object>` or a `<part>`, which CVAT and roLabelImg can rotate."""
    if element.find("bndbox") is None and element.find("robndbox") is not None:
        center_x, center_y, width, height, angle_radians = _parse_numbers(element, "robndbox", ROTATED_BOX_TAGS)
        box = box_ops.from_centers(np.array([center_x, center_y]), np.array([width, height]))
        return enclose_rotated_box(box, math.degrees(angle_radians))

    box = box_ops.from_inclusive(box_ops.sort_corners(np.array(_parse_numbers(element, "bndbox", COORDINATE_TAGS))))
    angle_degrees = parse_angle(element.findtext("attributes/attribute[name='rotation']/value"))
    return enclose_rotated_box(box, angle_degrees) if angle_degrees else box


def _parse_named_box(element: Element, is_parent_difficult: bool = False) -> Part:
    name = normalize_name(_get_required_text(element, "name"))
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Part(name, tuple(_parse_box(element).tolist()), is_difficult or is_parent_difficult)


def _parse_image_side(document: Element, tag: str) -> int:
    """Return 0 if the side is not a number, as `Unspecified` in some converters' files."""
    text = document.findtext(f"size/{tag}", "").strip()
    return int(float(text)) if NUMBER_PATTERN.fullmatch(text) else 0


def _parse_image(document: Element, source: Path, image_path: Path, has_nested_parts: bool) -> ImageAnnotation:
    shapes = []
    with wrap_read_errors(source, "VOC XML file"):
        width = _parse_image_side(document, "width")
        height = _parse_image_side(document, "height")
        for object_element in document.findall("object"):
            voc_object = _parse_named_box(object_element)
            parts = tuple(_parse_named_box(element, voc_object.difficult) for element in object_element.findall("part"))
            shapes.append(Shape(voc_object, parts if has_nested_parts else None))
    annotated_size = (width, height) if width and height else None
    return ImageAnnotation(Record(image_path, source, (), annotated_size=annotated_size), shapes)


def read_objects(path: Path) -> tuple[Part, ...]:
    """Return the name and box of each `<object>` in one file."""
    with wrap_read_errors(path, "VOC XML file"):
        return tuple(_parse_named_box(element) for element in _read_document(path).findall("object"))


def read_annotations(directory: DatasetDirectory, object_class: str | None) -> Annotations | None:
    """Read nested parts if any file has them. Otherwise every `<object>` except those of `object_class` is a part."""
    all_documents = {path: directory.parse_file(path, _read_document) for path in directory.find_files(".xml")}
    documents = {
        path: document
        for path, document in all_documents.items()
        if document is not None and document.tag == "annotation"
    }
    if not documents:
        return None
    has_nested_parts = any(document.find("object/part") is not None for document in documents.values())
    image_names = {path: document.findtext("filename", "").strip() for path, document in documents.items()}
    images = [
        _parse_image(documents[source], source, image_path, has_nested_parts)
        for source, image_path in ImagePairing(directory).locate_images(list(documents), image_names).items()
    ]
    images = apply_split_lists(directory, images, require_annotations=True)
    return create_annotations(directory, merge_images(directory, images), object_class, "voc")
