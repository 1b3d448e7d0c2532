"""Threads that can be started and awaited from a signal handler, and under Ctrl-C.

`threading`'s `Thread`, `Event` and `Condition` are written in Python. An interrupt inside one can
leave its lock held or come out as another error, and a handler that uses it again can hang. So
these are built on `_thread` and `SimpleQueue`, whose calls happen whole or not at all.
"""

import _thread
import collections
import contextlib
import os
import queue
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from diskreplay._runtime.locks import SignalSafeLock
from diskreplay.errors import ReadOnlyError

T = TypeVar("T")

# A wait wakes this often: to see if it has been forked, and to run the handler of a signal that
# the system gave to another thread.
_LONGEST_WAIT = 0.1
_WORKER_IDLE_SECONDS = 10.0

_without_threads = SignalSafeLock()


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
    """One call, that another thread makes."""

    _result: T

    def __init__(self, action: Callable[[], T]) -> None:
        self._action = action
        self._error: BaseException | None = None
        self._has_begun = self._has_ended = self._is_cancelled = False
        self._waiter = Waiter()

    def start(self) -> bool:
        """Begin in a new thread. False if none can be started."""
        return start(self.run)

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

    def run(self) -> None:
        """Make the call, on the calling thread."""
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
    Where no thread can be had, it runs here, and a handler's call in the middle of it is refused.
    """
    return _run_elsewhere(action, start) if is_main() else action()


def is_in_uninterrupted() -> bool:
    """Whether this thread is inside an `uninterrupted` call that could get no other."""
    return _without_threads.is_held_here()


def _run_elsewhere(action: Callable[[], T], begin: Callable[[Callable[[], None]], bool]) -> T:
    task = Task(action)
    try:
        return task.result() if begin(task.run) else _without_threads.read(action)
    except BaseException:
        task.cancel()
        raise


class Worker:
    """Like `uninterrupted`, but calls that follow one another get the same thread.

    glibc keeps freed memory for each thread, so large work on ever new ones takes much more of it.
    """

    def __init__(self, idle_seconds: float = _WORKER_IDLE_SECONDS) -> None:
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._waiter = Waiter()
        self._idle_seconds = idle_seconds
        # The process in which a thread will still look at `_calls`.
        self._listens_in: int | None = None

    def run(self, action: Callable[[], T]) -> T:
        """Call `action` on the worker's thread, and wait."""
        return _run_elsewhere(action, self.submit)

    def stop(self) -> None:
        """Let the thread end as soon as it has nothing to do."""
        self._idle_seconds = 0.0
        self._waiter.wake()

    def submit(self, call: Callable[[], None]) -> bool:
        """Have `call` made, without waiting. False if there is no thread to be had."""
        self._calls.append(call)
        self._waiter.wake()
        if self._listens_in == os.getpid() or start(self._serve):
            return True
        try:
            self._calls.remove(call)
        except ValueError:  # A thread that was about to end has taken it.
            return True
        return False

    def _serve(self) -> None:
        while True:
            self._listens_in, last = os.getpid(), time.monotonic()
            while not self._calls and time.monotonic() - last < self._idle_seconds:
                self._waiter.sleep(self._idle_seconds)
            self._listens_in = None  # Before the last look, so that no call goes unseen.
            try:
                call = self._calls.popleft()
            except IndexError:
                return
            self._listens_in = os.getpid()
            call()
            del call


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
