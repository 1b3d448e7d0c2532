"""What is behind a `Store`, for the rest of the library: one table of a session."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from diskreplay._runtime.locks import at_safe_point
from diskreplay.errors import UsageError, reading_index
from diskreplay.read.table_reader import TableReader
from diskreplay.segment.frames.options import Codecs
from diskreplay.segment.schema import Schema, refuse_items
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.log import load_newest
from diskreplay.store import signals
from diskreplay.store.session import Saver, Session
from diskreplay.write.capacity import CapacityGuard, StepSize
from diskreplay.write.table_writer import TableWriter, with_capacity

T = TypeVar("T")

DEFAULT_TABLE = "default"


@dataclass(frozen=True)
class _Table:
    """What all handles on one table of a session share."""

    reader: TableReader
    writer: TableWriter | None
    guard: CapacityGuard


class Handle:
    """Leads to a table's `reader` and `writer`. Closing the first handle closes the session."""

    def __init__(self, session: Session, name: str, root: "Handle | None" = None) -> None:
        self.session = session
        self.store_reader = session.store_reader
        # The parts of the session that code outside this folder may use. They are attributes rather
        # than methods, because replay buffers use them in every add and every sample.
        self.log = session.store_reader.log
        self.read_lock = session.store_reader.lock
        self.retry_if_collected = session.store_reader.retry_if_collected
        self.require_writer = session.require_writer
        self.name = name
        self.location = session.backend.location
        self.root = root
        self.tables: dict[str, _Table] = root.tables if root else {}
        self._table = self.tables.get(name) or self.tables.setdefault(name, _table(session, name))
        self.reader = self._table.reader
        # These are closed with this handle.
        self._savers: weakref.WeakSet[Saver] = weakref.WeakSet() if root else session.savers
        self._is_closed = False

    @property
    def is_closed(self) -> bool:
        """Whether it, or its session, was closed."""
        return self._is_closed or self.store_reader.is_closed

    @property
    def index(self) -> Index:
        """The version that it is at, after a look for new commits if one is due."""
        return (
            self.store_reader.log.index if self.is_closed else self.store_reader.latest_point()[0]
        )

    @property
    def schema(self) -> Schema | None:
        """The table's columns at that version, once a first add has fixed them."""
        return None if self.index.table(self.name).schema is None else self.reader.schema

    @property
    def capacity(self) -> int | None:
        """The most steps that may be live."""
        writer = self._table.writer if self.session.writer else None
        return self.reader.state.capacity if writer is None else writer.capacity

    @property
    def backend(self) -> Backend:
        """The folder or bucket that holds the store's files."""
        return self.session.backend

    @property
    def segments(self) -> Sequence[Segment]:
        """The table's segments in the handle's index. It does not look for new commits."""
        return self.reader.state.segments

    @property
    def is_writing(self) -> bool:
        """False if the store was opened to read, once it is closed, and in a forked child."""
        return self.session.writer is not None

    @property
    def next_episode_id(self) -> int:
        """The first episode id of the table that no writer has reserved."""
        return self.reader.state.next_episode_id

    @property
    def catalog_version(self) -> int:
        """The version of the index that the table's last read saw."""
        return self.reader.version

    @property
    def gc_grace_seconds(self) -> float | None:
        """The grace period of the writer's garbage collection; None if the handle does no GC."""
        writer = self.session.writer
        return writer.upkeep.grace if writer and writer.upkeep else None

    def measure_stored_steps(self) -> tuple[Schema, StepSize] | None:
        """Return the table's schema and the size of a committed step; None if it has no such step.

        It does not look for new commits.
        """
        schema = self.reader.schema
        size = None if schema is None else StepSize.of_table(schema, self.reader.state)
        return None if schema is None or size is None else (schema, size)

    def other(self, name: str) -> "Handle":
        """A new handle on a table of the same session."""
        return Handle(self.session, name, self.root or self)

    def require_open(self) -> None:
        """Raise if it is closed."""
        if self._is_closed or self.store_reader.is_closed:
            raise UsageError(f"This handle on {self.location} is closed. Open the store again.")

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """See `TableReader.read`."""
        self.require_open()
        return self.reader.read(action, *arguments)

    def writer(self) -> TableWriter:
        """Raises if the handle is closed, or only reads."""
        if self._is_closed or self.session.writer is None:
            self.require_open()
            self.session.require_writer()
        self.session.written_tables.add(self.name)
        return self._table.writer  # type: ignore[return-value]

    def writer_of(self, name: str) -> TableWriter:
        """The writer of any table of the session."""
        self.writer()
        self.session.written_tables.add(name)
        return (self.tables.get(name) or self.other(name).tables[name]).writer  # type: ignore[return-value]

    def reader_of(self, name: str) -> TableReader:
        """Return the reader of any table of the session."""
        return self.other(name).reader

    def counter(self, name: str) -> int:
        """Return a counter of the store, including what this session has not committed yet."""
        writer = self.session.writer
        # Atomic (see _runtime/atomic.py), so that no flush comes between the two.
        pending, index = writer and writer.pending, self.log.index
        return pending.counter(name, index) if pending else index.counters.get(name, 0)

    def add_to_counters(self, increments: Mapping[str, int]) -> None:
        """Add to counters, in the commit of the rows so far. Does nothing if it only reads."""
        if (writer := self.session.writer) is not None:
            writer.count(increments)

    def serve_replay_buffer(self) -> None:
        """Mark the writer as a training run's, whose liveness the table's run then records."""
        self.require_writer().serves_replay_buffer = True

    def set_repeatable(self, is_repeatable: bool) -> None:
        """Choose whether the stored order of interleaved streams is kept independent of timing."""
        self.require_writer().is_repeatable = is_repeatable

    def fence(self, is_taken_over: Callable[[Index], bool]) -> None:
        """Set this table's rows aside if their commit finds that another run has taken it over."""
        self.require_writer().fences[self.name] = is_taken_over

    def save_all(self) -> None:
        """Flush the session's rows and named priorities. A signal handler may call this."""
        self.session.save_all()

    def is_in_a_call(self) -> bool:
        """Return whether this thread holds one of the session's locks, as a handler may find."""
        return self.session.is_in_a_call()

    def flush_if_writing(self) -> None:
        """Commit the unflushed rows of all the session's tables. Does nothing if it only reads."""
        if (writer := self.session.writer) is not None:
            writer.flush()

    def become_worker(self, worker_count: int) -> None:
        """Prepare this copy of a handle for use in one of a data loader's worker processes.

        The handle stops following new commits, so that only `advance_to` changes its version, and
        keeps an equal share of the cache budget.
        """
        self.session.settings = replace(self.session.settings, follow=None)
        self.store_reader.follow = None
        self.store_reader.cache.set_budget(self.session.settings.cache // worker_count)

    def load_newest_index(self) -> Index:
        """Return the store's newest index, without moving the handle to it."""
        with reading_index(self.location):
            return load_newest(self.backend, self.index)

    def advance_to(self, index: Index) -> bool:
        """Move a handle that only reads to `index` if that is newer. Returns whether it moved."""
        return self.store_reader.advance_to(index)

    def refuse_items(self) -> None:
        """Raise if this is a table of items."""
        if self.reader.state.holds_items:
            refuse_items(self.location, self.name)

    def ask_capacity(self, capacity: int) -> None:
        """Have this capacity, if the table is new. Raises if it has another."""
        with_capacity(self.store_reader.log.index, self.name, capacity)
        if self.session.writer is not None:
            self.writer().ask_capacity(capacity)

    def ask_codecs(self, codecs: Codecs) -> None:
        """Have these codecs, if the table is new. Raises if it has others."""
        if (schema := self.reader.schema) is not None:
            schema.check_codecs(self.name, codecs)
        if self.session.writer is not None:
            self.writer().codecs = codecs

    def check_capacity(self, capacity: int | None, *, prioritized: bool = False) -> None:
        """Estimate the table at `capacity`, by what is stored or else by what is unflushed."""
        schema, moment = self.reader.schema, self.store_reader.latest_point()
        if schema is None or capacity is None:
            return
        state = moment[0].table(self.name)
        size = StepSize.of_table(schema, state) or StepSize.of_unflushed(
            self.reader.unflushed(moment)
        )
        if size is not None:
            writes = self.session.writer is not None
            self._table.guard.check(
                schema, state, capacity, size, writes=writes, prioritized=prioritized
            )

    def keep_saved(self, saver: Saver) -> None:
        """Have these priorities saved on a signal, and closed with this handle."""
        self.session.savers.add(saver)
        self._savers.add(saver)

    def close(self) -> None:
        """See `Store.close`."""
        if self._is_closed or (self.root and self.store_reader.is_closed):
            return
        session, writer = self.session, self.session.writer
        if session.is_in_a_call():  # The call that a signal handler interrupts must end first.
            session.save_all()
            at_safe_point(self.close)
            return
        if writer is not None:
            writer.flush()
        for saver in list(self._savers):  # All are saved before any is closed.
            saver.finish()
        if writer is not None and self.root is None:
            # Not with the source's gate: a signal handler inside an add may be waiting for that.
            writer.close()
        self.store_reader.lock.run(self._release)
        if self.root is None:
            signals.forget(session)
            if writer is not None:
                writer.stop()
                session.drop_writer()

    def _release(self) -> None:
        for saver in list(self._savers):
            saver.close()
        if self.root is None:
            self.session.close()
        self._is_closed = True


def _table(session: Session, name: str) -> _Table:
    settings, label = session.settings, f"table {name!r} of {session.backend.location}"
    guard = CapacityGuard(session.backend, label, settings.capacity_check, settings.cache)
    writer = None if session.writer is None else TableWriter(session.writer, name, guard)
    return _Table(TableReader(session.store_reader, name), writer, guard)
