"""Commits what a handle has added: on `flush`, in the background, and at exit.

A flush works at any moment, even from a signal handler in the middle of an add or another flush:

- What is pending is one value, which `change` replaces whole. Sealing it needs only the
  writer's gate.
- Storing sealed batches needs only the commit gate. That runs off the main thread, and waits for
  nothing that the main thread may hold.
"""

import contextlib
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from diskreplay._runtime import lifecycle, threads
from diskreplay._runtime.locks import SignalSafeLock, reentry_error
from diskreplay.errors import (
    ReadOnlyError,
    SetAsideError,
    StorageError,
    StrandedError,
    closed_error,
    ignoring_os_errors,
    reading_index,
    reporting,
    storage_error,
)
from diskreplay.memtable.encoding import encode_buffer
from diskreplay.segment import encoding
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import (
    BelowHorizon,
    Change,
    CommitConflict,
    Committer,
    retry_with_new_names,
)
from diskreplay.storage.index import Index
from diskreplay.storage.locations import is_url
from diskreplay.storage.log import Log, create_if_absent, load_newest
from diskreplay.write import ids, index_change, rebasing, writer_names
from diskreplay.write.appender import Appender
from diskreplay.write.pending import FULL_COMMIT_BYTES, PendingCommit, PendingWrites
from diskreplay.write.upkeep import Upkeep

T = TypeVar("T")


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
    """The writing half of a session, which commits the rows of all its tables together.

    A transaction's writer has a `real` one too, which reserves its ids and makes room for it.
    """

    def __init__(
        self, log: Log, flush_every: float | None, grace: float = 0.0, real: "Writer | None" = None
    ) -> None:
        self.log = log
        self.lock = SignalSafeLock()
        self.pending = PendingWrites()
        # By table: what else a flush has to commit.
        self.after_flush: dict[str, Callable[[], None]] = {}
        # Called before the first add since a flush.
        self.before_first_add: Callable[[], None] = lambda: None
        # By table: whether another run has it at a version. Its rows are then set aside.
        self.fences: dict[str, Callable[[Index], bool]] = {}
        # If set, only adds and `flush` decide where steps of streams that take turns are grouped,
        # and so in which order they are stored. Background commits leave the stages open.
        self.is_repeatable = False
        # If set, a table's run tells whether it is alive, so its reservations need not.
        self.serves_replay_buffer = False
        self.stats = WriterStats()
        self._real = real
        self._flush_every = flush_every
        self._process = os.getpid()
        self._commit_gate = SignalSafeLock()
        self._worker = threads.Worker()
        self._committer = Committer(log)
        # Batches have a writer id of their own, so no other commit can pass over a failed one.
        self._step_committer = Committer(log)
        self._when_due, self._when_full = threads.Background(), threads.Background()
        self.upkeep = None if real else Upkeep(log, self._committer, grace)
        # The value of `pending.seals` at which a flush was last arranged.
        self._arranged_at = -1
        # Whether the last sealing has left stages open, and no add has come since.
        self._has_kept_stages = False
        self._last_commit_seconds = 0.0
        self._failure: Exception | None = None
        # Where steps were set aside, until a call has raised it.
        self._unreported: list[str] = []
        # Why it takes no more adds; and where its batches go once they cannot go to the store.
        self._refusal = ""
        self._refuge: Writer | None = None
        self._is_changing = self._is_abandoned = self._is_closed = False

    @property
    def id(self) -> str:
        """The key in `Index.writers` that has its last commit of steps."""
        return self._step_committer.id

    def new_appender_name(self) -> str:
        """The name under which one of its appenders reserves ids."""
        if self._real is not None:
            return writer_names.for_draft()
        return (
            writer_names.for_buffer()
            if self.serves_replay_buffer
            else writer_names.for_collector(self)
        )

    @property
    def is_closed(self) -> bool:
        """Whether it will commit no more steps."""
        return self._is_closed

    def add(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action`, which may `change` what is pending, with the gate; a commit will follow.

        It first reports a failed background commit, and waits while two batches are full.
        """
        if (failure := self._failure) is not None:
            self._failure = None
            what = f"A background commit to {self.log.backend.location} failed"
            raise storage_error(failure, what, _NOTHING_ADDED)
        if self._unreported:
            self._report_set_aside(" This call added nothing.")
        if (pending := self.pending).size >= FULL_COMMIT_BYTES:
            started = time.perf_counter()
            with self.reporting(_NOTHING_ADDED):
                self._store_all(pending.sealed)  # Not the one that is full now, if it gets sealed.
            self.lock.run(self._seal, FULL_COMMIT_BYTES, self.is_repeatable)
            self._flush_full_batches_soon()
            self.stats.wait_seconds += time.perf_counter() - started
        result: T = self.lock.run(self._add, action, arguments)
        return result

    def count(self, more: Mapping[str, int]) -> None:
        """Add to counters, in the commit of the rows so far."""
        self.lock.run(self._add, self.change, (PendingWrites.count, more))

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
        if pending.size >= FULL_COMMIT_BYTES:
            self._flush_full_batches_soon()
        if self._is_flush_arranged():
            return
        if lifecycle.has_exited():
            self.flush()
            return
        lifecycle.call_at_exit(self.flush)
        if self._flush_every is not None:
            pause = max(self._flush_every, _PAUSE_PER_COMMIT_SECOND * self._last_commit_seconds)
            self._when_due.schedule(self._flush_in_background, pause)
        self._arranged_at = pending.seals

    def flush(self) -> None:
        """Commit all that was added before this call."""
        with self.reporting("The steps are still buffered: mend the cause, then flush() again."):
            self._flush()
        self._report_set_aside()

    def rebase(self) -> None:
        """Let the unflushed rows follow the changes up to the handle's version. See `rebasing`."""
        if fenced := self._fenced_tables(self.pending.sealed, self.log.index):
            cause = "another run took their table over"
            self.lock.run(self.change, PendingWrites.set_aside, fenced, self.log.index, cause)
        if rebasing.is_due(self.pending, self.log.index):
            self.lock.run(self.change, rebasing.rebase, self.log, self._step_committer)

    def commit(self, change: Change) -> Index:
        """Commit a change that adds no steps. It runs on another thread, without the gate."""
        with self.reporting("It may have landed: call refresh() to see."):
            return self.commit_unwrapped(change)

    def flush_and_commit(self, change: Change) -> Index:
        """Flush, and then `commit`, with no other thread's add in between."""

        def both() -> Index:
            self.flush()
            return self.commit(change)

        return self.lock.run(both)

    def commit_unwrapped(self, change: Change) -> Index:
        """`commit`, for a caller that reports the storage's errors itself."""
        return threads.uninterrupted(partial(self._committer.commit, change, self.with_room))

    def commit_ids(self, change: Change, remedy: str = _NOTHING_ADDED) -> Index:
        """`commit`, but a transaction's ids are reserved in the real store."""
        with self.reporting(remedy):
            return (self._real or self).commit_unwrapped(change)

    def refresh(self) -> None:
        """Move to the newest version."""
        with reading_index(self.log.backend.location):
            self.log.refresh()

    def forget_stages(self) -> None:
        """Let streams that take turns be stored from here on as a new writer would store them."""
        for table in self.pending.appenders:
            self.lock.run(self.change, PendingWrites.append, table, Appender.forget_stages)

    def give_back_episode_ids(self, table: str) -> None:
        """Let the next writer continue from this one's last episode id."""
        if table in self.pending.appenders:
            unused = self.lock.run(
                self.change, PendingWrites.append, table, Appender.give_up_episode_ids
            )
            commit = partial(self.commit_ids, remedy="All steps are stored.")
            ids.give_back_episodes(commit, table, unused)

    def with_room(self, write: Callable[[], T], size: int = 0) -> T:
        """Call `write`, and again if collecting files makes room for it. Off the main thread."""
        if os.getpid() != self._process:  # A child may finish the call that it was forked in.
            raise ReadOnlyError(
                f"Only the process that added these steps to {self.log.backend.location} commits "
                'them, and this is a fork of it. Open the store in this process with mode "a".'
            )
        upkeep = self._real.upkeep if self._real else self.upkeep
        return write() if upkeep is None else upkeep.room.with_room(write, size)

    def write_files(self, write: Callable[[], object], size: int = 0) -> None:
        """`with_room`, from any thread. For the files that a later `commit` will list."""
        threads.uninterrupted(partial(self.with_room, write, size))

    def reporting(self, remedy: str) -> AbstractContextManager[None]:
        """Turn the storage's own errors into ours."""
        return reporting(f"A commit to {self.log.backend.location} failed", remedy)

    def close(self) -> None:
        """Commit all that was added, and refuse more."""

        def flush_and_refuse() -> None:
            self.flush()  # What other threads have added since the caller's flush.
            self._is_closed = True
            self.flush()  # What a signal handler has added during that one.

        self.lock.run(flush_and_refuse)
        for table, appender in self.pending.appenders.items():
            # A stage reserves many more than it uses, which would leave a wide gap.
            if appender.episode_ids.is_wasteful and not self._is_abandoned:
                with contextlib.suppress(StorageError):  # The gap does no harm.
                    self.give_back_episode_ids(table)

    def refuse_adds(self, reason: str) -> None:
        """From now on, every add raises. What was added can still be flushed."""
        self._refusal = reason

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
        lifecycle.cancel_at_exit(self.flush)

    def _add(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self._is_closed:
            raise closed_error(self.log.backend.location)
        if self._refusal:
            raise StorageError(f"{self._refusal} This call added nothing.")
        if not self._is_flush_arranged() or self._has_kept_stages:
            self._has_kept_stages = False
            self.before_first_add()
            self._look_for_new_columns()
        while True:
            try:
                result = action(*arguments)
            except (
                CommitConflict
            ):  # The table got other columns, against which the input is checked.
                continue
            self.added()
            return result

    def _look_for_new_columns(self) -> None:
        """Before the first add since a flush, so that steps added after a change fit the table.

        On S3 that would hold up the add, so there such steps may be set aside.
        """
        known, backend = self.log.index, self.log.backend
        if self._real is None and not is_url(backend.location):
            with ignoring_os_errors():  # The commit reports them.
                newest = load_newest(backend, known)
                if any(t.schema != newest.table(name).schema for name, t in known.tables.items()):
                    self.log.refresh()

    def _report_set_aside(self, more: str = "") -> None:
        if self._unreported:
            # Atomic (see _runtime/atomic.py), so that each message is reported once.
            messages, self._unreported = self._unreported, []
            raise SetAsideError(" ".join(messages) + more)

    def _replace_pending(self, before: PendingWrites, draft: PendingWrites) -> bool:
        """Make `draft` the pending writes if they still are `before`, and return whether so."""
        # Atomic (see _runtime/atomic.py). `compare_and_set` would slow every add by some 7%.
        self.pending, is_done = (draft, True) if self.pending is before else (self.pending, False)
        return is_done

    def _flush_in_background(self, least_bytes: int = 0) -> None:
        try:
            known = len(self._unreported)
            self._flush(least_bytes, keeps_stages=self.is_repeatable)
            for message in self._unreported[known:]:  # No call may follow that would raise it.
                lifecycle.log.warning("%s", message)
        except Exception as error:  # The next add raises it.
            self._failure = error
            lifecycle.log.warning("A commit to %s failed: %s", self.log.backend.location, error)
            if self._flush_every is not None:
                delay = max(self._flush_every, _SHORTEST_RETRY)
                self._when_due.schedule(self._flush_in_background, delay)

    def _flush(self, least_bytes: int = 0, *, keeps_stages: bool = False) -> None:
        if self._is_abandoned:
            return
        # Earlier batches first, so that flushes which fail do not pile them up.
        self._store_all(self.pending.sealed)
        self.lock.run(self._seal, least_bytes, keeps_stages)
        self._store_all(self.pending.sealed)
        self._failure = None
        for action in list(self.after_flush.values()):
            action()
        self.lock.run(self._forget_landed)

    def _seal(self, least_bytes: int, keeps_stages: bool) -> None:
        pending = self.pending
        # A change for nothing would make an interrupted add begin again, at every flush of a timer.
        is_due = pending.size or pending.counts or self._is_flush_arranged()
        if is_due and pending.size >= least_bytes:
            self.change(PendingWrites.seal, self._step_committer, keeps_stages)
            if keeps_stages and any(appender.stage for appender in self.pending.appenders.values()):
                self._has_kept_stages = True
                self.added()  # A flush is still owed.

    def _forget_landed(self) -> None:
        if self.pending.sealed:
            self.change(PendingWrites.forget_landed)
        if not self._owes_a_flush():
            lifecycle.cancel_at_exit(self.flush)
            if self._owes_a_flush():  # A signal handler has just added something.
                lifecycle.call_at_exit(self.flush)

    def _owes_a_flush(self) -> bool:
        return bool(self.pending.sealed) or self._is_flush_arranged()

    def _is_flush_arranged(self) -> bool:
        """Whether `added` has been called since the last sealing."""
        return self._arranged_at == self.pending.seals

    def _flush_full_batches_soon(self) -> None:
        self._when_full.schedule(partial(self._flush_in_background, FULL_COMMIT_BYTES), 0)

    def _store_all(self, batches: Sequence[PendingCommit]) -> None:
        while not all(batch.has_landed for batch in batches):
            if self._commit_gate.is_held_here():  # As from a finalizer. It would wait for itself.
                raise reentry_error()
            try:
                self._worker.run(partial(self._commit_gate.run, self._store_each, batches))
                return
            except CommitConflict:
                self.rebase()
                batches = self.pending.sealed

    def _store_each(self, batches: Sequence[PendingCommit]) -> None:
        for batch in batches:
            if batch.has_landed or self._is_abandoned:
                continue
            try:
                if self._refuge is None:
                    self._store(batch)
                    continue
            except StrandedError as error:
                self.refuse_adds(str(error))
                self._refuge = _new_refuge(self.log.backend)
            self._unreported.append(f"{self._refusal} {self._refuge.take_in(batch)}")
            batch.has_landed = True

    def take_in(self, batch: PendingCommit) -> str:
        """Commit another writer's batch to this store, and say where its steps are."""
        targets = {table: target.set_aside("") for table, target in batch.targets.items()}
        self._store(PendingCommit(self._step_committer.begin(), batch.buffers, targets, {}, False))
        steps = sum(buffer.steps.count for buffer in batch.buffers.values())
        return f"{steps:,} unflushed steps are now in the store {self.log.backend.location}."

    def _store(self, batch: PendingCommit) -> None:
        """Raises `CommitConflict` if the batch needs a rebase first."""
        started = time.perf_counter()

        def write_and_commit(seen: Index, lead: int) -> tuple[Index, float]:
            """Return the index that holds the commit, and the time when the files were written."""
            try:
                # A repair trusts the newest file's columns, so none may have stale ones.
                if not batch.commit.is_in(seen):
                    tables = index_change.with_tables(batch, seen)
                    for table in batch.buffers.keys() - batch.written.keys():
                        self._write_segment(batch, table, tables, lead)
                written, change = time.perf_counter(), partial(self._with_batch, batch)
                index = self.with_room(partial(self._step_committer.finish, batch.commit, change))
            except BelowHorizon:
                batch.written.clear()
                raise
            except CommitConflict:
                self._discard_segments(batch)
                raise
            return index, written

        index, written = retry_with_new_names(self.log, write_and_commit)
        self._unreported += index_change.set_aside_messages(batch, self.log.backend.location)
        batch.has_landed = True
        self._last_commit_seconds = time.perf_counter() - written
        self.stats.commits += 1
        self.stats.commit_seconds += time.perf_counter() - started
        if self.upkeep is not None:
            self.upkeep.after_commit(index, busy=batch.is_full)

    def _with_batch(self, batch: PendingCommit, index: Index) -> Index:
        if self._fenced_tables([batch], index):
            raise CommitConflict
        return index_change.with_batch(batch, index)

    def _fenced_tables(self, batches: Sequence[PendingCommit], index: Index) -> list[str]:
        """Those that another run has, and for which these batches have uncommitted rows."""
        return [
            table
            for table, is_fenced in self.fences.items()
            if any(table in batch.buffers and not batch.commit.is_in(index) for batch in batches)
            and is_fenced(index)
        ]

    def _discard_segments(self, batch: PendingCommit) -> None:
        while batch.written:
            with ignoring_os_errors():  # A collection takes it later.
                self.log.backend.delete(batch.written.popitem()[1].file.name)

    def _write_segment(self, batch: PendingCommit, table: str, index: Index, lead: int) -> None:
        order = index.version, batch.commit.number
        flush = batch.commit.writer, batch.commit.number, len(batch.buffers)
        counted = index_change.with_counts(index, batch)
        about = encoding.SegmentOrigin(counted, table, order, flush, staged=self._real is not None)
        data, entry = encode_buffer(about, batch.buffers[table])
        entry = entry.renamed(names.new_segment(self.log.index.version + lead))
        try:
            self.with_room(partial(self.log.backend.write, entry.file.name, data), entry.file.size)
        except FileNotFoundError:  # Below the horizon it may be collected, and is written again.
            if names.version_seen(entry.file.name) >= self.log.refresh().horizon:
                raise
        batch.written[table] = entry


def _new_refuge(backend: Backend) -> Writer:
    """The writer of a new store inside this one, for steps that cannot join the store's history."""
    inner = backend.under(f"{names.DAMAGED}/unflushed-{names.unique()}")
    create_if_absent(inner)
    return Writer(Log(inner, load_newest(inner)), None)
