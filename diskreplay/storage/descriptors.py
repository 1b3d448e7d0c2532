"""Open files within one bound for the whole process, and reading many ranges of them.

The system gives out the lowest free number, so a descriptor's number tells how many are in use. A
file stays open only if its number is in the lower half of those that `ulimit -n` allows. That
leaves the other half to the program however many readers there are, with no count and no lock.
"""

import contextlib
import errno
import fcntl
import math
import os
import resource
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.storage.file_ranges import FileRanges

P = ParamSpec("P")
T = TypeVar("T")

_COLD_PROBES = 3
# Reading this many takes several times as long as waking a thread.
_RANGES_PER_TASK = 128
# A reader that is idle for this long has its files closed by a reader that needs the room.
_IDLE_SECONDS = 2.0
# Once the process has run out of descriptors, no file stays open for this long.
_SHORTAGE_SECONDS = 30.0
_PAUSES_IN_SHORTAGE = (0, 0.001, 0.01, 0.05, 0.2, 0.5)

Read = Callable[[FileRanges], Array]

_instances: set["weakref.ref[Descriptors]"] = set()
_shortage_ends = -math.inf


class _NoRoom(Exception):  # noqa: N818
    """Ends a read that cannot have all its files open at once."""


class Descriptors:
    """One reader's open files, which are closed when this object is collected.

    The reader keeps at most `limit` in `by_name`, and uses them only inside `run_read`. Another
    thread may remove an entry at any time, but never closes it before `run_read` ends.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}
        self.limit = max(4, min(_process_limit() // 8, 1024))
        self._to_close: list[int] = []
        self._is_reading = self._is_file_by_file = False
        # Infinite at first, so that a reader that never calls `run_read` never counts as idle.
        self._last_read_at = math.inf
        weakref.finalize(self, _close_all, self.by_name, self._to_close).atexit = False
        _instances.add(weakref.ref(self, _instances.discard))

    def run_read(self, read: Read, ranges: FileRanges) -> Array:
        """Call `read`. If the process has no room for all its files, call it for each in turn."""
        was_reading, self._last_read_at = self._is_reading, time.monotonic()
        try:
            self._is_reading = True
            try:
                return read(ranges)
            except _NoRoom:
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
        """Inside `run_read`: take over a descriptor, and return it. Raises if there is no room."""
        if not (self._is_file_by_file or _may_stay_open(descriptor)):
            close(descriptor)
            raise _NoRoom
        if (kept := self.by_name.setdefault(name, descriptor)) != descriptor:
            close(descriptor)
        return kept

    def surplus(self, wanted: Collection[str]) -> list[str]:
        """The files to close, so that all of `wanted` can be open."""
        excess = len(self.by_name) + sum(name not in self.by_name for name in wanted) - self.limit
        if excess <= 0:
            return []
        return [name for name in list(self.by_name) if name not in wanted][:excess]

    def close(self, names: Iterable[str]) -> None:
        """For the reader: close those of these files that are open."""
        for name in names:
            if (descriptor := self.by_name.pop(name, None)) is not None:
                close(descriptor)

    def close_if_idle(self, seconds: float) -> None:
        """For any thread: close the files, unless they were read in the last `seconds`."""
        for name in list(self.by_name):
            if self._is_reading or time.monotonic() - self._last_read_at < seconds:
                return
            if (descriptor := self.by_name.pop(name, None)) is not None:
                self._to_close.append(descriptor)
                self._close_removed()

    def _close_removed(self) -> None:
        # A read may have begun just before a descriptor left `by_name`. If no read is running
        # after the pop below, no read has the descriptor, and none can get it.
        with contextlib.suppress(IndexError):
            while True:
                descriptor = self._to_close.pop()
                if self._is_reading:
                    self._to_close.append(descriptor)
                    return
                close(descriptor)

    def _read_file_by_file(self, read: Read, ranges: FileRanges) -> Array:
        """Read the files that are open in one call. Then open, read and close the others singly."""

        def read_group(group: FileRanges) -> Array:
            try:
                return read(group)
            except OSError as error:
                if is_shortage(error):
                    self.close(list(self.by_name))
                raise
            finally:
                self.close(n for n in group.names if not _may_stay_open(self.by_name.get(n, 0)))

        # By range: 0 if its file is open, and else a number of that file's own.
        are_closed = np.array([name not in self.by_name for name in ranges.names])
        groups = (are_closed * np.arange(1, len(are_closed) + 1)).take(ranges.files)
        _, edges, order, _ = kernels.group(groups, np.arange(len(groups)), 0)
        counts, was_file_by_file = np.zeros_like(ranges.sizes), self._is_file_by_file
        try:
            self._is_file_by_file = True
            for places in np.split(order, edges[1:-1]):
                counts[places] = with_descriptors(read_group, ranges.where(places))
        finally:
            self._is_file_by_file = was_file_by_file
        return counts


def with_descriptors(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Call something that opens files. If the process has run out, close ours and try again."""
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
    """Whether the process, or the machine, has no descriptor left."""
    return error.errno in (errno.EMFILE, errno.ENFILE)


def in_halves(read: Read, ranges: FileRanges) -> Array:
    """Call `read` for each half of the ranges, when their files cannot all be open at once."""
    half = len(ranges.sizes) // 2
    return np.concatenate([read(ranges.where(part)) for part in (slice(half), slice(half, None))])


def pread_all(opened: Sequence[int], ranges: FileRanges) -> Array:
    """Read the ranges, whose files have these descriptors. Returns how many bytes each had.

    Not by `mmap`: a mapped file that another host deletes gives SIGBUS.
    """
    descriptors = np.array(opened, np.int64).take(ranges.files)
    _, _, offsets, sizes, starts, data = ranges
    _prefetch_if_cold(descriptors, offsets, sizes)

    def read(first: int) -> Array:
        part = slice(first, first + _RANGES_PER_TASK)
        return kernels.read_ranges(
            descriptors[part], offsets[part], sizes[part], data, starts[part]
        )

    return np.concatenate(parallel.mapped(read, range(0, len(sizes) or 1, _RANGES_PER_TASK)))


def close(descriptor: int) -> None:
    """Close a file that has nothing to save. It may fail if another host has deleted it."""
    with ignoring_os_errors():
        os.close(descriptor)


def lock(descriptor: int, timeout: float) -> None:
    """Take an exclusive `flock`. Raises BlockingIOError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise
        time.sleep(0.001)


def _prefetch_if_cold(descriptors: Array, offsets: Array, sizes: Array) -> None:
    """Ask the kernel to prefetch all ranges, unless a few probes find them in the page cache."""
    if len(descriptors) <= _COLD_PROBES or not hasattr(os, "posix_fadvise"):
        return
    step = len(descriptors) // _COLD_PROBES + 1
    if not all(map(_is_in_memory, descriptors[::step].tolist(), offsets[::step].tolist())):
        advice = [os.POSIX_FADV_WILLNEED] * len(descriptors)
        list(map(os.posix_fadvise, descriptors.tolist(), offsets.tolist(), sizes.tolist(), advice))


def _is_in_memory(descriptor: int, offset: int) -> bool:
    with ignoring_os_errors():
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            return True
        # conda-forge's Python lacks that flag. There, see if reading a byte takes the disk.
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(descriptor, 1, offset)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks
    return False  # Not in memory, or the file system cannot tell. The read reports real faults.


def _process_limit() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2048 if allowed == resource.RLIM_INFINITY else allowed


def _may_stay_open(descriptor: int) -> bool:
    return descriptor < _process_limit() // 2 and time.monotonic() >= _shortage_ends


def _begin_shortage() -> None:
    global _shortage_ends
    _shortage_ends = time.monotonic() + _SHORTAGE_SECONDS
    _close_idle_files(seconds=0)


def _close_idle_files(seconds: float) -> None:
    for reference in list(_instances):
        if (descriptors := reference()) is not None:
            descriptors.close_if_idle(seconds)


def _close_all(by_name: dict[str, int], to_close: list[int]) -> None:
    while by_name:
        close(by_name.popitem()[1])
    while to_close:
        close(to_close.pop())
