"""Spreads work that releases the GIL over a few threads."""

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from diskreplay._runtime import threads
from diskreplay._util import memory

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4
# Beyond this, threads that decode frames mostly wait for the GIL.
_MOST_CORES = 32
# glibc maps 72 MB for each thread that allocates, which counts against `ulimit -v`.
_ADDRESS_SPACE_FOR_THREADS = 512 << 20
# Starting a thread takes as long as a small read, so one waits a moment for the next call.
_IDLE_SECONDS = 0.005

_idle: list[threads.Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


def mapped(function: Callable[[T], R], items: Sequence[T], thread_count: int = 0) -> list[R]:
    """`function` of each item, each of which should take a good part of a millisecond.

    Work that waits rather than computes says how many threads it can use.
    No thread works after the call has ended.
    """
    if len(items) < 2 or thread_count == 1:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    waiting = collections.deque(enumerate(items))

    def work() -> None:
        while True:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            results[place] = function(item)

    def help_out() -> None:
        try:
            work()
        except BaseException as error:  # The caller raises it, once all threads have stopped.
            errors.append(error)
            waiting.clear()

    count = min(thread_count or min(all_cores(), _MOST_THREADS), len(items)) - 1
    helpers, workers = [threads.Task(help_out) for _ in range(count)], []

    def stop() -> None:
        waiting.clear()
        for helper in helpers:
            helper.cancel()

    try:
        try:
            for helper in helpers:
                workers.append(_worker())
                workers[-1].submit(helper.run)  # Without a thread, the caller does it all.
            work()
        finally:
            stop()
    finally:
        stop()  # Again, in case Ctrl-C ended that wait.
    _idle.extend(workers)
    if errors:
        raise errors[0]
    return results


def _worker() -> threads.Worker:
    try:
        return _idle.pop()
    except IndexError:
        return threads.Worker(_IDLE_SECONDS)


def all_cores() -> int:
    """How many threads to use for long computations."""
    if (left := memory.address_space_left()) is not None and left < _ADDRESS_SPACE_FOR_THREADS:
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_CORES)
