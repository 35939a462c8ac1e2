"""The division of cache-filling jobs among the processes of a distributed run."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from partwise.features.cache import shuffle_per_process
from partwise.runtime.progress import show_progress

logger = logging.getLogger("partwise")


@dataclass(frozen=True)
class JobPartition:
    """Assigns every `world_size`-th job to this process. A job writes its result to the cache.

    Attributes:
        rank: This process's index.
        world_size: The number of processes.
        barrier: Blocks until all processes have called it.
    """

    rank: int = 0
    world_size: int = 1
    barrier: Callable[[], None] = lambda: None

    def select_jobs[T](self, jobs: Sequence[T]) -> list[T]:
        """Return this process's jobs, in random order so that concurrent runs do not wait for the same entry."""
        return shuffle_per_process(jobs[self.rank :: self.world_size])

    def track_progress[T](self, items: Iterable[T], description: str, total: int) -> Iterable[T]:
        logger.info("%s", description)
        return show_progress(items, description, total) if self.rank == 0 else items

    def run_jobs(self, jobs: Sequence[Callable[[], object]], description: str) -> None:
        """Run this process's jobs, and wait for the other processes."""
        local_jobs = self.select_jobs(jobs)
        for job in self.track_progress(local_jobs, description, len(local_jobs)):
            job()
        self.barrier()


SINGLE_PROCESS = JobPartition()
