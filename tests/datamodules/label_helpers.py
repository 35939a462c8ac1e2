"""Helpers for the tests of the label readers, which never open an image."""

from datamodules.readers import read_labels


def create_files(root, *relative_paths):
    """Create files whose sizes differ, so that none is a copy of another."""
    for index, relative_path in enumerate(relative_paths):
        path = root / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"0" * (index + 1))
    return root


def read_rows(root, **arguments):
    """Return the split and the class names of each image, by its path relative to `root`."""
    labels = read_labels(str(root), **arguments)
    return {
        record.image.relative_to(root).as_posix(): (split, *record.labels)
        for split, records in labels.splits.items()
        for record in records
    }
