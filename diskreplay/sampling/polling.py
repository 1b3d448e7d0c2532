"""Waits for what other processes commit. The store has no way to call, so it is asked."""

import math
import time
from collections.abc import Callable

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WaitError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.store.handle import Handle

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1
# Of the time that it has waited so far. So a short wait ends promptly, and a long one asks seldom.
_PAUSE_SHARE = 0.2


def checked_timeout(timeout: object) -> float:
    """In seconds."""
    return (
        math.inf if timeout is None or timeout == math.inf else validation.real("timeout", timeout)
    )


def until(
    handle: Handle, is_done: Callable[[], bool], timeout: float, told: Callable[[], str]
) -> None:
    """Move the handle to each newest version until `is_done`. It sleeps without any lock."""
    started = time.monotonic()
    while True:
        handle.require_open()
        handle.store_reader.lock.run(handle.store_reader.refresh)
        if is_done():
            return
        if (waited := time.monotonic() - started) >= timeout:
            raise WaitError(f"After {timeout:g} s, {told()}")
        refuse_pinned(handle)
        pause = min(max(_PAUSE_SHARE * waited, _FIRST_PAUSE), _LONGEST_PAUSE)
        time.sleep(min(pause, timeout - waited))


class Turnover:
    """Tells when all steps that a full table had have gone, so that more waiting is in vain."""

    def __init__(self) -> None:
        # The id of the newest step when the table was first seen full.
        self._newest: Array | None = None

    def is_complete(self, handle: Handle) -> bool:
        """Whether the table is full, and has only steps that came since it was first seen so."""
        return handle.read(self._look, handle.capacity)

    def _look(self, steps: LiveSteps, capacity: int | None) -> bool:
        if steps.count != capacity:
            self._newest = None
            return False
        if self._newest is None:
            rows, first, counts = steps.step_ranges()
            self._newest = steps.step_ids(rows[-1:], (first + counts - 1)[-1:])
        return not steps.are_live(steps.id_map.find(self._newest)).item()


def refuse_pinned(handle: Handle) -> None:
    """Raise if the handle can never see another commit."""
    if handle.session.settings.pinned:
        raise UsageError(
            f"This handle stays at one version of {handle.location}, so it would wait for ever. "
            "Open the store without `version`."
        )
