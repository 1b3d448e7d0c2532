"""Reads and lists the files of a folder, in spite of the stale caches of a network file system.

An NFS or GlusterFS client caches listings, file sizes and the fact that a name was missing. So
after another host has changed a folder, a plain `open` can miss a file that exists, and an open
descriptor can go stale. The functions here take a fresh listing of the folder as the truth.
"""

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

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.errors import corruption, ignoring_os_errors, is_alarm
from diskreplay.kernels.maps import Mapping
from diskreplay.storage.descriptors import OpenFiles, close_quietly, is_shortage, retry_on_shortage
from diskreplay.storage.file_ranges import FileRanges, read_in_halves
from diskreplay.storage.flock import lock_exclusively
from diskreplay.storage.pread import pread_all

T = TypeVar("T")

_FIRST_READ_BYTES = 1 << 16
# The errors that a stale cache, or a file that another host has deleted, can cause.
_STALE_ERRNOS = (errno.ENOENT, errno.ESTALE, getattr(errno, "EBADFD", errno.ESTALE))
_PAUSES_IF_STALE = (0, 0, 0.01, 0.05, 0.2, 0.5, 1.0)
# Without O_NONBLOCK, a pipe in place of a file would hang the open.
_OPEN_FLAGS = os.O_RDONLY | os.O_NONBLOCK
# A process that holds a folder's lock for longer is stopped or in a signal handler, not listing.
_LOCK_SECONDS = 1.0


class PosixRangeReader:
    """The `RangeReader` for a folder. It keeps a bounded number of files open between reads."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._open_files = OpenFiles()
        # The files that have had their one second chance after seeming damaged.
        self._distrusted: set[str] = set()

    def read(self, ranges: FileRanges) -> Array:
        return self._open_files.run_read(self._read, ranges)

    def map(self, name: str, offset: int, size: int) -> Mapping | None:
        def map_range(descriptor: int) -> Mapping:
            return kernels.Mapping.of_file(descriptor, offset, size)

        with ignoring_os_errors():  # Some file systems cannot. `read` reports any real fault.
            return _with_file(self._root, name, map_range)
        return None

    def distrust(self, name: str) -> bool:
        if name in self._distrusted:
            return False
        self._distrusted.add(name)
        self._open_files.close([name])
        # This host may have cached a size from while the file was written. A listing renews it.
        return _is_listed(os.path.join(self._root, name))

    def forget(self, names: Iterable[str]) -> None:
        names = list(names)
        self._distrusted.difference_update(names)
        self._open_files.close(names)

    def close(self) -> None:
        self._open_files.close(list(self._open_files.by_name))

    def _read(self, ranges: FileRanges) -> Array:
        """Open the files that are not open yet, and read all ranges."""
        by_name, names = self._open_files.by_name, ranges.names
        try:
            descriptors = list(map(by_name.__getitem__, names))
        except KeyError:
            if len(names) > self._open_files.limit:
                return read_in_halves(self.read, ranges)
            self._open_files.close(self._open_files.surplus(set(names)))
            descriptors = [by_name.get(name) or self._open_and_keep(name) for name in names]
        with ignoring_os_errors():
            return pread_all(descriptors, ranges)
        # The read failed, perhaps on a descriptor that has gone stale. Reopening each file either
        # cures that, or raises an error that names the file.
        self._open_files.close(names)
        counts = np.zeros_like(ranges.sizes)
        for file_number in range(len(names)):
            is_in_file = ranges.files == file_number
            counts[is_in_file] = self._read_one_file(ranges.where(is_in_file))
        return counts

    def _open_and_keep(self, name: str) -> int:
        """Open a file, add it to the open files, and return its descriptor."""

        def keep(descriptor: int) -> int:
            return self._open_files.add(name, os.dup(descriptor))

        return _with_file(self._root, name, keep)

    def _read_one_file(self, ranges: FileRanges) -> Array:
        """Read ranges that all lie in one file, through a descriptor that is not kept."""
        name = ranges.names[0]
        return _with_file(self._root, name, lambda descriptor: pread_all([descriptor], ranges))


def read_whole(root: str, name: str, most: int) -> bytes:
    """Return a whole file, or only its first `most` bytes.

    It reads until the end of the file, because a network file system's cached size may be wrong.
    """

    def read(descriptor: int) -> bytes:
        pieces: list[bytes] = []
        offset = 0
        while True:
            size = min(max(offset, _FIRST_READ_BYTES), most - offset)
            piece = os.pread(descriptor, size, offset)
            if not piece:
                return b"".join(pieces)
            pieces.append(piece)
            offset += len(piece)

    return retry_on_shortage(_with_file, root, name, read)


def listing(path: str) -> list[str]:
    """Return the names in a folder now, whichever host made them. A missing folder has none."""
    try:
        return _retry_while_stale(lambda _: retry_on_shortage(_list_uncached, path), path, path)
    except FileNotFoundError:
        return []


def statuses(path: str) -> dict[str, os.stat_result]:
    """Return the `os.lstat` of each name in a folder, leaving out files that vanish meanwhile."""
    by_name, failed_names = {}, set()
    for name in listing(path):
        try:
            by_name[name] = os.lstat(os.path.join(path, name))
        except OSError as error:
            if error.errno not in _STALE_ERRNOS:
                raise
            failed_names.add(name)
    if failed_names:  # Most were deleted meanwhile, which one more listing tells for all of them.
        failed_names.intersection_update(listing(path))
    for name in failed_names:
        with contextlib.suppress(FileNotFoundError):
            by_name[name] = status(os.path.join(path, name))
    return by_name


def status(path: str) -> os.stat_result:
    """Like `os.lstat`, but a stale cache cannot make the file seem missing."""

    def attempt(is_retry: bool) -> os.stat_result:
        return _open_and_call(path, os.fstat, is_retry) if is_retry else os.lstat(path)

    return retry_on_shortage(_retry_while_stale, attempt, path, path)


def is_deleted(path: str, error: OSError) -> bool:
    """Whether an open file gave this error because another host has deleted the file."""
    return error.errno in _STALE_ERRNOS and not _is_listed(path)


def link_count(path: str) -> int:
    """Return how many hard links a file has now. Opening asks the server; `os.stat` may not."""
    folder, name = os.path.split(path)
    return retry_on_shortage(lambda: _with_file(folder, name, os.fstat)).st_nlink


def _with_file(root: str, name: str, action: Callable[[int], T]) -> T:
    """Open a regular file, return `action(descriptor)`, and close the file.

    A missing file raises FileNotFoundError with `name` as its `filename`.
    """

    # For an irregular file this returns an empty list. It cannot raise the CorruptionError itself,
    # because that is an OSError, which `_retry_while_stale` would examine.
    def act_if_regular(descriptor: int) -> list[T]:
        return [action(descriptor)] if stat.S_ISREG(os.fstat(descriptor).st_mode) else []

    path = os.path.join(root, name)
    attempt = functools.partial(_open_and_call, path, act_if_regular)
    results = _retry_while_stale(attempt, path, name)
    if not results:
        raise corruption(root, name, "it is not a regular file")
    return results[0]


def _open_and_call(path: str, action: Callable[[int], T], is_retry: bool) -> T:
    descriptor = os.open(path, _OPEN_FLAGS)
    try:
        if is_retry:  # GlusterFS opens lazily, and a sync makes it really open the file.
            with ignoring_os_errors():
                os.fsync(descriptor)
        return action(descriptor)
    finally:
        close_quietly(descriptor)


def _retry_while_stale(attempt: Callable[[bool], T], path: str, name: str) -> T:
    """Return `attempt(is_retry)`, and believe that `path` is missing only if its folder agrees.

    A network file system remembers that a name was missing, mostly until its folder is listed.
    And a file that another host has deleted fails in many ways, which only a listing tells apart.
    `name` becomes the `filename` of the FileNotFoundError.
    """
    for failures, pause in enumerate(_PAUSES_IF_STALE):
        if pause:
            time.sleep(pause)
        try:
            return attempt(failures > 0)
        except OSError as error:
            if is_shortage(error) or is_alarm(error):
                raise
            is_dangling_link = error.errno == errno.ENOENT and os.path.islink(path)
            if error.errno == errno.ENOTDIR or is_dangling_link or not _is_listed(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from error
            if error.errno not in _STALE_ERRNOS:
                raise
    raise OSError(errno.ESTALE, f"{path} is listed, but this host's view of it is out of date")


def _is_listed(path: str) -> bool:
    """Whether a fresh listing of the parent folder shows `path`. The root always counts."""
    folder, name = os.path.split(os.path.normpath(path))
    return not name or name in listing(folder)


def _list_uncached(path: str) -> list[str]:
    """Return `os.listdir` of the folder as it is now, and not as this host has cached it.

    NFSv3 keeps a listing until the folder's times change, and two changes within one tick of the
    server's clock leave the same times. `posix_fadvise` drops the cached listing, but not while
    another listing on this host is using it. So on NFS, listings take turns by means of a lock on
    the folder, which never leaves this host.
    """
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        is_nfs = _is_nfs(os.fstat(descriptor).st_dev)
        try:
            if is_nfs:
                with contextlib.suppress(BlockingIOError):  # See `_LOCK_SECONDS`.
                    lock_exclusively(descriptor, _LOCK_SECONDS)
            if hasattr(os, "posix_fadvise"):
                with ignoring_os_errors():  # Not every system takes advice on a folder.
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            return os.listdir(descriptor)
        finally:
            if is_nfs:  # Closing would not unlock if a forked child has the descriptor too.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        close_quietly(descriptor)


@functools.cache
def _is_nfs(device: int) -> bool:
    """Whether the file system with this `st_dev` is an NFS mount."""
    device_id = b"%d:%d" % (os.major(device), os.minor(device))
    try:
        with open("/proc/self/mountinfo", "rb") as mounts:
            return any(line.split()[2] == device_id and b" - nfs" in line for line in mounts)
    except (FileNotFoundError, PermissionError):  # Not Linux, or a sandbox.
        return False
