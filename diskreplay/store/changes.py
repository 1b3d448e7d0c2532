"""The commits that add no steps: deleting, resizing and tagging. Each is all or nothing."""

import collections
import contextlib
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from diskreplay._arrays import Array
from diskreplay._options import listed
from diskreplay.errors import UnknownError, UsageError
from diskreplay.read.catalog import Catalog
from diskreplay.segment import timeslices as slices
from diskreplay.storage import deletions
from diskreplay.storage.index import Index, Tag
from diskreplay.store.session import Session
from diskreplay.store.table import Table
from diskreplay.write.writer import Writer


def find_episodes(table: Table, catalog: Catalog, ids: Array) -> Array:
    """The catalog's rows for these episode ids. Raises unless all are live."""
    rows = catalog.find_episodes(ids)
    if (rows < 0).any():
        raise UnknownError(
            f"Table {table.name!r} has no live episode with id {listed(ids[rows < 0].tolist(), 5)}"
            ": it was evicted, deleted or never added. episodes()['id'] has the live ones."
        )
    return rows


class _Outdated(Exception):  # noqa: N818
    """The table has changed since a deletion was worked out."""


def delete_episodes(table: Table, choose: Callable[[Catalog], Array]) -> None:
    """Delete live episodes, whose ids `choose` gives for the version that is about to change."""
    table.session.require_writer()
    table.refuse_items()
    while True:
        with contextlib.suppress(_Outdated):
            return table.session.read(_try_to_delete, table, choose)


def _try_to_delete(table: Table, choose: Callable[[Catalog], Array]) -> None:
    writer = table.session.require_writer()
    writer.flush()
    table.session.refresh()
    catalog = table.sync()
    if (seen := table.committed_state) is None:
        raise _Outdated
    if not len(ids := np.unique(choose(catalog))):
        return
    rows = find_episodes(table, catalog, ids)
    unfinished = ids[catalog.episodes.end[rows] == slices.OPEN]
    which = catalog.live_slices_of(rows)
    first, counts = catalog.live_steps(which)
    lost: collections.Counter[str] = collections.Counter()
    files = table.reader.files_at(catalog.slices.address0[which] + first)
    for file, count in zip(files, counts.tolist(), strict=True):
        lost[file] += count

    def change(index: Index) -> Index:
        state = index.table(table.name)
        if (state.live, state.deleted, state.segments) != (seen.live, seen.deleted, seen.segments):
            raise _Outdated
        return deletions.with_deleted(index, table.name, ids, unfinished, lost)

    _after_dropping_steps(writer, writer.commit(change))


def resize(table: Table, capacity: int | None) -> None:
    """Store another capacity, and evict what no longer fits."""
    writer = table.session.require_writer()
    table.refuse_items()

    def change(index: Index) -> Index:
        return index.with_table(table.name, index.table(table.name).with_capacity(capacity))

    writer.flush()
    table.session.read(table.check_capacity, capacity)
    index = writer.flush_and_commit(change)
    writer.new_capacities.pop(table.name, None)
    _after_dropping_steps(writer, index)


def _after_dropping_steps(writer: Writer, index: Index) -> None:
    if writer.upkeep is not None:
        writer.upkeep.changed(index)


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
        return replace(index, tags={other: t for other, t in index.tags.items() if other != name})

    session.require_writer().commit(change)
