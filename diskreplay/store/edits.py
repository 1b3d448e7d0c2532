"""The commits that add no steps, such as deleting, resizing and tagging. Each is all or nothing."""

import collections
import contextlib
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.validation import listed
from diskreplay.errors import CorruptionError, GoneError, UnknownError, UsageError, reading_index
from diskreplay.read.live_steps import LiveSteps
from diskreplay.read.store_reader import StoreReader
from diskreplay.read.table_reader import TableReader
from diskreplay.storage import ancestry, deletions, restoring
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import Change, CommitConflict
from diskreplay.storage.index import Index, Tag
from diskreplay.storage.log import Log, load_tagged
from diskreplay.store import attrs
from diskreplay.store.handle import DEFAULT_TABLE, Handle
from diskreplay.store.session import Session
from diskreplay.write.writer import Writer


def delete_episodes(handle: Handle, choose: Callable[[LiveSteps], Array]) -> None:
    """Delete live episodes, whose ids `choose` gives for the version that is about to change."""
    writer = handle.writer().writer
    handle.refuse_items()
    while True:
        writer.flush()
        handle.store_reader.refresh()
        with contextlib.suppress(CommitConflict):
            if (change := _plan_deletion(handle, choose)) is not None:
                _after_dropping_steps(writer, writer.commit(change))
            return


def _plan_deletion(handle: Handle, choose: Callable[[LiveSteps], Array]) -> Change | None:
    with contextlib.suppress(CommitConflict):
        return handle.read(_deletion, handle.reader, choose)
    # Another thread has added rows since the flush, and may never pause. So read without them.
    store_reader = StoreReader(handle.store_reader.log, 0, follow=0, is_pinned=False)
    with contextlib.closing(store_reader.files):
        reader = TableReader(store_reader, handle.name)
        return reader.read(_deletion, reader, choose)


def _deletion(
    steps: LiveSteps, reader: TableReader, choose: Callable[[LiveSteps], Array]
) -> Change | None:
    if (seen := reader.committed_state()) is None:
        raise CommitConflict
    if not len(ids := np.unique(choose(steps))):
        return None
    rows = steps.require_episodes(ids)
    unfinished, runs = ids[~steps.are_finished(rows)], steps.step_ranges(rows)
    lost: collections.Counter[str] = collections.Counter()
    files = reader.files_at(steps.addresses(runs.slice_rows, runs.first))
    for file, count in zip(files, runs.counts.tolist(), strict=True):
        lost[file] += count

    def change(index: Index) -> Index:
        state = index.table(reader.name)
        if (state.live, state.deleted, state.segments) != (seen.live, seen.deleted, seen.segments):
            raise CommitConflict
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
        writer.upkeep.after_edit(index)


def update_attrs(handle: Handle, entries: Mapping[str, object]) -> None:
    """Merge checked entries into the table's attrs."""
    handle.writer().writer.flush_and_commit(
        lambda index: attrs.updated(index, handle.name, entries)
    )


def tag(handle: Handle, name: str, chosen: list[str] | None, *, may_move: bool) -> int:
    """Name the newest version, for the chosen tables or the handle's, and return its number."""
    writer = handle.session.require_writer()
    own = {handle.name, *writer.pending.appenders}
    if name != restoring.UNDO_TAG and restoring.is_undo_tag(name):
        raise UsageError(f"Tags such as {name!r} are made and removed by restore. Choose another.")

    def change(index: Index) -> Index:
        if name in index.tags and not may_move:
            raise UsageError(
                f"The tag {name!r} already names version {index.tags[name].version}. Choose "
                "another name, or pass replace=True."
            )
        existing = restoring.existing_tables(index)
        if chosen is not None:
            _require_tables(chosen, existing | own)
        # `open(path, "a")` is also the way in to a store whose tables all have other names.
        has_no_table = own == {DEFAULT_TABLE} and existing and DEFAULT_TABLE not in existing
        return index.with_tag(name, chosen or (existing if has_no_table else own))

    version = writer.flush_and_commit(change).tags[name].version
    writer.forget_stages()  # So that the same adds after a restore give the same batches.
    return version


def untag(session: Session, name: str) -> None:
    """Remove a tag."""

    def change(index: Index) -> Index:
        _tag_called(index, name)
        return index.without_tags([name])

    session.require_writer().commit(change)


def tagged_tables(handle: Handle, name: str) -> list[str]:
    """See `Store.tagged_tables`."""
    index = handle.index
    tag = _tag_called(index, name)
    with reading_index(handle.location):
        old = load_tagged(handle.session.backend, tag, index)
    return sorted(restoring.tagged_tables(index, old, tag))


def restore(handle: Handle, name: str, chosen: list[str] | None) -> int:
    """Make tables hold what they held at a tag, and return the new version's number."""
    writer, backend = handle.session.require_writer(), handle.session.backend
    own, is_undo = {handle.name, *handle.session.written_tables}, name == restoring.UNDO_TAG

    def change(tag: Tag, old: Index, open_episodes: Mapping[str, Array], index: Index) -> Index:
        # Only while the tag stands are its files sure to be there.
        if index.tags.get(name) != tag:
            raise CommitConflict
        tables = _tables_to_restore(index, old, name, own, chosen)
        if chosen is None:
            inferred = tables - restoring.tagged_tables(index, old, tag) - {handle.name}
            _refuse_other_writers_steps(index, old, name, inferred, writer)
        return restoring.with_restored_tables(index, old, tables, open_episodes)

    while True:
        writer.refresh()
        if is_undo:
            name = restoring.undo_tag_of(writer.log.index, chosen or own)
        tag = _tag_called(writer.log.index, name)
        try:
            with reading_index(backend.location):
                old = load_tagged(backend, tag, writer.log.index)
            open_episodes = _open_episodes(backend, old)
            return writer.flush_and_commit(partial(change, tag, old, open_episodes)).version
        except (CommitConflict, CorruptionError, GoneError):
            writer.refresh()
            if writer.log.index.tags.get(name) == tag:
                raise


def _tables_to_restore(
    index: Index, old: Index, tag: str, own: set[str], chosen: list[str] | None
) -> set[str]:
    """The chosen ones; or else the tag's and the handle's, which leaves other runs' alone."""
    existing = restoring.existing_tables(index, old)
    tagged = restoring.tagged_tables(index, old, index.tags[tag])
    if chosen is not None:
        _require_tables(chosen, existing | tagged)
        return set(chosen)
    own = own & existing
    if own and own.isdisjoint(tagged):
        raise UsageError(
            f"The tag {tag!r} was made for table {listed(sorted(tagged))}, and this handle is on "
            f"{listed(sorted(own))}, so it may be another run's tag. Nothing was changed. Give "
            "each run tags of its own, or name what should go back: restore(tag, tables=[...])."
        )
    return tagged if restoring.is_undo_tag(tag) else tagged | own


def _refuse_other_writers_steps(
    index: Index, old: Index, tag: str, tables: set[str], writer: Writer
) -> None:
    """A table that the handle has merely changed may be another run's."""
    own_names = {appender.name for appender in writer.pending.appenders.values()}
    for table in sorted(tables):
        if ancestry.writers_since(old, index, table) - own_names:
            raise UsageError(
                f"This handle has changed table {table!r}, but the tag {tag!r} was not made for "
                "it, and another writer has added steps to it since. Nothing was changed. Name "
                "what should go back: restore(tag, tables=[...])."
            )


def _require_tables(names: list[str], known: set[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise UnknownError(
            f"There is no table {listed(unknown)}. The tables are: {listed(sorted(known))}."
        )


def _tag_called(index: Index, name: str) -> Tag:
    if name not in index.tags:
        raise UnknownError(f"There is no tag {name!r}. The tags are: {listed(list(index.tags))}.")
    return index.tags[name]


def _open_episodes(backend: Backend, index: Index) -> dict[str, Array]:
    """Reading them also shows that the version's files are there."""

    def unfinished(steps: LiveSteps) -> Array:
        rows = np.arange(steps.episode_count)
        return steps.episode_ids(rows[~steps.are_finished(rows)])

    store_reader = StoreReader(Log(backend, index), 0, follow=None, is_pinned=True)
    with contextlib.closing(store_reader.files):
        return {name: TableReader(store_reader, name).read(unfinished) for name in index.tables}
