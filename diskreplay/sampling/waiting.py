"""Waits for what other processes commit. The store has no way to call, so it is asked."""

import math
import time
from collections.abc import Callable

from diskreplay import _options
from diskreplay.errors import UsageError, WaitError
from diskreplay.store.handle import Handle

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
# Of the time that it has waited so far. So a short wait ends promptly, and a long one asks seldom.
_PAUSE_SHARE = 0.2


def checked_timeout(timeout: object) -> float:
    """In seconds."""
    return math.inf if timeout is None or timeout == math.inf else _options.real("timeout", timeout)


def until(
    handle: Handle, is_done: Callable[[], bool], timeout: float, told: Callable[[], str]
) -> None:
    """Move the handle to each newest version until `is_done`. It sleeps without any lock."""
    started = time.monotonic()
    while True:
        handle.require_open()
        handle.source.gate.run(handle.source.refresh)
        if is_done():
            return
        if (waited := time.monotonic() - started) >= timeout:
            raise WaitError(f"After {timeout:g} s, {told()}")
        refuse_pinned(handle)
        pause = min(max(_PAUSE_SHARE * waited, _FIRST_PAUSE), _LONGEST_PAUSE)
        time.sleep(min(pause, timeout - waited))


def refuse_pinned(handle: Handle) -> None:
    """Raise if the handle can never see another commit."""
    if handle.session.settings.pinned:
        raise UsageError(
            f"This handle stays at one version of {handle.location}, so it would wait for ever. "
            "Open the store without `version`."
        )
