"""Visibility of files that another machine has written to a network file system.

An NFS client caches the absence of a file until it revalidates the directory, by default for up to 60 seconds.
"""

import os
from contextlib import suppress
from pathlib import Path


def refresh_directory(directory: Path) -> None:
    """Make an NFS client revalidate `directory`, which it does whenever a directory is opened. It may be missing."""
    with suppress(OSError):
        os.scandir(directory).close()
