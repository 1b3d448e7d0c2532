"""Transactions: add any amount, to any tables, from any processes, in one commit.

Steps are added to a *draft*: a `Store` that starts with empty versions of the real store's tables.
A draft flushes as usual, so its memory stays bounded. But its segments are uncommitted files, and
its index exists only in memory. At the end, one real commit appends the draft's segments.

    with transaction(store, first=lambda index: index) as draft:
        draft.add_episode(...)

With several processes, each uses `drafting` and `prepared`, and one passes all results to `commit`.
"""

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
    """What a closed draft has written: the states of its tables, whose segments are in `folder`."""

    folder: str
    tables: Mapping[str, TableState]


@contextlib.contextmanager
def transaction(store: Store, first: Change) -> Iterator[Store]:
    """Yield a draft of `store`, and commit what was added to the draft when the block ends.

    The same commit applies the change `first` before it appends the steps. After an error in the
    block the store is as it was, except that some ids were reserved.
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
    """Yield a draft of `store` that writes its files into `folder`. This commits none of them."""
    real = handle_of(store)
    real_writer = real.session.require_writer()
    real_writer.flush()
    real.store_reader.refresh()
    base = real.store_reader.log.index
    empty_tables = {
        name: replace(state.emptied(), labels=()) for name, state in base.tables.items()
    }
    log = DraftLog(
        real.log,
        real.session.backend.under(folder),
        replace(base, tables=empty_tables),
    )
    writer = Writer(log, None, real=real_writer)
    session = Session(log, replace(real.session.settings, follow=None), writer)
    session.backend = real.session.backend  # So that errors and warnings name the real store.
    # Read without the disk cache: a draft's files are not worth keeping copies of.
    session.store_reader.files = log.backend.range_reader()
    draft = Store(Handle(session, real.name))
    handle_of(draft).ask_codecs(real.writer().codecs)
    try:
        yield draft
    finally:
        writer.abandon()
        draft.close()


def prepared(draft: Store, folder: str) -> PreparedDraft:
    """Close a draft, which flushes it, and return a picklable description of its segments."""
    draft.close()
    tables = handle_of(draft).store_reader.log.index.tables
    return PreparedDraft(folder, {name: state for name, state in tables.items() if state.segments})


def commit(
    store: Store, drafts: Sequence[PreparedDraft], first: Change = lambda index: index
) -> None:
    """Apply the change `first` and append the segments of the `drafts` in order, in one commit."""
    writer = handle_of(store).session.require_writer()
    draft_tables = [
        (draft.folder, name, state) for draft in drafts for name, state in draft.tables.items()
    ]

    def change(final_names: Mapping[str, str], index: Index) -> Index:
        index = first(index)
        for folder, name, state in draft_tables:
            entries = [
                entry.renamed(final_names[f"{folder}/{entry.file.name}"])
                for entry in state.segments
            ]
            index = _with_appended(index, name, state, entries)
        return replace(index, batches=index.batches + 1)

    files = [
        f"{folder}/{entry.file.name}"
        for folder, _, state in draft_tables
        for entry in state.segments
    ]
    uncommitted_files.commit(writer, files, change)
    if writer.upkeep is not None:
        writer.upkeep.request_turn(busy=True)  # `busy` lets large merges wait.


def _with_appended(
    index: Index, name: str, draft_state: TableState, entries: list[Segment]
) -> Index:
    """Return `index` with the segments `entries` appended to a table, evicting what must go.

    A table that has no schema yet gets the draft's, and the draft's capacity if that is set.
    """
    state = index.table(name)
    if state.schema is None:
        index = with_schema(
            index, name, Schema.from_json(draft_state.schema or {}, items=draft_state.holds_items)
        )
        state = index.table(name)
        state = state if draft_state.capacity is None else state.with_capacity(draft_state.capacity)
    if (state.schema, state.holds_items) != (draft_state.schema, draft_state.holds_items):
        raise SchemaError(
            f"Another writer or task has meanwhile given table {name!r} other columns, shapes, "
            "dtypes or codecs. Nothing was added; make them agree, or use another table."
        )
    added = Page(tuple(entries))
    pages = [*state.pages, added]
    live = state.live_after(added.kept)
    index = step_count.with_added(index, name, added.kept)
    return index.with_table(name, state.with_pages(pages, live))
