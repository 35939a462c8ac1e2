"""Recognition of the files that Partwise writes, so that they are not read as data and no other file is replaced."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from partwise.errors import InputError, check_argument
from partwise.io.files import write_atomically
from partwise.io.images import VISUALIZATION_SUFFIX

MANIFEST_PREFIX = ".partwise-"  # Followed by the command
PREDICTIONS_FILE_NAME = "predictions.json"
CONTACT_SHEET_COMMENT = "Written by partwise check"
CONTACT_SHEET_SUFFIXES = (".png", ".jpg", ".jpeg")
HEADER_BYTES = 4096

# By command, a pattern in the header of a file that it writes. Each also matches the files of earlier releases.
SIGNATURES = {
    "check": re.compile(CONTACT_SHEET_COMMENT.encode()),
    "dashboard": re.compile(" · Partwise</title>".encode()),
    "predict": re.compile(rb'\A\[\r?\n(\]|\{("image_id": [^\n]+?, )?"file_name": [^\n]+"(label|object_size)": )'),
    "sweep": re.compile(rb'\A\{\s*"format": \d+,\s*"name": .*\s*"table": '),
    "train": re.compile(rb'(?s)\A\{.*"fingerprint": .*"training_images": '),
}
# By command, the file that identifies its output directory, and the other entries that it writes there
DIRECTORY_RECORDS = {"train": "data.json", "sweep": "sweep.json"}
DIRECTORY_ENTRIES = {
    "train": (
        *("config.yaml", "metrics.csv", "result.json", "analysis.json", "ap.csv", "outcomes.npz", "replicates.npz"),
        *("checkpoints", "model", "examples", "figures", "comparisons", "tests", "wandb"),
    ),
    "sweep": ("dashboard.html", "trials"),
}


def has_signature(path: Path, command: str) -> bool:
    """Return whether `path` is a readable file whose header has the signature of `command`, a key of `SIGNATURES`."""
    if not path.is_file():
        return False
    try:
        with path.open("rb", buffering=0) as file:
            return SIGNATURES[command].search(file.read(HEADER_BYTES)) is not None
    except OSError:
        return False


def check_replaceable(
    path: Path, command: str, is_own_output: Callable[[Path], bool] | None = None, option: str = "--out"
) -> None:
    """Raise `InputError` unless `path` is missing, an empty file, or a file that `command` wrote.

    Args:
        path: The file that is about to be written.
        command: The subcommand of `partwise` that writes it.
        is_own_output: Recognizes an existing file of that command. By default its signature does.
        option: The argument that selects `path`, for the error message.
    """
    if not path.exists():
        return
    if not path.is_file():
        file_type = "a directory" if path.is_dir() else "not a regular file"
        raise InputError(f"cannot write the file {path}, since it is {file_type}; choose another {option}")
    if path.stat().st_size == 0:
        return
    is_replaceable = has_signature(path, command) if is_own_output is None else is_own_output(path)
    if not is_replaceable:
        raise InputError(
            f"{path} exists, and is not as `partwise {command}` wrote it; move it away or choose another {option}"
        )


def check_contact_sheet_path(path: Path) -> None:
    """Raise `InputError` unless `save_contact_sheet` can write `path`."""
    check_replaceable(path, "check")
    check_argument(path.suffix.lower() in CONTACT_SHEET_SUFFIXES, "--out", str(path), "a .png or .jpg file")


def save_contact_sheet(image: Image.Image, path: Path) -> None:
    """Save `image` as PNG or JPEG with the signature of `partwise check`, replacing only an earlier contact sheet."""
    check_contact_sheet_path(path)
    png_info = PngInfo()
    png_info.add_text("Comment", CONTACT_SHEET_COMMENT)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, comment=CONTACT_SHEET_COMMENT, quality=90, pnginfo=png_info)


def identify_output_directory(directory: Path) -> str | None:
    """Return "train" for the directory of a run or a test, "sweep", "occlude" for a level's directory, or None."""
    for command, record_name in DIRECTORY_RECORDS.items():
        if has_signature(directory / record_name, command):
            return command
    return "occlude" if (directory / f"{MANIFEST_PREFIX}occlude").exists() else None


def _identify_output_file(path: Path) -> str | None:
    if path.name.endswith(VISUALIZATION_SUFFIX):
        return "predict"
    suffix = path.suffix.lower()
    if path.name == PREDICTIONS_FILE_NAME:
        command = "predict"
    elif suffix == ".html":
        command = "dashboard"
    elif suffix in CONTACT_SHEET_SUFFIXES:
        command = "check"
    else:
        return None
    return command if has_signature(path, command) else None


def find_output_files(root: Path, paths: Sequence[Path]) -> dict[Path, str]:
    """Return those of `paths`, which are files below `root`, that are Partwise's output, each with its command.

    An output directory below `root` counts as a whole. `root` itself was chosen by the user: if it is a run or a
    sweep then only the entries of that command count, and the files of an occlusion level are data.
    """
    root_command = identify_output_directory(root)
    command_by_root_entry = {}
    if root_command in DIRECTORY_RECORDS:
        entry_names = (DIRECTORY_RECORDS[root_command], *DIRECTORY_ENTRIES[root_command])
        command_by_root_entry = {root / name: root_command for name in entry_names}

    @cache
    def identify_enclosing_output(directory: Path) -> str | None:
        if directory in (root, directory.parent):
            return None
        parent_command = identify_enclosing_output(directory.parent)
        return parent_command or command_by_root_entry.get(directory) or identify_output_directory(directory)

    command_by_path = {}
    for path in paths:
        directory_command = identify_enclosing_output(path.parent)
        command = directory_command or command_by_root_entry.get(path) or _identify_output_file(path)
        if command is not None:
            command_by_path[path] = command
    return command_by_path
