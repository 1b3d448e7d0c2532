"""Stores pending commits: writes a segment file for each table, then commits the next index.

This is the slow half of a flush. It runs on a worker thread under the *commit lock*, and needs
nothing that the main thread may hold: not the writer's lock, and not the lock of `logging`. So a
signal handler can wait for it, whatever call the signal has interrupted.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from diskreplay._runtime import threads
from diskreplay._runtime.locks import SignalSafeLock, reentry_error
from diskreplay.errors import ReadOnlyError, StrandedError, ignoring_os_errors
from diskreplay.memtable.encoding import encode_buffer
from diskreplay.segment import encoding
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.commit import BelowHorizon, CommitConflict, Committer, retry_with_new_names
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log, create_if_absent, load_newest
from diskreplay.write import index_change
from diskreplay.write.pending import PendingCommit
from diskreplay.write.upkeep import Upkeep

T = TypeVar("T")


@dataclass
class WriterStats:
    """What a writer has done so far. Each field is a public key of `Store.stats`.

    Attributes:
        commits: How many pending commits it has stored.
        commit_seconds: The time that took, including encoding and writing their segments.
        wait_seconds: The time for which adds have waited because the commits could not keep up.
    """

    commits: int = 0
    commit_seconds: float = 0.0
    wait_seconds: float = 0.0


class CommitRunner:
    """Stores the pending commits of one `Writer`, one at a time and in order.

    `upkeep` is that of the store. If `is_transaction`, the commits go to a transaction's private
    log, so they use `upkeep` only to make room on the disk, and start no compaction or GC.

    Attributes:
        committer: Numbers the pending commits. It makes no other commits: an index that has a
            committer's commit counts as having all its earlier ones, so a later commit of another
            kind would make a failed pending commit look as if it had landed.
        fences: By table, a test of whether another training run has taken the table over in an
            index. Such a table is *fenced*: this writer's rows must be set aside instead.
        unreported_messages: Messages that say where steps were set aside. The user's next add or
            flush raises them.
        refusal_reason: If not empty, why the writer takes no more adds.
        last_commit_seconds: How long the last commit took, without writing its segments.
        is_abandoned: Whether `abandon` was called.
    """

    def __init__(self, log: Log, upkeep: Upkeep | None, *, is_transaction: bool = False) -> None:
        self.committer = Committer(log)
        self.fences: dict[str, Callable[[Index], bool]] = {}
        self.unreported_messages: list[str] = []
        self.refusal_reason = ""
        self.stats = WriterStats()
        self.last_commit_seconds = 0.0
        self.is_abandoned = False
        self._log = log
        self._upkeep = upkeep
        self._is_transaction = is_transaction
        self._process_id = os.getpid()
        self._commit_lock = SignalSafeLock()
        self._worker = threads.Worker()
        # Once no commit can go to the store any more, this stores them in a new one.
        self._rescue_runner: CommitRunner | None = None

    def store(self, commits: Sequence[PendingCommit]) -> None:
        """Store those of `commits` that have not landed, on the worker thread, and wait for that.

        Raises `CommitConflict` at the first commit whose rows need a rebase. After any error, the
        call can be repeated, and no commit lands twice.
        """
        # As when a finalizer flushes in the middle of a commit. It would wait for itself.
        if self._commit_lock.is_held_here():
            raise reentry_error()
        self._worker.run(partial(self._commit_lock.run, self._store_in_order, commits))

    def fenced_tables(self, commits: Sequence[PendingCommit], index: Index) -> list[str]:
        """Return the tables that are fenced in `index`, and have uncommitted rows in `commits`."""
        return [
            table
            for table, is_fenced in self.fences.items()
            if any(
                table in pending.buffers and not pending.commit.is_in(index) for pending in commits
            )
            and is_fenced(index)
        ]

    def with_room(self, write: Callable[[], T], size: int = 0) -> T:
        """Call `write`; if the disk is full, delete dropped files and call it again.

        It also keeps a forked child from writing. `size` is the number of bytes to be written, if
        known. Do not call it on the main thread.
        """
        if os.getpid() != self._process_id:  # A child may go on with the call it was forked in.
            raise ReadOnlyError(
                f"Only the process that added these steps to {self._log.backend.location} commits "
                'them, and this is a fork of it. Open the store in this process with mode "a".'
            )
        return write() if self._upkeep is None else self._upkeep.disk_space.with_room(write, size)

    def abandon(self) -> None:
        """Begin no more commits, and wait for a commit that has already begun."""
        self.is_abandoned = True
        self._commit_lock.run(lambda: None)

    def stop(self) -> None:
        """Let the worker thread end as soon as it is idle."""
        self._worker.stop()

    def rescue(self, foreign: PendingCommit) -> str:
        """Store another store's pending commit in this store. Returns a message that says so."""
        # The tables keep their names. The cause is empty, since the result is the only message.
        targets = {table: target.for_set_aside("") for table, target in foreign.targets.items()}
        self._store_one(
            PendingCommit(
                self.committer.begin(), foreign.buffers, targets, counts={}, is_full=False
            )
        )
        steps = sum(buffer.steps.count for buffer in foreign.buffers.values())
        return f"{steps:,} unflushed steps are now in the store {self._log.backend.location}."

    def _store_in_order(self, commits: Sequence[PendingCommit]) -> None:
        """Store each commit in the store, or in a rescue store once this writer is stranded.

        A writer is stranded if the store was replaced by one with another history, or if the index
        no longer tells whether a commit has landed. It then refuses all further adds.
        """
        for pending in commits:
            if pending.has_landed or self.is_abandoned:
                continue
            if self._rescue_runner is None:
                try:
                    self._store_one(pending)
                    continue
                except StrandedError as error:
                    self.refusal_reason = str(error)
                    self._rescue_runner = _create_rescue_store(self._log.backend)
            where = self._rescue_runner.rescue(pending)
            self.unreported_messages.append(f"{self.refusal_reason} {where}")
            pending.has_landed = True

    def _store_one(self, pending: PendingCommit) -> None:
        """Write the commit's segments and commit them. Raises `CommitConflict` like `store`."""
        start_time = time.perf_counter()

        def write_and_commit(seen: Index, lead: int) -> tuple[Index, float]:
            """Return the index that holds the commit, and the time when the files were written."""
            try:
                if not pending.commit.is_in(seen):
                    # This raises before any file is written if the schema has changed. A repair
                    # trusts the schema in the newest file, so no file may have an outdated one.
                    with_tables = index_change.with_target_tables(pending, seen)
                    for table in pending.buffers.keys() - pending.written_segments.keys():
                        self._write_segment(pending, table, with_tables, lead)
                written_time = time.perf_counter()
                change = partial(self._with_commit_unless_fenced, pending)
                index = self.with_room(partial(self.committer.finish, pending.commit, change))
            except BelowHorizon:  # GC may have deleted the files, so the retry writes new ones.
                pending.written_segments.clear()
                raise
            except CommitConflict:
                self._discard_segments(pending)
                raise
            return index, written_time

        index, written_time = retry_with_new_names(self._log, write_and_commit)
        messages = _set_aside_messages(pending, self._log.backend.location)
        self.unreported_messages.extend(messages)
        pending.has_landed = True
        self.last_commit_seconds = time.perf_counter() - written_time
        self.stats.commits += 1
        self.stats.commit_seconds += time.perf_counter() - start_time
        if self._upkeep is not None and not self._is_transaction:
            self._upkeep.after_commit(index, busy=pending.is_full)

    def _with_commit_unless_fenced(self, pending: PendingCommit, index: Index) -> Index:
        if self.fenced_tables([pending], index):
            raise CommitConflict
        return index_change.with_commit(pending, index)

    def _write_segment(self, pending: PendingCommit, table: str, index: Index, lead: int) -> None:
        """Encode and write one table's buffer, and note the file in `pending.written_segments`.

        The file is named for the version `lead` ahead of the newest: see `retry_with_new_names`.
        """
        # If the index is lost, a repair sorts segments by `order`, and tells by `flush` whether all
        # the segments of a commit are there. `staged` marks a transaction, not a memtable's stage.
        order = index.version, pending.commit.number
        flush = pending.commit.writer, pending.commit.number, len(pending.buffers)
        with_counts = index_change.with_counts(pending, index)
        origin = encoding.SegmentOrigin(
            with_counts, table, order, flush, staged=self._is_transaction
        )
        data, segment = encode_buffer(origin, pending.buffers[table])
        segment = segment.renamed(names.new_segment(self._log.index.version + lead))
        name = segment.file.name
        try:
            self.with_room(partial(self._log.backend.write, name, data), segment.file.size)
        except FileNotFoundError:
            # GC may delete a file below its horizon while it is being written. The commit will then
            # raise `BelowHorizon`, and the segment is written again.
            if names.version_seen(name) >= self._log.refresh().horizon:
                raise
        pending.written_segments[table] = segment

    def _discard_segments(self, pending: PendingCommit) -> None:
        """Delete the files that were written for a commit whose rows have to change."""
        while pending.written_segments:
            _, segment = pending.written_segments.popitem()
            with ignoring_os_errors():  # GC will delete the file later.
                self._log.backend.delete(segment.file.name)


def _set_aside_messages(pending: PendingCommit, location: str) -> list[str]:
    """Return a message for each table of set-aside steps, which tells the user where they are."""
    return [
        f"{pending.buffers[table].steps.count:,} steps were not flushed yet when "
        f"{target.set_aside_cause}, and no longer fit there. They are stored in table {table!r} of "
        f"{location}: read them with store.table(name), and add them again as they should be."
        for table, target in pending.targets.items()
        if target.set_aside_cause and pending.buffers[table].steps.count
    ]


def _create_rescue_store(backend: Backend) -> CommitRunner:
    """Create a store under `damaged/`, for steps that cannot join the history of the real store."""
    inner = backend.under(f"{names.DAMAGED}/unflushed-{names.unique()}")
    create_if_absent(inner)
    log = Log(inner, load_newest(inner))
    return CommitRunner(log, Upkeep(log, Committer(log), grace=0.0))
