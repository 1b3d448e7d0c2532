"""Files that wait in a folder of their own, for as long as the work on one commit takes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from diskreplay._runtime import parallel
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import refuse_below_horizon, retry_with_new_names
from diskreplay.storage.index import Index
from diskreplay.write.writer import Writer

_COPIES_AT_ONCE = 16


def new_folder() -> str:
    """Collection leaves it alone for a day after anything was last written anywhere in it."""
    return f"{names.STAGING}/{names.unique()}"


def commit(
    writer: Writer, files: Sequence[str], change: Callable[[Mapping[str, str], Index], Index]
) -> None:
    """Give staged files the names of segments, and commit a change that is told each one's.

    The last file gets its name only once all others have theirs.
    """
    log, copies = writer.log, dict[str, str]()

    def copy(version: int) -> None:
        copies.update({file: names.new_segment(version) for file in files})
        pairs = [*copies.items()]
        for own in (pairs[:-1], pairs[-1:]):
            parallel.mapped(lambda pair: log.backend.copy(*pair), own, _COPIES_AT_ONCE)

    def checked_change(index: Index) -> Index:
        refuse_below_horizon(index, copies.values())
        return change(copies, index)

    def copy_and_commit(seen: Index, lead: int) -> None:
        writer.write_files(partial(copy, seen.version + lead))
        writer.flush_and_commit(checked_change)

    with writer.reporting("Try again."):
        retry_with_new_names(log, copy_and_commit, catch_up=log.refresh)


def discard(backend: Backend, folder: str) -> None:
    """Delete what is left in such a folder. What cannot be, a collection removes."""
    with contextlib.suppress(OSError):
        for name in backend.find(folder):
            backend.delete(name)
        # No file has these names: deleting one removes the empty folders above it.
        for name in (folder, *(f"{folder}/{each}" for each in backend.list(folder))):
            backend.delete(f"{name}/{names.SEGMENTS}/none")
            backend.delete(f"{name}/none")
