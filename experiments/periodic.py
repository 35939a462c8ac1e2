"""Periodic updates from a thread, which continue while the main thread blocks."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def update_periodically(update: Callable[[bool], None], interval_seconds: float) -> Iterator[None]:
    """Call `update(has_exited)` on entry and every `interval_seconds` with False, and on exit with True."""
    stop_event = threading.Event()

    def update_until_stopped() -> None:
        while not stop_event.wait(interval_seconds):
            update(False)

    update(False)
    thread = threading.Thread(target=update_until_stopped, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        update(True)
