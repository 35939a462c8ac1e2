"""Annotated images, as readers produce them and Datasets consume them."""

from partwise.scenes.categorization import CategorizationSample, ImageSource, InMemoryImage, get_signed_labels
from partwise.scenes.detection import (
    OBJECT_SIZE,
    POINT_SIZE,
    AnnotatedObject,
    DetectionSample,
    ObjectInstance,
    Occlusion,
    Part,
    get_object_instances,
    get_part_boxes,
    get_part_fingerprint_fields,
)
from partwise.scenes.fingerprint import compute_data_fingerprint

__all__ = [
    "OBJECT_SIZE",
    "POINT_SIZE",
    "AnnotatedObject",
    "CategorizationSample",
    "DetectionSample",
    "ImageSource",
    "InMemoryImage",
    "ObjectInstance",
    "Occlusion",
    "Part",
    "compute_data_fingerprint",
    "get_object_instances",
    "get_part_boxes",
    "get_part_fingerprint_fields",
    "get_signed_labels",
]
