"""Keeps one run's priorities on disk, as numbered files of which the newest counts."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable

import numpy as np

from diskreplay import _lifecycle, _threads
from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError, StorageError, UsageError, reporting, storage_error
from diskreplay.sampling import snapshot
from diskreplay.sampling.snapshot import Snapshot
from diskreplay.storage import fields, names
from diskreplay.storage.backend import Backend
from diskreplay.store import limits

_SUFFIX = ".bin"
_SHORTEST_PAUSE = 1.0
# Saving takes at most a twentieth of the time.
_PAUSE_PER_SAVING_SECOND = 20
_LOOKS = 50

_savers: weakref.WeakSet["Saver"] = weakref.WeakSet()


class Saver:
    """Saves in the background after a change, on `flush`, and at exit. Inert in a forked child."""

    def __init__(
        self, backend: Backend, folder: str, take: Callable[[bool], Snapshot], *, shared: bool
    ) -> None:
        self._backend = backend
        self._folder = folder
        self._where = f"{backend.location}/{folder}"
        self._take = take
        self._number = 0
        # If runs may share the name: the ids that were updated since the last save.
        self._updates: list[Array] | None = [] if shared else None
        self._changed = self._scheduled = self._closed = False
        self._pause = _SHORTEST_PAUSE
        self._failure: Exception | None = None
        self._has_rival = self._has_lost = self._knows_of_loss = False
        self._lock = threading.Lock()
        self._background = _threads.Background()
        _lifecycle.watch_forks(self)

    def start(self, store_id: str) -> Snapshot | None:
        """Check that saving will work, and return what was saved before."""
        # A sampler that was dropped without `close` may still owe its last save.
        for earlier in list(_savers) if self._updates is None else ():
            if earlier._where == self._where and not earlier._has_lost:
                earlier.flush()
        _savers.add(self)
        remedy = "Pass Prioritized(path=...) with a folder that you can write to."
        with reporting(f"Priorities cannot be saved in {self._where}", remedy):
            probe = f"{self._folder}/{names.TEMPORARY}{names.unique()}"
            with contextlib.suppress(FileNotFoundError):  # A collection took the temporary file.
                self._backend.create(probe, [])
            self._backend.delete(probe)
            saved = self._load()
        if saved is not None and saved.store_id != store_id:
            raise UsageError(
                f"{self._where} holds the priorities of another store. Choose another name or path."
            )
        return saved

    def raise_failure(self) -> None:
        """Before a change: report a background save that failed."""
        if self._failure is not None:
            failure, self._failure = self._failure, None
            self._knows_of_loss = self._has_lost
            raise storage_error(failure, "A background save failed", "This call changed nothing.")

    def changed(self, ids: Array = NO_INDEXES) -> None:
        """After a change, to the priorities of `ids`: see to it that a save will follow."""
        if self._updates is not None:
            self._updates.append(ids)
        self._changed = True
        if _lifecycle.has_exited():
            self.flush()
        elif not self._scheduled and not self._has_lost:
            self._scheduled = True
            _lifecycle.call_at_exit(self.flush)
            self._background.schedule(self._save_in_background, self._pause)

    def flush(self) -> None:
        """On return, every change so far survives a power loss."""
        try:
            self._save()
        finally:
            self._failure, self._knows_of_loss = None, self._has_lost

    def close(self) -> None:
        """Flush and stop. After a failure it stays open, for another try."""
        if self._closed:
            return
        if not self._knows_of_loss:
            self.flush()
        self._closed = True
        self._background.stop()
        _lifecycle.cancel_at_exit(self.flush)

    def before_fork(self) -> None:
        """Nothing: the child never saves."""

    def after_fork(self, in_child: bool) -> None:
        """Leave the saving to the parent."""
        self._closed |= in_child

    def _save_in_background(self) -> None:
        try:
            self._save()
        except Exception as error:  # The next update raises it.
            _lifecycle.log.warning("%s", error)
            self._failure = error
        _lifecycle.cancel_at_exit(self.flush)
        self._scheduled = False
        if self._changed:
            self.changed()

    def _save(self) -> None:
        if self._closed:
            return
        remedy = "They are still in memory: mend the cause, then call flush()."
        with self._lock, reporting(f"Saving priorities in {self._where} failed", remedy):
            if not self._changed:
                return
            started, self._changed = time.monotonic(), False
            try:
                self._write()
            except BaseException:
                self._changed = True
                raise
            self._pause = max(
                _SHORTEST_PAUSE, _PAUSE_PER_SAVING_SECOND * (time.monotonic() - started)
            )

    def _write(self) -> None:
        while True:
            older = self._numbers()
            self._has_rival |= max(older, default=0) > self._number
            if self._has_rival and self._updates is None:
                self._has_lost = True
                raise StorageError(
                    f"Another run is saving priorities in {self._where}, so those of this sampler "
                    "are no longer saved. Give each run its own name; state_dict() carries "
                    "priorities over."
                )
            updates = [*(self._updates or ())]
            theirs = self._load() if self._has_rival else None
            # After theirs, so that every step which they have flushed is known here.
            priorities = self._take(self._has_rival)
            if theirs is not None:
                priorities = snapshot.merged(
                    theirs, priorities, np.concatenate([NO_INDEXES, *updates])
                )
            # After an error the file may be there, and must not look like another run's.
            self._number += 1
            with contextlib.suppress(FileNotFoundError):  # A collection took the temporary file.
                is_new = self._backend.create(self._name(self._number), snapshot.encode(priorities))
                # A number that others have passed and deleted can be made again.
                if is_new and max(self._numbers(), default=0) <= self._number:
                    break
                self._has_rival = True
        if self._updates is not None:
            del self._updates[: len(updates)]
        for number in older:
            self._backend.delete(self._name(number))

    def _load(self) -> Snapshot | None:
        if (newest := load_newest(self._backend, self._folder)) is None:
            return None
        self._number, saved = newest
        return saved

    def _numbers(self) -> list[int]:
        return names.numbers_in(self._backend.list(self._folder), _SUFFIX)

    def _name(self, number: int) -> str:
        return names.numbered(self._folder, number, _SUFFIX)


def load_newest(backend: Backend, folder: str) -> tuple[int, Snapshot] | None:
    """The number and the content of a folder's newest file."""
    for _ in range(_LOOKS):
        if not (numbers := names.numbers_in(backend.list(folder), _SUFFIX)):
            return None
        name = names.numbered(folder, numbers[-1], _SUFFIX)
        try:
            return numbers[-1], snapshot.decode(backend.read(name, limits.memory_limit()))
        except FileNotFoundError:  # A newer one has just replaced it.
            continue
        except fields.MALFORMED as error:
            raise CorruptionError(
                f"{backend.location}/{name} is damaged: {error}. Restore it from a copy, or delete "
                "it to begin with default priorities.",
                name,
            ) from error
    raise StorageError(f"The newest file in {backend.location}/{folder} keeps disappearing.")
