"""The backend for a folder, on a local disk or a network file system."""

import contextlib
import errno
import fcntl
import os
import resource
import shutil
import stat
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from diskreplay.errors import CorruptionError, StorageError, corruption
from diskreplay.storage import names
from diskreplay.storage.backend import Bytes, Found

T = TypeVar("T")

# Linux returns at most this much from one read.
_LARGEST_READ = 0x7FFFF000
_COLD_PROBES = 3


class PosixBackend:
    """Files under one folder. A hard link publishes a file, because it cannot replace one."""

    def __init__(self, root: str) -> None:
        self.location = root

    def list(self, folder: str) -> list[str]:
        try:
            return _looking_twice(os.listdir, self._path(folder))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def find(self, folder: str) -> dict[str, Found]:
        stats = {}
        for parent, _, files in os.walk(self._path(folder)) if self.list(folder) else ():
            prefix = os.path.relpath(parent, self.location)
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    stats[f"{prefix}/{file}"] = os.lstat(os.path.join(parent, file))
        now = self._now() if stats else 0
        return {name: Found(s.st_size, max(now - s.st_mtime, 0)) for name, s in stats.items()}

    def read(self, name: str, most: int) -> bytes:
        descriptor = _open_to_read(self.location, name)
        try:
            return _pread_long(descriptor, min(os.fstat(descriptor).st_size, most), 0)
        except OSError as error:
            raise _as_missing_if_gone(error, self.location, name) from error
        finally:
            _close(descriptor)

    def under(self, folder: str) -> "PosixBackend":
        return PosixBackend(self._path(folder))

    def check_writable(self) -> None:
        folder = self._path(names.INDEX) if self.list(names.INDEX) else self.location
        first, second = (os.path.join(folder, names.TEMPORARY + names.unique()) for _ in range(2))
        os.close(_open_new(first))
        try:
            os.link(first, second)
        except OSError as error:
            if error.errno in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK):
                raise StorageError(
                    f"The file system of {self.location} has no hard links, which commits need. "
                    'Open the store with mode "r", or write to another file system or to S3.'
                ) from error
            if not isinstance(error, FileNotFoundError):  # A collection removed it.
                raise
        finally:
            _unlink(first)
            _unlink(second)

    def range_reader(self) -> "PosixRangeReader":
        return PosixRangeReader(self.location)

    def write(self, name: str, data: Bytes) -> None:
        path = self._path(name)
        _write_synced(path, [data])
        _sync_folder(os.path.dirname(path))

    def create(self, name: str, pieces: Iterable[Bytes]) -> bool:
        path = self._path(name)
        folder = os.path.dirname(path)
        # In the same folder: some file systems cannot link across folders.
        draft = os.path.join(folder, names.TEMPORARY + names.unique())
        _write_synced(draft, pieces)
        try:
            os.link(draft, path)
        except FileExistsError:
            return False
        finally:
            _unlink(draft)
        _sync_folder(folder)
        return True

    def create_folder(self, folder: str, marker: str) -> None:
        draft = self._path(names.TEMPORARY + names.unique())
        _write_synced(os.path.join(draft, marker), [])
        _sync_folder(draft)
        try:
            os.rename(draft, self._path(folder))
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        _sync_folder(self.location)

    def touch(self, name: str) -> None:
        with contextlib.suppress(FileExistsError):
            os.close(_open_new(self._path(name)))

    def move(self, old: str, new: str) -> None:
        folder = os.path.dirname(self._path(new))
        if not os.path.isdir(folder):
            _make_folder(folder)
        os.rename(self._path(old), self._path(new))
        _sync_folder(folder)

    def sync(self, folder: str) -> None:
        _sync_folder(self._path(folder))

    def delete(self, name: str) -> None:
        _unlink(self._path(name))
        if name.startswith(names.STAGING):
            with contextlib.suppress(OSError):  # It is not empty yet.
                while (name := os.path.dirname(name)) != names.STAGING:
                    os.rmdir(self._path(name))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.location).free

    def _now(self) -> float:
        """The time by the clock that stamps the files, which may be a server's."""
        probe = self._path(f"{names.INDEX}/{names.TEMPORARY}{names.unique()}")
        try:
            descriptor = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError:  # Whoever cannot write deletes nothing either.
            return time.time()
        try:
            return os.fstat(descriptor).st_mtime
        finally:
            _close(descriptor)
            _unlink(probe)

    def _path(self, name: str) -> str:
        return os.path.join(self.location, name)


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
            self._descriptors[name] = _open_to_read(self._root, name)

    def _read_one(self, name: str, offset: int, size: int) -> bytes:
        self._open({name})
        try:
            return _pread_long(self._descriptors[name], size, offset)
        except OSError as error:
            raise _as_missing_if_gone(error, self._root, name) from error


def _open_to_read(root: str, name: str) -> int:
    try:
        # Without O_NONBLOCK, a pipe in place of the file would hang the open.
        flags = os.O_RDONLY | os.O_NONBLOCK
        descriptor = _looking_twice(lambda path: os.open(path, flags), os.path.join(root, name))
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise corruption(root, name, "it is not a regular file")
        except OSError:
            _close(descriptor)
            raise
    except OSError as error:
        raise _as_missing_if_gone(error, root, name) from error
    return descriptor


def _as_missing_if_gone(error: OSError, root: str, name: str) -> OSError:
    """A file that another host has deleted fails in many ways. Only a listing tells for sure."""
    folder, file = os.path.split(name)
    if isinstance(error, FileNotFoundError) or file not in PosixBackend(root).list(folder):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    if isinstance(error, CorruptionError):
        return corruption(root, name, "it is not a regular file")
    return OSError(error.errno, error.strerror, name)


def _looking_twice(use: Callable[[str], T], path: str) -> T:
    """A network file system remembers that a name was missing, until its folder is listed."""
    try:
        return use(path)
    except FileNotFoundError:
        parent, name = os.path.split(path)
        if name and name not in _looking_twice(os.listdir, parent):
            raise
    return use(path)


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


def _open_new(path: str) -> int:
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        return os.open(path, flags, 0o666)
    except FileNotFoundError:
        _make_folder(os.path.dirname(path))
        return os.open(path, flags, 0o666)


def _write_synced(path: str, pieces: Iterable[Bytes]) -> None:
    descriptor = _open_new(path)
    try:
        try:
            for piece in pieces:
                rest = memoryview(piece)
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
            _sync(descriptor)
        finally:
            os.close(descriptor)  # NFS may report a full disk only here.
    except BaseException:
        # After a failed fsync the data may be gone, whatever a second one says.
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _make_folder(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        _make_folder(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        os.listdir(parent)  # Another host made it, and this one may remember it as missing.
    _sync_folder(parent)


def _sync(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):
        # macOS stops at the drive's cache otherwise. Some file systems refuse this call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        _sync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems have no sync for folders.
            raise
    finally:
        os.close(descriptor)


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _close(descriptor: int) -> None:
    # Nothing was written, and closing a file that another host deleted can fail.
    with contextlib.suppress(OSError):
        os.close(descriptor)


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        _close(descriptors.popitem()[1])
