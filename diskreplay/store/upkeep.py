"""The compaction, paging and collection that writers do as they go."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from diskreplay import _lifecycle, _threads
from diskreplay.errors import CorruptionError
from diskreplay.storage import collection, paging
from diskreplay.storage.commit import Committer
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.store import compaction

T = TypeVar("T")

# The writer of every so many batches takes a turn, so that writers seldom do the same work.
BATCHES_A_TURN = 8
# Larger merges wait while the writer is busy or closing, unless segments pile up.
_QUICK_RAW_BYTES = 64 << 20
_MANY_SEGMENTS = 256


class Upkeep:
    """Works in a thread of its own. A failure here loses nothing, so it is only logged."""

    def __init__(self, log: Log, committer: Committer, grace: float) -> None:
        self.grace = grace
        self._log = log
        self._committer = committer
        self._background = _threads.Background()
        self._is_due = self._is_busy = self._is_ending = self._is_cancelled = False
        self._sweep, self._sweep_seen_at = log.index.sweep, time.monotonic()

    def with_room(self, write: Callable[[], T], size: int = 0) -> T:
        """Call `write`, which puts about `size` bytes on the disk and is safe to call again."""
        return write()

    def committed(self, index: Index, *, busy: bool) -> None:
        """After this writer's batch became `index`: take a turn, if it is this writer's."""
        self._is_busy = busy
        if index.sweep != self._sweep:
            self._sweep, self._sweep_seen_at = index.sweep, time.monotonic()
        if index.batches % BATCHES_A_TURN == 0 or self._is_sweep_overdue():
            self.request(busy=busy)

    def request(self, *, busy: bool) -> None:
        """Take a turn soon."""
        self._is_due, self._is_busy = True, busy
        _lifecycle.call_at_exit(self.finish)
        if not self._is_ending:
            self._background.schedule(self._take_turn, 0)

    def finish(self) -> None:
        """Do the quick part of what is due, and stop."""
        self._is_ending = True
        self._background.stop()
        self._take_turn()

    def cancel(self) -> None:
        """Stop, with nothing more written."""
        self._is_cancelled = True
        self.finish()

    def _take_turn(self) -> None:
        try:
            if self._is_due and not self._is_cancelled:
                self._is_due = False
                for table in self._log.index.tables:
                    self._compact(table)
                    paging.write_pages(self._log, self._committer, table)
                index = self._log.index
                if (
                    index.version - index.sweep >= collection.INDEXES_KEPT
                    or self._is_sweep_overdue()
                ):
                    self._sweep_seen_at = time.monotonic()
                    collection.collect(self._log, self._committer, self.grace)
        except Exception as error:
            _lifecycle.log.warning("Upkeep of %s failed: %s", self._log.backend.location, error)
        if not self._is_due or self._is_cancelled:
            _lifecycle.cancel_at_exit(self.finish)

    def _compact(self, table: str) -> None:
        # Counted, because others' commits could keep this writer merging for good.
        for _ in range(BATCHES_A_TURN):
            index = self._log.index
            state = index.table(table)
            can_wait = self._is_busy and len(state.segments) < _MANY_SEGMENTS
            run = compaction.due_run(
                state, _QUICK_RAW_BYTES if can_wait or self._is_ending else math.inf
            )
            is_quick = sum(entry.raw_bytes for entry in run) <= _QUICK_RAW_BYTES

            def pause(is_quick: bool = is_quick) -> None:
                if self._is_cancelled or (self._is_ending and not is_quick):
                    raise compaction.Cancelled

            try:
                if not run or not compaction.merge(
                    self._log, self._committer, index, table, run, pause
                ):
                    return
            except compaction.Cancelled:
                return
            except CorruptionError as error:
                if error.file in self._log.refresh().files():
                    _lifecycle.log.warning("Compaction is held up: %s", error)
                return

    def _is_sweep_overdue(self) -> bool:
        return time.monotonic() - self._sweep_seen_at >= max(self.grace / 4, 1)
