"""Opens the store that backs a replay buffer: at the user's path, or in a temporary folder.

The buffers of `diskreplay.rllib` and those for SB3 and RLlib's algorithms all open their stores
here. They also share `live_buffers.py`, which tells who else is adding to a table, and `frozen.py`,
which takes their checkpoints.
"""

import multiprocessing.util
from collections.abc import Mapping, Sequence
from typing import Any

from diskreplay._runtime.temporary_folders import TemporaryFolder
from diskreplay._util.validation import listed
from diskreplay.errors import WrongTypeError
from diskreplay.storage.locations import Location
from diskreplay.store.opening import open as open_store
from diskreplay.store.store import Store, handle_of

# How often a buffer looks for the commits of other buffers that share its store.
_FOLLOW_SECONDS = 1.0


def refuse_unknown_options(
    buffer_name: str, open_options: Mapping[str, Any], allowed: Sequence[str]
) -> None:
    """Raise unless all of a buffer's `**open_options` are among those that it passes to `open`."""
    unknown = [name for name in open_options if name not in allowed]
    if unknown:
        raise WrongTypeError(
            f"{buffer_name} has no argument {listed(unknown)}. Of diskreplay.open's, it "
            f"takes {listed(allowed)}."
        )


def open_at(location: Location, open_options: Mapping[str, Any], *, is_shared: bool) -> Store:
    """Open a lasting store for writing. By default, a shared one follows other buffers' commits."""
    defaults: dict[str, Any] = {"follow": _FOLLOW_SECONDS} if is_shared else {}
    return open_store(location, "a", **{**defaults, **open_options})


def open_temporary(
    folder: TemporaryFolder,
    owner: object,
    open_options: Mapping[str, Any],
    *,
    has_grace_period: bool = True,
) -> Store:
    """Open a store for writing that nobody will read once `owner` is gone.

    So it does not flush on a signal by default, and its unflushed rows are dropped when `owner` is
    freed or the process exits. Without a grace period, unneeded files are deleted at once.
    """
    store = open_store(folder.path, "a", **{"flush_on": (), **open_options})
    writer = handle_of(store).require_writer()
    # At exit, this priority puts it before the removal of snapshots' tags and of the folder.
    multiprocessing.util.Finalize(owner, writer.abandon, exitpriority=200)
    if not has_grace_period and writer.upkeep is not None:
        writer.upkeep.grace = 0
    return store
