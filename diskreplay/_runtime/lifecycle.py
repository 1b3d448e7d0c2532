"""What happens to open handles at a fork and at exit. A commit calls this, so it takes no lock."""

import ctypes
import logging
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from diskreplay.errors import SetAsideError, StoreNotFoundError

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
    called, has_failed = set(), False
    while waiting := [action for action in list(_at_exit) if action not in called]:
        called.add(waiting[0])
        try:
            waiting[0]()
        except SetAsideError as error:
            log.warning("%s", error)
        except StoreNotFoundError as error:  # The program has deleted it.
            log.warning("diskreplay could not flush at exit. %s", error)
        except Exception:  # The other handles must still get their turn.
            log.exception("diskreplay could not flush at exit; what was not flushed is lost")
            has_failed = True
    if has_failed:
        _fail_at_end()


def _fail_at_end() -> None:
    """Make the exit status 1, which an exit handler can do only by ending the process itself."""
    if multiprocessing.parent_process() is not None:  # It ends by `os._exit`, and runs no C hook.
        sys.stdout.flush()
        os._exit(1)
    # C's exit hooks run after Python's, and after its files are closed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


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
