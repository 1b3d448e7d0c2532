"""Adding any amount, to any tables, from any processes, in one commit and in bounded memory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from diskreplay.errors import SchemaError
from diskreplay.segment.schema import Schema, with_schema
from diskreplay.storage import step_count
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index, Page, Segment, TableState
from diskreplay.storage.log import DraftLog
from diskreplay.store import uncommitted_files
from diskreplay.store.handle import Handle
from diskreplay.store.session import Session
from diskreplay.store.store import Store, handle_of
from diskreplay.write.writer import Writer


class PreparedDraft(NamedTuple):
    """Tables whose segments wait in a folder."""

    folder: str
    tables: Mapping[str, TableState]


@contextlib.contextmanager
def transaction(store: Store, first: Change) -> Iterator[Store]:
    """A handle on empty twins of the store's tables. At the end, what it added is appended to them.

    `first` is applied before that, in the same commit. After an error in the block the store is
    as it was, except that some ids were reserved.
    """
    folder = uncommitted_files.new_folder()
    try:
        with drafting(store, folder) as draft:
            yield draft
            commit(store, [prepared(draft, folder)], first)
    finally:
        uncommitted_files.discard(handle_of(store).session.backend, folder)


@contextlib.contextmanager
def drafting(store: Store, folder: str) -> Iterator[Store]:
    """A handle on empty twins of the store's tables, which writes only into `folder`."""
    real = handle_of(store)
    real_writer = real.session.require_writer()
    real_writer.flush()
    real.store_reader.refresh()
    base = real.store_reader.log.index
    twins = {name: replace(state.emptied(), labels=()) for name, state in base.tables.items()}
    log = DraftLog(
        real.store_reader.log, real.session.backend.under(folder), replace(base, tables=twins)
    )
    writer = Writer(log, None, real=real_writer)
    session = Session(log, replace(real.session.settings, follow=None), writer)
    # Errors and warnings name the store, and a draft's files are not worth keeping copies of.
    session.backend, session.store_reader.files = real.session.backend, log.backend.range_reader()
    draft = Store(Handle(session, real.name))
    handle_of(draft).ask_codecs(real.writer().codecs)
    try:
        yield draft
    finally:
        writer.abandon()
        draft.close()


def prepared(draft: Store, folder: str) -> PreparedDraft:
    """Close a draft, and say what it has written."""
    draft.close()
    tables = handle_of(draft).store_reader.log.index.tables
    return PreparedDraft(folder, {name: twin for name, twin in tables.items() if twin.segments})


def commit(
    store: Store, drafts: Sequence[PreparedDraft], first: Change = lambda index: index
) -> None:
    """Apply `first`, and append the drafts in this order, in one commit."""
    writer = handle_of(store).session.require_writer()
    twins = [(folder, *table) for folder, tables in drafts for table in tables.items()]

    def change(copies: Mapping[str, str], index: Index) -> Index:
        index = first(index)
        for folder, name, twin in twins:
            entries = [e.renamed(copies[f"{folder}/{e.file.name}"]) for e in twin.segments]
            index = _appended(index, name, twin, entries)
        return replace(index, batches=index.batches + 1)

    files = [f"{folder}/{e.file.name}" for folder, _, twin in twins for e in twin.segments]
    uncommitted_files.commit(writer, files, change)
    if writer.upkeep is not None:
        writer.upkeep.request_turn(busy=True)


def _appended(index: Index, name: str, twin: TableState, entries: list[Segment]) -> Index:
    if (state := index.table(name)).schema is None:
        index = with_schema(
            index, name, Schema.from_json(twin.schema or {}, items=twin.holds_items)
        )
        state = index.table(name)
        state = state if twin.capacity is None else state.with_capacity(twin.capacity)
    if (state.schema, state.holds_items) != (twin.schema, twin.holds_items):
        raise SchemaError(
            f"Another writer or task has meanwhile given table {name!r} other columns, shapes, "
            "dtypes or codecs. Nothing was added; make them agree, or use another table."
        )
    added = Page(tuple(entries))
    pages, live = [*state.pages, added], state.live_after(added.kept)
    index = step_count.with_added(index, name, added.kept)
    return index.with_table(name, state.with_pages(pages, live))
