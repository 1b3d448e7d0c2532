"""Adding any amount, to any tables, from any processes, in one commit and in bounded memory."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from diskreplay import _parallel, _threads
from diskreplay.errors import SchemaError
from diskreplay.segment.schema import Schema, with_schema
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import BelowHorizon, Change, refuse_below_horizon
from diskreplay.storage.index import Index, Page, Segment, TableState
from diskreplay.storage.log import DraftLog
from diskreplay.store.handle import Handle
from diskreplay.store.session import Session
from diskreplay.store.store import Store, handle_of
from diskreplay.write.writer import Writer

_COPIES_AT_ONCE = 16


class Prepared(NamedTuple):
    """Tables whose segments wait in a folder."""

    folder: str
    tables: Mapping[str, TableState]


def new_folder() -> str:
    """Collection leaves it alone for a day after anything was last written anywhere in it."""
    return f"{names.STAGING}/{names.unique()}"


@contextlib.contextmanager
def transaction(store: Store, first: Change) -> Iterator[Store]:
    """A handle on empty twins of the store's tables. At the end, what it added is appended to them.

    `first` is applied before that, in the same commit. After an error in the block the store is
    as it was, except that some ids were reserved.
    """
    folder = new_folder()
    try:
        with drafting(store, folder) as draft:
            yield draft
            commit(store, [prepared(draft, folder)], first)
    finally:
        discard(handle_of(store).session.backend, folder)


@contextlib.contextmanager
def drafting(store: Store, folder: str) -> Iterator[Store]:
    """A handle on empty twins of the store's tables, which writes only into `folder`."""
    real = handle_of(store)
    real_writer = real.session.require_writer()
    real_writer.flush()
    real.source.refresh()
    base = real.source.log.index
    twins = {name: state.emptied() for name, state in base.tables.items()}
    log = DraftLog(real.source.log, real.session.backend.under(folder), replace(base, tables=twins))
    writer = Writer(log, None, real=real_writer)
    session = Session(log, replace(real.session.settings, follow=None), writer)
    # Errors and warnings name the store, and a draft's files are not worth keeping copies of.
    session.backend, session.source.files = real.session.backend, log.backend.range_reader()
    draft = Store(Handle(session, real.name))
    handle_of(draft).ask_codecs(real.writer().codecs)
    try:
        yield draft
    finally:
        writer.abandon()
        draft.close()


def prepared(draft: Store, folder: str) -> Prepared:
    """Close a draft, and say what it has written."""
    draft.close()
    tables = handle_of(draft).source.log.index.tables
    return Prepared(folder, {name: twin for name, twin in tables.items() if twin.segments})


def commit(store: Store, drafts: Sequence[Prepared], first: Change = lambda index: index) -> None:
    """Apply `first`, and append the drafts in this order, in one commit."""
    writer = handle_of(store).session.require_writer()
    log = writer.log
    twins = [(folder, *table) for folder, tables in drafts for table in tables.items()]
    sources = [f"{folder}/{e.file.name}" for folder, _, twin in twins for e in twin.segments]
    copies: dict[str, str] = {}

    def copy(version: int) -> None:
        copies.update({source: names.new_segment(version) for source in sources})
        _parallel.mapped(lambda pair: log.backend.copy(*pair), [*copies.items()], _COPIES_AT_ONCE)

    def change(index: Index) -> Index:
        index = first(index)
        for folder, name, twin in twins:
            entries = [e.renamed(copies[f"{folder}/{e.file.name}"]) for e in twin.segments]
            refuse_below_horizon(index, entries)
            index = _appended(index, name, twin, entries)
        return replace(index, batches=index.batches + 1)

    with writer.reporting("Try again."):
        lead = 0
        while True:
            version = log.refresh().version
            _threads.uninterrupted(partial(writer.with_room, partial(copy, version + lead)))
            with contextlib.suppress(BelowHorizon):
                writer.flush_and_commit(change)
                break
            # The horizon has passed the copies' names. Name the next ones for a later version.
            lead = 2 * (log.index.version - version)
    if writer.upkeep is not None:
        writer.upkeep.request(busy=True)


def discard(backend: Backend, folder: str) -> None:
    """Delete what is left in a folder of drafts. What cannot be, a collection removes."""
    with contextlib.suppress(OSError):
        for name in backend.find(folder):
            backend.delete(name)
        # No file has these names: deleting one removes the empty folders above it.
        for name in (folder, *(f"{folder}/{each}" for each in backend.list(folder))):
            backend.delete(f"{name}/{names.SEGMENTS}/none")
            backend.delete(f"{name}/none")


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
    return index.with_table(name, state.with_pages(pages, live))
