"""Reading files of a folder, whose caches may be stale if it is on a network file system."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from diskreplay.errors import corruption
from diskreplay.storage.descriptors import Descriptors, close, in_halves, pread_all

T = TypeVar("T")

_FIRST_READ = 1 << 16
_STALE = (errno.ESTALE, getattr(errno, "EBADFD", errno.ESTALE))
_PAUSES_IF_STALE = (0, 0.01, 0.05, 0.2, 0.5, 1.0)
# Without O_NONBLOCK, a pipe in place of a file would hang the open.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class PosixRangeReader:
    """Keeps the files that it reads open, up to a bound."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._open = Descriptors()

    def read(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        by_name = self._open.by_name
        try:
            opened = list(map(by_name.__getitem__, names))
        except KeyError:
            if len(wanted := set(names)) > self._open.most:
                return in_halves(self.read, names, offsets, sizes)
            self._open.close(self._open.surplus(wanted))
            for name in wanted - by_name.keys():
                by_name[name] = _use(self._root, name, os.dup)
            opened = list(map(by_name.__getitem__, names))
        try:
            return pread_all(opened, offsets, sizes)
        except OSError:  # On a network file system, descriptors go stale.
            self.forget(names)
        return list(map(self._read_one, names, offsets, sizes))

    def distrust(self, name: str) -> bool:
        return False

    def forget(self, names: Iterable[str]) -> None:
        self._open.close(names)

    def close(self) -> None:
        self._open.close(list(self._open.by_name))

    def _read_one(self, name: str, offset: int, size: int) -> bytes:
        return _use(self._root, name, lambda opened: pread_all([opened], [offset], [size])[0])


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
                close(descriptor)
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
