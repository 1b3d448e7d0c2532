"""One table as a handle sees it: a catalog and a reader that follow the index and the buffers.

They catch up when they are used, so a handle that only writes never reads a segment.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from diskreplay._arrays import Array
from diskreplay.errors import CorruptionError, UsageError, corruption
from diskreplay.read import relocation
from diskreplay.read.catalog import Catalog, Mismatch
from diskreplay.read.idmap import IdMap
from diskreplay.read.rows import Reader
from diskreplay.segment import timeslices as slices
from diskreplay.segment.buffer import Buffer
from diskreplay.segment.schema import Schema, stored_schema
from diskreplay.storage import names
from diskreplay.storage.index import REPAIRED, Index, TableState
from diskreplay.store.session import Session
from diskreplay.write.appender import Appender
from diskreplay.write.capacity import Guard, StepSize
from diskreplay.write.pending import Pending
from diskreplay.write.writer import with_capacity

T = TypeVar("T")

# A catalog is made anew when it holds more dead steps than this, and than a quarter of the live.
DEAD_STEPS_KEPT = 16_384

_NOTHING_IN_MEMORY = 1 << 62


class Table:
    """A named set of episodes that share their columns. To `sync` or read, hold a gate's `read`."""

    def __init__(self, session: Session, name: str) -> None:
        self.session = session
        self.name = name
        settings = session.settings
        label = f"table {name!r} of {session.backend.location}"
        self.guard = Guard(session.backend, label, settings.capacity_check, settings.cache)
        self._reader: Reader | None = None
        self._schema: Schema | None = None
        self._catalog: Catalog | None = None
        self._index: Index | None = None
        self._buffers: Sequence[Buffer] = ()
        self._next_slot = 0
        self._is_relocated = self._is_half_changed = False
        session.tables.add(self)

    @property
    def state(self) -> TableState:
        """What the index says of the table."""
        return self.session.log.index.table(self.name)

    @property
    def capacity(self) -> int | None:
        """The most steps that may be live."""
        # In this order, since a flush may move it from the writer to the index at any moment.
        asked = writer.new_capacities.get(self.name) if (writer := self.session.writer) else None
        state = self.state
        return state.capacity if state.exists else asked

    @property
    def version(self) -> int:
        """The version that the catalog was last brought up to."""
        return 0 if self._index is None else self._index.version

    @property
    def committed_state(self) -> TableState | None:
        """What the catalog was last brought up to; None if that includes buffered steps."""
        return None if self._buffers or self._index is None else self._index.table(self.name)

    def ask_capacity(self, capacity: int) -> None:
        """Have this capacity, if the table is new. Raises if it has another."""
        with_capacity(self.session.log.index, self.name, capacity)
        if not self.state.exists and self.session.writer is not None:
            self.session.writer.new_capacities[self.name] = capacity
            self.session.writer.added()

    def settle_capacity(self) -> None:
        """Once the table is stored, raise if another writer made it with another capacity."""
        if (writer := self.session.writer) and (asked := writer.new_capacities.pop(self.name, 0)):
            with_capacity(self.session.log.index, self.name, asked)

    @property
    def schema(self) -> Schema | None:
        """The columns, once a first add has fixed them."""
        if (
            self._schema is None
            and (index := self.session.log.index).table(self.name).schema is not None
        ):
            self._schema = stored_schema(self.session.backend.location, index, self.name)
        return self._schema

    @property
    def reader(self) -> Reader:
        """The reader for the catalog that `sync` returned. The table must have a schema."""
        if self._reader is None:
            session, schema = self.session, self.schema
            if schema is None:
                raise LookupError("a table without a schema has nothing to read")
            self._reader = Reader(session.backend.location, schema, session.files, session.cache)
        return self._reader

    def live_steps(self) -> int:
        """How many steps are live, with those not yet committed. Not for a table of items."""
        pending, index = self.session.view()
        state = index.table(self.name)
        if (appender := pending.appenders.get(self.name)) is None:
            return state.live
        kept = sum(buffer.kept_steps(state.deleted) for buffer in pending.buffers(self.name, index))
        return state.live_after(kept + appender.staged)

    def sync(self, *, for_sampling: bool = False) -> Catalog:
        """The catalog, up to date. When it is another object than before, all its rows are new."""
        while True:
            try:
                return self._sync(for_sampling)
            except CorruptionError as error:
                self.session.recover(error)

    @property
    def has_catalog(self) -> bool:
        """Whether it has been read at the handle's version."""
        return self._catalog is not None

    def relocate(self, file: str, newest: Index) -> bool:
        """If it reads `file`, follow the rows that have moved. False if it does not."""
        if self._catalog is None or self._reader is None or file not in self._reader.segments:
            return False
        self._is_relocated = True
        self._changing(relocation.relocate, self._catalog, self._reader, newest.table(self.name))
        return True

    def _sync(self, for_sampling: bool) -> Catalog:
        session = self.session
        if self._is_half_changed:
            self.release()
        (pending, index), writer = session.view(), session.writer
        buffers: Sequence[Buffer] = ()
        if writer is not None and (appender := pending.appenders.get(self.name)) is not None:
            if appender.staged and not (for_sampling and appender.may_lag(self.live_steps)):
                writer.change(Pending.append, self.name, Appender.publish)
                pending, index = writer.view()
            buffers = pending.buffers(self.name, index)
        if writer is None and self._buffers:
            self._catalog = None  # A forked child has to forget what its parent had buffered.
        next_slot = buffers[-1].first_slot + buffers[-1].slots.count if buffers else self._next_slot
        catalog = self._catalog
        if catalog is not None and index is self._index and next_slot == self._next_slot:
            return catalog
        self._catalog = None  # Even a damaged file can leave it half changed.
        catalog = None if self._is_relocated else catalog
        catalog = self._changing(self._caught_up, catalog, index, buffers)
        self._is_relocated = False
        self._index, self._buffers, self._next_slot = index, buffers, next_slot
        self._catalog = catalog
        return catalog

    def refuse_items(self) -> None:
        """Raise if this is a table of items, which only their own buffer understands."""
        if self.state.holds_items:
            raise UsageError(
                f"Table {self.name!r} of {self.session.backend.location} holds the items of an "
                "RLlib buffer. To sample or change it, open it with diskreplay.rllib."
            )

    def never_given(self, ids: Array, seen: IdMap, reserved: int) -> Array:
        """Those of `ids` that cannot be evicted or deleted ones either."""
        may_have_lost_newest = self.state.deleted or self.state.capacity is not None
        found: Array = ids[
            (ids < 0) | (ids >= (reserved if may_have_lost_newest else seen.id_limit))
        ]
        return found

    def check_capacity(self, capacity: int | None, *, prioritized: bool = False) -> None:
        """Estimate the table at `capacity`, by what is stored or buffered."""
        schema, state, writer = self.schema, self.state, self.session.writer
        if schema is None or capacity is None:
            return
        size = StepSize.of_table(schema, state)
        if size is None and writer is not None and self.name in writer.pending.appenders:
            self.sync()
            if self._buffers and (buffer := self._buffers[0]).steps.count:
                rows = [array[: buffer.steps.count] for array in buffer.steps.arrays]
                per_step = len(slices.merged(buffer.records)) / buffer.steps.count
                size = StepSize.of_rows(schema, rows, per_step)
        if size is not None:
            writes = writer is not None
            self.guard.check(schema, state, capacity, size, writes=writes, prioritized=prioritized)

    def release(self) -> None:
        """Free the memory."""
        self._reader = self._catalog = self._index = None
        self._buffers, self._is_half_changed = (), False

    def _changing(self, change: Callable[..., T], *arguments: Any) -> T:
        """Call `change`. If it is cut short, the next `sync` begins with nothing."""
        self._is_half_changed = True
        try:
            result = change(*arguments)
        except CorruptionError:  # The reader changes nothing until it has read all that it needs.
            self._is_half_changed = False
            raise
        self._is_half_changed = False
        return result

    def _caught_up(
        self, catalog: Catalog | None, index: Index, buffers: Sequence[Buffer]
    ) -> Catalog:
        state = index.table(self.name)
        if self.schema is None or state.schema is None:
            return catalog or Catalog()
        self.reader.buffers = buffers
        buffered = sum(buffer.kept_steps(state.deleted) for buffer in buffers)
        live = state.live_after(buffered)
        if catalog is not None and not self._updated(catalog, index, buffers, live, buffered):
            catalog = None
        unlisted = self._files_not_in(self._index, index)
        if catalog is None:
            catalog = Catalog()
            try:
                catalog.append(self._stored_records(state, live - buffered, only_new=False))
                catalog.settle_all()
                catalog.append(_buffered_records(buffers, 0, state, live))
            except Mismatch as error:
                raise self._damaged(index, f"in table {self.name!r}, {error}") from error
            catalog.evict_to(live)
            if catalog.live != live and not state.holds_items:
                problem = f"table {self.name!r} has {catalog.live} live steps, not {live}"
                raise self._damaged(index, problem)
            unlisted = self.reader.segments.keys() - {entry.file.name for entry in state.segments}
        self.reader.detach([name for name in unlisted if name in self.reader.segments])
        return catalog

    def _files_not_in(self, old: Index | None, new: Index) -> set[str]:
        """The segments that `new` has dropped. Pages that both have are not looked into."""
        if old is None or old is new:
            return set()
        before, after = ({p.name or id(p): p for p in i.table(self.name).pages} for i in (old, new))
        dropped = {file for key in before.keys() - after.keys() for file in before[key].files}
        return dropped.difference(*(after[key].files for key in after.keys() - before.keys()))

    def _updated(
        self, catalog: Catalog, index: Index, buffers: Sequence[Buffer], live: int, buffered: int
    ) -> bool:
        """Apply what is new to `catalog`. False means that it has to be made anew."""
        state = index.table(self.name)
        try:
            if self._index is not None and index is not self._index:
                if index.attributes.get(REPAIRED) != self._index.attributes.get(REPAIRED):
                    return False
                before = self._index.table(self.name)
                rules_changed = (before.capacity, before.deleted) != (state.capacity, state.deleted)
                if rules_changed and self._buffers and before.capacity is not None:
                    return False  # Steps that made way for buffered ones may be live again.
                catalog.take_up(
                    self._stored_records(state, live - buffered, only_new=True),
                    buffers[0].first_address if buffers else _NOTHING_IN_MEMORY,
                )
                if before.deleted != state.deleted:
                    catalog.delete(state.deleted)
            catalog.append(_buffered_records(buffers, self._next_slot, state, live))
        except Mismatch:  # As when all that was known is evicted, and more besides.
            return False
        catalog.evict_to(live)
        is_tidy = catalog.positions - catalog.live <= max(catalog.live // 4, DEAD_STEPS_KEPT)
        return is_tidy and (catalog.live == live or state.holds_items)

    def _stored_records(self, state: TableState, live: int, *, only_new: bool) -> Array:
        """The records of the newest `live` committed steps."""
        entries, budgets = [], []
        seen = self._index.table(self.name).pages if only_new and self._index else ()
        seen_pages = {page.name for page in seen if page.name}
        for page in reversed(state.pages):
            if page.name in seen_pages:
                live -= page.kept
                continue
            for entry in reversed(page.segments):
                if not (only_new and entry.file.name in self.reader.segments):
                    entries.append(entry)
                    budgets.append(max(live, 0))
                live -= entry.kept
        parts = [
            slices.live_part(records, state.deleted, budget)
            for records, budget in zip(
                self.reader.attach(entries[::-1]), budgets[::-1], strict=True
            )
        ]
        return slices.joined(parts)

    def _damaged(self, index: Index, problem: str) -> Exception:
        return corruption(self.session.backend.location, names.index_file(index.version), problem)


def _buffered_records(
    buffers: Sequence[Buffer], first_slot: int, state: TableState, live: int
) -> Array:
    parts = [buffer.records[max(first_slot - buffer.first_slot, 0) :] for buffer in buffers]
    return slices.live_part(slices.merged(slices.joined(parts)), state.deleted, live)
