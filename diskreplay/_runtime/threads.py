"""Threads that can be started and awaited from a signal handler, and under Ctrl-C.

`threading`'s `Thread`, `Event` and `Condition` are written in Python. An interrupt inside one can
leave its lock held or come out as another error, and a handler that uses it again can hang. So
these are built on `_thread` and `SimpleQueue`, whose calls happen whole or not at all.

| Name | Use |
|---|---|
| `Waiter` | Wait for a condition, in place of `threading.Event` |
| `Task` | Make one call in another thread and get its result, like a future |
| `uninterrupted` | Make a call off the main thread and wait, so that no signal can interrupt it |
| `Worker` | The same, on a thread that is reused |
| `Background` | Make a call after a delay, without waiting |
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

# A waiting thread wakes at least this often, in seconds: to see whether the process has forked,
# and to run the handler of a signal that the system delivered to another thread.
_LONGEST_WAIT = 0.1
_WORKER_IDLE_SECONDS = 10.0

# Held while an `uninterrupted` call runs on the calling thread because no thread could be started.
_fallback_lock = SignalSafeLock()


def start(action: Callable[[], object]) -> bool:
    """Run `action` in a new daemon thread.

    Returns False if no thread can be started, as at exit or at the system's limit.
    """
    try:
        _thread.start_new_thread(action, ())
    except RuntimeError as error:
        # A deeper Python frame means that a signal handler raised this, not `start_new_thread`.
        if error.__traceback__ and error.__traceback__.tb_next:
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
        self._pid = os.getpid()

    def wake(self) -> None:
        """Make the waiting thread check its condition again. Call this after changing the state."""
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait_until(self, condition: Callable[[], object]) -> None:
        """Return once `condition()` is true. Raises in a forked child, where nobody makes it so."""
        while not condition():
            if os.getpid() != self._pid:
                raise ReadOnlyError(
                    "The process was forked in the middle of this call, and only the parent can "
                    "finish it. Open the store in this process."
                )
            self.sleep(_LONGEST_WAIT)

    def sleep(self, seconds: float) -> None:
        """Return when `wake` is called, or after `seconds` at the latest."""
        with contextlib.suppress(queue.Empty):
            self._wakeups.get(timeout=seconds)


class Task(Generic[T]):
    """One call of `action`, which another thread makes and this thread can await or cancel."""

    _result: T

    def __init__(self, action: Callable[[], T]) -> None:
        self._action = action
        self._error: BaseException | None = None
        self._has_begun = self._has_ended = self._is_cancelled = False
        self._waiter = Waiter()

    def start(self) -> bool:
        """Make the call in a new thread. Returns False if no thread can be started."""
        return start(self.run)

    def result(self) -> T:
        """Wait for the call to end, and return its result or raise its exception."""
        self._waiter.wait_until(lambda: self._has_ended)
        if self._error is None:
            return self._result
        try:
            raise self._error
        finally:
            self._error = None  # Otherwise its traceback would keep the caller's objects alive.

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

    Handlers run only on the main thread, so from there the call moves to a new thread while the
    main thread waits. `action` must therefore need no lock that the main thread may hold. That
    rules out a handle's locks, and logging.

    After a Ctrl-C, `action` has run either whole or not at all. Only a second Ctrl-C leaves it
    running. If no thread can be started, `action` runs on this thread after all, and a signal
    handler that calls `uninterrupted` in the middle of it gets a `ReentryError`.
    """
    return _run_elsewhere(action, start) if is_main() else action()


def is_in_uninterrupted() -> bool:
    """Whether this thread is running an `uninterrupted` call itself, for lack of threads."""
    return _fallback_lock.is_held_here()


def _run_elsewhere(action: Callable[[], T], submit: Callable[[Callable[[], None]], bool]) -> T:
    """Hand `action` to a thread with `submit`, and wait. If `submit` returns False, run it here."""
    task = Task(action)
    try:
        return task.result() if submit(task.run) else _fallback_lock.read(action)
    except BaseException:
        task.cancel()
        raise


class Worker:
    """Like `uninterrupted`, but consecutive calls share a thread, which ends when it has been idle.

    A call moves to that thread from any caller, not only from the main thread.

    glibc keeps freed memory for each thread, so large work on ever new threads uses more memory.
    """

    def __init__(self, idle_seconds: float = _WORKER_IDLE_SECONDS) -> None:
        self._calls: collections.deque[Callable[[], None]] = collections.deque()
        self._waiter = Waiter()
        self._idle_seconds = idle_seconds
        # The id of the process whose thread is sure to look at `_calls` again, if there is one. It
        # is not a boolean, because a forked child inherits this object but not the thread.
        self._serving_pid: int | None = None

    def run(self, action: Callable[[], T]) -> T:
        """Call `action` on the worker's thread, and wait."""
        return _run_elsewhere(action, self.submit)

    def stop(self) -> None:
        """Let the thread end as soon as it has nothing to do."""
        self._idle_seconds = 0.0
        self._waiter.wake()

    def submit(self, call: Callable[[], None]) -> bool:
        """Queue `call` without waiting for it. Returns False if no thread can be started."""
        self._calls.append(call)
        self._waiter.wake()
        if self._serving_pid == os.getpid() or start(self._serve):
            return True
        try:
            self._calls.remove(call)
        except ValueError:  # A thread that was about to end has taken it.
            return True
        return False

    def _serve(self) -> None:
        """Make the queued calls on this thread, until none has come for `_idle_seconds`."""
        while True:
            self._serving_pid = os.getpid()
            idle_since = time.monotonic()
            while not self._calls and time.monotonic() - idle_since < self._idle_seconds:
                self._waiter.sleep(self._idle_seconds)
            # Clear this before the last look at the queue. A call that is submitted in between then
            # starts a new thread, and cannot go unseen.
            self._serving_pid = None
            try:
                call = self._calls.popleft()
            except IndexError:
                return
            self._serving_pid = os.getpid()
            call()
            del call  # An idle thread must not keep the call's objects alive.


class _ScheduledCall:
    """A call that `Background` will make at `due`, a time of `time.monotonic`."""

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
    gets its work done, and is freed afterwards.
    """

    def __init__(self) -> None:
        self._scheduled: _ScheduledCall | None = None
        # Held while an action runs, so that `stop` can wait for it.
        self._running = threading.RLock()
        self._is_stopped = False

    def schedule(self, action: Callable[[], None], delay: float) -> None:
        """Start `action` after `delay` seconds, unless a call is already due by then.

        A call that is due later is cancelled. Nothing is scheduled if no thread can be started.
        `action` must handle its own errors.
        """
        earlier = self._scheduled
        call = _ScheduledCall(time.monotonic() + delay)
        if self._is_stopped or (earlier and earlier.is_waiting and earlier.due <= call.due):
            return
        if start(lambda: self._run(call, action)):
            self._scheduled = call
            if earlier is not None:
                earlier.cancel()

    def stop(self) -> None:
        """Cancel the scheduled call, ignore future ones, and wait for a running call to end."""
        self._is_stopped = True
        if self._scheduled is not None:
            self._scheduled.cancel()
        with self._running:
            pass

    def _run(self, call: _ScheduledCall, action: Callable[[], None]) -> None:
        while call.is_waiting and (seconds_left := call.due - time.monotonic()) > 0:
            call.waiter.sleep(min(seconds_left, 3600))
        with self._running:
            # Atomic (see _runtime/atomic.py), so that a `cancel` is either seen or too late.
            is_wanted, call.is_waiting = call.is_waiting, False
            if is_wanted and not self._is_stopped:
                action()
