"""Thread pools for work that releases the GIL, such as decoding, hashing and torch operations.

Any exception in the calling thread, including KeyboardInterrupt and SystemExit, cancels the tasks that have not
started, also in pools that the running tasks have created. It propagates when the running calls have returned.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager

from partwise.runtime.progress import show_progress

MAX_THREAD_COUNT = 16
PREFETCH_PER_WORKER = 2


class _WorkerState(threading.local):
    """In a worker thread, the shutdown events of its pool and of the pools that enclose it."""

    shutdown_events: tuple[threading.Event, ...] = ()


_worker_state = _WorkerState()


def get_core_count() -> int:
    """Return the number of cores that this process may use: its CPU affinity, limited by `OMP_NUM_THREADS`."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    thread_limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()  # One value per nesting level
    if thread_limit.isdecimal() and int(thread_limit) > 0:
        return min(core_count, int(thread_limit))
    return core_count


@contextmanager
def _create_thread_pool(
    worker_count: int, initializer: Callable[[], None] | None = None
) -> Iterator[ThreadPoolExecutor]:
    """Yield an executor whose pending tasks are canceled on exit."""
    shutdown_event = threading.Event()
    shutdown_events = (*_worker_state.shutdown_events, shutdown_event)

    def initialize_worker() -> None:
        _worker_state.shutdown_events = shutdown_events
        if initializer is not None:
            initializer()

    executor = ThreadPoolExecutor(worker_count, initializer=initialize_worker)
    try:
        yield executor
    finally:
        shutdown_event.set()
        executor.shutdown(cancel_futures=True)


def _call_unless_canceled[T, R](function: Callable[[T], R], item: T) -> R:
    if any(event.is_set() for event in _worker_state.shutdown_events):
        raise CancelledError
    return function(item)


def map_in_threads[T, R](function: Callable[[T], R], items: Collection[T], description: str | None = None) -> list[R]:
    """Return `function(item)` for each item, in order. The first exception in that order is raised.

    Args:
        function: A thread-safe function.
        items: Its arguments.
        description: Label of a progress bar, or None for no bar.
    """

    def collect_results(results: Iterable[R]) -> list[R]:
        return list(show_progress(results, description, len(items)) if description else results)

    worker_count = min(get_core_count(), MAX_THREAD_COUNT, len(items))
    if worker_count < 2:
        return collect_results(_call_unless_canceled(function, item) for item in items)
    with _create_thread_pool(worker_count) as executor:
        futures = [executor.submit(_call_unless_canceled, function, item) for item in items]
        return collect_results(future.result() for future in futures)


def map_with_prefetch[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int, initializer: Callable[[], None] | None = None
) -> Iterator[R]:
    """Yield `function(item)` for each item, in order, with at most `PREFETCH_PER_WORKER` pending items per worker.

    Args:
        function: A thread-safe function.
        items: Its arguments, consumed lazily in the calling thread.
        worker_count: Number of threads.
        initializer: Called once in each thread, before its first item.
    """
    pending_futures: deque[Future[R]] = deque()
    with _create_thread_pool(worker_count, initializer) as executor:
        for item in items:
            pending_futures.append(executor.submit(_call_unless_canceled, function, item))
            if len(pending_futures) == PREFETCH_PER_WORKER * worker_count:
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
