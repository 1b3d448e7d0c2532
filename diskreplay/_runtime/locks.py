"""`SignalSafeLock`: a lock that stays correct when its holder runs a signal handler.

A handler runs on the main thread between any two calls, possibly while that thread holds a lock.
The lock is re-entrant, so the handler does not deadlock, but finds another call half done. Writes
are designed for that, and use `run`. Reads are not, and use `read`, which refuses to nest. Work
that must wait until the interrupted call has ended goes through `at_safe_point`.

Two details protect against Ctrl-C, which can raise between any two calls as well:
- Callers pass a function instead of using `with`, since a Python `__exit__` might never run.
- "This thread holds the lock" and "a read is under way" are known from the state of locks written
  in C. `with` always releases such a lock, whereas a boolean or a counter could stay set.
"""

import _thread
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from diskreplay._runtime import lifecycle
from diskreplay.errors import ReentryError

P = ParamSpec("P")
T = TypeVar("T")

# By thread id: the actions that wait until that thread holds no lock.
_deferred: dict[int, list[Callable[[], object]]] = {}


class SignalSafeLock:
    """A re-entrant lock that is taken by calling `run` or `read`.

    A forked child finds it unlocked, and so does whoever unpickles it.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        # A flag that is locked during a `read`. Only the holder of `_lock` touches it.
        self._reading = threading.Lock()
        lifecycle.call_in_child(self, SignalSafeLock._reset_in_child)

    def run(self, action: Callable[..., T], *arguments: Any) -> T:
        """Return `action(*arguments)`, called with the lock held. Calls may nest."""
        try:
            return self._hold(action, arguments, False)
        finally:
            if _deferred:
                _run_deferred()

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Like `run`, but raise `ReentryError` if this thread is inside a `read` of this lock."""
        try:
            return self._hold(action, arguments, True)
        finally:
            if _deferred:
                _run_deferred()

    def is_held_here(self) -> bool:
        """Whether the calling thread holds the lock."""
        # `threading.Condition` asks an `RLock` in the same way. There is no public method.
        is_owned: bool = self._lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001
        return is_owned

    def is_entered_here(self) -> bool:
        """Whether the calling thread holds the lock or waits for it. This is the slower check."""
        return self in _entered_locks()

    def __reduce__(self) -> tuple[Any, ...]:
        return SignalSafeLock, ()

    def _hold(self, action: Callable[..., T], arguments: tuple[Any, ...], is_read: bool) -> T:
        with self._lock:
            if not is_read:
                return action(*arguments)
            if self._reading.locked():
                raise reentry_error()
            with self._reading:
                return action(*arguments)

    def _reset_in_child(self) -> None:
        """Unlock after a fork. The thread that held the lock is gone, as if it were interrupted."""
        self._lock = threading.RLock()
        self._reading = threading.Lock()
        _deferred.clear()


class _HasLock(Protocol):
    @property
    def _lock(self) -> SignalSafeLock: ...


Owner = TypeVar("Owner", bound=_HasLock)


def reading(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Decorate a method so that every call runs inside `self._lock.read`."""

    @functools.wraps(method)
    def call(self: Owner, /, *arguments: P.args, **options: P.kwargs) -> T:
        action = functools.partial(method, **options) if options else method
        return self._lock.read(action, self, *arguments)

    return call


def at_safe_point(action: Callable[[], object]) -> None:
    """Call `action` on this thread once it is in no call of a `SignalSafeLock`, possibly now."""
    _deferred.setdefault(_thread.get_ident(), []).append(action)
    _run_deferred()


def call_each(actions: Sequence[Callable[[], object]]) -> None:
    """Call all `actions` in order, even if some raise. The last exception then propagates."""
    with contextlib.ExitStack() as stack:
        for action in reversed(actions):
            stack.callback(action)


def reentry_error() -> ReentryError:
    """The error for a call that cannot be served in the middle of another."""
    return ReentryError(
        "This call came in the middle of another on the same store, as from a signal handler, and "
        "did nothing. Let the handler only flush or set a flag. Or open the store with "
        "flush_on=[the signal] after installing the handler, which then runs between calls."
    )


def _run_deferred() -> None:
    """Call this thread's deferred actions, unless it still holds a lock or waits for one."""
    thread_id = _thread.get_ident()
    if thread_id in _deferred and not _entered_locks():
        call_each(_deferred.pop(thread_id, []))


def _entered_locks() -> list[SignalSafeLock]:
    """The locks that the calling thread holds or waits for, as its stack shows.

    A flag that also covered the wait would slow every add by 4%. The stack costs nothing until it
    is looked at, which only a close and a deferred action do.
    """
    locks = []
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        if frame.f_code is SignalSafeLock._hold.__code__:  # noqa: SLF001
            locks.append(frame.f_locals["self"])
        frame = frame.f_back
    return locks
