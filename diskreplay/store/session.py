"""An opened store, which joins the reading side and the writing side for all its tables."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from diskreplay._runtime import lifecycle
from diskreplay._runtime.locks import call_each
from diskreplay.errors import ReadOnlyError, closed_error
from diskreplay.read.store_reader import StoreReader
from diskreplay.storage.log import Log
from diskreplay.write.capacity import CapacityCheck
from diskreplay.write.writer import Writer


@dataclass(frozen=True)
class OpenOptions:
    """The checked options of `open` that a copy of the handle keeps."""

    cache: int
    capacity_check: CapacityCheck
    follow: float | None
    pinned: bool


class Saver(Protocol):
    """A sampler's named priorities."""

    def flush(self) -> None:
        """Save them."""

    def finish(self) -> None:
        """Save them, and tidy their files."""

    def close(self) -> None:
        """Finish, and save no more."""


def flush_all(writer: Writer | None, savers: Iterable[Saver]) -> None:
    """Flush each of them, also after one has failed."""
    parts: list[Writer | Saver] = [writer] if writer else []
    call_each([part.flush for part in (*parts, *savers)])


class Session:
    """In a forked child it becomes a reader of what the parent had committed.

    Each side has a gate. Whoever needs both takes that of `store_reader` first, as a signal handler
    does
    that flushes in the middle of a read.
    """

    def __init__(self, log: Log, settings: OpenOptions, writer: Writer | None = None) -> None:
        self.backend = log.backend
        self.settings = settings
        self.store_reader = StoreReader(log, settings.cache, settings.follow, settings.pinned)
        self.store_reader.writer = self.writer = writer
        self.savers: weakref.WeakSet[Saver] = weakref.WeakSet()
        self.written_tables: set[str] = set()
        self._read_only_reason = 'was opened with mode "r". Open it with mode "a" to change it'
        lifecycle.call_in_child(self, Session.become_copy)

    def require_writer(self) -> Writer:
        """The writer. Raises if there is none."""
        writer = self.writer  # First, since a close by a signal handler takes it away.
        if self.store_reader.is_closed:
            raise closed_error(self.backend.location)
        if writer is None:
            raise ReadOnlyError(f"This handle on {self.backend.location} {self._read_only_reason}.")
        return writer

    def is_in_a_call(self) -> bool:
        """Whether this thread holds a gate, as a signal handler may find."""
        writer = self.writer
        return self.store_reader.lock.is_held_here() or bool(writer and writer.lock.is_held_here())

    def save_all(self) -> None:
        """Flush the steps and the named priorities. It works in the middle of any call."""
        flush_all(self.writer, self.savers)

    def close(self) -> None:
        """With the gate of `store_reader`: free the memory, and refuse further reads."""
        self.store_reader.is_closed = True
        self.store_reader.release()

    def drop_writer(self) -> None:
        """From now on, only read."""
        self.store_reader.writer = self.writer = None

    def become_copy(self) -> None:
        """Give up writing: the unflushed rows belong to the handle that this one is a copy of."""
        self.drop_writer()
        self.store_reader.has_settled = True
        self._read_only_reason = (
            "is a copy, made by a fork or by pickle, and copies only read. Open the store in this "
            'process with mode "a"'
        )
