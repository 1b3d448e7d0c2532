"""What happens to open handles at a fork and at exit. A commit calls this, so it takes no lock."""

import logging
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from typing import Protocol

log = logging.getLogger("diskreplay")


class Forkable(Protocol):
    """Something that must know of a fork."""

    def before_fork(self) -> None: ...

    def after_fork(self, in_child: bool) -> None: ...


_forkables: weakref.WeakValueDictionary[int, Forkable] = weakref.WeakValueDictionary()
_at_exit: dict[Callable[[], None], None] = {}
_exit_hook: "multiprocessing.util.Finalize[None] | None" = None


def watch_forks(watcher: Forkable) -> None:
    """Call `watcher` around every fork, for as long as it exists."""
    _forkables[id(watcher)] = watcher


def call_at_exit(action: Callable[[], None]) -> None:
    """Call `action` when this process, and no child of it, ends normally. Keeps its owner alive."""
    global _exit_hook
    _at_exit[action] = None
    if not has_exited() and (_exit_hook is None or not _exit_hook.still_active()):
        # Unlike atexit, this also runs at the end of a multiprocessing.Process.
        _exit_hook = multiprocessing.util.Finalize(None, _call_all, exitpriority=100)


def cancel_at_exit(action: Callable[[], None]) -> None:
    """Undo `call_at_exit`."""
    _at_exit.pop(action, None)


def has_exited() -> bool:
    """Whether it may be too late for `call_at_exit`, as in an exit handler that runs after ours."""
    return multiprocessing.util.is_exiting()


def _call_all() -> None:
    called = set()
    while waiting := [action for action in list(_at_exit) if action not in called]:
        called.add(waiting[0])
        try:
            waiting[0]()
        except Exception:  # The other handles must still get their turn.
            log.exception("diskreplay could not flush at exit; what was not flushed is lost")


def _watchers() -> list[Forkable]:
    # `valuerefs` copies in one call, whatever other threads add meanwhile.
    return [watcher for ref in _forkables.valuerefs() if (watcher := ref()) is not None]


def _before_fork() -> None:
    for watcher in _watchers():
        watcher.before_fork()


def _after_fork(in_child: bool) -> None:
    global _exit_hook
    if in_child:
        _exit_hook = None
        _at_exit.clear()
    for watcher in _watchers():
        watcher.after_fork(in_child)


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
