"""Lets a command clean up when it is told to end."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_SECONDS_TO_RESEND = 0.01


class _Stopped(KeyboardInterrupt):
    """Unwinds a command as Ctrl-C does."""


@contextlib.contextmanager
def cleanly() -> Iterator[None]:
    """On SIGTERM or SIGHUP, leave the block by an exception, and then die of that signal.

    A signal that is ignored, as under `nohup`, or that has a handler, is left as it is.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handled = [each for each in _SIGNALS if is_main and signal.getsignal(each) == signal.SIG_DFL]
    received: list[int] = []
    may_raise, earlier_hook = True, sys.unraisablehook

    def stop(number: int, _frame: object) -> None:
        nonlocal may_raise
        received.append(number)
        if may_raise:  # Signals often come twice, and the second must not cut the cleanup short.
            may_raise = False
            raise _Stopped

    def resend_if_lost(lost: Any) -> None:
        """Python drops an exception that is raised in a finalizer, and h5py runs many."""
        if isinstance(lost.exc_value, _Stopped):
            threading.Timer(_SECONDS_TO_RESEND, resend).start()
        else:
            earlier_hook(lost)

    def resend() -> None:
        nonlocal may_raise
        may_raise = True
        os.kill(os.getpid(), received[0])

    try:
        sys.unraisablehook = resend_if_lost
        for each in handled:
            signal.signal(each, stop)
        yield
    finally:
        may_raise = False
        for each in handled:
            signal.signal(each, signal.SIG_DFL)
        sys.unraisablehook = earlier_hook
        if received:
            signal.raise_signal(received[0])
            sys.exit(128 + received[0])  # The first process of a container does not die of it.
