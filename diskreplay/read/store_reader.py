"""What the readers of all tables of an opened store share: its version, its cache and its lock."""

import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from diskreplay._runtime.locks import SignalSafeLock
from diskreplay.errors import CorruptionError, GoneError, closed_error, reading_index
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.read.cache.chunk_cache import ChunkCache
from diskreplay.read.edit_detection import hold_the_same_steps
from diskreplay.storage import names
from diskreplay.storage.index import Index
from diskreplay.storage.log import ReadableLog, load_newest

T = TypeVar("T")


class VersionChanged(Exception):  # noqa: N818
    """The handle has moved to a newer version in the middle of a read, which must begin again."""


class WriterSnapshot(Protocol):
    """All that a handle had added at one moment. It never changes."""

    # Higher at each later moment.
    revision: int
    # Rises when rows that were added earlier are moved to other episodes or tables.
    rewrites: int

    def rows_of(self, table: str) -> object:
        """An object that stays the same for as long as the table's rows do."""

    def unflushed(self, table: str, index: Index) -> Unflushed:
        """The table's rows that `index` does not have."""


class WriterAccess(Protocol):
    """The writing side, of which readers see only this."""

    @property
    def pending(self) -> WriterSnapshot:
        """What it has added so far."""


# All that a read sees: a version, and what the handle had added then, if it writes.
ReadPoint = tuple[Index, WriterSnapshot | None]


class Relocatable(Protocol):
    """A table's reader."""

    def relocate(self, file: str, newest: Index) -> bool:
        """If it reads `file`, follow the rows that have moved. False if it does not."""

    def release(self) -> None:
        """Forget all that it has read."""


class StoreReader:
    """Reads take its `lock`, and adds never do. So an add does not wait while chunks are decoded.

    `follow` is the seconds between looks for new commits. A handle that `is_pinned` never moves.
    """

    def __init__(
        self, log: ReadableLog, cache_bytes: int, follow: float | None, is_pinned: bool
    ) -> None:
        self.log = log
        self.follow = follow
        self.lock = SignalSafeLock()
        self.cache = ChunkCache(cache_bytes)
        self.files = log.backend.range_reader(repeated=True)
        self.writer: WriterAccess | None = None
        self.readers: weakref.WeakSet[Relocatable] = weakref.WeakSet()
        self.is_closed = False
        # False only while a store is being opened, when any version will do.
        self.has_settled = False
        self._is_pinned = is_pinned
        self._last_look = time.monotonic()
        # Collected files whose rows have been looked for in newer ones.
        self._searched: set[str] = set()
        # The moment of a `read_at`; and the version and the revision that reads have reached.
        self._held: ReadPoint | None = None
        self._version = self._revision = 0

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` with the gate, and again whenever files were collected under it."""
        result: T = self.lock.read(self.retry_if_collected, action, *arguments)
        self.has_settled = True
        return result

    def retry_if_collected(self, action: Callable[..., T], *arguments: Any) -> T:
        """`read`, for a caller that has the gate."""
        while True:
            try:
                return action(*arguments)
            except CorruptionError as error:
                self.recover(error)
            except VersionChanged:
                continue

    def read_at(self, moment: ReadPoint, action: Callable[[], T]) -> T:
        """With the gate: let `action` see an earlier moment, unless other reads are past it."""
        index, additions = moment
        if additions and index.version >= self._version and additions.revision >= self._revision:
            self._held = moment
        try:
            return self.retry_if_collected(action)
        finally:
            self._held = None

    def latest_point(self) -> ReadPoint:
        """The present, after a look for new commits if one is due. It needs no gate."""
        if self.is_closed:
            raise closed_error(self.log.backend.location)
        if self.follow is not None and time.monotonic() - self._last_look >= self.follow:
            self.refresh()
        # Atomic (see _runtime/atomic.py), so that no flush comes between the two.
        return self.log.index, None if self.writer is None else self.writer.pending

    def point_to_read(self) -> ReadPoint:
        """With the gate: what this read sees. It is never older than what the last one saw."""
        index, additions = moment = (
            self._held if self._held and self.writer else self.latest_point()
        )
        if additions:
            self._version, self._revision = index.version, additions.revision
        return moment

    def refresh(self) -> None:
        """Move to the newest version."""
        if not self._is_pinned:
            with reading_index(self.log.backend.location):
                self.log.refresh()
            self._last_look = time.monotonic()

    def advance_to(self, index: Index) -> bool:
        """Read this version if it is newer, and say so. For a handle that only reads."""
        if is_newer := index.version > self.log.index.version:
            self.log.index = index
        return is_newer

    def release(self) -> None:
        """With the gate: close the files, and free the readers' memory."""
        self.files.close()
        for reader in list(self.readers):
            reader.release()

    def recover(self, error: CorruptionError) -> None:
        """After a failed read of a file that was only collected or badly cached, allow another.

        A handle that follows or writes moves to the newest version, as does one that is being
        opened. Any other goes on reading the same steps and values, from the files that merges
        have moved them to, or raises.
        """
        if not (names.is_segment(error.file) or names.is_labels(error.file)):
            raise error
        if self.files.distrust(error.file):
            return
        backend, index, self._held = self.log.backend, self.log.index, None
        with reading_index(self.log.backend.location):
            newest = load_newest(backend, index)
        is_tagged = index.id in {tag.index_id for tag in newest.tags.values()}
        if error.file in newest.files() or (is_tagged and error.file in index.files()):
            raise error
        moves = self.follow is not None or self.writer is not None or not self.has_settled
        if moves and not self._is_pinned:
            self.refresh()
            if error.file in self.log.index.files():
                raise error
            return
        try:
            if error.file not in self._searched and any(
                reader.relocate(error.file, newest) for reader in self.readers
            ):
                self._searched.add(error.file)
                return
        except CorruptionError as again:
            is_listed = again.file in load_newest(backend, newest).files()
            if is_listed and not self.files.distrust(again.file):
                raise
            return
        # Without a catalog there is nothing to relocate, as in a copy that has not read yet.
        if not self._is_pinned and hold_the_same_steps(index, newest) and self.advance_to(newest):
            return
        raise GoneError(
            f"Steps of version {index.version} of {backend.location} are gone: they were evicted "
            "or deleted since, or their files were merged or replaced, and collected. Call "
            "refresh(), open the store with follow=, or tag the version that you need."
        ) from error
