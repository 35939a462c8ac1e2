"""Helpers that write annotation files and summarize what the readers return for them."""

import numpy as np

from datamodules.readers import read_annotations


def write_file(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding, newline="")
    return path


def read_split_images(root, **arguments):
    """Return the paths of each split's images, relative to `root`."""
    splits = read_annotations(root, **arguments).splits
    return {
        split: sorted({record.image.relative_to(root).as_posix() for record in records})
        for split, records in splits.items()
    }


def get_named_boxes(parts):
    """Return the name and the rounded coordinates of each part."""
    return [(part.name, *np.round(part.box, 2).tolist()) for part in parts]


def read_named_boxes(root, **arguments):
    """Return `get_named_boxes` for each record of a dataset without splits."""
    return [get_named_boxes(record.parts) for record in read_annotations(root, **arguments).splits["all"]]
