"""What the readers of all tables of an opened store share: the version, the cache and the lock.

The store reader decides what a read sees: one version of the store, plus the rows that this handle
has added and that version lacks. It also handles files that have vanished. Readers hold no lease
on files, so garbage collection (GC) can delete a segment that an older version still lists. The
read then fails with a `CorruptionError`, and `recover` finds out whether that is real damage.
"""

import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from diskreplay._runtime.locks import SignalSafeLock
from diskreplay.errors import CorruptionError, GoneError, closed_error, reading_index
from diskreplay.memtable.unflushed import Unflushed
from diskreplay.read.cache.chunk_cache import ChunkCache
from diskreplay.read.cache.mapper import Mapper
from diskreplay.read.edit_detection import hold_the_same_steps
from diskreplay.storage import names
from diskreplay.storage.index import Index
from diskreplay.storage.log import ReadableLog, load_newest

T = TypeVar("T")


class VersionChanged(Exception):  # noqa: N818
    """The handle has moved to a newer version in the middle of a read, which must begin again."""


class WriterSnapshot(Protocol):
    """All that a handle had added at one moment. It never changes, so reading it needs no lock.

    Attributes:
        revision: A counter in memory, which is higher in each later snapshot.
        rewrites: Counts how often rows that were added earlier were moved to other episodes or
            tables. A catalog that has those rows must then be rebuilt.
    """

    revision: int
    rewrites: int

    def rows_of(self, table: str) -> object:
        """A token that stays the same object while the table's rows are unchanged; may be None."""

    def unflushed(self, table: str, index: Index) -> Unflushed:
        """The table's rows that are not yet committed in `index`."""


class WriterAccess(Protocol):
    """All that the reading side sees of the handle's writer."""

    @property
    def pending(self) -> WriterSnapshot:
        """What the writer has added so far."""


# What a read sees: an index, and what the handle had added at that time; None if it has no writer.
ReadPoint = tuple[Index, WriterSnapshot | None]


class Relocatable(Protocol):
    """What a store reader needs of a `TableReader`."""

    def relocate(self, file: str, newest: Index) -> bool:
        """If the table reads `file`, look for its rows in `newest`. Returns whether it did."""

    def release(self) -> None:
        """Forget all that was read, and close the files."""


class StoreReader:
    """The reading side of one opened store.

    Attributes:
        log: Holds the index of the handle's current version.
        follow: The seconds between checks for new commits; None if reads never check.
        lock: Reads hold this lock and adds do not, so an add never waits for chunks to be decoded.
        cache: The decoded chunks of all tables.
        files: Reads ranges of bytes from segment files. For a remote store, it may keep them in a
            cache on the local disk.
        writer: The handle's writer, if it has one.
        readers: The table readers, which register themselves.
        has_settled: False while a newly opened store has not finished a read. The user has seen no
            steps yet, so `recover` may move to any newer version.
    """

    def __init__(
        self,
        log: ReadableLog,
        cache_bytes: int,
        follow: float | None,
        is_pinned: bool,
        mapper: Mapper | None = None,
    ) -> None:
        """With `is_pinned`, neither `refresh` nor `recover` moves to another version."""
        self.log = log
        self.follow = follow
        self.lock = SignalSafeLock()
        self.cache = ChunkCache(cache_bytes, mapper)
        self.files = log.backend.range_reader(repeated=True)
        self.writer: WriterAccess | None = None
        self.readers: weakref.WeakSet[Relocatable] = weakref.WeakSet()
        self.is_closed = False
        self.has_settled = False
        self._is_pinned = is_pinned
        self._last_refresh = time.monotonic()
        # Deleted files whose rows were relocated once already. Trying again would loop for ever.
        self._relocated_files: set[str] = set()
        # During a `read_at`: the earlier point that the read is to see.
        self._requested_point: ReadPoint | None = None
        # How far reads have come: the index's version, and the writer snapshot's revision.
        self._read_version = self._read_revision = 0

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Take the lock and call `action`; call it again if GC has deleted a file it needed."""
        result: T = self.lock.read(self.retry_if_collected, action, *arguments)
        self.has_settled = True
        return result

    def retry_if_collected(self, action: Callable[..., T], *arguments: Any) -> T:
        """Like `read`, for a caller that holds the lock already."""
        while True:
            try:
                return action(*arguments)
            except CorruptionError as error:
                self.recover(error)
            except VersionChanged:
                continue

    def read_at(self, point: ReadPoint, action: Callable[[], T]) -> T:
        """Call `action` so that it sees the store as it was at `point`. The caller holds the lock.

        A batch that is drawn ahead thus does not depend on when its thread happens to run. The
        action sees the present instead if the handle has no writer, or if another read has already
        seen a later point, since a catalog cannot go back.
        """
        index, added = point
        if added and index.version >= self._read_version and added.revision >= self._read_revision:
            self._requested_point = point
        try:
            return self.retry_if_collected(action)
        finally:
            self._requested_point = None

    def latest_point(self) -> ReadPoint:
        """The present, after a check for new commits if `follow` says so. It needs no lock."""
        if self.is_closed:
            raise closed_error(self.log.backend.location)
        if self.follow is not None and time.monotonic() - self._last_refresh >= self.follow:
            self.refresh()
        # Atomic (see _runtime/atomic.py), so that no flush comes between the two.
        return self.log.index, None if self.writer is None else self.writer.pending

    def point_to_read(self) -> ReadPoint:
        """What the current read sees: never less than the last one. The caller holds the lock."""
        point = self._requested_point
        if point is None or self.writer is None:
            point = self.latest_point()
        index, added = point
        if added:
            self._read_version, self._read_revision = index.version, added.revision
        return point

    def refresh(self) -> None:
        """Move to the newest version, unless the handle is pinned."""
        if not self._is_pinned:
            with reading_index(self.log.backend.location):
                self.log.refresh()
            self._last_refresh = time.monotonic()

    def advance_to(self, index: Index) -> bool:
        """Move a read-only handle to `index` if that is newer, and return whether it was."""
        is_newer = index.version > self.log.index.version
        if is_newer:
            self.log.index = index
        return is_newer

    def release(self) -> None:
        """Close the files, and free the table readers' memory. The caller holds the lock."""
        self.files.close()
        for reader in list(self.readers):
            reader.release()

    def recover(self, error: CorruptionError) -> None:
        """Handle a file that could not be read. If this returns, the caller should read again.

        What this host has cached of the file may be bad: a remote file's copy on the local disk, or
        a size that a network file system remembers. So `files.distrust` first drops that, and may
        allow one more try.

        After that, `error` is raised if the file is really damaged or lost. Otherwise GC has
        deleted the file. A handle that follows, writes or has not yet settled then moves to the
        newest version, unless it is pinned. Any other handle goes on reading the same steps and
        values from the files that merges have moved them to, or else raises `GoneError`.
        """
        if not (names.is_segment(error.file) or names.is_labels(error.file)):
            raise error
        if self.files.distrust(error.file):
            return
        self._requested_point = None
        backend, index = self.log.backend, self.log.index
        with reading_index(backend.location):
            newest = load_newest(backend, index)
        # GC spares the files of the newest version and of tagged ones, so these must be readable.
        is_tagged = index.id in {tag.index_id for tag in newest.tags.values()}
        if error.file in newest.files() or (is_tagged and error.file in index.files()):
            raise error

        may_move = self.follow is not None or self.writer is not None or not self.has_settled
        if may_move and not self._is_pinned:
            self.refresh()
            if error.file in self.log.index.files():
                raise error
            return
        if self._try_to_relocate(error.file, newest):
            return
        # A handle that has not read yet, such as a fresh copy, has no catalog to relocate. It can
        # still move on if the user could not tell the two versions apart.
        if not self._is_pinned and hold_the_same_steps(index, newest) and self.advance_to(newest):
            return
        raise GoneError(
            f"Steps of version {index.version} of {backend.location} are gone: they were evicted "
            "or deleted since, or their files were merged or replaced, and collected. Call "
            "refresh(), open the store with follow=, or tag the version that you need."
        ) from error

    def _try_to_relocate(self, file: str, newest: Index) -> bool:
        """Have the table that reads the deleted `file` look for its rows in `newest`.

        Returns whether reading again may help.
        """
        if file in self._relocated_files:
            return False
        try:
            has_relocated = any(reader.relocate(file, newest) for reader in self.readers)
        except CorruptionError as error:
            # A file of `newest` was unreadable too. It may just have been deleted in its turn.
            is_listed = error.file in load_newest(self.log.backend, newest).files()
            if is_listed and not self.files.distrust(error.file):
                raise
            return True
        if has_relocated:
            self._relocated_files.add(file)
        return has_relocated
