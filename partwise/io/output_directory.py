"""A directory that a command shares with the user's files. A manifest records which files the command wrote."""

import json
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from partwise.io.files import compute_file_hash, write_atomically
from partwise.io.outputs import MANIFEST_PREFIX, check_replaceable

MANIFEST_ENTRY_PATTERN = re.compile(r'^([0-9a-f]{64}) ("(?:[^"\\\n]|\\.)+")$', re.MULTILINE)


class OutputDirectory:
    """Writes a command's files below `root`, and replaces or deletes only those that are still as it wrote them.

    The manifest has a line with the SHA-256 and the relative path of each file. That line is appended before the file
    gets its name, so an interrupted command recognizes all of its files. The constructor creates nothing.

    Args:
        root: The directory.
        command: The subcommand of `partwise` that writes it.
    """

    def __init__(self, root: Path, command: str) -> None:
        self.root = root
        self.command = command
        self.manifest_path = root / f"{MANIFEST_PREFIX}{command}"
        self._hashes_by_path: defaultdict[Path, set[str]] = defaultdict(set)
        self._manifest_lock = threading.Lock()
        if self.manifest_path.exists():
            manifest_text = self.manifest_path.read_text("ascii", "replace")
            for file_hash, quoted_name in MANIFEST_ENTRY_PATTERN.findall(manifest_text):
                self._hashes_by_path[root / json.loads(quoted_name)].add(file_hash)

    @property
    def has_recorded_files(self) -> bool:
        return bool(self._hashes_by_path)

    def _record_file(self, path: Path, file_hash: str, durable: bool) -> None:
        quoted_name = json.dumps(path.relative_to(self.root).as_posix())
        with self._manifest_lock:
            if file_hash in self._hashes_by_path[path]:
                return
            with self.manifest_path.open("a", encoding="ascii") as file:
                file.write(f"\n{file_hash} {quoted_name}")  # The newline ends an entry that a full disk cut short.
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            self._hashes_by_path[path].add(file_hash)

    def _is_own_file(self, path: Path) -> bool:
        return path in self._hashes_by_path and compute_file_hash(path) in self._hashes_by_path[path]

    def adopt_files(self, paths: Iterable[Path]) -> None:
        """Record those of `paths` that exist as the command's own, for output from a release that kept no manifest."""
        for path in paths:
            if path.is_file():
                self._record_file(path, compute_file_hash(path), durable=False)

    def check_paths(self, paths: Iterable[Path]) -> None:
        """Raise `InputError` if writing one of `paths` would replace a file that the user added or changed."""
        for path in paths:
            check_replaceable(path, self.command, self._is_own_file)

    @contextmanager
    def write_file(self, path: Path, durable: bool = True) -> Iterator[Path]:
        """Like `write_atomically`, for a `path` below `root` that has passed `check_paths`. It is thread-safe."""
        with write_atomically(path, durable) as temporary_path:
            yield temporary_path
            self._record_file(path, compute_file_hash(temporary_path), durable)

    def delete_files(self) -> None:
        """Delete the unchanged files of the command, and leave an empty manifest that still marks the directory."""
        for path in self._hashes_by_path:
            if path.is_file() and not path.is_symlink() and self._is_own_file(path):
                path.unlink()
        self._hashes_by_path.clear()
        self.root.mkdir(parents=True, exist_ok=True)
        self.manifest_path.write_bytes(b"")
