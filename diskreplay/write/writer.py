"""Decides when a handle's added rows are committed: on `flush`, on a timer, when full, and at exit.

A flush has two steps, and works at any moment, even from a signal handler that has interrupted an
add or another flush:

1. *Seal*: move the rows added so far into a pending commit. This needs only the writer's lock,
   which a signal handler may enter again. All uncommitted rows are one immutable value, which
   `Writer.change` replaces whole, so the handler never sees half an add.
2. *Store*: write the segments and commit them. `CommitRunner` does that on another thread, and
   waits for nothing that the main thread may hold.

Rows that their table can no longer take, as after a change of its columns, are *set aside*: they
are stored in a new table or store, and the user's next add or flush raises `SetAsideError`.
"""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, TypeVar

from diskreplay._runtime import lifecycle, threads
from diskreplay._runtime.locks import SignalSafeLock
from diskreplay.errors import (
    SetAsideError,
    StorageError,
    closed_error,
    ignoring_os_errors,
    reading_index,
    reporting,
    storage_error,
)
from diskreplay.storage.commit import Change, CommitConflict, Committer
from diskreplay.storage.index import Index
from diskreplay.storage.locations import is_url
from diskreplay.storage.log import Log, load_newest
from diskreplay.write import ids, rebasing, writer_names
from diskreplay.write.appender import Appender
from diskreplay.write.commit_runner import CommitRunner, WriterStats
from diskreplay.write.pending import FULL_COMMIT_BYTES, PendingCommit, PendingWrites
from diskreplay.write.upkeep import Upkeep

__all__ = ["Writer", "WriterStats"]

T = TypeVar("T")

_SHORTEST_RETRY_SECONDS = 1.0
# The timer waits at least this many times as long as the last commit took. Commits are slow when
# many writers compete, and spacing them out is what lets the other writers through.
_PAUSE_PER_COMMIT_SECOND = 4
_NOTHING_ADDED = (
    "This call added nothing. Earlier steps are still buffered: mend the cause, then call flush()."
)


class Writer:
    """The writing half of an opened store. It commits the rows of all its tables together.

    Args:
        log: The store's versions, or a transaction's private ones.
        flush_every: The seconds from an add until a background flush; None for no timer.
        grace: The grace period of this writer's garbage collection, in seconds.
        real: For a transaction's writer, the writer of the real store. That one reserves the ids
            and makes room on the disk.

    Attributes:
        lock: Held for every change of `pending`. A thread that also needs the store reader's lock
            takes that one first.
        pending: All that is not committed yet. It may be read without the lock.
        upkeep: Background compaction and GC; None for a transaction.
        after_flush: By table, a function that each flush calls last. It creates a table that was
            opened with a capacity, but has had no add.
        before_first_add: Called before the first add after a flush. `store/signals.py` uses it to
            put back signal handlers that a framework has removed.
        fences: By table, a test of whether another training run has taken the table over in an
            index. Such a table is *fenced*, and this writer's rows for it are set aside.
        is_repeatable: Whether the stored order of steps must not depend on timing. Closing a stage
            regroups the steps of interleaved streams, and so decides their order. If this is set,
            background flushes leave the stages open, and only adds and `flush` close them.
        serves_replay_buffer: Whether it writes for a training library's replay buffer. The index
            then tracks the training run, so the writer's name need not identify its process.
    """

    def __init__(
        self, log: Log, flush_every: float | None, grace: float = 0.0, real: "Writer | None" = None
    ) -> None:
        self.log = log
        self.lock = SignalSafeLock()
        self.pending = PendingWrites()
        self.after_flush: dict[str, Callable[[], None]] = {}
        self.before_first_add: Callable[[], None] = lambda: None
        self.is_repeatable = False
        self.serves_replay_buffer = False
        self._real_writer = real
        self._flush_every = flush_every
        # Makes all commits that add no steps. The runner has a committer of its own.
        self._committer = Committer(log)
        self.upkeep: Upkeep | None = None if real else Upkeep(log, self._committer, grace)
        store_upkeep = real.upkeep if real else self.upkeep
        self._runner = CommitRunner(log, store_upkeep, is_transaction=real is not None)
        self.fences = self._runner.fences
        self.stats = self._runner.stats
        # Two background threads: for the timer, and for commits that are full before it rings.
        self._timed_flush = threads.Background()
        self._full_flush = threads.Background()
        # The value of `pending.seal_count` when `arrange_flush` last arranged a flush.
        self._flush_arranged_at = -1
        # Whether the last sealing left stages open, and no add has come since.
        self._has_kept_stages = False
        # The error of a failed background flush, until an add raises it or a flush succeeds.
        self._background_error: Exception | None = None
        self._is_in_change = False
        self._is_closed = False

    @property
    def id(self) -> str:
        """The key under which `Index.writers` notes this writer's last commit of steps."""
        return self._runner.committer.id

    @property
    def is_closed(self) -> bool:
        """Whether `close` has made it refuse all further adds."""
        return self._is_closed

    def new_appender_name(self) -> str:
        """Return the name that the index will keep with a new appender's reservations of ids.

        The name tells other handles what kind of writer has added to the table. See `writer_names`.
        """
        if self._real_writer is not None:
            return writer_names.for_draft()  # Stored names call a transaction a draft.
        if self.serves_replay_buffer:
            return writer_names.for_buffer()
        return writer_names.for_collector(self)

    # Adding

    def add(self, action: Callable[..., T], *arguments: Any) -> T:
        """Run one add: call `action` with the lock, and arrange for a flush to follow.

        `action` checks the input and calls `change`. If it raises `CommitConflict`, because the
        table's schema has changed, it is called again.

        Before that, this raises the error of a failed background flush, and any message about steps
        that were set aside. If the unsealed rows fill a commit, it also waits until the earlier
        commits have landed, which bounds the memory of a writer that is faster than its storage.
        """
        error = self._background_error
        if error is not None:
            self._background_error = None
            what = f"A background commit to {self.log.backend.location} failed"
            raise storage_error(error, what, _NOTHING_ADDED)
        if self._runner.unreported_messages:
            self._raise_if_set_aside(" This call added nothing.")
        pending = self.pending
        if pending.unsealed_bytes >= FULL_COMMIT_BYTES:
            start_time = time.perf_counter()
            with self.reporting(_NOTHING_ADDED):
                # Only the earlier commits, even if another thread seals the full one meanwhile.
                self._store_commits(pending.commits)
            self.lock.run(self._seal, FULL_COMMIT_BYTES, self.is_repeatable)
            self._schedule_full_flush()
            self.stats.wait_seconds += time.perf_counter() - start_time
        result: T = self.lock.run(self._add_with_lock, action, arguments)
        return result

    def count(self, increments: Mapping[str, int]) -> None:
        """Add to the store's counters, in the same commit as the rows added so far."""
        self.lock.run(self._add_with_lock, self.change, (PendingWrites.add_counts, increments))

    def change(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` on a draft of `pending`, then make the draft `pending`. Hold the lock.

        If `action` raises, `pending` stays as it was. If a signal handler has changed `pending`
        meanwhile, the draft is dropped, and `action` is called again on a new one.
        """
        is_nested = self._is_in_change
        try:
            self._is_in_change = True
            while True:
                before = self.pending
                # A nested change needs arrays of its own, because the change that it interrupts
                # will go on writing into the shared arrays.
                draft = before.draft(own_arrays=is_nested)
                result = action(draft, *arguments)
                if self._replace_pending(before, draft):
                    return result
        finally:
            self._is_in_change = is_nested

    def arrange_flush(self) -> None:
        """Make sure that what is pending gets flushed, by the timer or at exit. Hold the lock."""
        pending = self.pending
        if pending.unsealed_bytes >= FULL_COMMIT_BYTES:
            self._schedule_full_flush()
        if self._is_flush_arranged():
            return
        if lifecycle.has_exited():  # The exit handlers have run, so nothing would flush later.
            self.flush()
            return
        lifecycle.call_at_exit(self.flush)
        if self._flush_every is not None:
            least_pause = _PAUSE_PER_COMMIT_SECOND * self._runner.last_commit_seconds
            self._timed_flush.schedule(
                self._flush_in_background, max(self._flush_every, least_pause)
            )
        self._flush_arranged_at = pending.seal_count

    def rebase(self) -> None:
        """Make the unflushed rows fit the newest version that the handle has seen.

        If another training run has taken a table over, the pending commits' rows for that table are
        set aside. `rebasing` then deals with deleted episodes, restores and changed columns.
        """
        fenced = self._runner.fenced_tables(self.pending.commits, self.log.index)
        if fenced:
            cause = "another run took their table over"
            self.lock.run(self.change, PendingWrites.set_aside, fenced, self.log.index, cause)
        if rebasing.is_due(self.pending, self.log.index):
            self.lock.run(self.change, rebasing.rebase, self.log, self._runner.committer)

    def forget_stages(self) -> None:
        """Close all stages, and give the next ones the lane length that a new writer starts with.

        The lane length normally adapts to the last stage, and affects the stored order of
        interleaved streams. Call this after saving or restoring a state, so that the same adds are
        stored in the same order in each run that goes on from that state.
        """
        for table in self.pending.appenders:
            self.lock.run(self.change, PendingWrites.update_appender, table, Appender.forget_stages)

    def _add_with_lock(self, action: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if self._is_closed:
            raise closed_error(self.log.backend.location)
        if self._runner.refusal_reason:
            raise StorageError(f"{self._runner.refusal_reason} This call added nothing.")
        is_first_since_flush = not self._is_flush_arranged() or self._has_kept_stages
        if is_first_since_flush:
            self._has_kept_stages = False
            self.before_first_add()
            self._refresh_if_schema_changed()
        while True:
            try:
                result = action(*arguments)
            except CommitConflict:
                continue  # The table has a new schema, so check the input again.
            self.arrange_flush()
            return result

    def _refresh_if_schema_changed(self) -> None:
        """Move to the newest version if another handle has changed a table's schema.

        Steps that are added after such a change are then checked against the new schema. On S3 the
        request would hold up the add, so it is skipped, and such steps may be set aside later.
        """
        current, backend = self.log.index, self.log.backend
        if self._real_writer is None and not is_url(backend.location):
            with ignoring_os_errors():  # The commit will report a failing storage.
                newest = load_newest(backend, current)
                tables = current.tables.items()
                if any(state.schema != newest.table(name).schema for name, state in tables):
                    self.log.refresh()

    def _replace_pending(self, before: PendingWrites, draft: PendingWrites) -> bool:
        """Set `pending` to `draft` if it still is `before`, and return whether it was."""
        # Atomic (see _runtime/atomic.py). `compare_and_set` would slow every add by some 7%.
        self.pending, is_done = (draft, True) if self.pending is before else (self.pending, False)
        return is_done

    # Flushing

    def flush(self) -> None:
        """Commit all that was added before this call.

        Raises `SetAsideError` afterwards if some steps had to be stored in another table or store.
        """
        with self.reporting("The steps are still buffered: mend the cause, then flush() again."):
            self._flush()
        self._raise_if_set_aside()

    def _flush(self, least_bytes: int = 0, *, keeps_stages: bool = False) -> None:
        """Seal the unsealed rows, if they have `least_bytes`, and store all pending commits.

        With `keeps_stages`, staged steps are left for a later flush: see `is_repeatable`.
        """
        if self._runner.is_abandoned:
            return
        # Store the earlier commits before sealing, or every failing flush would add another.
        self._store_commits(self.pending.commits)
        self.lock.run(self._seal, least_bytes, keeps_stages)
        self._store_commits(self.pending.commits)
        self._background_error = None
        for action in list(self.after_flush.values()):
            action()
        self.lock.run(self._forget_landed)

    def _flush_in_background(self, least_bytes: int = 0) -> None:
        """Flush, and log what `flush` would raise. After an error, the timer tries again."""
        try:
            old_count = len(self._runner.unreported_messages)
            self._flush(least_bytes, keeps_stages=self.is_repeatable)
            # Log the new messages too, since the user may make no further call that raises them.
            for message in self._runner.unreported_messages[old_count:]:
                lifecycle.log.warning("%s", message)
        except Exception as error:
            self._background_error = error
            lifecycle.log.warning("A commit to %s failed: %s", self.log.backend.location, error)
            if self._flush_every is not None:
                delay = max(self._flush_every, _SHORTEST_RETRY_SECONDS)
                self._timed_flush.schedule(self._flush_in_background, delay)

    def _schedule_full_flush(self) -> None:
        """Begin a background flush now, which seals only rows that fill a commit."""
        self._full_flush.schedule(partial(self._flush_in_background, FULL_COMMIT_BYTES), 0)

    def _seal(self, least_bytes: int, keeps_stages: bool) -> None:
        """Make a pending commit of the unsealed rows if they have `least_bytes`. Hold the lock."""
        pending = self.pending
        # Make no change if there is nothing to seal. Every change makes an interrupted add begin
        # again, so a signal handler that flushes often could keep that add from finishing.
        # An arranged flush counts, because stages that were kept are not in `unsealed_bytes`, and
        # because only a sealing ends the arrangement.
        has_work = pending.unsealed_bytes or pending.counts or self._is_flush_arranged()
        if has_work and pending.unsealed_bytes >= least_bytes:
            self.change(PendingWrites.seal, self._runner.committer, keeps_stages)
            if keeps_stages and any(appender.stage for appender in self.pending.appenders.values()):
                self._has_kept_stages = True
                self.arrange_flush()  # The staged steps still need one.

    def _store_commits(self, commits: Sequence[PendingCommit]) -> None:
        """Return once `commits` have landed. If their rows no longer fit, rebase and try again."""
        while not all(commit.has_landed for commit in commits):
            try:
                self._runner.store(commits)
                return
            except CommitConflict:
                self.rebase()
                commits = self.pending.commits  # The rebase has replaced them.

    def _forget_landed(self) -> None:
        """Free the landed commits, and cancel the flush at exit if none is owed. Hold the lock."""
        if self.pending.commits:
            self.change(PendingWrites.forget_landed)
        if not self._owes_a_flush():
            lifecycle.cancel_at_exit(self.flush)
            if self._owes_a_flush():  # A signal handler has just added something.
                lifecycle.call_at_exit(self.flush)

    def _owes_a_flush(self) -> bool:
        return bool(self.pending.commits) or self._is_flush_arranged()

    def _is_flush_arranged(self) -> bool:
        """Whether `arrange_flush` has been called since the last sealing."""
        return self._flush_arranged_at == self.pending.seal_count

    def _raise_if_set_aside(self, suffix: str = "") -> None:
        """Raise the messages about set-aside steps that the user has not been given yet."""
        runner = self._runner
        if runner.unreported_messages:
            # Atomic (see _runtime/atomic.py), so that each message is reported once.
            messages, runner.unreported_messages = runner.unreported_messages, []
            raise SetAsideError(" ".join(messages) + suffix)

    # Commits that add no steps, and their files

    def commit(self, change: Change) -> Index:
        """Commit a change that adds no steps, and return an index that contains it.

        `change` may be called on another thread, and so must not take the writer's lock.
        """
        with self.reporting("It may have landed: call refresh() to see."):
            return self.commit_unwrapped(change)

    def commit_unwrapped(self, change: Change) -> Index:
        """Like `commit`, but leave the storage's errors for the caller to wrap with `reporting`."""
        commit = partial(self._committer.commit, change, self._runner.with_room)
        return threads.uninterrupted(commit)

    def flush_and_commit(self, change: Change) -> Index:
        """Flush and then `commit`, with no other thread's add in between."""

        def run_both() -> Index:
            self.flush()
            return self.commit(change)

        return self.lock.run(run_both)

    def commit_ids(self, change: Change, remedy: str = _NOTHING_ADDED) -> Index:
        """Commit a change of the id counters. A transaction makes it in the real store."""
        with self.reporting(remedy):
            return (self._real_writer or self).commit_unwrapped(change)

    def give_back_episode_ids(self, table: str) -> None:
        """Return the table's unused episode ids, so that the next writer's follow without a gap."""
        if table in self.pending.appenders:
            unused = self.lock.run(
                self.change, PendingWrites.update_appender, table, Appender.give_up_episode_ids
            )
            commit = partial(self.commit_ids, remedy="All steps are stored.")
            ids.give_back_episodes(commit, table, unused)

    def with_room(self, write: Callable[[], T], size: int = 0) -> T:
        """Call `write`, which writes `size` bytes (0 if unknown). Not for the main thread.

        If the disk is full, this deletes evicted and merged segments before their grace period
        ends, and calls `write` again.
        """
        return self._runner.with_room(write, size)

    def write_files(self, write: Callable[[], object], size: int = 0) -> None:
        """Like `with_room`, but for any thread. Use it for files that a later commit will list."""
        threads.uninterrupted(partial(self._runner.with_room, write, size))

    def refresh(self) -> None:
        """Move to the store's newest version."""
        with reading_index(self.log.backend.location):
            self.log.refresh()

    def reporting(self, remedy: str) -> AbstractContextManager[None]:
        """Return a context that turns the storage's errors into ours, with `remedy` as advice."""
        return reporting(f"A commit to {self.log.backend.location} failed", remedy)

    # Ending

    def refuse_adds(self, reason: str) -> None:
        """Make every later add raise with this reason. Earlier rows can still be flushed."""
        self._runner.refusal_reason = reason

    def close(self) -> None:
        """Commit all that was added, and refuse further adds."""

        def flush_and_refuse() -> None:
            self.flush()  # Commits what other threads have added since the caller's flush.
            self._is_closed = True
            self.flush()  # Commits what a signal handler has added during the flush above.

        self.lock.run(flush_and_refuse)
        for table, appender in self.pending.appenders.items():
            # A stage reserves far more episode ids than it uses, which would leave a wide gap.
            if appender.episode_ids.is_wasteful and not self._runner.is_abandoned:
                with contextlib.suppress(StorageError):  # The gap does no harm.
                    self.give_back_episode_ids(table)

    def stop(self) -> None:
        """End the background work, and wait for it. Do not hold the lock, which that work needs."""
        self._timed_flush.stop()
        self._full_flush.stop()
        self._runner.stop()
        if self.upkeep is not None:
            self.upkeep.finish()

    def abandon(self) -> None:
        """Flush nothing more, not even at exit, because the files are about to be removed."""
        self._runner.abandon()
        if self.upkeep is not None:
            self.upkeep.cancel()
        lifecycle.cancel_at_exit(self.flush)
