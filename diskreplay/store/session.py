"""What all tables of one opened store share: its version, its cache, its writer and one lock."""

import threading
import time
from dataclasses import dataclass

from diskreplay import _lifecycle
from diskreplay.errors import ReadOnlyError, UsageError, reporting
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Index
from diskreplay.storage.log import Log
from diskreplay.store.cache import Cache
from diskreplay.store.capacity import CapacityCheck
from diskreplay.store.writer import Writer


@dataclass(frozen=True)
class Settings:
    """The checked options of `open` that a copy of the handle keeps."""

    cache: int
    capacity_check: CapacityCheck
    follow: float | None
    pinned: bool


class Session:
    """An opened store. In a forked child it is a reader of what the parent had committed."""

    def __init__(self, backend: Backend, index: Index, settings: Settings) -> None:
        self.backend = backend
        self.settings = settings
        self.lock = threading.RLock()
        self.log = Log(backend, index)
        self.cache = Cache(settings.cache)
        self.files = backend.range_reader()
        self.writer: Writer | None = None
        self.closed = False
        self._last_look = time.monotonic()
        self._read_only_reason = 'was opened with mode "r". Open it with mode "a" to change it'
        _lifecycle.watch_forks(self)

    def require_open(self) -> None:
        """Raise if the store was closed."""
        if self.closed:
            raise UsageError(f"The store {self.backend.location} is closed. Open it again.")

    def require_writer(self) -> Writer:
        """The writer. Raises if there is none."""
        self.require_open()
        if self.writer is None:
            raise ReadOnlyError(f"This handle on {self.backend.location} {self._read_only_reason}.")
        return self.writer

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

    def become_copy(self) -> None:
        """Give up writing: the buffer belongs to the handle that this one is a copy of."""
        self.writer = None
        self._read_only_reason = (
            "is a copy, made by a fork or by pickle, and copies only read. Open the store in this "
            'process with mode "a"'
        )

    def before_fork(self) -> None:
        """Keep other threads from being halfway through a change when memory is copied."""
        self.lock.acquire()

    def after_fork(self, in_child: bool) -> None:
        """Let the parent go on, and make the child a reader."""
        if not in_child:
            self.lock.release()
            return
        self.lock = threading.RLock()
        self.log = Log(self.backend, self.log.index)
        self.become_copy()
