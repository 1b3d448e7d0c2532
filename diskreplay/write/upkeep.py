"""The compaction, paging and collection that writers do as they go."""

import collections
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from diskreplay._runtime import lifecycle, threads
from diskreplay.errors import CorruptionError
from diskreplay.storage import deletions, garbage_collection, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.early_deletion import Reclaimer
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index, TableState
from diskreplay.storage.log import Log
from diskreplay.write import compaction, disk_forecast, label_pruning
from diskreplay.write.disk_space import DiskSpaceKeeper

# The writer of every so many batches takes a turn, so that writers seldom do the same work.
COMMITS_PER_TURN = 8
# Larger merges wait while the writer is busy or closing, unless segments pile up.
_QUICK_RAW_BYTES = 64 << 20
_MANY_SEGMENTS = 256
_SECONDS_BEFORE_A_FORECAST = 2.0
_FAILURES_KEPT = 16


class Forecast(NamedTuple):
    """What the dropped files of all full tables will take, and the `room` there is for them."""

    bytes_per_second: float
    dropped_bytes: float
    room: int


class Upkeep:
    """Works in a thread of its own. A failure here loses nothing, so it is only logged.

    The user's thread does the logging: it may wait for this one from a signal handler, while it
    holds the lock of `logging`.
    """

    def __init__(self, log: Log, committer: Committer, grace: float) -> None:
        self.grace = grace
        self.room = DiskSpaceKeeper(log, self._failed)
        self.forecast: Forecast | None = None
        self._log = log
        self._committer = committer
        self._background = threads.Background()
        self._failures: collections.deque[str] = collections.deque(maxlen=_FAILURES_KEPT)
        self._is_due = self._is_busy = self._is_ending = self._is_cancelled = False
        self._is_forecast_due = False
        self._began = time.monotonic()
        self._next_forecast = self._began + _SECONDS_BEFORE_A_FORECAST
        self._sweep, self._swept_at = log.index.gc_version, self._began
        self._knows_sweep_time = False
        # By table: its deleted episodes and its segments when its labels were last pruned.
        self._pruned_at: dict[str, tuple[IdRanges, set[str]]] = {}

    def after_commit(self, index: Index, *, busy: bool) -> None:
        """After this writer's batch became `index`: take a turn, if it is this writer's."""
        self._is_busy = busy
        self._note_sweep(index)
        if index.batches % COMMITS_PER_TURN == 0 or self._is_sweep_overdue():
            self.request_turn(busy=busy)
        now = time.monotonic()
        if now >= self._next_forecast and any(map(_is_full, index.tables.values())):
            self._is_forecast_due, self._next_forecast = True, now + (now - self._began)
            self._background.schedule(self._work, 0)

    def after_edit(self, index: Index) -> None:
        """After a commit that added no steps became `index`, and may have dropped some."""
        if any(map(deletions.has_many_deleted_ranges, index.tables.values())):
            self.request_turn(busy=self._is_busy)

    def request_turn(self, *, busy: bool) -> None:
        """Take a turn soon."""
        self._is_due, self._is_busy = True, busy
        lifecycle.call_at_exit(self.finish)
        if not self._is_ending:
            self._background.schedule(self._work, 0)

    def log_failures(self) -> None:
        """Log what has failed since the last call. For the user's thread."""
        while True:
            try:
                message = self._failures.popleft()
            except IndexError:
                return
            lifecycle.log.warning("%s", message)

    def finish(self) -> None:
        """Do the quick part of what is due, and stop."""

        def last_turn() -> None:
            self._is_ending = True
            self._background.stop()
            self._take_turn()

        threads.uninterrupted(last_turn)
        self.log_failures()

    def cancel(self) -> None:
        """Stop, with nothing more written."""
        self._is_cancelled = True
        self.finish()

    def _work(self) -> None:
        if self._is_forecast_due:
            self._is_forecast_due = False
            self._attempt(self._make_forecast)
        self._take_turn()

    def _take_turn(self) -> None:
        if self._is_due and not self._is_cancelled:
            self._is_due = False
            # Apart, because a collection is needed most when the others fail on a full disk.
            for job in (self._tidy_tables, self._collect_if_due):
                self._attempt(job)
        if not self._is_due or self._is_cancelled:
            lifecycle.cancel_at_exit(self.finish)

    def _attempt(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        self._warn("Upkeep of %s failed: %s", self._log.backend.location, error)

    def _warn(self, message: str, *values: object) -> None:
        self._failures.append(message % values)

    def _tidy_tables(self) -> None:
        for table in self._log.index.tables:
            self._compact(table)
            paging.write_pages(self._log, self._committer, table)
            self._prune_labels(table)
        if any(map(deletions.has_many_deleted_ranges, self._log.index.tables.values())):
            self._committer.commit(deletions.without_needless_ids)

    def _compact(self, table: str) -> None:
        # Counted, because others' commits could keep this writer merging for good.
        for _ in range(COMMITS_PER_TURN):
            index = self._log.index
            state = index.table(table)
            can_wait = self._is_busy and len(state.segments) < _MANY_SEGMENTS
            run = compaction.next_due_merge(
                state, _QUICK_RAW_BYTES if can_wait or self._is_ending else math.inf
            )
            if not run or not self._has_room_to_merge(run):
                return
            is_quick = sum(entry.raw_bytes for entry in run) <= _QUICK_RAW_BYTES

            def pause(is_quick: bool = is_quick) -> None:
                if self._is_cancelled or (self._is_ending and not is_quick):
                    raise compaction.Cancelled

            try:
                if not compaction.merge(self._log, self._committer, index, table, run, pause):
                    return
            except compaction.Cancelled:
                return
            except CorruptionError as error:
                if error.file in self._log.refresh().files():
                    self._warn("Compaction is held up: %s", error)
                return

    def _prune_labels(self, table: str) -> None:
        """That reads all labels, so it waits for a deletion, or until half the segments are new."""
        index = self._log.index
        if not (state := index.table(table)).labels:
            return
        segments = {entry.file.name for entry in state.segments}
        deleted, known = self._pruned_at.get(table, (None, set()))
        if deleted == state.deleted and (
            state.capacity is None or 2 * len(known & segments) >= len(known)
        ):
            return
        may_be_live = label_pruning.in_listed_segments(state)
        try:
            pruned = label_pruning.pruned_files(self._log.backend, index, table, may_be_live)
        except CorruptionError as error:
            if error.file in self._log.refresh().files():
                self._warn("Pruning labels is held up: %s", error)
            return
        if label_pruning.commit(self._log, self._committer, index, table, pruned):
            self._pruned_at[table] = state.deleted, segments

    def _has_room_to_merge(self, run: compaction.AdjacentSegments) -> bool:
        """A merge can wait, so it must not take the space that the next commit needs."""
        size = sum(entry.size * entry.kept // max(entry.cost, 1) for entry in run)
        self.room.prepare(size)
        free = self._log.backend.free_bytes()
        return free is None or free >= 2 * size

    def _collect_if_due(self) -> None:
        index = self._log.index
        self._note_sweep(index)
        is_due = (
            index.version - index.gc_version >= garbage_collection.INDEXES_KEPT
            or self._is_sweep_overdue()
        )
        if not is_due and not self._knows_sweep_time:
            # Or writers that each live for a moment would never find a sweep overdue.
            ages = garbage_collection.index_ages(self._log.backend)
            age = next((ages[version] for version in ages if version >= index.gc_version), 0.0)
            self._swept_at, self._knows_sweep_time = time.monotonic() - age, True
            is_due = self._is_sweep_overdue()
        if is_due:
            self._swept_at, self._knows_sweep_time = time.monotonic(), True
            # A short grace is for readers. Staged files may be those of a running import.
            garbage_collection.collect_garbage(
                self._log,
                self._committer,
                self.grace,
                litter_grace=garbage_collection.GRACE_SECONDS,
                warn=self._warn,
            )
            self._sweep = self._log.index.gc_version

    def _note_sweep(self, index: Index) -> None:
        if index.gc_version > self._sweep:
            self._sweep, self._swept_at = index.gc_version, time.monotonic()
            self._knows_sweep_time = True

    def _is_sweep_overdue(self) -> bool:
        return time.monotonic() - self._swept_at >= garbage_collection.gc_interval(self.grace)

    def _make_forecast(self) -> None:
        backend, index = self._log.backend, self._log.index
        if (free := backend.free_bytes()) is None:
            return
        room = free + Reclaimer(self._log).dropped().bytes
        full = [
            (rate, index.table(name).disk_bytes)
            for name, rate in disk_forecast.measure(backend, index).items()
            if _is_full(index.table(name))
        ]
        if full:
            self.forecast = Forecast(
                sum(rate.per_second for rate, _ in full),
                sum(rate.dropped_bytes(size, self.grace) for rate, size in full),
                room,
            )


def _is_full(state: TableState) -> bool:
    return state.live == state.capacity
