"""What happens to open handles at a fork and at exit."""

import logging
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable
from typing import Protocol

log = logging.getLogger("diskreplay")


class Forkable(Protocol):
    """Something that must know of a fork."""

    def before_fork(self) -> None: ...

    def after_fork(self, in_child: bool) -> None: ...


_lock = threading.RLock()
_forkables: weakref.WeakSet[Forkable] = weakref.WeakSet()
_at_exit: dict[Callable[[], None], None] = {}
_is_exiting = _has_exited = False
_forking = threading.local()
_exit_hook: "multiprocessing.util.Finalize[None] | None" = None


def watch_forks(watcher: Forkable) -> None:
    """Call `watcher` around every fork, for as long as it exists."""
    with _lock:
        _forkables.add(watcher)


def call_at_exit(action: Callable[[], None]) -> None:
    """Call `action` when this process, and no child of it, ends normally. Keeps its owner alive."""
    global _exit_hook
    with _lock:
        _at_exit[action] = None
        if not _is_exiting and (_exit_hook is None or not _exit_hook.still_active()):
            # Unlike atexit, this also runs at the end of a multiprocessing.Process.
            _exit_hook = multiprocessing.util.Finalize(None, _call_all, exitpriority=100)


def cancel_at_exit(action: Callable[[], None]) -> None:
    """Undo `call_at_exit`."""
    with _lock:
        _at_exit.pop(action, None)


def _call_all() -> None:
    global _is_exiting, _has_exited
    _is_exiting, called = True, set()
    while waiting := [action for action in list(_at_exit) if action not in called]:
        called.add(waiting[0])
        try:
            waiting[0]()
        except Exception:  # The other handles must still get their turn.
            log.exception("diskreplay could not flush at exit; what was not flushed is lost")
    _has_exited = True


def has_exited() -> bool:
    """Whether it is too late for `call_at_exit`, as in an exit handler that runs after ours."""
    return _has_exited


def _before_fork() -> None:
    with _lock:
        _forking.watchers = list(_forkables)
    # One order for all threads, because watchers take locks.
    _forking.watchers.sort(key=id)
    for watcher in _forking.watchers:
        watcher.before_fork()


def _after_fork(in_child: bool) -> None:
    global _lock, _exit_hook
    if in_child:
        _lock, _exit_hook = threading.RLock(), None
        _at_exit.clear()
    watchers, _forking.watchers = _forking.watchers, []
    for watcher in watchers:
        watcher.after_fork(in_child)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
