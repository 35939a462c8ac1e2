"""Progress bars on stderr, and a record of the long task that the process is working on."""

import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass, field

from tqdm import tqdm


@dataclass(eq=False)
class Task:
    """A piece of work, of which `completed` of `total` units are done. `total` is None if it is unknown."""

    description: str
    total: int | None = None
    completed: int = 0
    start_time: float = field(default_factory=time.monotonic)

    @property
    def completed_fraction(self) -> float | None:
        return min(self.completed / self.total, 1) if self.total else None

    def estimate_seconds_left(self) -> float | None:
        fraction = self.completed_fraction
        if not fraction:
            return None
        return (time.monotonic() - self.start_time) * (1 - fraction) / fraction


_active_tasks: list[Task] = []


def get_active_tasks() -> list[Task]:
    """Return the unfinished tasks, outermost first. Any thread may call this."""
    return _active_tasks.copy()


@contextmanager
def track_task(description: str, total: int | None = None) -> Iterator[Task]:
    """List a task in `get_active_tasks` until the block exits."""
    task = Task(description, total)
    _active_tasks.append(task)
    try:
        yield task
    finally:
        _active_tasks.remove(task)


def show_progress[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Iterate over `items` as a tracked task. A progress bar appears after one second if stderr is a terminal."""
    if total is None and isinstance(items, Sized):
        total = len(items)
    with track_task(description, total) as task:
        for item in tqdm(items, desc=description, total=total, leave=False, disable=None, delay=1, dynamic_ncols=True):
            yield item
            task.completed += 1
