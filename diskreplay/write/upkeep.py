"""The upkeep that writers do in the background: compaction, paging and garbage collection (GC).

No process is in charge of a store, so its writers take turns. A *turn* merges small segments, moves
old parts of each table's segment list into page files, prunes labels and the list of deleted
episodes, and then collects garbage if that is due. `Index.batches` counts all writers' commits that
added or changed steps. A writer takes a turn when its flush brings that count to a multiple of
`COMMITS_PER_TURN`, or when GC is overdue.
"""

import collections
import math
import time
from collections.abc import Callable
from functools import partial

from diskreplay._runtime import lifecycle, threads
from diskreplay.errors import CorruptionError
from diskreplay.storage import deletions, garbage_collection, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.id_ranges import IdRanges
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.write import compaction, disk_forecast, label_pruning
from diskreplay.write.disk_forecast import DiskForecast
from diskreplay.write.disk_space import DiskSpaceKeeper

# Only the writer of every so many flushes takes a turn, so that two seldom do the same work.
COMMITS_PER_TURN = 8
# A merge of more raw bytes than this is put off while the writer is closing. It is also put off
# while the writer is busy, unless the table has `_MANY_SEGMENTS`.
_QUICK_MERGE_RAW_BYTES = 64 << 20
_MANY_SEGMENTS = 256
_SECONDS_BEFORE_FIRST_FORECAST = 2.0
_FAILURES_KEPT = 16
# Pruning this many bytes of label files takes about as long as the commit of a deletion.
_LABEL_BYTES_PRUNED_PER_DELETION = 16 << 10


class Upkeep:
    """One writer's upkeep, which runs in a thread of its own.

    A failure here loses no data, so it is only logged. The message is queued, and the user's thread
    logs it in `log_failures`. This thread must not log: a signal handler may be waiting for it
    while the main thread holds the lock of `logging`.

    Attributes:
        grace: The seconds for which GC keeps a file after the last index that listed it.
        disk_space: Deletes such files sooner when the disk is short of space.
        forecast: The latest prediction of the disk that those files will take, if there is one.
    """

    def __init__(self, log: Log, committer: Committer, grace: float) -> None:
        self.grace = grace
        self.disk_space = DiskSpaceKeeper(log, self._queue_failure)
        self.forecast: DiskForecast | None = None
        self._log = log
        self._committer = committer
        self._background = threads.Background()
        self._unlogged_failures: collections.deque[str] = collections.deque(maxlen=_FAILURES_KEPT)
        self._is_turn_due = False
        # Whether the writer is adding so fast that a large merge would slow it down.
        self._is_busy = False
        self._is_finishing = False
        self._is_cancelled = False
        self._start_time = time.monotonic()
        self._is_forecast_due = False
        self._next_forecast_time = self._start_time + _SECONDS_BEFORE_FIRST_FORECAST
        # The version and the time of the last GC by any writer. Until the time is known, the start
        # of this writer stands in for it.
        self._last_gc_version = log.index.gc_version
        self._last_gc_time = self._start_time
        self._is_gc_time_known = False
        # By table: its count of deleted ids and its segments' names when its labels were pruned.
        self._state_at_last_pruning: dict[str, tuple[int, set[str]]] = {}

    def after_commit(self, index: Index, *, busy: bool) -> None:
        """Schedule the work that is due now that this writer has committed `index`.

        `busy` says that the writer is adding so fast that large merges should wait.
        """
        self._is_busy = busy
        self._note_last_gc(index)
        if index.batches % COMMITS_PER_TURN == 0 or self._is_gc_overdue():
            self.request_turn(busy=busy)
        now = time.monotonic()
        if now >= self._next_forecast_time and any(
            map(disk_forecast.is_full, index.tables.values())
        ):
            self._is_forecast_due = True
            # A forecast reads many index files, so the time between two of them keeps doubling.
            self._next_forecast_time = now + (now - self._start_time)
            self._background.schedule(self._do_due_work, 0)

    def after_edit(self, index: Index) -> None:
        """After an edit that drops steps, request a turn if a table lists many deleted episodes."""
        if any(map(deletions.has_many_deleted_ranges, index.tables.values())):
            self.request_turn(busy=self._is_busy)

    def request_turn(self, *, busy: bool) -> None:
        """Take a turn soon in the background, or else when the writer closes or Python exits."""
        self._is_turn_due = True
        self._is_busy = busy
        lifecycle.call_at_exit(self.finish)
        if not self._is_finishing:
            self._background.schedule(self._do_due_work, 0)

    def log_failures(self) -> None:
        """Log the failures since the last call. Call it on the user's thread."""
        while True:
            try:
                message = self._unlogged_failures.popleft()
            except IndexError:
                return
            lifecycle.log.warning("%s", message)

    def finish(self) -> None:
        """Stop the background thread, and take a turn that is still due, without large merges."""

        def take_last_turn() -> None:
            self._is_finishing = True
            self._background.stop()
            self._take_turn_if_due()

        threads.uninterrupted(take_last_turn)
        self.log_failures()

    def cancel(self) -> None:
        """Abandon a running merge, and stop. Nothing more is written after this returns."""
        self._is_cancelled = True
        self.finish()

    def _do_due_work(self) -> None:
        if self._is_forecast_due:
            self._is_forecast_due = False
            self._run_job(self._update_forecast)
        self._take_turn_if_due()

    def _take_turn_if_due(self) -> None:
        if self._is_turn_due and not self._is_cancelled:
            self._is_turn_due = False
            # Two separate jobs, because GC is needed most when the first fails on a full disk.
            self._run_job(self._tidy_tables)
            self._run_job(self._collect_garbage_if_due)
        # Another turn may have been requested meanwhile, and must then still happen at exit.
        if not self._is_turn_due or self._is_cancelled:
            lifecycle.cancel_at_exit(self.finish)

    def _run_job(self, job: Callable[[], None]) -> None:
        """Call `job`, and queue its error for the log instead of raising it."""
        try:
            job()
        except Exception as error:
            self._queue_failure(error)

    def _queue_failure(self, error: Exception) -> None:
        self._queue_warning("Upkeep of %s failed: %s", self._log.backend.location, error)

    def _queue_warning(self, message: str, *values: object) -> None:
        self._unlogged_failures.append(message % values)

    def _tidy_tables(self) -> None:
        """Do all of a turn except GC."""
        pruned = {}
        for table in self._log.index.tables:
            self._compact(table)
            paging.write_pages(self._log, self._committer, table)
            pruned[table] = self._prune_labels_if_due(table)
        if any(map(deletions.has_many_deleted_ranges, self._log.index.tables.values())):
            self._committer.commit(partial(deletions.without_needless_ids, pruned=pruned))

    def _compact(self, table: str) -> None:
        """Do the table's due merges, until none is left or one cannot be done now."""
        # At most one merge for each commit between two turns. Without a limit, other writers'
        # commits could keep this writer merging forever.
        for _ in range(COMMITS_PER_TURN):
            index = self._log.index
            state = index.table(table)
            can_wait = self._is_busy and len(state.segments) < _MANY_SEGMENTS
            most_raw_bytes = _QUICK_MERGE_RAW_BYTES if can_wait or self._is_finishing else math.inf
            inputs = compaction.next_due_merge(state, most_raw_bytes)
            if not inputs or not self._make_room_for_merge(inputs):
                return
            is_quick = sum(segment.raw_bytes for segment in inputs) <= _QUICK_MERGE_RAW_BYTES
            check = partial(self._check_merge_cancelled, is_quick=is_quick)
            try:
                if not compaction.merge(self._log, self._committer, index, table, inputs, check):
                    return  # Another commit has made the merged segment out of date.
            except compaction.MergeCancelled:
                return
            except CorruptionError as error:
                if self._is_still_listed(error):
                    self._queue_warning("Compaction is held up: %s", error)
                return

    def _check_merge_cancelled(self, *, is_quick: bool) -> None:
        """End the running merge after `cancel`, or after `finish` if the merge is a large one."""
        if self._is_cancelled or (self._is_finishing and not is_quick):
            raise compaction.MergeCancelled

    def _is_still_listed(self, error: CorruptionError) -> bool:
        """Whether the newest index lists the unreadable file. If not, GC may have deleted it."""
        return error.file in self._log.refresh().files()

    def _make_room_for_merge(self, inputs: compaction.AdjacentSegments) -> bool:
        """Free space for the merged segment if need be, and return whether there is enough.

        A merge can wait, so it must not take the space that the next commit needs.
        """
        # `kept / cost` is the share of a segment that was not deleted. Evicted steps count too.
        size = sum(segment.size * segment.kept // max(segment.cost, 1) for segment in inputs)
        self.disk_space.make_room(size)
        free_bytes = self._log.backend.free_bytes()
        return free_bytes is None or free_bytes >= 2 * size

    def _prune_labels_if_due(self, table: str) -> IdRanges:
        """Remove the labels of deleted and evicted episodes, and those that later ones replace.

        Pruning reads all label files. So it waits until episodes were deleted, the more of them the
        larger the files are; or, in a table with a capacity, until more than half of the segments
        of last time are gone. It never waits beyond the forgetting of deleted ids, after which an
        episode that was labelled while unfinished would pass for evicted, and keep its labels.

        Returns the deleted ids that it has left without labels.
        """
        index = self._log.index
        state = index.table(table)
        if not state.labels:
            return state.deleted
        segment_names = {segment.file.name for segment in state.segments}
        old_count, old_names = self._state_at_last_pruning.get(table, (None, set()))
        deleted_count = state.deleted.id_count
        # A writer's first turn counts as one deletion. The count falls when ids are forgotten.
        deletions_since = deleted_count + 1 if old_count is None else abs(deleted_count - old_count)
        label_bytes = sum(file.size for file in state.labels)
        has_turned_over = state.capacity is not None and (
            old_count is None or 2 * len(old_names & segment_names) < len(old_names)
        )
        if not (
            deletions_since * _LABEL_BYTES_PRUNED_PER_DELETION >= label_bytes
            or has_turned_over
            or deletions.ids_to_keep(index, table) != state.deleted
        ):
            return IdRanges()
        may_be_live = label_pruning.in_listed_segments(state)
        try:
            pruned = label_pruning.pruned_files(self._log.backend, index, table, may_be_live)
        except CorruptionError as error:
            if self._is_still_listed(error):
                self._queue_warning("Pruning labels is held up: %s", error)
            return IdRanges()
        if not label_pruning.commit(self._log, self._committer, index, table, pruned):
            return IdRanges()
        self._state_at_last_pruning[table] = deleted_count, segment_names
        return state.deleted

    def _collect_garbage_if_due(self) -> None:
        """Run GC if many versions, or much time, have passed since any writer last ran it."""
        index = self._log.index
        self._note_last_gc(index)
        versions_since_gc = index.version - index.gc_version
        is_due = versions_since_gc >= garbage_collection.INDEXES_KEPT or self._is_gc_overdue()
        if not is_due and not self._is_gc_time_known:
            # Date the last GC by its index file. If each writer counted from its own start, writers
            # that each live for a moment would never find GC overdue. The versions are in rising
            # order, so if that file is gone, the next one stands in for it.
            ages = garbage_collection.index_ages(self._log.backend)
            age = next((ages[version] for version in ages if version >= index.gc_version), 0.0)
            self._last_gc_time = time.monotonic() - age
            self._is_gc_time_known = True
            is_due = self._is_gc_overdue()
        if is_due:
            self._last_gc_time = time.monotonic()
            self._is_gc_time_known = True
            # A short grace period is a choice about readers. Litter, which is temporary files and
            # those in `staging/`, gets at least the default: a running import may still need it.
            garbage_collection.collect_garbage(
                self._log,
                self._committer,
                self.grace,
                litter_grace=garbage_collection.GRACE_SECONDS,
                warn=self._queue_warning,
            )
            self._last_gc_version = self._log.index.gc_version

    def _note_last_gc(self, index: Index) -> None:
        """If `index` shows a GC that this writer did not know of, take it to have run just now."""
        if index.gc_version > self._last_gc_version:
            self._last_gc_time = time.monotonic()
            self._last_gc_version = index.gc_version
            self._is_gc_time_known = True

    def _is_gc_overdue(self) -> bool:
        return time.monotonic() - self._last_gc_time >= garbage_collection.gc_interval(self.grace)

    def _update_forecast(self) -> None:
        forecast = disk_forecast.forecast(self._log, self.grace)
        if forecast is not None:
            self.forecast = forecast
