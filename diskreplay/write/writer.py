"""Commits what a handle has added: on `flush`, in the background, and at exit.

A flush works at any moment, even from a signal handler in the middle of an add or another flush:

- What is pending is one value, which `change` replaces whole. Sealing it needs only the
  session's gate.
- Storing sealed batches needs only the commit gate. That runs off the main thread, and waits for
  nothing that the main thread may hold.
"""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from diskreplay import _lifecycle, _threads
from diskreplay._gate import Gate, reentry_error
from diskreplay.errors import CapacityError, ReadOnlyError, reporting, storage_error
from diskreplay.segment import encoding as segments
from diskreplay.segment import timeslices as slices
from diskreplay.segment.schema import Schema
from diskreplay.storage import names
from diskreplay.storage.commit import BelowHorizon, Change, Committer, refuse_below_horizon
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.write import ids
from diskreplay.write.appender import Appender
from diskreplay.write.pending import BATCH_BYTES, Batch, Pending
from diskreplay.write.upkeep import Upkeep

T = TypeVar("T")

# The stage, the open buffer, the sealed one and its encoded form.
MOST_BUFFERED_BYTES = 4 * BATCH_BYTES

_SHORTEST_RETRY = 1.0
# Under contention commits are slow, and spacing them out is what lets the others through.
_PAUSE_PER_COMMIT_SECOND = 4
_NOTHING_ADDED = (
    "This call added nothing. Earlier steps are still buffered: mend the cause, then call flush()."
)


@dataclass
class WriterStats:
    """What a writer has done so far."""

    commits: int = 0
    commit_seconds: float = 0.0
    wait_seconds: float = 0.0


class Writer:
    """The writing half of a session.

    That of a transaction's draft has a `real` one, which reserves its ids and makes room for it.
    """

    def __init__(
        self,
        log: Log,
        gate: Gate,
        flush_every: float | None,
        grace: float = 0.0,
        real: "Writer | None" = None,
    ) -> None:
        self.pending = Pending()
        # Capacities that were asked for on opening, and that the index does not hold yet.
        self.new_capacities: dict[str, int] = {}
        self.refused_capacities: set[str] = set()
        self.stats = WriterStats()
        self._log = log
        self._gate = gate
        self._flush_every = flush_every
        self._process = os.getpid()
        self._commit_gate = Gate()
        self._worker = _threads.Worker()
        self._committer = Committer(log)
        self._id_committer: Committer = real._committer if real else self._committer
        # Batches have a writer id of their own, so no other commit can pass over a failed one.
        self._batch_committer = Committer(log)
        self._when_due, self._when_full = _threads.Background(), _threads.Background()
        self._room: Upkeep = real._room if real else Upkeep(log, self._committer, grace)
        self.upkeep = None if real else self._room
        # The value of `pending.seals` at which a flush was last arranged.
        self._arranged_at = -1
        self._last_commit_seconds = 0.0
        self._failure: Exception | None = None
        self._is_changing = self._is_abandoned = False

    def view(self) -> tuple[Pending, Index]:
        """What is pending and what is committed, with no flush in between."""
        return self.pending, self._log.index

    def open_table(self, table: str, schema: Schema, metas: Mapping[int, str]) -> None:
        """Give a table its appender, with the meta of streams' first episodes. Hold the gate."""
        appender = Appender(table, schema, self._log, self._commit_ids, metas)
        self.change(Pending.add_appender, table, appender)

    def make_room(self) -> None:
        """Before an add: report a failed commit, and wait while two batches are full."""
        if (failure := self._failure) is not None:
            self._failure = None
            what = f"A background commit to {self._log.backend.location} failed"
            raise storage_error(failure, what, _NOTHING_ADDED)
        if self.pending.size >= BATCH_BYTES:
            started = time.perf_counter()
            with self.reporting(_NOTHING_ADDED):
                self._store_sealed()
            self._gate.run(self._seal, BATCH_BYTES)
            self._flush_full_batches_soon()
            self.stats.wait_seconds += time.perf_counter() - started

    def change(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` with a draft of `pending`, and keep the result. Hold the gate.

        It is called again if a signal handler has made a change of its own meanwhile.
        """
        is_nested = self._is_changing
        try:
            self._is_changing = True
            while True:
                before = self.pending
                # The change that this one interrupts will go on writing into the arrays it has.
                draft = before.draft(own_arrays=is_nested)
                result = action(draft, *arguments)
                if self._replace_pending(before, draft):
                    return result
        finally:
            self._is_changing = is_nested

    def added(self) -> None:
        """After a change that needs a commit: see to it that one will follow. Hold the gate."""
        pending = self.pending
        if pending.size >= BATCH_BYTES:
            self._flush_full_batches_soon()
        if self._is_flush_arranged():
            return
        if _lifecycle.has_exited():
            self.flush()
            return
        _lifecycle.call_at_exit(self.flush)
        if self._flush_every is not None:
            pause = max(self._flush_every, _PAUSE_PER_COMMIT_SECOND * self._last_commit_seconds)
            self._when_due.schedule(self._flush_in_background, pause)
        self._arranged_at = pending.seals

    def flush(self) -> None:
        """Commit all that was added before this call."""
        with self.reporting("The steps are still buffered: mend the cause, then flush() again."):
            self._flush()

    def commit(self, change: Change) -> Index:
        """Commit a change that adds no steps. It runs on another thread, without the gate."""
        with self.reporting("It may have landed: call refresh() to see."):
            return self._commit(self._committer, change)

    def flush_and_commit(self, change: Change) -> Index:
        """Flush, and then `commit`, with no other thread's add in between."""

        def both() -> Index:
            self.flush()
            return self.commit(change)

        return self._gate.run(both)

    def give_back_episode_ids(self, table: str) -> None:
        """Let the next writer go on from this one's last episode id. Hold the gate."""
        if table in self.pending.appenders:
            unused = self.change(Pending.append, table, Appender.give_up_episode_ids)
            with self.reporting("All steps are stored."):
                ids.give_back_episodes(partial(self._commit, self._id_committer), table, unused)

    def with_room(self, write: Callable[[], T], size: int = 0) -> T:
        """Call `write`, and again if collecting files makes room for it. Off the main thread."""
        if os.getpid() != self._process:  # A child may finish the call that it was forked in.
            raise ReadOnlyError(
                f"Only the process that added these steps to {self._log.backend.location} commits "
                'them, and this is a fork of it. Open the store in this process with mode "a".'
            )
        return self._room.with_room(write, size)

    def reporting(self, remedy: str) -> AbstractContextManager[None]:
        """Turn the storage's own errors into ours."""
        return reporting(f"A commit to {self._log.backend.location} failed", remedy)

    def stop(self) -> None:
        """End the background work. Call it without the gate."""
        self._when_due.stop()
        self._when_full.stop()
        self._worker.stop()
        if self.upkeep is not None:
            self.upkeep.finish()

    def abandon(self) -> None:
        """Commit nothing more, because the store is about to be removed."""
        self._is_abandoned = True
        self._commit_gate.run(lambda: None)  # Wait for a commit that has begun.
        if self.upkeep is not None:
            self.upkeep.cancel()
        _lifecycle.cancel_at_exit(self.flush)

    def _replace_pending(self, before: Pending, draft: Pending) -> bool:
        # One statement without a call, so no handler can run between the check and the swap.
        self.pending, is_done = (draft, True) if self.pending is before else (self.pending, False)
        return is_done

    def _flush_in_background(self, least_bytes: int = 0) -> None:
        try:
            self._flush(least_bytes)
        except Exception as error:  # The next add raises it.
            self._failure = error
            _lifecycle.log.warning("A commit to %s failed: %s", self._log.backend.location, error)
            if self._flush_every is not None:
                delay = max(self._flush_every, _SHORTEST_RETRY)
                self._when_due.schedule(self._flush_in_background, delay)

    def _flush(self, least_bytes: int = 0) -> None:
        if self._is_abandoned:
            return
        # Earlier batches first, so that flushes which fail do not pile them up.
        self._store_sealed()
        self._gate.run(self._seal, least_bytes)
        self._store_sealed()
        self._failure = None
        for table, capacity in self.new_capacities.copy().items():
            if table not in self.refused_capacities:
                self._store_capacity(table, capacity)
        self._gate.run(self._forget_landed)

    def _seal(self, least_bytes: int) -> None:
        pending = self.pending
        # A change for nothing would make an interrupted add begin again, at every flush of a timer.
        is_due = pending.size or pending.counts or self._is_flush_arranged()
        if is_due and pending.size >= least_bytes:
            self.change(Pending.seal, self._batch_committer)

    def _forget_landed(self) -> None:
        if self.pending.sealed:
            self.change(Pending.forget_landed)
        if not self._owes_a_flush():
            _lifecycle.cancel_at_exit(self.flush)
            if self._owes_a_flush():  # A signal handler has just added something.
                _lifecycle.call_at_exit(self.flush)

    def _owes_a_flush(self) -> bool:
        return bool(self.pending.sealed) or self._is_flush_arranged()

    def _is_flush_arranged(self) -> bool:
        """Whether `added` has been called since the last sealing."""
        return self._arranged_at == self.pending.seals

    def _flush_full_batches_soon(self) -> None:
        self._when_full.schedule(partial(self._flush_in_background, BATCH_BYTES), 0)

    def _store_capacity(self, table: str, capacity: int) -> None:
        try:
            self._commit(self._committer, partial(with_capacity, table=table, capacity=capacity))
        except CapacityError:  # Another writer has made the table, so trying again is no use.
            self.new_capacities.pop(table, None)
            raise
        self.new_capacities.pop(table, None)

    def _commit_ids(self, change: Change) -> Index:
        with self.reporting(_NOTHING_ADDED):
            return self._commit(self._id_committer, change)

    def _commit(self, committer: Committer, change: Change) -> Index:
        return _threads.uninterrupted(partial(committer.commit, change, self.with_room))

    def _store_sealed(self) -> None:
        if not all(batch.has_landed for batch in self.pending.sealed):
            if self._commit_gate.is_held_here():  # As from a finalizer. It would wait for itself.
                raise reentry_error()
            self._worker.run(partial(self._commit_gate.run, self._store_each))

    def _store_each(self) -> None:
        for batch in self.pending.sealed:
            if not (batch.has_landed or self._is_abandoned):
                self._store(batch)

    def _store(self, batch: Batch) -> None:
        started, change = time.perf_counter(), partial(_with_batch, batch=batch)
        lead = 0
        while True:
            version = self._log.index.version
            for table in batch.buffers.keys() - batch.written.keys():
                self._write_segment(batch, table, lead)
            written = time.perf_counter()
            try:
                index = self.with_room(partial(self._batch_committer.finish, batch.commit, change))
                break
            except BelowHorizon:
                batch.written.clear()
                # Writing outlasts a grace period, so the next names must outlast the writing.
                lead = 2 * (self._log.index.version - version)
        batch.has_landed = True
        self._last_commit_seconds = time.perf_counter() - written
        self.stats.commits += 1
        self.stats.commit_seconds += time.perf_counter() - started
        if self.upkeep is not None:
            self.upkeep.committed(index, busy=batch.is_full)

    def _write_segment(self, batch: Batch, table: str, lead: int) -> None:
        index = self._log.index
        about = segments.About(
            _with_counts(index, batch), table, (index.version, batch.commit.number)
        )
        data, entry = segments.encode_buffer(about, batch.buffers[table])
        entry = entry.renamed(names.new_segment(self._log.index.version + lead))
        try:
            self.with_room(partial(self._log.backend.write, entry.file.name, data), entry.file.size)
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
