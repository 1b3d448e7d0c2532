"""The commits that add no steps: deleting episodes, resizing, attrs, tags and restores.

Each function builds a *change*, which is a function from the newest index to the next, and has the
writer commit it. A change that was planned from an earlier look at the store raises
`CommitConflict` if that look is out of date. The plan is then made again.
"""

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
    """Delete the live episodes whose ids `choose` returns. After a conflict, it is called again."""
    writer = handle.writer().writer
    handle.refuse_items()
    while True:
        writer.flush()
        handle.store_reader.refresh()
        with contextlib.suppress(CommitConflict):
            change = _plan_deletion(handle, choose)
            if change is not None:
                _after_dropping_steps(writer, writer.commit(change))
            return


def _plan_deletion(handle: Handle, choose: Callable[[LiveSteps], Array]) -> Change | None:
    """Return the change that deletes the chosen episodes, or None if none is chosen."""
    with contextlib.suppress(CommitConflict):
        return handle.read(_deletion_change, handle.reader, choose)
    # Another thread has added rows since the flush, and may never pause. So plan with a reader of
    # our own, which sees only committed rows.
    store_reader = StoreReader(handle.store_reader.log, 0, follow=0, is_pinned=False)
    with contextlib.closing(store_reader.files):
        reader = TableReader(store_reader, handle.name)
        return reader.read(_deletion_change, reader, choose)


def _deletion_change(
    steps: LiveSteps, reader: TableReader, choose: Callable[[LiveSteps], Array]
) -> Change | None:
    """Plan a deletion from `steps`. Raises `CommitConflict` if they include unflushed rows."""
    seen = reader.committed_state()
    if seen is None:
        raise CommitConflict
    ids = np.unique(choose(steps))
    if not len(ids):
        return None
    rows = steps.require_episodes(ids)
    # A writer may still add to these episodes, so the index has to remember their deletion longer.
    unfinished = ids[~steps.are_finished(rows)]
    ranges = steps.step_ranges(rows)
    lost_steps_by_file: collections.Counter[str] = collections.Counter()
    files = reader.files_at(steps.addresses(ranges.slice_rows, ranges.first))
    for file, count in zip(files, ranges.counts.tolist(), strict=True):
        lost_steps_by_file[file] += count

    def change(index: Index) -> Index:
        state = index.table(reader.name)
        if (state.live, state.deleted, state.segments) != (seen.live, seen.deleted, seen.segments):
            raise CommitConflict
        return deletions.with_deleted(index, reader.name, ids, unfinished, lost_steps_by_file)

    return change


def resize(handle: Handle, capacity: int | None) -> None:
    """Store another capacity, and evict what no longer fits."""
    table_writer = handle.writer()
    handle.refuse_items()

    def change(index: Index) -> Index:
        return index.with_table(handle.name, index.table(handle.name).with_capacity(capacity))

    table_writer.writer.flush()
    handle.check_capacity(capacity)
    index = table_writer.writer.flush_and_commit(change)
    table_writer.forget_asked_capacity()  # Cancel any waiting commit of the capacity from `open`.
    _after_dropping_steps(table_writer.writer, index)


def _after_dropping_steps(writer: Writer, index: Index) -> None:
    """Tell upkeep, which may now have segments to merge or files to delete."""
    if writer.upkeep is not None:
        writer.upkeep.after_edit(index)


def update_attrs(handle: Handle, entries: Mapping[str, object]) -> None:
    """Merge checked entries into the table's attrs."""
    handle.writer().writer.flush_and_commit(
        lambda index: attrs.updated(index, handle.name, entries)
    )


def tag(handle: Handle, name: str, tables: list[str] | None, *, may_move: bool) -> int:
    """Tag the newest version, and return its number.

    The tag records which tables a restore takes back: `tables`, or by default the handle's table
    and those that its session has added steps to.
    """
    writer = handle.session.require_writer()
    own_tables = {handle.name, *writer.pending.appenders}
    if name != restoring.UNDO_TAG and restoring.is_undo_tag(name):
        raise UsageError(f"Tags such as {name!r} are made and removed by restore. Choose another.")

    def change(index: Index) -> Index:
        if name in index.tags and not may_move:
            raise UsageError(
                f"The tag {name!r} already names version {index.tags[name].version}. Choose "
                "another name, or pass replace=True."
            )
        existing = restoring.existing_tables(index)
        if tables is not None:
            _require_tables(tables, existing | own_tables)
        # Users also call `open(path, "a")` on a store whose tables all have other names than the
        # default. Such a handle stands for the whole store.
        has_no_table = own_tables == {DEFAULT_TABLE} and existing and DEFAULT_TABLE not in existing
        default_tables = existing if has_no_table else own_tables
        return index.with_tag(name, tables or default_tables)

    version = writer.flush_and_commit(change).tags[name].version
    writer.forget_stages()  # So that the same adds after a restore give the same batches.
    return version


def untag(session: Session, name: str) -> None:
    """Remove a tag."""

    def change(index: Index) -> Index:
        _require_tag(index, name)
        return index.without_tags([name])

    session.require_writer().commit(change)


def tagged_tables(handle: Handle, name: str) -> list[str]:
    """Return the sorted names of the tables that the tag `name` was made for."""
    index = handle.index
    tag = _require_tag(index, name)
    with reading_index(handle.location):
        old = load_tagged(handle.session.backend, tag, index)
    return sorted(restoring.tagged_tables(index, old, tag))


def restore(handle: Handle, name: str, requested: list[str] | None) -> int:
    """Make tables hold what they held at the tag `name`, and return the new version's number.

    `requested` names the tables. With None, `_tables_to_restore` chooses them.
    """
    writer, backend = handle.session.require_writer(), handle.session.backend
    own_tables = {handle.name, *handle.session.written_tables}
    is_undo = name == restoring.UNDO_TAG

    def change(tag: Tag, old: Index, open_episodes: Mapping[str, Array], index: Index) -> Index:
        # The old version's files are safe from garbage collection only while the tag is unchanged.
        if index.tags.get(name) != tag:
            raise CommitConflict
        tables = _tables_to_restore(index, old, name, own_tables, requested)
        if requested is None:
            implied_tables = tables - restoring.tagged_tables(index, old, tag) - {handle.name}
            _refuse_other_writers_steps(index, old, name, implied_tables, writer)
        return restoring.with_restored_tables(index, old, tables, open_episodes)

    while True:
        writer.refresh()
        if is_undo:  # There may be several undo tags. Take the newest for these tables.
            name = restoring.undo_tag_of(writer.log.index, requested or own_tables)
        tag = _require_tag(writer.log.index, name)
        try:
            with reading_index(backend.location):
                old = load_tagged(backend, tag, writer.log.index)
            open_episodes = _open_episodes(backend, old)
            version = writer.flush_and_commit(partial(change, tag, old, open_episodes)).version
        except (CommitConflict, CorruptionError, GoneError):
            writer.refresh()
            # Try again only if the tag was moved or removed meanwhile, which explains the error.
            if writer.log.index.tags.get(name) == tag:
                raise
        else:
            writer.forget_stages()  # As `tag` did, so that the same adds give the same batches.
            return version


def _tables_to_restore(
    index: Index, old: Index, tag: str, own_tables: set[str], requested: list[str] | None
) -> set[str]:
    """Return the `requested` tables, or else the tag's tables together with `own_tables`.

    That default leaves the tables of other runs alone. Undoing a restore takes back only the tag's
    tables. Raises if the tag was made for none of `own_tables`, since it may be another run's.
    """
    existing = restoring.existing_tables(index, old)
    tagged = restoring.tagged_tables(index, old, index.tags[tag])
    if requested is not None:
        _require_tables(requested, existing | tagged)
        return set(requested)
    own_tables = own_tables & existing
    if own_tables and own_tables.isdisjoint(tagged):
        raise UsageError(
            f"The tag {tag!r} was made for table {listed(sorted(tagged))}, and this handle is on "
            f"{listed(sorted(own_tables))}, so it may be another run's tag. Nothing was changed. "
            "Give each run tags of its own, or name what should go back: "
            "restore(tag, tables=[...])."
        )
    return tagged if restoring.is_undo_tag(tag) else tagged | own_tables


def _refuse_other_writers_steps(
    index: Index, old: Index, tag: str, tables: set[str], writer: Writer
) -> None:
    """Raise if another writer has added steps to one of `tables` since the version `old`.

    Those tables are restored only because this handle changed them, so they may be another run's.
    """
    own_writer_names = {appender.name for appender in writer.pending.appenders.values()}
    for table in sorted(tables):
        if ancestry.writers_since(old, index, table) - own_writer_names:
            raise UsageError(
                f"This handle has changed table {table!r}, but the tag {tag!r} was not made for "
                "it, and another writer has added steps to it since. Nothing was changed. Name "
                "what should go back: restore(tag, tables=[...])."
            )


def _require_tables(names: list[str], existing: set[str]) -> None:
    if unknown := [name for name in names if name not in existing]:
        raise UnknownError(
            f"There is no table {listed(unknown)}. The tables are: {listed(sorted(existing))}."
        )


def _require_tag(index: Index, name: str) -> Tag:
    if name not in index.tags:
        raise UnknownError(f"There is no tag {name!r}. The tags are: {listed(list(index.tags))}.")
    return index.tags[name]


def _open_episodes(backend: Backend, index: Index) -> dict[str, Array]:
    """Return the ids of each table's unfinished episodes at `index`.

    A restore records them for writers of release 1.1, which would otherwise continue no episode.
    Reading them also proves that the files of that version still exist.
    """

    def unfinished_ids(steps: LiveSteps) -> Array:
        rows = np.arange(steps.episode_count)
        return steps.episode_ids(rows[~steps.are_finished(rows)])

    store_reader = StoreReader(Log(backend, index), 0, follow=None, is_pinned=True)
    with contextlib.closing(store_reader.files):
        return {name: TableReader(store_reader, name).read(unfinished_ids) for name in index.tables}
