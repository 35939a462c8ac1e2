"""Atomic file writes. They are in the lowest layer so that every package can import them."""

import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

TEMPORARY_FILE_PREFIX = ".draft-"
TEMPORARY_FILE_GLOB = f"{TEMPORARY_FILE_PREFIX}{'[0-9a-f]' * 32}*"
RENAME_RETRY_DELAYS_SECONDS = (0.01, 0.05, 0.2, 0.75)


def _flush_file(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only a file that is open for writing.
        os.fsync(file.fileno())


def _flush_directory(directory: Path) -> None:
    # Windows cannot open a directory, and some network file systems cannot flush one.
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _replace_file(source_path: Path, target_path: Path) -> None:
    """Rename with retries, since Windows denies access while another process has `target_path` open."""
    for delay_seconds in RENAME_RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            source_path.replace(target_path)
            return
        time.sleep(delay_seconds)
    source_path.replace(target_path)


@contextmanager
def write_atomically(path: Path, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` atomically when the block exits without an error.

    The temporary path has the suffix of `path`, and missing parent directories are created. As with a plain write, a
    symbolic link is followed and an existing file keeps its permissions.

    Args:
        path: The file to create or replace.
        durable: Whether to flush the contents to disk before the rename, and the directory after it, so that the
            file survives a power failure. False suits bulk files that can be written again.
    """
    target_path = path.resolve() if path.is_symlink() else path
    target_path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target_path.with_name(f"{TEMPORARY_FILE_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        if durable:
            _flush_file(temporary_path)
        with suppress(OSError):  # There is no earlier file, or the file system has no permissions.
            shutil.copymode(target_path, temporary_path)
        _replace_file(temporary_path, target_path)
        if durable:
            _flush_directory(target_path.parent)
    except OSError as error:
        # Report the path that the caller knows. ENOSPC from a write has no file name at all.
        if error.errno and error.filename in (None, str(temporary_path)):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
