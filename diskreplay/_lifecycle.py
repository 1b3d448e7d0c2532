"""What happens to open handles at a fork and at exit. A commit calls this, so it takes no lock."""

import logging
import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

log = logging.getLogger("diskreplay")

# Objects, under their id and the method to call.
_Hooks = weakref.WeakValueDictionary[tuple[int, Callable[[Any], None]], Any]

_before_fork: _Hooks = weakref.WeakValueDictionary()
_in_child: _Hooks = weakref.WeakValueDictionary()
_at_exit: dict[Callable[[], None], None] = {}
_exit_hook: "multiprocessing.util.Finalize[None] | None" = None


def call_before_fork(owner: T, method: Callable[[T], None]) -> None:
    """Call `method` before every fork, for as long as `owner` exists."""
    _before_fork[id(owner), method] = owner


def call_in_child(owner: T, method: Callable[[T], None]) -> None:
    """Call `method` in every forked child, for as long as `owner` exists."""
    _in_child[id(owner), method] = owner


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


def _call_hooks(hooks: _Hooks) -> None:
    # `valuerefs` copies in one call, whatever other threads add meanwhile.
    for reference in hooks.valuerefs():
        if (owner := reference()) is not None:
            reference.key[1](owner)


def _begin_child() -> None:
    global _exit_hook
    _exit_hook = None
    _at_exit.clear()
    _call_hooks(_in_child)


os.register_at_fork(before=lambda: _call_hooks(_before_fork), after_in_child=_begin_child)
