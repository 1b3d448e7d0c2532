"""`Handle`: one table of an opened store, as the rest of the library sees it.

Users hold a `Store`. Library code gets the handle behind it with `handle_of(store)`, and then:

    handle.read(lambda steps: steps.count)  # Reads through a `LiveSteps`, with the lock held.
    handle.writer().add_step(row, stream)   # Adds through the `TableWriter`.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from diskreplay._runtime.locks import at_safe_point
from diskreplay._util.arrays import Array
from diskreplay.errors import UsageError, reading_index
from diskreplay.read.table_reader import TableReader
from diskreplay.segment.frames.options import Codecs
from diskreplay.segment.schema import Schema, refuse_items
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index, Segment
from diskreplay.storage.log import load_newest
from diskreplay.store import signals
from diskreplay.store.session import Saver, Session
from diskreplay.write import writer_names
from diskreplay.write.capacity import CapacityGuard, OverlaySize, StepSize
from diskreplay.write.table_writer import TableWriter, with_capacity

__all__ = ["DEFAULT_TABLE", "Handle", "OverlaySize"]

T = TypeVar("T")

DEFAULT_TABLE = "default"


@dataclass(frozen=True)
class _SharedTable:
    """What all of a session's handles on the same table share."""

    reader: TableReader
    writer: TableWriter | None
    guard: CapacityGuard


class Handle:
    """Access to one table of a session. A session can have many handles, also on the same table.

    The *root* handle is the one that `diskreplay.open` made, and `other` makes the rest.
    Closing the root closes the session. Closing another handle flushes, and closes its own savers.
    A `Saver` is what must be saved or given back at a close, such as a sampler's named priorities.

    Attributes:
        name: The table's name.
        location: The store's path or URL.
        reader: The table's reader.
        overlays: The table's open overlays, which count in the capacity check.
        root: The session's root handle, or None if this handle is the root.
        tables: The reader and writer of each table used so far. All handles share this dict.
    """

    def __init__(self, session: Session, name: str, root: "Handle | None" = None) -> None:
        self.session = session
        self.store_reader = session.store_reader
        # The parts of the session that code outside this folder may use. They are attributes rather
        # than methods, because replay buffers use them in every add and every sample.
        self.log = session.log
        self.read_lock = session.store_reader.lock
        self.retry_if_collected = session.store_reader.retry_if_collected
        self.require_writer = session.require_writer
        self.name = name
        self.location = session.backend.location
        self.root = root
        self.tables: dict[str, _SharedTable] = root.tables if root else {}
        if name not in self.tables:  # If two threads get here, `setdefault` keeps the first table.
            self.tables.setdefault(name, _new_shared_table(session, name))
        self._table = self.tables[name]
        self.reader = self._table.reader
        self.overlays = self._table.guard.overlays
        # The savers that close with this handle. For the root, those are all of the session's.
        self._savers: weakref.WeakSet[Saver] = weakref.WeakSet() if root else session.savers
        self._is_closed = False

    @property
    def is_closed(self) -> bool:
        """Whether this handle or its session was closed."""
        return self._is_closed or self.store_reader.is_closed

    @property
    def index(self) -> Index:
        """The index that the handle is at, after a look for new commits if `follow` is due."""
        if self.is_closed:
            return self.store_reader.log.index
        return self.store_reader.latest_point()[0]

    @property
    def schema(self) -> Schema | None:
        """The table's schema in `index`, or None before the table's first add."""
        return None if self.index.table(self.name).schema is None else self.reader.schema

    @property
    def capacity(self) -> int | None:
        """The most steps that may be live, or None. It may be requested but not committed yet."""
        writer = self.writer_if_any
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
        """Return a new handle on a table of the same session."""
        return Handle(self.session, name, self.root or self)

    def require_open(self) -> None:
        """Raise if this handle or its session is closed."""
        if self._is_closed or self.store_reader.is_closed:
            raise UsageError(f"This handle on {self.location} is closed. Open the store again.")

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Return `action(steps, *arguments)`, where `steps` is the table's `LiveSteps`.

        The lock is held meanwhile. `action` is called again if garbage collection deletes a file
        that it needs.
        """
        self.require_open()
        return self.reader.read(action, *arguments)

    def writer(self) -> TableWriter:
        """Return the table's writer. Raises if the handle is closed, or only reads.

        The table then counts as written by this session, so `restore` includes it by default.
        """
        # Every add comes through here, so the calls that raise are made only when one will.
        if self._is_closed or self.session.writer is None:
            self.require_open()
            self.session.require_writer()
        self.session.written_tables.add(self.name)
        return self._table.writer  # type: ignore[return-value]

    @property
    def writer_if_any(self) -> TableWriter | None:
        """The table's writer, for calls that add nothing. None if the handle only reads."""
        return self._table.writer if self.session.writer else None

    def writer_of(self, name: str) -> TableWriter:
        """Like `writer`, but for any table of the session."""
        self.writer()  # Raises unless this handle can write.
        self.session.written_tables.add(name)
        table = self.tables.get(name) or self.other(name).tables[name]
        return table.writer  # type: ignore[return-value]

    def latest_index(self) -> Index:
        """Return the same as `index`, but raise if the store is closed."""
        return self.store_reader.latest_point()[0]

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
        """Mark the writer as that of a training library's replay buffer, not of a data collector.

        This only changes the name under which it reserves ids. See `write/writer_names.py`.
        """
        self.require_writer().serves_replay_buffer = True

    def set_repeatable(self, is_repeatable: bool) -> None:
        """Choose whether the same adds must always store their steps in the same order.

        Otherwise the order of interleaved streams depends on when background flushes happen.
        """
        self.require_writer().is_repeatable = is_repeatable

    def fence(self, is_taken_over: Callable[[Index], bool]) -> None:
        """Keep this writer's rows out of the table once another training run has taken it over.

        Each commit calls `is_taken_over` with the index that it builds on. If that returns True,
        the table's unflushed rows go to a new table instead.
        """
        self.require_writer().fences[self.name] = is_taken_over

    def save_all(self) -> None:
        """Flush the session's rows and named priorities. A signal handler may call this."""
        self.session.save_all()

    def is_in_a_call(self) -> bool:
        """Return whether this thread holds or waits for either lock, as in a signal handler."""
        return self.session.is_in_a_call()

    def flush_if_writing(self) -> None:
        """Commit the unflushed rows of all the session's tables. Does nothing if it only reads."""
        if (writer := self.session.writer) is not None:
            writer.flush()

    def become_worker(self, worker_count: int) -> None:
        """Prepare this copy of a handle for use in one of a data loader's worker processes.

        The handle stops following new commits, so that only `advance_to` changes its version, and
        keeps an equal share of the budget for chunks that processes do not share.
        """
        self.session.settings = replace(self.session.settings, follow=None)
        self.store_reader.follow = None
        self.store_reader.cache.set_budget(self.session.settings.cache // worker_count)

    def load_newest_index(self) -> Index:
        """Return the store's newest index, without moving the handle to it."""
        with reading_index(self.location):
            return load_newest(self.backend, self.index)

    def steps_to_come(self, ids: Array) -> Array:
        """Return those of the step `ids` that another writer may have added, unseen by this one.

        Such a writer is a collector that still runs, or has committed since this handle's version.
        """
        writer = self.session.writer
        appender = writer and writer.pending.appenders.get(self.name)
        is_to_come = np.zeros(len(ids), bool)
        for reservation in self.reader.state.reservations:
            is_waiting = (reservation.stored <= ids) & (ids < reservation.stop)
            if not is_waiting.any() or (appender and appender.name == reservation.writer):
                continue
            if (
                writer_names.live_collector(reservation.writer)
                or reservation not in self.load_newest_index().table(self.name).reservations
            ):
                is_to_come |= is_waiting
        return ids.compress(is_to_come)

    def advance_to(self, index: Index) -> bool:
        """Move a handle that only reads to `index` if that is newer. Returns whether it moved."""
        return self.store_reader.advance_to(index)

    def refuse_items(self) -> None:
        """Raise if the table holds items, such as RLlib's batches, rather than episodes."""
        if self.reader.state.holds_items:
            refuse_items(self.location, self.name)

    def ask_capacity(self, capacity: int) -> None:
        """Request a capacity for a new table. Raises if the table exists with another capacity."""
        with_capacity(self.store_reader.log.index, self.name, capacity)  # Only for its check.
        if self.session.writer is not None:
            self.writer().ask_capacity(capacity)

    def ask_codecs(self, codecs: Codecs) -> None:
        """Request codecs for a new table. Raises if the table exists with other codecs."""
        if (schema := self.reader.schema) is not None:
            schema.check_codecs(self.name, codecs)
        if self.session.writer is not None:
            self.writer().codecs = codecs

    def check_capacity(
        self,
        capacity: int | None,
        *,
        prioritized: bool = False,
        new_overlay: OverlaySize | None = None,
    ) -> None:
        """Warn or raise, as `capacity_check` says, if a full table would not fit disk or memory.

        The size of a step is estimated from the stored steps, or else from the unflushed ones.
        `new_overlay` is what is about to join the table's `overlays`.
        """
        schema = self.reader.schema
        point = self.store_reader.latest_point()
        if schema is None or capacity is None:
            return
        state = point[0].table(self.name)
        size = StepSize.of_table(schema, state) or StepSize.of_unflushed(
            self.reader.unflushed(point)
        )
        if size is not None:
            writes = self.session.writer is not None
            self._table.guard.check(
                schema,
                state,
                capacity,
                size,
                writes=writes,
                prioritized=prioritized,
                new_overlay=new_overlay,
            )

    def keep_saved(self, saver: Saver) -> None:
        """Have `saver` flushed on a signal, and closed together with this handle."""
        self.session.savers.add(saver)
        self._savers.add(saver)

    def close(self) -> None:
        """Flush, and close the savers. The root also closes the session. See `Store.close`."""
        if self._is_closed or (self.root and self.store_reader.is_closed):
            return
        session, writer = self.session, self.session.writer
        if session.is_in_a_call():
            # A signal handler has interrupted another call. Flush now, and close when that ends.
            session.save_all()
            at_safe_point(self.close)
            return
        if writer is not None:
            writer.flush()
        for saver in list(self._savers):  # All are saved before any is closed.
            saver.finish()
        if writer is not None and self.root is None:
            # Do this without the store reader's lock. `close` waits for the writer's lock, whose
            # holder may be running a signal handler that waits for the reader's.
            writer.close()
        self.store_reader.lock.run(self._release)
        if self.root is None:
            signals.forget(session)
            if writer is not None:
                writer.stop()
                session.drop_writer()

    def _release(self) -> None:
        """Close the savers and mark the handle closed. The caller holds the store reader's lock."""
        for saver in list(self._savers):
            saver.close()
        if self.root is None:
            self.session.close()
        self._is_closed = True


def _new_shared_table(session: Session, name: str) -> _SharedTable:
    settings = session.settings
    label = f"table {name!r} of {session.backend.location}"
    guard = CapacityGuard(
        session.backend, label, settings.capacity_check, settings.cache, settings.shared_cache
    )
    writer = None if session.writer is None else TableWriter(session.writer, name, guard)
    return _SharedTable(TableReader(session.store_reader, name), writer, guard)
