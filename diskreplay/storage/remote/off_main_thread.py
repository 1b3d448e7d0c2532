"""Keeps network requests out of the main thread, where signal handlers run."""

from collections.abc import Callable
from typing import TypeVar

from diskreplay._runtime import threads

T = TypeVar("T")


def off_main_thread(action: Callable[[], T]) -> T:
    """Return `action()`, called in any thread but the main one. Ctrl-C ends only the wait for it.

    So no signal handler runs inside an HTTP client, or while its own thread holds one of the
    client's locks. A request that Ctrl-C leaves behind may still arrive, just as a request that
    the network has delayed may. If no thread can be started, the main thread makes the call.
    """
    if not threads.is_main():
        return action()
    task = threads.Task(action)
    return task.result() if task.start() else action()
