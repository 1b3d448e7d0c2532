"""The commits that add no steps, such as deleting, resizing and tagging. Each is all or nothing."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import UnknownError, UsageError
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.source import Source
from diskreplay.read.table_reader import TableReader
from diskreplay.storage import deletions
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index, Tag
from diskreplay.store import attrs
from diskreplay.store.handle import Handle
from diskreplay.store.session import Session
from diskreplay.write.writer import Writer


class _Outdated(Exception):  # noqa: N818
    """The table has changed since a deletion was worked out."""


def delete_episodes(handle: Handle, choose: Callable[[LiveSteps], Array]) -> None:
    """Delete live episodes, whose ids `choose` gives for the version that is about to change."""
    writer = handle.writer().writer
    handle.refuse_items()
    while True:
        writer.flush()
        handle.source.refresh()
        with contextlib.suppress(_Outdated):
            if (change := _plan_deletion(handle, choose)) is not None:
                _after_dropping_steps(writer, writer.commit(change))
            return


def _plan_deletion(handle: Handle, choose: Callable[[LiveSteps], Array]) -> Change | None:
    with contextlib.suppress(_Outdated):
        return handle.read(_deletion, handle.reader, choose)
    # Another thread has added rows since the flush, and may never pause. So read without them.
    source = Source(handle.source.log, 0, follow=0, is_pinned=False)
    with contextlib.closing(source.files):
        reader = TableReader(source, handle.name)
        return reader.read(_deletion, reader, choose)


def _deletion(
    steps: LiveSteps, reader: TableReader, choose: Callable[[LiveSteps], Array]
) -> Change | None:
    if (seen := reader.committed_state()) is None:
        raise _Outdated
    if not len(ids := np.unique(choose(steps))):
        return None
    rows = steps.require_episodes(ids)
    unfinished, runs = ids[~steps.are_finished(rows)], steps.runs(rows)
    lost: collections.Counter[str] = collections.Counter()
    files = reader.files_at(steps.addresses(runs.slice_rows, runs.first))
    for file, count in zip(files, runs.counts.tolist(), strict=True):
        lost[file] += count

    def change(index: Index) -> Index:
        state = index.table(reader.name)
        if (state.live, state.deleted, state.segments) != (seen.live, seen.deleted, seen.segments):
            raise _Outdated
        return deletions.with_deleted(index, reader.name, ids, unfinished, lost)

    return change


def resize(handle: Handle, capacity: int | None) -> None:
    """Store another capacity, and evict what no longer fits."""
    table = handle.writer()
    handle.refuse_items()

    def change(index: Index) -> Index:
        return index.with_table(table.name, index.table(table.name).with_capacity(capacity))

    table.writer.flush()
    handle.check_capacity(capacity)
    index = table.writer.flush_and_commit(change)
    table.forget_asked_capacity()
    _after_dropping_steps(table.writer, index)


def _after_dropping_steps(writer: Writer, index: Index) -> None:
    if writer.upkeep is not None:
        writer.upkeep.changed(index)


def update_attrs(handle: Handle, entries: Mapping[str, object]) -> None:
    """Merge checked entries into the table's attrs."""
    handle.writer().writer.flush_and_commit(
        lambda index: attrs.updated(index, handle.name, entries)
    )


def tag(session: Session, name: str) -> int:
    """Name the newest version, and return its number."""
    writer = session.require_writer()

    def change(index: Index) -> Index:
        if name in index.tags:
            raise UsageError(
                f"The tag {name!r} already names version {index.tags[name].version}. Choose "
                "another name, or untag() it first."
            )
        return replace(index, tags={**index.tags, name: Tag(index.version, index.id)})

    return writer.flush_and_commit(change).tags[name].version


def untag(session: Session, name: str) -> None:
    """Remove a tag."""

    def change(index: Index) -> Index:
        if name not in index.tags:
            raise UnknownError(
                f"There is no tag {name!r}. The tags are: {listed(list(index.tags))}."
            )
        return index.without_tags([name])

    session.require_writer().commit(change)
