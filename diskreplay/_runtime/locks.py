"""`SignalSafeLock`: a lock that stays correct when its holder runs a signal handler.

A handler runs on the main thread between any two calls, possibly while that thread holds a lock.
The lock is re-entrant, so the handler does not deadlock, but finds another call half done. Writes
are designed for that, and use `run`. Reads are not, and use `read`, which refuses to nest. Work
that must wait until the interrupted call has ended goes through `at_safe_point`.

Two details protect against Ctrl-C, which can raise between any two calls as well:
- Callers pass a function instead of using `with`, since a Python `__exit__` might never run.
- "This thread is inside a call" and "a read is under way" are known only from the state of locks
  written in C. `with` always releases such a lock, whereas a boolean or a counter could stay set.
"""

import _thread
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from diskreplay._runtime import lifecycle
from diskreplay.errors import ReentryError

P = ParamSpec("P")
T = TypeVar("T")

# Every lock that exists, by its `id`.
_all_locks: "weakref.WeakValueDictionary[int, SignalSafeLock]" = weakref.WeakValueDictionary()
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
        _all_locks[id(self)] = self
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
        """Whether the calling thread holds the lock. A thread that still waits has done nothing."""
        # `threading.Condition` asks an `RLock` in the same way. There is no public method.
        is_owned: bool = self._lock._is_owned()  # type: ignore[attr-defined]  # noqa: SLF001
        return is_owned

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
    """Call `action` on this thread as soon as it holds no `SignalSafeLock`, possibly now."""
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
    """Call this thread's deferred actions, unless the thread still holds a lock."""
    thread_id = _thread.get_ident()
    if thread_id in _deferred and not _is_any_lock_held_here():
        call_each(_deferred.pop(thread_id, []))


def _is_any_lock_held_here() -> bool:
    # `valuerefs` makes a copy, so other threads may create locks meanwhile.
    # No generator: Python would swallow a Ctrl-C that came while it closed an unfinished one.
    for reference in _all_locks.valuerefs():
        if (lock := reference()) is not None and lock.is_held_here():
            return True
    return False
