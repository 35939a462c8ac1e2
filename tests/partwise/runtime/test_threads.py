import os
import threading
import time

import pytest

from partwise.runtime import threads
from partwise.runtime.threads import get_core_count, map_in_threads, map_with_prefetch


@pytest.fixture
def four_cores(monkeypatch):
    monkeypatch.setattr(threads, "get_core_count", lambda: 4)


@pytest.mark.parametrize(("thread_limit", "expected"), [("", 6), ("2", 2), ("4,2", 4), ("64", 6), ("0", 6), ("x", 6)])
def test_get_core_count_is_affinity_limited_by_omp_num_threads(monkeypatch, thread_limit, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", thread_limit)
    assert get_core_count() == expected


def test_map_in_threads_runs_concurrently_and_keeps_order(four_cores):
    barrier = threading.Barrier(4, timeout=30)

    def square(value):
        barrier.wait()
        return value**2

    assert map_in_threads(square, range(8), "Squaring") == [value**2 for value in range(8)]


def test_map_in_threads_raises_first_exception_in_item_order(four_cores):
    def fail(delay_seconds):
        time.sleep(delay_seconds)
        raise ValueError(f"delay {delay_seconds}")

    with pytest.raises(ValueError, match=r"delay 0\.1"):
        map_in_threads(fail, [0.1, 0])


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit])
def test_map_in_threads_cancels_pending_and_nested_work_on_interrupt(four_cores, monkeypatch, exception_type):
    started_items = []
    has_started = threading.Event()

    def process_item(item):
        started_items.append(item)
        has_started.set()
        time.sleep(0.05)

    def interrupt_caller(*_):
        assert has_started.wait(timeout=30)
        raise exception_type

    monkeypatch.setattr(threads, "show_progress", interrupt_caller)
    with pytest.raises(exception_type):
        map_in_threads(lambda _: map_in_threads(process_item, range(500)), range(8), "Processing")

    assert len(started_items) < 500


def test_map_with_prefetch_keeps_order_and_bounds_lookahead():
    items = iter(range(100))
    results = map_with_prefetch(lambda value: -value, items, worker_count=2)

    assert [next(results) for _ in range(3)] == [0, -1, -2]
    results.close()
    assert next(items) == 2 + 2 * threads.PREFETCH_PER_WORKER
