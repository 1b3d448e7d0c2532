"""Keeps files open between reads, without using up the file descriptors of the process.

Each range reader has an `OpenFiles`. Three rules bound them:

1. One reader keeps at most an eighth of `ulimit -n` open.
2. A file stays open only if its descriptor's number is below half of `ulimit -n`. The system always
   hands out the lowest free number, so a high number means that half of all descriptors are in
   use, whether by readers or by the user's program. The program thus keeps the upper half however
   many readers there are. This needs no shared count, and no lock that a signal handler or a fork
   could find held.
3. If the process runs out of descriptors anyway, which is called a *shortage*, all readers close
   their files and keep none open for a while.

A read whose files may not all stay open still succeeds: it opens and closes them one at a time.
"""

import errno
import math
import os
import resource
import time
import weakref
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.storage.file_ranges import FileRanges, ReadRanges

P = ParamSpec("P")
T = TypeVar("T")

# A reader that needs room closes the files of readers that have been idle for this long.
_IDLE_SECONDS = 2.0
# After the process has run out of descriptors, no file stays open for this long.
_SHORTAGE_SECONDS = 30.0
_PAUSES_IN_SHORTAGE = (0, 0.001, 0.01, 0.05, 0.2, 0.5)

_all_open_files: set["weakref.ref[OpenFiles]"] = set()
# The `time.monotonic()` from which files may stay open again.
_shortage_ends = -math.inf


class _MayNotStayOpen(Exception):  # noqa: N818
    """Aborts a read that may not have all its files open at once."""


class OpenFiles:
    """The files that one reader has open. They are closed when this object is freed.

    Another reader that needs room may remove entries from `by_name` at any time and from any
    thread, but it never closes a descriptor while `run_read` is running. A reader that never calls
    `run_read` never has its files closed by others.

    Attributes:
        by_name: The descriptor of each open file.
        limit: The most files that the reader may keep in `by_name`.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}
        self.limit = max(4, min(_process_limit() // 8, 1024))
        # Descriptors that were removed from `by_name`, but that a running read may still be using.
        self._to_close: list[int] = []
        self._is_reading = False
        self._is_reading_file_by_file = False
        # Infinite at first, so that a reader that never calls `run_read` never counts as idle.
        self._last_read_at = math.inf
        weakref.finalize(self, _close_all, self.by_name, self._to_close).atexit = False
        _all_open_files.add(weakref.ref(self, _all_open_files.discard))

    def run_read(self, read: ReadRanges, ranges: FileRanges) -> Array:
        """Return `read(ranges)`. No other reader closes one of these files during the call.

        If the files may not all be open at once, `read` is called again for one file at a time.
        """
        was_reading = self._is_reading
        self._last_read_at = time.monotonic()
        try:
            self._is_reading = True
            try:
                return read(ranges)
            except _MayNotStayOpen:
                _close_idle_files(_IDLE_SECONDS)
            except OSError as error:
                if not is_shortage(error):
                    raise
                self.close(list(self.by_name))
                _begin_shortage()
            return self._read_file_by_file(read, ranges)
        finally:
            self._is_reading = was_reading
            if self._to_close:
                self._close_removed()

    def add(self, name: str, descriptor: int) -> int:
        """Take ownership of a newly opened descriptor, and return the descriptor to read from.

        Call it only inside `run_read`, which handles its exception if the file may not stay open.
        """
        if not (self._is_reading_file_by_file or _may_stay_open(descriptor)):
            close_quietly(descriptor)
            raise _MayNotStayOpen
        kept = self.by_name.setdefault(name, descriptor)
        if kept != descriptor:
            close_quietly(descriptor)
        return kept

    def surplus(self, wanted: Collection[str]) -> list[str]:
        """Return the files to close, oldest first, so that all of `wanted` fit within `limit`."""
        excess = len(self.by_name) + sum(name not in self.by_name for name in wanted) - self.limit
        if excess <= 0:
            return []
        return [name for name in list(self.by_name) if name not in wanted][:excess]

    def close(self, names: Iterable[str]) -> None:
        """Close the named files, if they are open. Only the reader that owns them may call this."""
        for name in names:
            descriptor = self.by_name.pop(name, None)
            if descriptor is not None:
                close_quietly(descriptor)

    def close_if_idle(self, seconds: float) -> None:
        """Close all files, unless a read is running or began in the last `seconds`. Thread-safe."""
        for name in list(self.by_name):
            if self._is_reading or time.monotonic() - self._last_read_at < seconds:
                return
            descriptor = self.by_name.pop(name, None)
            if descriptor is not None:
                self._to_close.append(descriptor)
                self._close_removed()

    def _close_removed(self) -> None:
        """Close the descriptors in `_to_close`, unless a read is running, which then does it."""
        # A read may have begun just before a descriptor left `by_name`. If no read is running
        # after the pop below, then no read holds that descriptor, and no later read can get it.
        while True:
            try:
                descriptor = self._to_close.pop()
            except IndexError:  # Testing the length first would race with other threads.
                return
            if self._is_reading:
                self._to_close.append(descriptor)
                return
            close_quietly(descriptor)

    def _read_file_by_file(self, read: ReadRanges, ranges: FileRanges) -> Array:
        """Read all open files in one call. Then open, read and close each other file in turn."""

        def read_and_close(selected: FileRanges) -> Array:
            try:
                return read(selected)
            except OSError as error:
                if is_shortage(error):
                    self.close(list(self.by_name))
                raise
            finally:
                self.close(
                    name for name in selected.names if not _may_stay_open(self.by_name.get(name, 0))
                )

        # The ranges of all open files share the turn 0. Each closed file has a turn of its own.
        is_closed = np.array([name not in self.by_name for name in ranges.names])
        turn_of_file = is_closed * np.arange(1, len(is_closed) + 1)
        turn_of_range = turn_of_file.take(ranges.files)
        _, edges, ranges_by_turn, _ = kernels.group(turn_of_range, np.arange(len(turn_of_range)), 0)
        counts = np.zeros_like(ranges.sizes)
        was_reading_file_by_file = self._is_reading_file_by_file
        try:
            self._is_reading_file_by_file = True
            for indices in np.split(ranges_by_turn, edges[1:-1]):
                counts[indices] = retry_on_shortage(read_and_close, ranges.where(indices))
        finally:
            self._is_reading_file_by_file = was_reading_file_by_file
        return counts


def retry_on_shortage(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Call a function that opens files. In a shortage, close the readers' files and try again."""
    for pause in _PAUSES_IN_SHORTAGE:
        try:
            return call(*arguments, **options)
        except OSError as error:
            if not is_shortage(error):
                raise
        time.sleep(pause)  # Other threads may be in the middle of a read.
        _begin_shortage()
    return call(*arguments, **options)


def is_shortage(error: OSError) -> bool:
    """Whether the error says that the process, or the machine, has no descriptor left."""
    return error.errno in (errno.EMFILE, errno.ENFILE)


def close_quietly(descriptor: int) -> None:
    """Close a file that has nothing to save. Closing can fail if another host has deleted it."""
    with ignoring_os_errors():
        os.close(descriptor)


def _process_limit() -> int:
    """Return `ulimit -n`, or a stand-in if it is unlimited."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2048 if allowed == resource.RLIM_INFINITY else allowed


def _may_stay_open(descriptor: int) -> bool:
    return descriptor < _process_limit() // 2 and time.monotonic() >= _shortage_ends


def _begin_shortage() -> None:
    """Close the files of all readers that are not reading, and keep none open for a while."""
    global _shortage_ends
    _shortage_ends = time.monotonic() + _SHORTAGE_SECONDS
    _close_idle_files(seconds=0)


def _close_idle_files(seconds: float) -> None:
    """Close the files of every reader in the process that has been idle for `seconds`."""
    for reference in list(_all_open_files):
        open_files = reference()
        if open_files is not None:
            open_files.close_if_idle(seconds)


def _close_all(by_name: dict[str, int], to_close: list[int]) -> None:
    while by_name:
        close_quietly(by_name.popitem()[1])
    while to_close:
        close_quietly(to_close.pop())
