"""Threads that can be started and awaited from a signal handler, and under Ctrl-C.

`threading`'s `Thread`, `Event` and `Condition` are written in Python. An interrupt inside one can
leave its lock held or come out as another error, and a handler that uses it again can hang. So
these are built on `_thread` and `SimpleQueue`, whose calls happen whole or not at all.
"""

import _thread
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from diskreplay.errors import ReadOnlyError

T = TypeVar("T")

# A wait wakes this often: to see if it has been forked, and to run the handler of a signal that
# the system gave to another thread.
_LONGEST_WAIT = 0.1


def start(action: Callable[[], object]) -> bool:
    """Run `action` in a daemon thread. False if there is none to be had: at exit, or at a limit."""
    try:
        _thread.start_new_thread(action, ())
    except RuntimeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # A signal's handler raised it.
            raise
        return False
    return True


def is_main() -> bool:
    """Whether this is the one thread in which Python runs signal handlers."""
    return _thread.get_ident() == threading.main_thread().ident


class Waiter:
    """Lets a thread wait for a condition that another thread makes true."""

    def __init__(self) -> None:
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._process = os.getpid()

    def wake(self) -> None:
        """After a change: have the condition looked at again."""
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true."""
        while not condition():
            if os.getpid() != self._process:
                raise ReadOnlyError(
                    "The process was forked in the middle of this call, and only the parent can "
                    "finish it. Open the store in this process."
                )
            self.sleep(_LONGEST_WAIT)

    def sleep(self, seconds: float) -> None:
        """Return after `wake`, or after this long."""
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)


class Task(Generic[T]):
    """One call, for a thread of its own."""

    _result: T

    def __init__(self, action: Callable[[], T]) -> None:
        self._action = action
        self._error: BaseException | None = None
        self._has_begun = self._has_ended = self._is_cancelled = False
        self._waiter = Waiter()

    def start(self) -> bool:
        """Begin. False if no thread can be started."""
        return start(self._run)

    def result(self) -> T:
        """Wait, and return or raise what the call did."""
        self._waiter.wait_until(lambda: self._has_ended)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # Or its traceback would keep the caller's objects alive.

    def cancel(self) -> None:
        """Keep the call from beginning. If it has begun, wait until it ends."""
        self._is_cancelled = True
        self._waiter.wait_until(lambda: self._has_ended or not self._has_begun)

    def _run(self) -> None:
        self._has_begun = True
        try:
            if not self._is_cancelled:
                self._result = self._action()
        except BaseException as error:  # `result` raises it.
            self._error = error
        del self._action
        self._has_ended = True
        self._waiter.wake()


def uninterrupted(action: Callable[[], T]) -> T:
    """Call `action` where no signal handler and no Ctrl-C can come into the middle of it.

    It must need no lock that the main thread may hold, which rules out a handle's, and logging.
    After a Ctrl-C it has either run whole or not at all; only a second one leaves it running.
    """
    if not is_main():
        return action()
    task = Task(action)
    try:
        return task.result() if task.start() else action()
    except BaseException:
        task.cancel()
        raise


class _Timer:
    def __init__(self, due: float) -> None:
        self.due = due
        self.is_waiting = True
        self.waiter = Waiter()

    def cancel(self) -> None:
        self.is_waiting = False
        self.waiter.wake()


class Background:
    """Runs a scheduled action in a thread that exists only while something is scheduled.

    The thread keeps the action's owner alive, so a handle that is dropped without `close` still
    gets its work done, and can be collected afterwards.
    """

    def __init__(self) -> None:
        self._timer: _Timer | None = None
        self._running = threading.RLock()
        self._is_stopped = False

    def schedule(self, action: Callable[[], None], delay: float) -> None:
        """Begin `action` within `delay` seconds, if a thread can be had. It handles its errors."""
        earlier, timer = self._timer, _Timer(time.monotonic() + delay)
        if self._is_stopped or (earlier and earlier.is_waiting and earlier.due <= timer.due):
            return
        if start(lambda: self._run(timer, action)):
            self._timer = timer
            if earlier is not None:
                earlier.cancel()

    def stop(self) -> None:
        """Drop what is scheduled, now and later, and wait for what is running."""
        self._is_stopped = True
        if self._timer is not None:
            self._timer.cancel()
        with self._running:
            pass

    def _run(self, timer: _Timer, action: Callable[[], None]) -> None:
        while timer.is_waiting and (left := timer.due - time.monotonic()) > 0:
            timer.waiter.sleep(min(left, 3600))
        with self._running:
            is_wanted, timer.is_waiting = timer.is_waiting, False
            if is_wanted and not self._is_stopped:
                action()
