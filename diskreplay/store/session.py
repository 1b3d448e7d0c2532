"""`Session`: the state of one `diskreplay.open` call, shared by the handles on all its tables."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from diskreplay._runtime import lifecycle
from diskreplay._runtime.locks import call_each
from diskreplay.errors import ReadOnlyError, closed_error
from diskreplay.read.cache.mapper import Mapper
from diskreplay.read.store_reader import StoreReader
from diskreplay.storage.log import Log
from diskreplay.write.capacity import CapacityCheck
from diskreplay.write.writer import Writer


@dataclass(frozen=True)
class OpenOptions:
    """The checked options of `open` that a pickled copy of the handle keeps.

    `cache` is in bytes. `shared_cache` is the budget if it is higher for decoded chunks that other
    processes can use too. `pinned` says that the store was opened at a `version`.
    """

    cache: int
    capacity_check: CapacityCheck
    follow: float | None
    pinned: bool
    shared_cache: int = 0


class Saver(Protocol):
    """State besides the steps that is saved and closed together with a handle.

    This is mainly a sampler's named priorities, and overlays. A rate limiter's lease and a replay
    buffer's membership in a run use it too, to give back what they hold.
    """

    def flush(self) -> None:
        """Save the state. A signal handler may call this."""

    def finish(self) -> None:
        """Save the state and tidy its files, before the handle closes."""

    def close(self) -> None:
        """Finish, and save nothing from now on."""


def flush_all(writer: Writer | None, savers: Iterable[Saver]) -> None:
    """Flush the writer and then each saver, even if some of them raise."""
    parts: list[Writer | Saver] = [writer] if writer else []
    call_each([part.flush for part in (*parts, *savers)])


class Session:
    """An opened store: its reading side, and unless it is read-only, its writing side.

    In a forked child the session loses its writer, and reads what the parent had committed.

    Lock order: take the store reader's lock before the writer's. That is the order in which a
    signal handler gets them when it flushes in the middle of a read.

    Attributes:
        log: The store's versions. The store reader has the same object, but only reads from it.
        store_reader: The index, the cache and the lock that the readers of all tables share.
        writer: Buffers and commits the rows of all tables. None if the session only reads.
        savers: The savers of all the session's handles.
        written_tables: The tables whose writer has been asked for. `restore` takes these back too.
    """

    def __init__(self, log: Log, settings: OpenOptions, writer: Writer | None = None) -> None:
        self.log = log
        self.backend = log.backend
        self.settings = settings
        mapper = Mapper(max(settings.cache, settings.shared_cache))
        self.store_reader = StoreReader(
            log, settings.cache, settings.follow, settings.pinned, mapper
        )
        self.store_reader.writer = self.writer = writer
        self.savers: weakref.WeakSet[Saver] = weakref.WeakSet()
        self.written_tables: set[str] = set()
        self._read_only_reason = 'was opened with mode "r". Open it with mode "a" to change it'
        lifecycle.call_in_child(self, Session.become_copy)

    def require_writer(self) -> Writer:
        """Return the writer. Raises if the session is closed, or only reads."""
        writer = self.writer  # Read this first: a signal handler may close and drop the writer.
        if self.store_reader.is_closed:
            raise closed_error(self.backend.location)
        if writer is None:
            raise ReadOnlyError(f"This handle on {self.backend.location} {self._read_only_reason}.")
        return writer

    def is_in_a_call(self) -> bool:
        """Whether this thread holds or waits for either lock, as a signal handler may find."""
        writer = self.writer
        is_writing = writer is not None and writer.lock.is_entered_here()
        return is_writing or self.store_reader.lock.is_entered_here()

    def save_all(self) -> None:
        """Flush the steps and all savers. This is safe in the middle of any call."""
        flush_all(self.writer, self.savers)

    def close(self) -> None:
        """Free the memory and refuse further reads. The caller holds the store reader's lock."""
        self.store_reader.is_closed = True
        self.store_reader.release()

    def drop_writer(self) -> None:
        """Forget the writer, so that the session only reads from now on."""
        self.store_reader.writer = self.writer = None

    def become_copy(self) -> None:
        """Become read-only after a fork or unpickling. Unflushed rows belong to the original."""
        self.drop_writer()
        # Unlike a newly opened store, a copy may not skip to a newer version if files are gone.
        self.store_reader.has_settled = True
        self._read_only_reason = (
            "is a copy, made by a fork or by pickle, and copies only read. Open the store in this "
            'process with mode "a"'
        )
