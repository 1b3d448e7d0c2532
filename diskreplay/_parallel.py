"""Spreads work that releases the GIL over short-lived threads."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 4


def mapped(function: Callable[[T], R], items: Sequence[T], threads: int = 0) -> list[R]:
    """`function` of each item, each of which should take a good part of a millisecond.

    Work that waits rather than computes says how many `threads` it can use.
    No thread outlives the call, so there is nothing to shut down, or to repair after a fork.
    """
    if len(items) < 2:
        return list(map(function, items))
    results: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    places, lock = iter(range(len(items))), threading.Lock()

    def work() -> None:
        try:
            while not errors:
                with lock:
                    place = next(places, None)
                if place is None:
                    return
                results[place] = function(items[place])
        except BaseException as error:  # The caller raises it, once all threads have stopped.
            errors.append(error)

    count = min(threads or min(_cores(), _MOST_THREADS), len(items)) - 1
    helpers = [
        threading.Thread(target=work, name="diskreplay-helper", daemon=True) for _ in range(count)
    ]
    try:
        # At exit, or at a limit on threads, the caller does it all.
        with contextlib.suppress(RuntimeError):
            for thread in helpers:
                thread.start()
        work()
        _wait_for(helpers)
    except BaseException as error:  # After Ctrl-C too, no helper may go on writing.
        errors.append(error)
        _wait_for(helpers)
    if errors:
        raise errors[0]
    return results


def _wait_for(threads: list[threading.Thread]) -> None:
    for thread in threads:
        if thread.is_alive():
            thread.join()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
