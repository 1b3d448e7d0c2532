"""Callbacks for forks and for the exit of the process, which open handles register.

Commits call into this module, and a signal handler may be waiting for a commit. So nothing here
takes a lock.
"""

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

# Maps (id(owner), method) to the owner. An entry disappears with its owner.
_ForkHooks = weakref.WeakValueDictionary[tuple[int, Callable[[Any], None]], Any]

_before_fork: _ForkHooks = weakref.WeakValueDictionary()
_in_child: _ForkHooks = weakref.WeakValueDictionary()
# The actions to call at exit, as an ordered set.
_at_exit: dict[Callable[[], None], None] = {}
_exit_hook: "multiprocessing.util.Finalize[None] | None" = None


def call_before_fork(owner: T, method: Callable[[T], None]) -> None:
    """Call `method(owner)` before every fork, for as long as `owner` exists."""
    _before_fork[id(owner), method] = owner


def call_in_child(owner: T, method: Callable[[T], None]) -> None:
    """Call `method(owner)` in every forked child, for as long as `owner` exists."""
    _in_child[id(owner), method] = owner


def call_at_exit(action: Callable[[], None]) -> None:
    """Call `action` when this process ends normally. Forked children do not inherit the action.

    Unlike the fork hooks, this holds a strong reference: a bound method keeps its object alive.
    """
    global _exit_hook
    _at_exit[action] = None
    if not has_exited() and (_exit_hook is None or not _exit_hook.still_active()):
        # Unlike atexit, this also runs at the end of a multiprocessing.Process.
        _exit_hook = multiprocessing.util.Finalize(None, _call_exit_actions, exitpriority=100)


def cancel_at_exit(action: Callable[[], None]) -> None:
    """Undo `call_at_exit`, if `action` is registered."""
    _at_exit.pop(action, None)


def has_exited() -> bool:
    """Whether it may be too late for `call_at_exit`, as in an exit handler that runs after ours."""
    return multiprocessing.util.is_exiting()


def _call_exit_actions() -> None:
    """Call each exit action once, including any that are registered meanwhile."""
    called: set[Callable[[], None]] = set()
    has_failed = False
    while waiting := [action for action in list(_at_exit) if action not in called]:
        action = waiting[0]
        called.add(action)
        try:
            action()
        except SetAsideError as error:  # The steps are stored, and the message says where.
            log.warning("%s", error)
        except StoreNotFoundError as error:  # The program has deleted the store.
            log.warning("diskreplay could not flush at exit. %s", error)
        except Exception:  # The other handles must still get their turn.
            log.exception("diskreplay could not flush at exit; what was not flushed is lost")
            has_failed = True
    if has_failed:
        _exit_with_failure_status()


def _exit_with_failure_status() -> None:
    """Make the exit status 1, which an exit handler can do only by ending the process itself."""
    if multiprocessing.parent_process() is not None:
        # A multiprocessing child ends by `os._exit`, so a C exit hook would never run.
        sys.stdout.flush()
        os._exit(1)
    # Register `_exit(1)` as a C exit hook. Those run last, so Python's other exit handlers still
    # run, and its files are closed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _call_fork_hooks(hooks: _ForkHooks) -> None:
    # `valuerefs` makes a copy, so other threads may register hooks meanwhile.
    for reference in hooks.valuerefs():
        if (owner := reference()) is not None:
            _, method = reference.key
            method(owner)


def _after_fork_in_child() -> None:
    global _exit_hook
    _exit_hook = None
    _at_exit.clear()
    _call_fork_hooks(_in_child)


os.register_at_fork(
    before=lambda: _call_fork_hooks(_before_fork), after_in_child=_after_fork_in_child
)
