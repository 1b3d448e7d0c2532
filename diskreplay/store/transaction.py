"""Adding any amount, to any tables, in one commit and in bounded memory."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from diskreplay.errors import SchemaError
from diskreplay.storage.commit import Change
from diskreplay.storage.index import Index, TableState
from diskreplay.storage.log import DraftLog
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
    session = Session(real.backend, base, replace(real.settings, follow=None))
    session.log = DraftLog(real.log, replace(base, tables=twins))
    draft_writer = session.writer = Writer(session.log, session.lock, None)
    draft = Store(session, store._table.name)
    try:
        yield draft
        draft.close()
    except BaseException:
        draft_writer.abandon()
        draft.close()
        for state in session.log.index.tables.values():
            for entry in state.segments:
                with contextlib.suppress(OSError):  # Collection removes what is left.
                    real.backend.delete(entry.file.name)
        raise

    def change(index: Index) -> Index:
        index = first(index)
        for name, twin in session.log.index.tables.items():
            if twin.segments:
                index = index.with_table(name, _appended(name, index.table(name), twin))
        return replace(index)

    with writer.drained():
        writer.commit(change)


def _appended(name: str, state: TableState, twin: TableState) -> TableState:
    if state.schema is None:
        state = replace(state, schema=twin.schema, holds_items=twin.holds_items)
        state = state if twin.capacity is None else state.with_capacity(twin.capacity)
    if (state.schema, state.holds_items) != (twin.schema, twin.holds_items):
        raise SchemaError(
            f"Another writer has meanwhile given table {name!r} other columns. Nothing was added; "
            "try again, or use another table."
        )
    for entry in twin.segments:
        state = state.with_segment(entry)
    return state
