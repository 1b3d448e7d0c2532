"""Keeps room on the disk for a writer, by cutting the grace period of dropped files short."""

import math
import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

from diskreplay.storage import garbage_collection
from diskreplay.storage.early_deletion import DroppedSegments, Reclaimer, is_disk_full
from diskreplay.storage.log import Log

T = TypeVar("T")

# Dropped files may take this share of what would be free without them. Beyond it they are cut
# back to half, so that other programs can go on writing too.
MOST_DROPPED_SHARE = 0.75
# Adding up the dropped files costs a call for each file, so it waits until the room has shrunk.
_RECOUNT_BELOW_SHARE = 0.75
# Deleting these later makes room for a commit that frees space, such as a `resize`.
_SPARE_INDEXES = 8


class Shortage(NamedTuple):
    """Files were deleted when they had been dropped for `seconds`, with `free` bytes left."""

    seconds: float
    free: int | None


class DiskSpaceKeeper:
    """For any thread but the main one. It runs inside commits, so it neither logs nor warns.

    A failure to make room is given to `failed`, and the write is tried all the same.
    """

    def __init__(self, log: Log, failed: Callable[[OSError], None]) -> None:
        # The one that left files to readers for the shortest time.
        self.worst_shortage: Shortage | None = None
        self._log = log
        self._failed = failed
        self._reclaimer = Reclaimer(log)
        self._lock = threading.Lock()
        self._room_at_last_count = 0

    def with_room(self, write: Callable[[], T], size: int) -> T:
        """Call `write`, and again after deleting files for as long as the disk is full."""
        version, fruitless = self._log.index.version, 0
        if size:
            self.prepare(size)
        while True:
            try:
                return write()
            except OSError as error:
                if fruitless == 2 or not is_disk_full(error):
                    raise
            # Finding nothing once may only mean that another writer has just made room.
            fruitless += not self._tried(partial(self._delete_half, size))
            if fruitless == 2:
                self._tried(partial(self._delete_all, size, version))

    def prepare(self, size: int) -> None:
        """Before writing `size` bytes: delete the oldest dropped files if space is short."""
        self._tried(partial(self._delete_if_short, size))

    def _tried(self, delete: Callable[[], bool]) -> bool:
        with self._lock:
            try:
                return delete()
            except OSError as error:
                self._failed(error)
                return False

    def _delete_if_short(self, size: int) -> bool:
        if (free := self._log.backend.free_bytes()) is None:
            return False
        room = free - 2 * size  # A merge or another writer may need as much at the same time.
        self._room_at_last_count = max(self._room_at_last_count, room)
        if room > _RECOUNT_BELOW_SHARE * self._room_at_last_count:
            return False
        self._room_at_last_count = max(room, 0)
        dropped = self._reclaimer.dropped()
        if dropped.bytes <= MOST_DROPPED_SHARE * (dropped.bytes + room):
            return False
        return self._delete(dropped, (dropped.bytes - room) / 2)

    def _delete_half(self, size: int) -> bool:
        """Under a quota, the free bytes do not tell how much is missing."""
        dropped = self._reclaimer.dropped()
        return self._delete(dropped, max(dropped.bytes / 2, size))

    def _delete_all(self, size: int, version: int) -> bool:
        """Also old indexes, and the files of writers that were killed.

        Those cannot be told from what a live writer is about to commit, which it then has to write
        again. So they stay if `write` is a commit: one of them would be its own segment.
        """
        self._reclaimer.delete_indexes(_SPARE_INDEXES if size else 1)
        return self._delete(self._reclaimer.dropped(), math.inf, version if size else 0)

    def _delete(self, dropped: DroppedSegments, wanted: float, horizon: int = 0) -> bool:
        if not dropped.sizes:
            return False
        # Older indexes may be gone, so only the horizon tells that such files were committed.
        horizon = max(horizon, dropped.newest.version - garbage_collection.INDEXES_KEPT)
        files = []
        for name, size in self._reclaimer.deletable(dropped, horizon).sizes.items():
            if wanted > 0:
                files.append(name)
                wanted -= size
        if files:
            seconds = self._reclaimer.seconds_dropped(files[-1])
            if self.worst_shortage is None or seconds < self.worst_shortage.seconds:
                self.worst_shortage = Shortage(seconds, self._log.backend.free_bytes())
            self._reclaimer.delete(files)
        return bool(files)
