"""The readers, by layout name. A reader returns None for a directory that is not in its format."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from datamodules.readers import cub
from datamodules.readers.accounting.annotation_formats import find_unsupported_box_file
from datamodules.readers.accounting.inventory import Inventory, log_skipped_images
from datamodules.readers.directory import DatasetDirectory
from datamodules.readers.explicit_splits import check_named_splits_exist, regroup_records
from datamodules.readers.labels import class_folders, class_lists, label_tables, path_lists
from datamodules.readers.parts import coco, labelme, pascal_part, vehicles, voc, yolo
from datamodules.readers.records import Annotations, LabeledImageRecord, Labels, Record
from datamodules.readers.split_names import SplitPaths
from partwise.errors import InputError, check_argument

Layout = Literal["auto", "vehicles", "cub", "coco", "labelme", "pascal-part", "voc", "yolo"]

# `auto` tries them in this order, because PASCAL-Part is usually extracted into a VOC directory.
READERS: dict[str, Callable[..., Annotations | None]] = {
    "vehicles": vehicles.read_annotations,
    "cub": cub.read_annotations,
    "coco": coco.read_annotations,
    "labelme": labelme.read_annotations,
    "pascal-part": pascal_part.read_annotations,
    "voc": voc.read_annotations,
    "yolo": yolo.read_annotations,
}

LabelLayout = Literal["auto", "voc", "voc2007", "voc2012", "willow", "cub", "csv", "lists", "folders"]

# `auto` tries them in this order, because VOC 2012 also has action lists, and `folders` accepts any images.
LABEL_READERS: dict[str, Callable[[DatasetDirectory], Labels | None]] = {
    "voc": class_lists.read_voc_labels,
    "voc2007": partial(class_lists.read_voc_labels, year=2007),
    "voc2012": partial(class_lists.read_voc_labels, year=2012),
    "willow": class_lists.read_action_labels,
    "cub": cub.read_labels,
    "csv": label_tables.read_labels,
    "lists": path_lists.read_labels,
    "folders": class_folders.read_labels,
}


def _run_reader[D: (Annotations, Labels)](
    readers: Mapping[str, Callable[[DatasetDirectory], D | None]], directory: DatasetDirectory, layout: str
) -> D | None:
    """Return the result of the reader for `layout`, or None if it finds nothing in the splits that the user named."""
    directory.clear_marks()
    dataset = readers[layout](directory)
    if dataset is None or not directory.has_explicit_splits:
        return dataset
    splits = regroup_records(dataset.splits, directory)
    return replace(dataset, splits=splits) if splits else None


def _read_dataset[D: (Annotations, Labels)](
    readers: Mapping[str, Callable[[DatasetDirectory], D | None]], directory: DatasetDirectory, layout: str
) -> D:
    """Read `directory` in `layout`, or for `auto` in the first that it has, and account for all its files."""
    check_argument(layout == "auto" or layout in readers, "layout", layout, f"auto or one of {', '.join(readers)}")
    read_layout = partial(_run_reader, readers, directory)
    candidate_layouts = list(readers) if layout == "auto" else [layout]
    for candidate_layout in candidate_layouts:
        dataset = read_layout(candidate_layout)
        if dataset is None:
            continue
        check_named_splits_exist(dataset.splits, directory, candidate_layout)
        inventory = Inventory(directory, dataset, candidate_layout, read_layout if layout == "auto" else None)
        skipped_files = inventory.find_skipped_files()
        log_skipped_images(skipped_files, directory)
        return replace(dataset, layout=candidate_layout, skipped_files=skipped_files)

    location = "in the paths of data.splits" if directory.has_explicit_splits else "below it"
    message = f"{directory.root}: found no annotations {location} (looked for: {', '.join(candidate_layouts)})"
    box_path = find_unsupported_box_file(directory.files, directory.image_files)
    if box_path is not None:
        raise InputError(f"{message}. {box_path} has boxes in another format; export them as COCO, YOLO or VOC")
    if directory.output_files:
        path, reason = next(iter(directory.output_files.items()))
        message += f", apart from Partwise's own output, such as {path}, {reason}"
    raise InputError(f"{message}; see `partwise list`")


def read_annotations(
    root: str, layout: Layout = "auto", object_class: str | None = None, splits: SplitPaths | None = None
) -> Annotations:
    """Read the part annotations below `root`. `PartData` describes the arguments."""
    readers = {name: partial(reader, object_class=object_class) for name, reader in READERS.items()}
    return _read_dataset(readers, DatasetDirectory(root, splits), layout)


def read_labels(
    root: str,
    layout: LabelLayout = "auto",
    splits: SplitPaths | None = None,
    label_column: str | Sequence[str] | None = None,
) -> Labels:
    """Read the image-level labels below `root`. `CategoryData` describes the arguments."""
    readers = LABEL_READERS
    if label_column is not None:
        check_argument(layout in ("auto", "csv"), "layout", layout, "auto or csv if label_column is set")
        readers = {"csv": partial(label_tables.read_labels, label_column=label_column)}
        layout = "csv"
    return _read_dataset(readers, DatasetDirectory(root, splits), layout)


__all__ = [
    "READERS",
    "Annotations",
    "DatasetDirectory",
    "LabelLayout",
    "LabeledImageRecord",
    "Labels",
    "Layout",
    "Record",
    "SplitPaths",
    "read_annotations",
    "read_labels",
]
