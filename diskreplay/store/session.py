"""What all tables of one opened store share: its version, its cache, its writer and its gate."""

import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

from diskreplay import _lifecycle
from diskreplay._gate import Gate, call_each
from diskreplay.errors import CorruptionError, GoneError, ReadOnlyError, UsageError, reporting
from diskreplay.read.cache import Cache
from diskreplay.storage import names
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log, load_newest, load_version
from diskreplay.write.capacity import CapacityCheck
from diskreplay.write.pending import Pending
from diskreplay.write.writer import Writer

T = TypeVar("T")

_NOTHING_PENDING = Pending()


@dataclass(frozen=True)
class Settings:
    """The checked options of `open` that a copy of the handle keeps."""

    cache: int
    capacity_check: CapacityCheck
    follow: float | None
    pinned: bool


class _Table(Protocol):
    @property
    def has_catalog(self) -> bool: ...

    def relocate(self, file: str, newest: Index) -> bool: ...

    def release(self) -> None: ...


class Saver(Protocol):
    """A sampler's named priorities."""

    def flush(self) -> None:
        """Save them."""

    def finish(self) -> None:
        """Save them, and tidy their files."""

    def close(self) -> None:
        """Finish, and save no more."""


class Session:
    """An opened store. In a forked child it is a reader of what the parent had committed."""

    def __init__(self, backend: Backend, index: Index, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.gate = Gate()
        self.log = Log(backend, index)
        self.cache = Cache(settings.cache)
        self.files = backend.range_reader(repeated=True)
        self.writer: Writer | None = None
        self.closed = False
        self.tables: weakref.WeakSet[_Table] = weakref.WeakSet()
        self.savers: weakref.WeakSet[Saver] = weakref.WeakSet()
        # Collected files whose rows have been looked for in newer ones.
        self._searched: set[str] = set()
        self._last_look = time.monotonic()
        self._read_only_reason = 'was opened with mode "r". Open it with mode "a" to change it'
        _lifecycle.call_in_child(self, Session.become_copy)

    def require_open(self) -> None:
        """Raise if the store was closed."""
        if self.closed:
            raise UsageError(f"The store {self.backend.location} is closed. Open it again.")

    def require_writer(self) -> Writer:
        """The writer. Raises if there is none."""
        writer = self.writer  # First, since a close by a signal handler takes it away.
        self.require_open()
        if writer is None:
            raise ReadOnlyError(f"This handle on {self.backend.location} {self._read_only_reason}.")
        return writer

    def current_index(self) -> Index:
        """The version to read, after a look for new commits if one is due."""
        self.require_open()
        follow = self.settings.follow
        if follow is not None and time.monotonic() - self._last_look >= follow:
            self.refresh()
        return self.log.index

    def refresh(self) -> None:
        """Take up the newest version."""
        if not self.settings.pinned:
            with reporting(f"Reading the index of {self.backend.location} failed", "Try again."):
                self.log.refresh()
            self._last_look = time.monotonic()

    def recover(self, error: CorruptionError) -> None:
        """After a failed read of a file that was only collected or badly cached, allow another.

        A handle that follows or writes moves to the newest version, as does one that has read
        nothing yet. Any other stays, and follows the rows that compaction moved.
        """
        if not names.is_segment(error.file):
            raise error
        if self.files.distrust(error.file):
            return
        with reporting(f"Reading the index of {self.backend.location} failed", "Try again."):
            newest = load_newest(self.backend, self.log.index)
        is_tagged = self.log.index.id in {tag.index_id for tag in newest.tags.values()}
        if error.file in newest.files() or (is_tagged and error.file in self.log.index.files()):
            raise error
        moves = self.settings.follow is not None or self.writer is not None
        if not self.settings.pinned and (moves or not any(t.has_catalog for t in self.tables)):
            self.refresh()
            if error.file in self.log.index.files():
                raise error
            return
        try:
            if error.file not in self._searched and any(
                table.relocate(error.file, newest) for table in self.tables
            ):
                self._searched.add(error.file)
                return
        except CorruptionError as again:
            is_listed = again.file in load_newest(self.backend, newest).files()
            if is_listed and not self.files.distrust(again.file):
                raise
            return
        raise GoneError(
            f"Steps of version {self.log.index.version} of {self.backend.location} are gone: they "
            "were evicted or deleted since, or their files were merged, and collected. Call "
            "refresh(), open the store with follow=, or tag the version that you need."
        ) from error

    def patiently(self, read: Callable[[], T]) -> T:
        """Call `read` again for as long as it fails only because files were collected."""
        while True:
            try:
                return read()
            except CorruptionError as error:
                self.recover(error)

    def read(self, action: Callable[..., T], *arguments: Any) -> T:
        """Call `action` as a read of the gate, and `patiently`."""
        return self.gate.read(lambda: self.patiently(partial(action, *arguments)))

    def view(self) -> tuple[Pending, Index]:
        """What this handle has pending, and the version to read."""
        index = self.current_index()
        return (_NOTHING_PENDING, index) if self.writer is None else self.writer.view()

    def save_all(self) -> None:
        """Flush the steps and the named priorities. It works in the middle of any call."""
        writer = self.writer
        parts: list[Writer | Saver] = [writer] if writer else []
        call_each([part.flush for part in (*parts, *self.savers)])

    def move_to(self, version: int) -> None:
        """Read this version, even if it is older. For a handle that does not write."""
        if version != self.log.index.version:
            self.log = Log(self.backend, load_version(self.backend, version))
            for table in self.tables:
                table.release()

    def become_copy(self) -> None:
        """Give up writing: the buffer belongs to the handle that this one is a copy of."""
        self.writer = None
        self._read_only_reason = (
            "is a copy, made by a fork or by pickle, and copies only read. Open the store in this "
            'process with mode "a"'
        )
