"""Reading and listing a folder's files, past the stale caches of a network file system."""

import contextlib
import errno
import fcntl
import functools
import os
import stat
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import corruption, ignoring_os_errors, is_alarm
from diskreplay.storage import descriptors
from diskreplay.storage.descriptors import Descriptors, in_halves, pread_all, with_descriptors
from diskreplay.storage.file_ranges import FileRanges

T = TypeVar("T")

_FIRST_READ = 1 << 16
_STALE = (errno.ENOENT, errno.ESTALE, getattr(errno, "EBADFD", errno.ESTALE))
_PAUSES_IF_STALE = (0, 0, 0.01, 0.05, 0.2, 0.5, 1.0)
# Without O_NONBLOCK, a pipe in place of a file would hang the open.
_FLAGS = os.O_RDONLY | os.O_NONBLOCK
# A process that holds a folder's lock for longer is stopped or in a signal handler, not listing.
_LOCK_SECONDS = 1.0


class PosixRangeReader:
    """The `RangeReader` for a folder. It keeps a bounded number of files open between reads."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._open = Descriptors()
        self._distrusted: set[str] = set()

    def read(self, ranges: FileRanges) -> Array:
        return self._open.run_read(self._read, ranges)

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

    def _read(self, ranges: FileRanges) -> Array:
        by_name, names = self._open.by_name, ranges.names
        try:
            opened = list(map(by_name.__getitem__, names))
        except KeyError:
            if len(names) > self._open.limit:
                return in_halves(self.read, ranges)
            self._open.close(self._open.surplus(set(names)))
            opened = [by_name.get(name) or self._keep_open(name) for name in names]
        with ignoring_os_errors():  # On a network file system, descriptors go stale.
            return pread_all(opened, ranges)
        self._open.close(names)
        counts = np.zeros_like(ranges.sizes)
        for number in range(len(names)):
            is_own = ranges.files == number
            counts[is_own] = self._read_file(ranges.where(is_own))
        return counts

    def _keep_open(self, name: str) -> int:
        return _with_file(self._root, name, lambda opened: self._open.add(name, os.dup(opened)))

    def _read_file(self, ranges: FileRanges) -> Array:
        return _with_file(self._root, ranges.names[0], lambda opened: pread_all([opened], ranges))


def read_whole(root: str, name: str, most: int) -> bytes:
    """Read to the end, or `most` bytes. A network file system's cached size may be wrong."""

    def read(descriptor: int) -> bytes:
        pieces, done = [], 0
        while piece := os.pread(descriptor, min(max(done, _FIRST_READ), most - done), done):
            pieces.append(piece)
            done += len(piece)
        return b"".join(pieces)

    return with_descriptors(_with_file, root, name, read)


def listing(path: str) -> list[str]:
    """The names that a folder has now, whoever made them; none if there is no such folder."""
    try:
        return _past_caches(lambda _: with_descriptors(_list_uncached, path), path, path)
    except FileNotFoundError:
        return []


def statuses(path: str) -> dict[str, os.stat_result]:
    """`os.lstat` of each name in a folder."""
    by_name, missed = {}, set()
    for name in listing(path):
        try:
            by_name[name] = os.lstat(os.path.join(path, name))
        except OSError as error:
            if error.errno not in _STALE:
                raise
            missed.add(name)
    if missed:  # Most were deleted meanwhile, which one more listing tells for all of them.
        missed.intersection_update(listing(path))
    for name in missed:
        with contextlib.suppress(FileNotFoundError):
            by_name[name] = status(os.path.join(path, name))
    return by_name


def status(path: str) -> os.stat_result:
    """Like `os.lstat`."""

    def attempt(is_retry: bool) -> os.stat_result:
        return _open_and_call(path, os.fstat, is_retry) if is_retry else os.lstat(path)

    return with_descriptors(_past_caches, attempt, path, path)


def is_deleted(path: str, error: OSError) -> bool:
    """Whether an open file gave this error because another host has deleted it."""
    return error.errno in _STALE and not _is_listed(path)


def link_count(path: str) -> int:
    """How many names a file has now. Opening it asks the server, which `os.stat` may not."""
    folder, name = os.path.split(path)
    return with_descriptors(lambda: _with_file(folder, name, os.fstat)).st_nlink


def _with_file(root: str, name: str, action: Callable[[int], T]) -> T:
    """Open a regular file for one action. If it is gone, the error has `name` as its file."""

    # Returns no result rather than raising, because `_past_caches` would examine the error.
    def act(descriptor: int) -> list[T]:
        return [action(descriptor)] if stat.S_ISREG(os.fstat(descriptor).st_mode) else []

    path = os.path.join(root, name)
    if results := _past_caches(functools.partial(_open_and_call, path, act), path, name):
        return results[0]
    raise corruption(root, name, "it is not a regular file")


def _open_and_call(path: str, action: Callable[[int], T], is_retry: bool) -> T:
    descriptor = os.open(path, _FLAGS)
    try:
        if is_retry:  # GlusterFS opens lazily, and this makes it really open the file.
            with ignoring_os_errors():
                os.fsync(descriptor)
        return action(descriptor)
    finally:
        descriptors.close(descriptor)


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
            if descriptors.is_shortage(error) or is_alarm(error):
                raise
            is_dangling_link = error.errno == errno.ENOENT and os.path.islink(path)
            if error.errno == errno.ENOTDIR or is_dangling_link or not _is_listed(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
            if error.errno not in _STALE:
                raise
    raise OSError(errno.ESTALE, f"{path} is listed, but this host's view of it is out of date")


def _is_listed(path: str) -> bool:
    folder, name = os.path.split(os.path.normpath(path))
    return not name or name in listing(folder)


def _list_uncached(path: str) -> list[str]:
    """`os.listdir`, of the folder as it is now and not as this host has cached it.

    NFSv3 keeps a listing until the folder's times change, and two changes within one tick of the
    server's clock leave the same times. `posix_fadvise` drops the listing, but not while another on
    this host is using it. So on NFS listings take turns, by a lock that never leaves the host.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_nfs = _is_nfs(os.fstat(descriptor).st_dev)
        try:
            if is_nfs:
                with contextlib.suppress(BlockingIOError):
                    descriptors.lock(descriptor, _LOCK_SECONDS)
            if hasattr(os, "posix_fadvise"):
                with ignoring_os_errors():  # Not every system takes advice on a folder.
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            return os.listdir(descriptor)
        finally:
            if is_nfs:  # Closing would not unlock if a forked child has the descriptor too.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        descriptors.close(descriptor)


@functools.cache
def _is_nfs(device: int) -> bool:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            return any(line.split()[2] == number and b" - nfs" in line for line in mounts)
    except (FileNotFoundError, PermissionError):  # Not Linux, or a sandbox.
        return False
