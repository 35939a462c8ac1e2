"""Directory listing, size-limited reads and atomic writes."""

import hashlib
import json
import os
import shutil
import unicodedata
from pathlib import Path
from typing import Any

from tqdm import tqdm

from boosting.atomic_write import TEMPORARY_FILE_GLOB, write_atomically
from partwise.errors import InputError, wrap_read_errors

__all__ = [
    "TEMPORARY_FILE_GLOB",
    "check_disk_space",
    "compute_file_hash",
    "format_json",
    "is_ignored_file",
    "list_files",
    "read_bytes",
    "read_json",
    "split_path",
    "write_atomically",
    "write_json",
    "write_text",
]

MAX_ANNOTATION_BYTES = 2 * 10**9
IGNORED_FILE_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def is_ignored_file(name: str) -> bool:
    """Return whether `name` is a hidden file or directory, or one that an operating system creates."""
    return name.startswith(".") or name in IGNORED_FILE_NAMES


def list_files(root: Path) -> list[Path]:
    """Return the files below `root`, sorted, without ignored files. Symbolic links are followed, except in cycles."""
    return _list_files_recursively(root, resolved_ancestors=())


def _list_files_recursively(directory: Path, resolved_ancestors: tuple[Path, ...]) -> list[Path]:
    resolved_directory = directory.resolve()
    if any(ancestor.is_relative_to(resolved_directory) for ancestor in resolved_ancestors):
        return []
    paths = []
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if is_ignored_file(entry.name):
            continue
        if entry.is_dir():
            paths.extend(_list_files_recursively(directory / entry.name, (*resolved_ancestors, resolved_directory)))
        else:
            paths.append(directory / entry.name)
    return paths


def split_path(path: str) -> tuple[str, ...]:
    """Split a POSIX or Windows path into NFC-normalized components, without "." and ".."."""
    components = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return tuple(component for component in components if component not in ("", ".", ".."))


def check_disk_space(directory: Path, num_bytes: float, description: str) -> None:
    """Raise `InputError` unless `num_bytes` are free in `directory`. `description` is the message's subject."""
    free_bytes = shutil.disk_usage(directory).free
    if num_bytes > free_bytes:
        required_size = tqdm.format_sizeof(num_bytes, "B")
        free_size = tqdm.format_sizeof(free_bytes, "B")
        raise InputError(f"{description} needs {required_size} more in {directory}, and {free_size} is free")


def compute_file_hash(path: Path) -> str:
    """Return the SHA-256 of the file's contents, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8, without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def format_json(value: Any) -> str:
    """Return `value` as indented, strict JSON, which excludes NaN and infinity."""
    return json.dumps(value, indent=1, allow_nan=False) + "\n"


def write_json(path: Path, value: Any) -> None:
    """Write `format_json(value)` atomically."""
    write_text(path, format_json(value))


def read_bytes(path: Path, limit: int = MAX_ANNOTATION_BYTES) -> bytes:
    """Return the file's contents, or raise `InputError` if it has more than `limit` bytes."""
    if path.stat().st_size > limit:
        raise InputError(f"{path}: larger than the limit of {limit // 10**6:,} MB for this type of file")
    return path.read_bytes()


def read_json(path: Path) -> Any:
    with wrap_read_errors(path, "JSON file"):
        try:
            return json.loads(read_bytes(path))
        except json.JSONDecodeError as error:
            raise InputError(f"{path}: the JSON is malformed or ends early: {error}") from error
