"""The file through which a running sweep tells other terminals what it is doing. This module does not import torch."""

import json
import os
import socket
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict, dataclass, field, replace

import psutil

from experiments.periodic import update_periodically
from experiments.progress import STALE_AFTER_SECONDS, UPDATE_INTERVAL_SECONDS
from experiments.sweep_directory import SweepDirectory, TrialStatus
from partwise.io.files import write_atomically


def has_process_exited(host: str, pid: int) -> bool:
    """Return whether a process is known to have exited, which only its own `host` can tell."""
    if host != socket.gethostname():
        return False
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@dataclass(frozen=True)
class Heartbeat:
    """The state of a sweep's process at the Unix time `updated_at`.

    Attributes:
        root: The sweep directory, as `host` names it.
        statuses: The status of each trial that the process is responsible for, unless it has finished.
        slot_count: How many trials can run at the same time.
        unproposed_count: How many trials a search has yet to propose.
    """

    root: str
    host: str
    pid: int
    updated_at: float = 0.0
    statuses: dict[str, str] = field(default_factory=dict)
    slot_count: int = 1
    unproposed_count: int = 0
    has_exited: bool = False

    def is_running_in(self, directory: SweepDirectory) -> bool:
        """Return whether the process is alive, and works in `directory` rather than in the original of this copy."""
        is_copy = self.host == socket.gethostname() and self.root != str(directory.root)
        is_stale = time.time() - self.updated_at >= STALE_AFTER_SECONDS
        return not (self.has_exited or is_copy or is_stale or has_process_exited(self.host, self.pid))


def write_heartbeat(directory: SweepDirectory, heartbeat: Heartbeat) -> None:
    with write_atomically(directory.heartbeat_path, durable=False) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(heartbeat)), encoding="utf-8")


def read_heartbeat(directory: SweepDirectory) -> Heartbeat | None:
    """Return the last heartbeat, or None if an older version ran the sweep or a crash has damaged the file."""
    try:
        return Heartbeat(**json.loads(directory.heartbeat_path.read_bytes()))
    except OSError, ValueError, TypeError:
        return None


class HeartbeatWriter:
    """Writes the heartbeat of this process from a thread, since the main thread can block for minutes."""

    def __init__(self, directory: SweepDirectory) -> None:
        self._directory = directory
        self._heartbeat = Heartbeat(str(directory.root), socket.gethostname(), os.getpid())

    def update(self, statuses: Mapping[str, TrialStatus], slot_count: int = 1, unproposed_count: int = 0) -> None:
        """Set what the next heartbeats report."""
        unfinished = {name: str(status) for name, status in statuses.items() if status != TrialStatus.FINISHED}
        self._heartbeat = replace(
            self._heartbeat, statuses=unfinished, slot_count=slot_count, unproposed_count=unproposed_count
        )

    def _write(self, has_exited: bool) -> None:
        with suppress(OSError):  # No result depends on the file.
            write_heartbeat(self._directory, replace(self._heartbeat, updated_at=time.time(), has_exited=has_exited))

    def write_periodically(self) -> AbstractContextManager[None]:
        return update_periodically(self._write, UPDATE_INTERVAL_SECONDS)
