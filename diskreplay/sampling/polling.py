"""Waits for other processes' commits. A store sends no notifications, so this polls it."""

import math
import time
from collections.abc import Callable

from diskreplay._util import validation
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, WaitError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.store.handle import Handle

# A pause is this fraction of the time waited so far, within these limits in seconds. So a short
# wait ends promptly, and a long one polls seldom.
_PAUSE_FRACTION = 0.2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1


def checked_timeout(timeout: object) -> float:
    """Check a user's `timeout`, and return it in seconds. None means infinity."""
    if timeout is None or timeout == math.inf:
        return math.inf
    return validation.real("timeout", timeout)


def wait_until(
    handle: Handle, is_done: Callable[[], bool], timeout: float, describe: Callable[[], str]
) -> None:
    """Move the handle to the newest version, again and again, until `is_done()` is true.

    It holds no lock while it sleeps. After `timeout` seconds it raises `WaitError`, with a message
    that ends in `describe()`.
    """
    started = time.monotonic()
    while True:
        handle.require_open()
        handle.store_reader.lock.run(handle.store_reader.refresh)
        if is_done():
            return
        waited = time.monotonic() - started
        if waited >= timeout:
            raise WaitError(f"After {timeout:g} s, {describe()}")
        refuse_pinned(handle)
        pause = min(max(_PAUSE_FRACTION * waited, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        time.sleep(min(pause, timeout - waited))


class TurnoverWatch:
    """Detects that all steps of a full table have been replaced by newer ones.

    If a sampler still has too few drawable steps by then, `Sampler.wait` gives up.
    """

    def __init__(self) -> None:
        # The id of the newest step when the table was first seen full, in an array of length 1.
        self._newest_id: Array | None = None

    def is_complete(self, handle: Handle) -> bool:
        """Whether the table is full, and the step that was newest when it filled up has gone."""
        return handle.read(self._is_complete, handle.capacity)

    def _is_complete(self, steps: LiveSteps, capacity: int | None) -> bool:
        if steps.count != capacity:
            self._newest_id = None
            return False
        if self._newest_id is None:
            slice_rows, first_timesteps, counts = steps.step_ranges()
            last_timesteps = first_timesteps + counts - 1
            self._newest_id = steps.step_ids(slice_rows[-1:], last_timesteps[-1:])
        return not steps.are_live(steps.id_map.find(self._newest_id)).item()


def refuse_pinned(handle: Handle) -> None:
    """Raise if the handle was opened at a fixed version, and so can never see another commit."""
    if handle.session.settings.pinned:
        raise UsageError(
            f"This handle stays at one version of {handle.location}, so it would wait for ever. "
            "Open the store without `version`."
        )
