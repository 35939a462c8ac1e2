"""`partwise occlude`."""

from pathlib import Path

from datamodules import PartData
from datamodules.coco_writing import list_coco_paths, list_written_paths, write_coco
from partwise.errors import InputError
from partwise.io.files import list_files
from partwise.io.output_directory import OutputDirectory

SPLIT = "test"


def _open_level_directory(level_directory: Path, data_root: Path) -> OutputDirectory:
    """Return the directory of one level, unless it holds other data. Readers would skip that as Partwise's output."""
    output = OutputDirectory(level_directory, "occlude")
    is_marked = output.manifest_path.exists()
    if not is_marked and level_directory.exists() and list_files(level_directory):
        raise InputError(f"{level_directory} was not written by `partwise occlude`; choose another --out")
    if data_root.resolve().is_relative_to(level_directory.resolve()):
        raise InputError(f"{level_directory} contains data.root; choose another --out")
    if is_marked and not output.has_recorded_files:
        output.adopt_files(list_written_paths(level_directory, SPLIT))  # Version 0.1.0 left the manifest empty.
    return output


def export_levels(data: PartData, output_directory: Path) -> list[Path]:
    """Write the test images that `partwise test` scores as one COCO dataset per level, and return the directories.

    The files of an earlier export are deleted, except those that the user added or changed.
    """
    outputs = {level: _open_level_directory(output_directory / f"L{level}", Path(data.root)) for level in data.levels}

    # Bad input and conflicts are reported before an earlier export is deleted.
    samples_by_level = {level: [sample for sample in data.test_samples if sample.level == level] for level in outputs}
    for level, output in outputs.items():
        output.check_paths(list_coco_paths(samples_by_level[level], output.root, SPLIT))

    for level, output in outputs.items():
        output.delete_files()
        write_coco(samples_by_level[level], data.category_ids, output.root, SPLIT, output.write_file)
    return [output.root for output in outputs.values()]
