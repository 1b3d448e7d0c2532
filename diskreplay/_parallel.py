"""Spreads work that releases the GIL over short-lived threads."""

import collections
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from diskreplay import _threads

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

    count = min(threads or min(_cores(), _MOST_THREADS), len(items)) - 1
    helpers = [_threads.Task(help_out) for _ in range(count)]

    def stop() -> None:
        waiting.clear()
        for helper in helpers:
            helper.cancel()

    try:
        try:
            for helper in helpers:
                helper.start()  # If there is no thread to be had, the caller does it all.
            work()
        finally:
            stop()
    finally:
        stop()  # Again, in case Ctrl-C ended that wait.
    if errors:
        raise errors[0]
    return results


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
