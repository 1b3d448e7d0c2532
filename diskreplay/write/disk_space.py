"""Keeps room on the disk for a writer, by deleting dropped files before their grace period ends.

A *dropped* file is a segment that was evicted or merged away. Garbage collection normally keeps it
for a grace period, for readers that are still at an older version. When space is short, the writer
comes first. It deletes the files that were dropped longest ago, at two moments:

- before a write, if the dropped files take too much of the space;
- after a write has failed because the disk, or the user's quota, is full.
"""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from diskreplay.storage import garbage_collection
from diskreplay.storage.early_deletion import DroppedSegments, Reclaimer, is_disk_full
from diskreplay.storage.log import Log

T = TypeVar("T")

# Dropped files may take this share of the space that would be free without them. Beyond that they
# are cut back to half of that space, so that other programs can go on writing too.
MOST_DROPPED_SHARE = 0.75
# Adding up the dropped files costs a system call for each file. So they are counted again only when
# the spare space has shrunk to this share of its peak since the last count.
_RECOUNT_BELOW_SHARE = 0.75
# The old indexes that are kept even when a file does not fit. Deleting them later makes room for a
# commit that frees space, such as a `resize`.
_SPARE_INDEXES = 8


class Shortage(NamedTuple):
    """An early deletion, for the warning to the user.

    Attributes:
        seconds_dropped: For how long, at least, the deleted files had been dropped.
        free_bytes: The free space just before the deletion; None if the storage does not tell.
    """

    seconds_dropped: float
    free_bytes: int | None


class DiskSpaceKeeper:
    """Makes room for the files of one writer. Call it from any thread but the main thread.

    It runs inside commits, which must not take the lock of `logging`, so it neither logs nor warns.
    An error while making room goes to `report_failure`, and the write is tried all the same.

    Attributes:
        worst_shortage: The early deletion that cut the grace period shortest, if there was any.
    """

    def __init__(self, log: Log, report_failure: Callable[[OSError], None]) -> None:
        self.worst_shortage: Shortage | None = None
        self._log = log
        self._report_failure = report_failure
        self._reclaimer = Reclaimer(log)
        self._lock = threading.Lock()
        self._peak_spare_bytes = 0

    def with_room(self, write: Callable[[], T], size: int) -> T:
        """Call `write`. While it fails on a full disk, delete more files and call it again.

        `size` is the number of bytes to be written, or 0 for a commit or an unknown size. The error
        is raised once `write` has failed even after everything possible was deleted.
        """
        version_at_start = self._log.index.version
        fruitless_rounds = 0
        if size:
            self.make_room(size)
        while True:
            try:
                return write()
            except OSError as error:
                if fruitless_rounds == 2 or not is_disk_full(error):
                    raise
            # Finding nothing to delete once may only mean that another writer has just made room.
            if not self._try_deleting(partial(self._delete_half, size)):
                fruitless_rounds += 1
            if fruitless_rounds == 2:
                self._try_deleting(partial(self._delete_all, size, version_at_start))

    def make_room(self, size: int) -> None:
        """Before `size` bytes are written, delete the oldest dropped files if space is short."""
        self._try_deleting(partial(self._delete_if_short, size))

    def _try_deleting(self, delete: Callable[[], bool]) -> bool:
        """Call one of the `_delete*` methods, and return whether it deleted any dropped file."""
        with self._lock:
            try:
                return delete()
            except OSError as error:
                self._report_failure(error)
                return False

    def _delete_if_short(self, size: int) -> bool:
        """Cut the dropped files back if they take more than `MOST_DROPPED_SHARE` of the space."""
        free_bytes = self._log.backend.free_bytes()
        if free_bytes is None:
            return False
        # Twice the size, since a merge or another writer may need as much at the same time.
        spare_bytes = free_bytes - 2 * size
        self._peak_spare_bytes = max(self._peak_spare_bytes, spare_bytes)
        if spare_bytes > _RECOUNT_BELOW_SHARE * self._peak_spare_bytes:
            return False
        self._peak_spare_bytes = max(spare_bytes, 0)
        dropped = self._reclaimer.dropped()
        if dropped.bytes <= MOST_DROPPED_SHARE * (dropped.bytes + spare_bytes):
            return False
        # This leaves as many spare bytes as dropped bytes.
        return self._delete_oldest(dropped, (dropped.bytes - spare_bytes) / 2)

    def _delete_half(self, size: int) -> bool:
        """Delete half of the dropped bytes, and at least `size`.

        Half is a guess: under a quota, the disk's free bytes do not tell how much is missing.
        """
        dropped = self._reclaimer.dropped()
        return self._delete_oldest(dropped, max(dropped.bytes / 2, size))

    def _delete_all(self, size: int, version: int) -> bool:
        """Delete all dropped files and old indexes, and the files that killed writers left.

        A killed writer's file looks like a file that a live writer is about to commit. Deleting
        both kinds takes raising the GC horizon to `version`, and the live writer then has to write
        its file again. So both kinds stay if `size` is 0: the write may be a commit, and one of
        those files would be its own segment.
        """
        self._reclaimer.delete_indexes(_SPARE_INDEXES if size else 1)
        return self._delete_oldest(self._reclaimer.dropped(), math.inf, version if size else 0)

    def _delete_oldest(
        self, dropped: DroppedSegments, bytes_to_free: float, horizon: int = 0
    ) -> bool:
        """Delete files in the order of dropping until `bytes_to_free` are freed, or none is left.

        The GC horizon is raised to at least `horizon` if that allows more files to be deleted.
        """
        if not dropped.sizes:
            return False
        # A file may be deleted if an old index shows that it was committed, or if its name is below
        # the horizon. Indexes before the last `INDEXES_KEPT` may be gone, so raise it to there.
        horizon = max(horizon, dropped.newest.version - garbage_collection.INDEXES_KEPT)
        files = []
        for name, size in self._reclaimer.deletable(dropped, horizon).sizes.items():
            if bytes_to_free > 0:
                files.append(name)
                bytes_to_free -= size
        if files:
            seconds = self._reclaimer.seconds_dropped(files[-1])
            if self.worst_shortage is None or seconds < self.worst_shortage.seconds_dropped:
                self.worst_shortage = Shortage(seconds, self._log.backend.free_bytes())
            self._reclaimer.delete(files)
        return bool(files)
