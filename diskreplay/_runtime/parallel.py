"""A parallel `map` for work that releases the GIL, such as decoding chunks or copying files."""

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from diskreplay._runtime import threads
from diskreplay._util import memory

T = TypeVar("T")
R = TypeVar("R")

_DEFAULT_MAX_THREADS = 4
# Beyond this, threads that decode frames mostly wait for the GIL.
_MAX_CORES = 32
# glibc maps 72 MB for each thread that allocates, which counts against `ulimit -v`.
_ADDRESS_SPACE_FOR_THREADS = 512 << 20
# Starting a thread takes as long as a small read, so idle threads linger for the next call.
_IDLE_SECONDS = 0.005

_idle_workers: list[threads.Worker] = []
os.register_at_fork(after_in_child=_idle_workers.clear)


def mapped(function: Callable[[T], R], items: Sequence[T], thread_count: int = 0) -> list[R]:
    """Return `[function(item) for item in items]`, computed by this thread and a few helpers.

    Each item should take a good part of a millisecond, or threads do not pay. By default there is
    a thread for each core, up to four. Work that waits for I/O can set a higher `thread_count`.
    If `function` raises, the remaining items are skipped. No helper is still working when this call
    returns or raises.
    """
    if len(items) < 2 or thread_count == 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    waiting = collections.deque(enumerate(items))

    def work_through_items() -> None:
        while True:
            try:
                position, item = waiting.popleft()
            except IndexError:
                return
            results[position] = function(item)

    def work_as_helper() -> None:
        try:
            work_through_items()
        except BaseException as error:  # The caller raises it, once all threads have stopped.
            errors.append(error)
            waiting.clear()

    helper_count = min(thread_count or min(all_cores(), _DEFAULT_MAX_THREADS), len(items)) - 1
    helpers = [threads.Task(work_as_helper) for _ in range(helper_count)]
    workers: list[threads.Worker] = []

    def stop_helpers() -> None:
        waiting.clear()
        for helper in helpers:
            helper.cancel()

    try:
        try:
            for helper in helpers:
                workers.append(_take_worker())
                workers[-1].submit(helper.run)  # If no thread starts, this one does the work.
            work_through_items()
        finally:
            stop_helpers()
    finally:
        stop_helpers()  # Again, in case Ctrl-C interrupted the first call while it waited.
    _idle_workers.extend(workers)
    if errors:
        raise errors[0]
    return results


def _take_worker() -> threads.Worker:
    """Return an idle worker, or a new one."""
    try:
        return _idle_workers.pop()
    except IndexError:
        return threads.Worker(_IDLE_SECONDS)


def all_cores() -> int:
    """Return how many threads long computations should use: 1 if address space is short."""
    bytes_left = memory.address_space_left()
    if bytes_left is not None and bytes_left < _ADDRESS_SPACE_FOR_THREADS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MAX_CORES)
