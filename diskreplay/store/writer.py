"""Commits what a handle has added: on `flush`, in the background, and at exit.

Locks are taken in this order: the commit lock, the session's lock, the lock of `committer`.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from diskreplay import _lifecycle, _threads
from diskreplay.errors import CapacityError, UsageError, reporting, storage_error
from diskreplay.storage import names
from diskreplay.storage.commit import BelowHorizon, Change, Committer, refuse_below_horizon
from diskreplay.storage.index import Index
from diskreplay.storage.log import DraftLog, Log
from diskreplay.store import segments, slices
from diskreplay.store.appender import Appender
from diskreplay.store.buffer import Buffer
from diskreplay.store.ids import Ids
from diskreplay.store.pending import Batch, Pending
from diskreplay.store.schema import Schema
from diskreplay.store.upkeep import Upkeep

T = TypeVar("T")

# One batch of this size is being committed while the next one fills.
BATCH_BYTES = 32 << 20
# The stage, the open buffer, the sealed one and its encoded form.
MOST_BUFFERED_BYTES = 4 * BATCH_BYTES

_SHORTEST_RETRY = 1.0
# Under contention commits are slow, and spacing them out is what lets the others through.
_PAUSE_PER_COMMIT_SECOND = 4


@dataclass
class WriterStats:
    """What a writer has done so far."""

    commits: int = 0
    commit_seconds: float = 0.0
    wait_seconds: float = 0.0


class Writer:
    """The writing half of a session."""

    def __init__(
        self, log: Log, lock: threading.RLock, flush_every: float | None, grace: float = 0.0
    ) -> None:
        self.pending = Pending()
        self.appenders: dict[str, Appender] = {}
        # Capacities that were asked for on opening, and that the index does not hold yet.
        self.new_capacities: dict[str, int] = {}
        self.refused_capacities: set[str] = set()
        self.stats = WriterStats()
        self._log = log
        self._lock = lock
        self._flush_every = flush_every
        self._sealed_or_failed = threading.Condition(lock)
        self._commit_lock = threading.RLock()
        self._committer = Committer(log)
        self._id_committer = Committer(log.real) if isinstance(log, DraftLog) else self._committer
        # Batches have a writer id of their own, so no other commit can pass over a failed one.
        self._batch_committer = Committer(log)
        self._background = _threads.Background()
        self.upkeep = None if isinstance(log, DraftLog) else Upkeep(log, self._committer, grace)
        self._scheduled = False
        self._last_commit_seconds = 0.0
        self._failure: Exception | None = None
        self._stopped = False

    def appender(self, table: str, schema: Schema) -> Appender:
        """The table's appender."""
        if table not in self.appenders:
            ids = Ids(self._id_committer, table)
            self.appenders[table] = Appender(table, schema, self._log, ids, self.pending)
        return self.appenders[table]

    def wait_for_room(self) -> None:
        """Before an add, with the session's lock: wait while full, and report a failed commit."""
        if self._failure is None and self.pending.size >= BATCH_BYTES:
            started = time.perf_counter()
            while self._failure is None and self.pending.size >= BATCH_BYTES:
                self._background.schedule(self._commit_in_background, 0)
                self._sealed_or_failed.wait()
                if self._stopped:
                    raise UsageError(
                        "The store was closed while this add waited. It added nothing."
                    )
            self.stats.wait_seconds += time.perf_counter() - started
        if self._failure is not None:
            failure, self._failure = self._failure, None
            raise storage_error(
                failure,
                f"A background commit to {self._log.backend.location} failed",
                "This call added nothing. Earlier steps are still buffered: mend the cause, then "
                "call flush().",
            )

    def added(self) -> None:
        """After an add, with the session's lock: see to it that a commit will follow."""
        if not self._scheduled and _lifecycle.has_exited():
            self.flush()
            return
        if self.pending.size >= BATCH_BYTES:
            self._background.schedule(self._commit_in_background, 0)
        if not self._scheduled:
            _lifecycle.call_at_exit(self.flush)
            if self._flush_every is not None:
                pause = max(self._flush_every, _PAUSE_PER_COMMIT_SECOND * self._last_commit_seconds)
                self._background.schedule(self._commit_in_background, pause)
            self._scheduled = True

    def flush(self) -> None:
        """Commit all that was added before this call."""
        with self.reporting("The steps are still buffered: mend the cause, then flush() again."):
            self._commit_all()

    @contextlib.contextmanager
    def drained(self) -> Iterator[None]:
        """Flush, and keep other threads from adding until the block ends."""
        with self._commit_lock, self._lock:
            self.flush()
            yield

    def commit(self, change: Change) -> Index:
        """Commit a change that adds no steps."""
        with self._lock, self.reporting("It may have landed: call refresh() to see."):
            return self._with_room(partial(self._committer.commit, change))

    def reporting(self, remedy: str) -> AbstractContextManager[None]:
        """Turn the storage's own errors into ours."""
        return reporting(f"A commit to {self._log.backend.location} failed", remedy)

    def stop(self) -> None:
        """End the background work. Call it without the session's lock."""
        with self._lock:
            self._stopped = True
            self._sealed_or_failed.notify_all()
        self._background.stop()
        if self.upkeep is not None:
            self.upkeep.finish()

    def abandon(self) -> None:
        """Commit nothing more, because the store is about to be removed."""
        with self._commit_lock:
            self._stopped = True
        if self.upkeep is not None:
            self.upkeep.cancel()
        _lifecycle.cancel_at_exit(self.flush)

    def _with_room(self, write: Callable[[], T], size: int = 0) -> T:
        return write() if self.upkeep is None else self.upkeep.with_room(write, size)

    def _commit_in_background(self) -> None:
        try:
            self._commit_all()
        except Exception as error:  # The next add raises it.
            _lifecycle.log.warning("A commit to %s failed: %s", self._log.backend.location, error)
            with self._lock:
                self._failure = error
                self._sealed_or_failed.notify_all()
            if self._flush_every is not None:
                delay = max(self._flush_every, _SHORTEST_RETRY)
                self._background.schedule(self._commit_in_background, delay)

    def _commit_all(self) -> None:
        with self._commit_lock:
            if self._stopped:
                return
            if self.pending.sealed is not None:
                self._commit(self.pending.sealed)
            with self._lock:
                batch = self._seal()
            if batch is not None:
                self._commit(batch)
            with self._lock:
                self._failure = None
                for table in self.new_capacities.keys() - self.refused_capacities:
                    capacity = self.new_capacities.pop(table)
                    self._committer.commit(partial(with_capacity, table=table, capacity=capacity))
                if not self._scheduled:
                    _lifecycle.cancel_at_exit(self.flush)

    def _seal(self) -> Batch | None:
        pending = self.pending
        for appender in self.appenders.values():
            appender.publish()
        full = {table: buffer for table, buffer in pending.open.items() if buffer.slots.count}
        fresh = {table: Buffer(buffer.schema, buffer) for table, buffer in full.items()}
        batch = (
            Batch(self._batch_committer.begin(), full, pending.counts, pending.size >= BATCH_BYTES)
            if full or pending.counts
            else None
        )
        pending.sealed, pending.open = batch, pending.open | fresh
        pending.size, pending.counts = 0, {}
        self._scheduled = False
        self._sealed_or_failed.notify_all()
        return batch

    def _commit(self, batch: Batch) -> None:
        started = time.perf_counter()
        while True:
            for table in batch.buffers.keys() - batch.written.keys():
                self._write(batch, table)
            written = time.perf_counter()
            try:
                index = self._with_room(
                    partial(
                        self._batch_committer.finish,
                        batch.commit,
                        partial(_with_batch, batch=batch),
                    )
                )
                break
            except BelowHorizon:
                batch.written.clear()
        with self._lock:
            self.pending.sealed = None
            self._last_commit_seconds = time.perf_counter() - written
            self.stats.commits += 1
            self.stats.commit_seconds += time.perf_counter() - started
        if self.upkeep is not None:
            self.upkeep.committed(index, busy=batch.is_full)

    def _write(self, batch: Batch, table: str) -> None:
        index = self._log.index
        about = segments.About(
            _with_counts(index, batch), table, (index.version, batch.commit.number)
        )
        data, entry = segments.encode_buffer(about, batch.buffers[table])
        entry = entry.renamed(names.new_segment(self._log.index.version))
        try:
            write = partial(self._log.backend.write, entry.file.name, data)
            self._with_room(write, entry.file.size)
        except FileNotFoundError:  # Below the horizon it may be collected, and is written again.
            if names.version_seen(entry.file.name) >= self._log.refresh().horizon:
                raise
        batch.written[table] = entry


def _with_batch(index: Index, batch: Batch) -> Index:
    refuse_below_horizon(index, batch.written.values())
    for table, entry in batch.written.items():
        state = index.table(table)
        dead = slices.dead_steps(batch.buffers[table].records, state.deleted)
        index = index.with_table(table, state.with_segment(entry._replace(dead=dead)))
    return replace(_with_counts(index, batch), batches=index.batches + 1)


def _with_counts(index: Index, batch: Batch) -> Index:
    counted = {name: index.counters.get(name, 0) + more for name, more in batch.counts.items()}
    return replace(index, counters={**index.counters, **counted})


def with_capacity(index: Index, table: str, capacity: int) -> Index:
    """`index` with a new table of this capacity. A table that is there must have it already."""
    if not index.table(table).exists:
        return index.with_table(table, index.table(table).with_capacity(capacity))
    stored = index.table(table).capacity
    if stored != capacity:
        has = "no capacity" if stored is None else f"capacity {stored:,}"
        raise CapacityError(
            f"Table {table!r} has {has}, got capacity={capacity:,}. Leave capacity out to use "
            "what is stored, and call resize() to change it."
        )
    return index
