"""A handle's lock, and what may happen while the thread that holds it runs a signal handler.

A handler runs on the main thread, between any two calls, so a re-entrant lock lets it in. Writes
are made to allow that. Reads are not, and one that begins inside another is refused.

Calls go through methods, not `with` blocks: Ctrl-C can keep a Python `__exit__` from running.
"""

import _thread
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from diskreplay._runtime import lifecycle
from diskreplay.errors import ReentryError

P = ParamSpec("P")
T = TypeVar("T")

# For each thread that has any: what to do once it holds no gate.
_deferred: dict[int, list[Callable[[], object]]] = {}


class SignalSafeLock:
    """Lets one thread through at a time. In a forked child it is open."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._may_be_reading = False
        lifecycle.call_in_child(self, SignalSafeLock._open)

    def run(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` with the lock. It may itself be inside another call."""
        try:
            return self._hold(action, arguments)
        finally:
            if _deferred:
                _run_deferred()

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Like `run`, but raise if this thread is inside another `read`."""
        try:
            result: T = self._hold(self._read, (action, arguments))
            return result
        finally:
            if _deferred:
                _run_deferred()

    def is_held_here(self) -> bool:
        """Whether the calling thread is inside a `run` or a `read`.

        The stack tells. A counter would be wrong for a moment, and for good after a Ctrl-C then.
        """
        return self in _gates_in(_HOLD)

    def _open(self) -> None:
        """In a child, the thread that held the lock is gone, as if it had been interrupted."""
        self._lock, self._may_be_reading = threading.RLock(), False
        _deferred.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return SignalSafeLock, ()

    def _hold(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        with self._lock:
            return action(*arguments)

    def _read(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        # The flag only saves looking at the stack, so it does no harm if it is left set.
        if self._may_be_reading and list(_gates_in(_READ)).count(self) > 1:
            raise reentry_error()
        self._may_be_reading = True
        result = action(*arguments)
        self._may_be_reading = False
        return result


_HOLD, _READ = SignalSafeLock._hold.__code__, SignalSafeLock._read.__code__  # noqa: SLF001


class _Locked(Protocol):
    @property
    def _lock(self) -> SignalSafeLock: ...


G = TypeVar("G", bound=_Locked)


def reading(method: Callable[Concatenate[G, P], T]) -> Callable[Concatenate[G, P], T]:
    """Make each call of a method a `read` of its object's `_lock`."""

    @functools.wraps(method)
    def call(self: G, /, *arguments: P.args, **options: P.kwargs) -> T:
        action = functools.partial(method, **options) if options else method
        return self._lock.read(action, self, *arguments)

    return call


def at_safe_point(action: Callable[[], object]) -> None:
    """Call `action` as soon as this thread holds no gate, which may be now."""
    _deferred.setdefault(_thread.get_ident(), []).append(action)
    _run_deferred()


def call_each(actions: Sequence[Callable[[], object]]) -> None:
    """Call them in order. One that raises does not cost the later ones their turn."""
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
    if not any(_gates_in(_HOLD)):
        call_each(_deferred.pop(_thread.get_ident(), []))


def _gates_in(method: CodeType) -> Iterator[SignalSafeLock]:
    """The gate of each call of `method` that this thread is in."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        if frame.f_code is method:
            yield frame.f_locals["self"]
        frame = frame.f_back
