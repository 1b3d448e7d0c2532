"""Reading files of a folder, whose caches may be stale if it is on a network file system."""

import contextlib
import errno
import functools
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from diskreplay.errors import corruption, ignoring_os_errors, is_alarm
from diskreplay.storage.descriptors import (
    Descriptors,
    close,
    in_halves,
    is_shortage,
    pread_all,
    with_descriptors,
)
from diskreplay.storage.posix_listing import list_afresh

T = TypeVar("T")

_FIRST_READ = 1 << 16
_STALE = (errno.ENOENT, errno.ESTALE, getattr(errno, "EBADFD", errno.ESTALE))
_PAUSES_IF_STALE = (0, 0, 0.01, 0.05, 0.2, 0.5, 1.0)
# Without O_NONBLOCK, a pipe in place of a file would hang the open.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK


class PosixRangeReader:
    """Keeps the files that it reads open, up to a bound."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._open = Descriptors()
        self._distrusted: set[str] = set()

    def read(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        return self._open.lend_to(self._read, names, offsets, sizes)

    def distrust(self, name: str) -> bool:
        if name in self._distrusted:
            return False
        self._distrusted.add(name)
        self._open.close([name])
        # This host may have kept a size from while the file was written. A listing renews it.
        return _is_listed(os.path.join(self._root, name))

    def forget(self, names: Iterable[str]) -> None:
        self._distrusted.difference_update(names := list(names))
        self._open.close(names)

    def close(self) -> None:
        self._open.close(list(self._open.by_name))

    def _read(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        by_name = self._open.by_name
        try:
            opened = list(map(by_name.__getitem__, names))
        except KeyError:
            if len(wanted := set(names)) > self._open.most:
                return in_halves(self.read, names, offsets, sizes)
            self._open.close(self._open.surplus(wanted))
            found = {name: by_name.get(name) or self._keep_open(name) for name in wanted}
            opened = list(map(found.__getitem__, names))
        with ignoring_os_errors():  # On a network file system, descriptors go stale.
            return pread_all(opened, offsets, sizes)
        self._open.close(names)
        return list(map(self._read_one, names, offsets, sizes))

    def _keep_open(self, name: str) -> int:
        return _use(self._root, name, lambda opened: self._open.add(name, os.dup(opened)))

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

    return with_descriptors(_use, root, name, read)


def listing(path: str) -> list[str]:
    """The names that a folder has now, whoever made them; none if there is no such folder."""
    try:
        return _past_caches(lambda _: with_descriptors(list_afresh, path), path, path)
    except FileNotFoundError:
        return []


def statuses(path: str) -> dict[str, os.stat_result]:
    """`os.lstat` of each name in a folder."""
    found, missed = {}, set()
    for name in listing(path):
        try:
            found[name] = os.lstat(os.path.join(path, name))
        except OSError as error:
            if error.errno not in _STALE:
                raise
            missed.add(name)
    # Most were deleted meanwhile, which one more listing tells for all of them.
    for name in missed and missed.intersection(listing(path)):
        with contextlib.suppress(FileNotFoundError):
            found[name] = status(os.path.join(path, name))
    return found


def status(path: str) -> os.stat_result:
    """Like `os.lstat`."""

    def attempt(is_retry: bool) -> os.stat_result:
        return _opened(path, os.fstat, is_retry) if is_retry else os.lstat(path)

    return with_descriptors(_past_caches, attempt, path, path)


def is_deleted(path: str, error: OSError) -> bool:
    """Whether an open file gave this error because another host has deleted it."""
    return error.errno in _STALE and not _is_listed(path)


def link_count(path: str) -> int:
    """How many names a file has now. Opening it asks the server, which `os.stat` may not."""
    folder, name = os.path.split(path)
    return with_descriptors(lambda: _use(folder, name, os.fstat)).st_nlink


def _use(root: str, name: str, action: Callable[[int], T]) -> T:
    """Open a regular file for one action. If it is gone, the error has `name` as its file."""

    def act(descriptor: int) -> list[T]:
        return [action(descriptor)] if stat.S_ISREG(os.fstat(descriptor).st_mode) else []

    path = os.path.join(root, name)
    if results := _past_caches(functools.partial(_opened, path, act), path, name):
        return results[0]
    raise corruption(root, name, "it is not a regular file")


def _opened(path: str, action: Callable[[int], T], is_retry: bool) -> T:
    descriptor = os.open(path, _FLAGS)
    try:
        if is_retry:  # GlusterFS opens lazily, and this makes it really open the file.
            with ignoring_os_errors():
                os.fsync(descriptor)
        return action(descriptor)
    finally:
        close(descriptor)


def _past_caches(attempt: Callable[[bool], T], path: str, name: str) -> T:
    """Call `attempt(is_retry)`, and believe that `path` is missing only if its folder agrees.

    A network file system remembers that a name was missing, mostly until its folder is listed.
    And a file that another host has deleted fails in many ways, which only a listing tells apart.
    """
    for tries, pause in enumerate(_PAUSES_IF_STALE):
        if pause:
            time.sleep(pause)
        try:
            return attempt(tries > 0)
        except OSError as error:
            if is_shortage(error) or is_alarm(error):
                raise
            leads_nowhere = error.errno == errno.ENOENT and os.path.islink(path)
            if error.errno == errno.ENOTDIR or leads_nowhere or not _is_listed(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
            if error.errno not in _STALE:
                raise
    raise OSError(errno.ESTALE, f"{path} is listed, but this host's view of it is out of date")


def _is_listed(path: str) -> bool:
    folder, name = os.path.split(os.path.normpath(path))
    return not name or name in listing(folder)
