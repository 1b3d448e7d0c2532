"""Segments and patches that take long to write, and that one commit will add to the store.

A segment's name contains a version, and garbage collection (GC) may delete an unlisted segment once
the GC horizon has passed that version. Long work would lose that race. So it writes its files into
a folder of their own, and they are copied to fresh segment names only just before the commit.
"""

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
    """Return the name of a new folder, which GC spares until a day after the last write in it."""
    return f"{names.STAGING}/{names.unique()}"


def commit(
    writer: Writer, files: Sequence[str], change: Callable[[Mapping[str, str], Index], Index]
) -> None:
    """Copy uncommitted `files` to fresh segment names, and commit `change(final_names, index)`.

    `final_names` maps each of `files` to the name of its copy. The last file is copied only after
    all others, so its presence proves that they were copied.
    """
    log = writer.log
    final_names: dict[str, str] = {}

    def copy_files(version: int) -> None:
        final_names.update({file: names.new_segment(version) for file in files})
        pairs = [*final_names.items()]
        for round_of_pairs in (pairs[:-1], pairs[-1:]):
            parallel.mapped(lambda pair: log.backend.copy(*pair), round_of_pairs, _COPIES_AT_ONCE)

    def checked_change(index: Index) -> Index:
        refuse_below_horizon(index, final_names.values())
        return change(final_names, index)

    def copy_and_commit(seen: Index, lead: int) -> None:
        # A retry names its files `lead` versions ahead, to outrun the GC horizon.
        writer.write_files(partial(copy_files, seen.version + lead))
        writer.flush_and_commit(checked_change)

    with writer.reporting("Try again."):
        retry_with_new_names(log, copy_and_commit, catch_up=log.refresh)


def discard(backend: Backend, folder: str) -> None:
    """Delete a folder from `new_folder` with its files. If that fails, GC removes them later."""
    with contextlib.suppress(OSError):
        for name in backend.find(folder):
            backend.delete(name)
        # Backends cannot delete a folder. But deleting a file, even one that does not exist,
        # removes the empty folders above it.
        subfolders = [f"{folder}/{child}" for child in backend.list(folder)]
        for name in (folder, *subfolders):
            backend.delete(f"{name}/{names.SEGMENTS}/none")
            backend.delete(f"{name}/none")
