"""Adding any amount, to any tables, in one commit and in bounded memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from diskreplay.errors import SchemaError
from diskreplay.storage import names
from diskreplay.storage.commit import BelowHorizon, Change, refuse_below_horizon
from diskreplay.storage.index import Index, Page, Segment, TableState
from diskreplay.storage.log import DraftLog, Log
from diskreplay.store.session import Session
from diskreplay.store.store import Store
from diskreplay.store.writer import Writer


@contextlib.contextmanager
def transaction(store: Store, first: Change) -> Iterator[Store]:
    """A handle on empty twins of the store's tables. At the end, what it added is appended to them.

    `first` is applied before that, in the same commit. After an error in the block the store is
    as it was, except that some ids were reserved.
    """
    real = store._session
    writer = real.require_writer()
    writer.flush()
    real.refresh()
    base = real.log.index
    twins = {name: state.emptied() for name, state in base.tables.items()}
    # Collection leaves this folder alone, however long the transaction takes.
    folder = f"{names.STAGING}/{names.unique()}"
    session = Session(real.backend, base, replace(real.settings, follow=None))
    session.log = DraftLog(real.log, real.backend.under(folder), replace(base, tables=twins))
    session.files = session.log.backend.range_reader()
    draft_writer = session.writer = Writer(session.log, session.lock, None)
    draft = Store(session, store._table.name)
    try:
        yield draft
        draft.close()
        with writer.drained(), writer.reporting("Try again."):
            _commit(writer, real.log, folder, session.log.index, first)
    finally:
        draft_writer.abandon()
        draft.close()
        with contextlib.suppress(OSError):  # Collection removes what is left.
            # The last name is no file: deleting it removes the folders that are left empty.
            for name in (*real.backend.find(folder), f"{folder}/{names.SEGMENTS}/none"):
                real.backend.delete(name)


def _commit(writer: Writer, log: Log, folder: str, draft: Index, first: Change) -> None:
    twins = {name: twin for name, twin in draft.tables.items() if twin.segments}
    places = {e.file.name: f"{folder}/{e.file.name}" for t in twins.values() for e in t.segments}

    def change(index: Index) -> Index:
        index = first(index)
        for name, twin in twins.items():
            entries = [entry.renamed(places[entry.file.name]) for entry in twin.segments]
            refuse_below_horizon(index, entries)
            index = index.with_table(name, _appended(name, index.table(name), twin, entries))
        return replace(index)

    while True:
        for name, place in places.items():
            places[name] = names.new_segment(log.index.version)
            log.backend.move(place, places[name])
        with contextlib.suppress(BelowHorizon):
            writer.commit(change)
            break
    if writer.upkeep is not None:
        writer.upkeep.request(busy=True)


def _appended(name: str, state: TableState, twin: TableState, entries: list[Segment]) -> TableState:
    if state.schema is None:
        state = replace(state, schema=twin.schema, holds_items=twin.holds_items)
        state = state if twin.capacity is None else state.with_capacity(twin.capacity)
    if (state.schema, state.holds_items) != (twin.schema, twin.holds_items):
        raise SchemaError(
            f"Another writer has meanwhile given table {name!r} other columns. Nothing was added; "
            "try again, or use another table."
        )
    added = Page(tuple(entries))
    return state.with_pages([*state.pages, added], state.live_after(added.kept))
