"""Reading files of a folder, whose caches may be stale if it is on a network file system."""

import contextlib
import errno
import os
import resource
import stat
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from diskreplay.errors import corruption

T = TypeVar("T")

# Linux returns at most this much from one read.
_LARGEST_READ = 0x7FFFF000
_FIRST_READ = 1 << 16
_COLD_PROBES = 3
_STALE = (errno.ESTALE, getattr(errno, "EBADFD", errno.ESTALE))
_PAUSES_IF_STALE = (0, 0.01, 0.05, 0.2, 0.5, 1.0)
# Without O_NONBLOCK, a pipe in place of a file would hang the open.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class PosixRangeReader:
    """Reads with `pread`, never `mmap`: a mapped file that another host deletes is a SIGBUS."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._descriptors: dict[str, int] = {}
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_open = 256 if allowed < 0 else max(4, min(allowed // 8, 1024))
        weakref.finalize(self, _close_all, self._descriptors).atexit = False

    def read(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        try:
            descriptors = list(map(self._descriptors.__getitem__, names))
        except KeyError:
            wanted = set(names)
            if len(wanted) > self._most_open:
                half = len(names) // 2
                first = self.read(names[:half], offsets[:half], sizes[:half])
                return first + self.read(names[half:], offsets[half:], sizes[half:])
            self._open(wanted)
            descriptors = list(map(self._descriptors.__getitem__, names))
        _announce_if_cold(descriptors, offsets, sizes)
        read = _pread_long if max(sizes, default=0) > _LARGEST_READ else os.pread
        try:
            return list(map(read, descriptors, sizes, offsets))
        except OSError:  # On a network file system, descriptors go stale.
            self.forget(names)
        return list(map(self._read_one, names, offsets, sizes))

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            if name in self._descriptors:
                _close(self._descriptors.pop(name))

    def close(self) -> None:
        _close_all(self._descriptors)

    def _open(self, wanted: set[str]) -> None:
        absent = wanted - self._descriptors.keys()
        excess = len(self._descriptors) + len(absent) - self._most_open
        if excess > 0:
            self.forget([name for name in self._descriptors if name not in wanted][:excess])
        for name in absent:
            self._descriptors[name] = _use(self._root, name, os.dup)

    def _read_one(self, name: str, offset: int, size: int) -> bytes:
        return _use(self._root, name, lambda descriptor: _pread_long(descriptor, size, offset))


def read_whole(root: str, name: str, most: int) -> bytes:
    """A file to its end, because a network file system may remember another file's size."""

    def read(descriptor: int) -> bytes:
        pieces, done = [], 0
        while piece := os.pread(descriptor, min(max(done, _FIRST_READ), most - done), done):
            pieces.append(piece)
            done += len(piece)
        return b"".join(pieces)

    return _use(root, name, read)


def status(path: str) -> os.stat_result:
    """Like `os.lstat`."""
    try:
        return os.lstat(path)
    except OSError as error:
        if error.errno not in _STALE:
            raise
    return _use(*os.path.split(path), os.fstat)


def looking_twice(use: Callable[[str], T], path: str) -> T:
    """A network file system remembers that a name was missing, until its folder is listed."""
    try:
        return use(path)
    except FileNotFoundError:
        parent, name = os.path.split(path)
        if name and name not in looking_twice(os.listdir, parent):
            raise
    return use(path)


def _use(root: str, name: str, action: Callable[[int], T]) -> T:
    """Open a regular file for one action. If it is gone, the error has `name` as its file."""
    path, pauses, is_stale = os.path.join(root, name), list(_PAUSES_IF_STALE), False
    while True:
        try:
            descriptor = looking_twice(lambda path: os.open(path, _FLAGS), path)
            try:
                if is_stale:  # GlusterFS opens lazily, and this makes it really open the file.
                    with contextlib.suppress(OSError):
                        os.fsync(descriptor)
                if stat.S_ISREG(os.fstat(descriptor).st_mode):
                    return action(descriptor)
            finally:
                _close(descriptor)
        except OSError as error:
            # A file that another host has deleted fails in many ways. Only a listing tells.
            if isinstance(error, FileNotFoundError | NotADirectoryError) or not _is_listed(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
            if not (is_stale := error.errno in _STALE) or not pauses:
                raise
            time.sleep(pauses.pop(0))
            continue
        raise corruption(root, name, "it is not a regular file")


def _is_listed(path: str) -> bool:
    folder, name = os.path.split(path)
    return name in os.listdir(folder)


def _announce_if_cold(
    descriptors: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> None:
    """Give the disk all ranges as one queue, unless a few probes find them in memory."""
    if sys.platform != "linux" or len(descriptors) <= _COLD_PROBES:
        return
    try:
        for probe in range(0, len(descriptors), len(descriptors) // _COLD_PROBES + 1):
            os.preadv(descriptors[probe], [bytearray(1)], offsets[probe], os.RWF_NOWAIT)
    except OSError:  # Not in memory, or the file system cannot tell. The read reports real faults.
        advice = [os.POSIX_FADV_WILLNEED] * len(descriptors)
        list(map(os.posix_fadvise, descriptors, offsets, sizes, advice))


def _pread_long(descriptor: int, size: int, offset: int) -> bytes:
    starts = range(0, size, _LARGEST_READ)
    return b"".join(
        os.pread(descriptor, min(_LARGEST_READ, size - start), offset + start) for start in starts
    )


def _close(descriptor: int) -> None:
    # Nothing was written, and closing a file that another host deleted can fail.
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        _close(descriptors.popitem()[1])
