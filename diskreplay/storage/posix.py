"""The backend for a folder, on a local disk or a network file system."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator

from diskreplay.errors import StorageError
from diskreplay.storage import names, posix_reading
from diskreplay.storage.descriptors import retry_on_shortage
from diskreplay.storage.posix_reading import PosixRangeReader
from diskreplay.storage.readable_backend import Bytes, FileInfo

_SMALL_PIECE_BYTES = 1 << 16
_NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_NO_HARD_LINK_ERRNOS = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)


class PosixBackend:
    """The `Backend` for the files under one folder.

    `create` writes a temporary file and hard-links it to its name. Unlike a rename, a link fails if
    the name exists.
    """

    def __init__(self, root: str) -> None:
        self.location = root

    def list(self, folder: str) -> list[str]:
        return posix_reading.listing(self._path(folder))

    def find(self, folder: str) -> dict[str, FileInfo]:
        files, folders = {}, [folder]
        while folders:
            parent = folders.pop()
            try:
                entries = posix_reading.statuses(self._path(parent))
            except PermissionError:  # Another user's private subfolder is skipped.
                if parent == folder:
                    raise
                continue
            for name, status in entries.items():
                if stat.S_ISDIR(status.st_mode):
                    folders.append(os.path.join(parent, name))
                else:
                    files[os.path.join(parent, name)] = status
        now = self._storage_time() if files else 0
        return {
            name: FileInfo(status.st_size, max(now - status.st_mtime, 0))
            for name, status in files.items()
        }

    def read(self, name: str, most: int) -> bytes:
        return posix_reading.read_whole(self.location, name, most)

    def under(self, folder: str) -> "PosixBackend":
        return PosixBackend(self._path(folder))

    def check_writable(self) -> None:
        folder = self._path(names.INDEX) if self.list(names.INDEX) else self.location
        first, second = _temporary_path_in(folder), _temporary_path_in(folder)
        os.close(_open_new(first))
        try:
            _link(first, second)
        except OSError as error:
            if error.errno in _NO_HARD_LINK_ERRNOS:
                raise StorageError(
                    f"The file system of {self.location} has no hard links, which commits need. "
                    'Open the store with mode "r", or write to another file system or to S3.'
                ) from error
            # FileNotFoundError only means that garbage collection deleted the probe.
            if not isinstance(error, FileNotFoundError):
                raise
        finally:
            _unlink(first)
            _unlink(second)

    def range_reader(self, *, repeated: bool = False) -> PosixRangeReader:
        return PosixRangeReader(self.location)

    def write(self, name: str, pieces: Iterable[Bytes]) -> None:
        path = self._path(name)
        # Write under another name first. Otherwise a host that lists the folder meanwhile would
        # cache a partial size under the final name.
        _write_synced(path + names.PARTIAL, pieces)
        _rename(path + names.PARTIAL, path)
        sync_folder(os.path.dirname(path))

    def create(self, name: str, pieces: Iterable[Bytes]) -> bool:
        path = self._path(name)
        folder = os.path.dirname(path)
        # The temporary file is in the same folder, as some file systems cannot link across folders.
        temporary = _temporary_path_in(folder)
        _write_synced(temporary, pieces)
        try:
            _link(temporary, path)
        except FileExistsError:
            return False
        finally:
            _unlink(temporary)
        sync_folder(folder)
        return True

    def create_folder(self, folder: str, marker: str) -> None:
        temporary = _temporary_path_in(self.location)
        _write_synced(os.path.join(temporary, marker), [])
        sync_folder(temporary)
        try:
            _rename(temporary, self._path(folder))
        except OSError as error:
            shutil.rmtree(temporary, ignore_errors=True)
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY):
                raise
        sync_folder(self.location)

    def touch(self, name: str, data: bytes = b"") -> None:
        with contextlib.suppress(FileExistsError):
            descriptor = _open_new(self._path(name))
            try:
                _write_whole(descriptor, data)
            finally:
                os.close(descriptor)

    def copy(self, old: str, new: str) -> None:
        try:
            self._link_or_rename(_link, old, new)
        except OSError as error:
            if error.errno not in (errno.EXDEV, *_NO_HARD_LINK_ERRNOS):
                raise
            # Some file systems link only within a folder.
            self.write(new, [self.read(old, sys.maxsize)])

    def move(self, old: str, new: str) -> None:
        self._link_or_rename(_rename, old, new)

    def sync(self, folder: str) -> None:
        sync_folder(self._path(folder))

    def delete(self, name: str) -> None:
        _unlink(self._path(name))
        if name.startswith(names.STAGING):
            # Remove the parent folders below `staging/` too, up to the first that is not empty.
            with contextlib.suppress(OSError):
                folder = os.path.dirname(name)
                while folder != names.STAGING:
                    os.rmdir(self._path(folder))
                    folder = os.path.dirname(folder)

    def free_bytes(self) -> int | None:
        folder = self.location
        while not os.path.isdir(folder):  # The store's folder may not exist yet.
            folder = os.path.dirname(folder)
        usage = shutil.disk_usage(folder)
        return usage.free if usage.free or usage.total else None  # Some FUSE mounts report no size.

    def _link_or_rename(self, call: Callable[[str, str], None], old: str, new: str) -> None:
        """Apply `_link` or `_rename` to two names in the store, and make the new name durable."""
        folder = os.path.dirname(self._path(new))
        if not os.path.isdir(folder):
            _make_folder(folder)
        call(self._path(old), self._path(new))
        sync_folder(folder)

    def _storage_time(self) -> float:
        """Return the time by the clock that stamps the files, which may be a server's clock."""
        probe = _temporary_path_in(self._path(names.INDEX))
        try:
            descriptor = retry_on_shortage(os.open, probe, _NEW_FILE_FLAGS, 0o666)
        except OSError:
            # The local clock will do: a process that cannot write cannot delete by age either.
            return time.time()
        try:
            return os.fstat(descriptor).st_mtime
        finally:
            os.close(descriptor)
            _unlink(probe)

    def _path(self, name: str) -> str:
        return os.path.join(self.location, name)


def _temporary_path_in(folder: str) -> str:
    return os.path.join(folder, names.TEMPORARY + names.unique())


def _link(old: str, new: str) -> None:
    """Like `os.link`, but safe when NFS repeats the call and then fails on our own link."""
    try:
        os.link(old, new)
    except FileExistsError:
        if posix_reading.link_count(old) < 2 or not _is_same_file(new, posix_reading.status(old)):
            raise


def _rename(old: str, new: str) -> None:
    """Like `os.rename`, but safe when NFS repeats the call and then finds `old` gone."""
    moved_file = posix_reading.status(old)
    try:
        os.rename(old, new)
    except FileNotFoundError:
        if not _is_same_file(new, moved_file):
            raise


def _is_same_file(path: str, file: os.stat_result) -> bool:
    """Whether `path` exists and is the file that has this status."""
    try:
        return os.path.samestat(posix_reading.status(path), file)
    except FileNotFoundError:
        return False


def _open_new(path: str) -> int:
    """Create a file that must not exist yet, and its missing folders. Return its descriptor."""
    try:
        return retry_on_shortage(os.open, path, _NEW_FILE_FLAGS, 0o666)
    except FileNotFoundError:
        _make_folder(os.path.dirname(path))
        return retry_on_shortage(os.open, path, _NEW_FILE_FLAGS, 0o666)


def _write_synced(path: str, pieces: Iterable[Bytes]) -> None:
    """Write a new file and sync its content. If that fails, the file is deleted.

    Raises FileNotFoundError if the write fails because another host has deleted the file.
    """
    descriptor = _open_new(path)
    try:
        try:
            for piece in _with_small_pieces_joined(pieces):
                _write_whole(descriptor, piece)
            _sync(descriptor)
        finally:
            os.close(descriptor)  # NFS may report a full disk only here.
    except BaseException as error:
        if isinstance(error, OSError) and posix_reading.is_deleted(path, error):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
        # After a failed fsync the data may be lost even if a second fsync succeeds, so start over.
        with contextlib.suppress(OSError):
            os.unlink(path)
        raise


def _write_whole(descriptor: int, data: Bytes) -> None:
    """Write all of `data`, of which one `os.write` may take only a part."""
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]


def _with_small_pieces_joined(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """Join consecutive small pieces, because each write may be a round trip to a server."""
    for is_small, group in itertools.groupby(pieces, lambda piece: len(piece) < _SMALL_PIECE_BYTES):
        if is_small:
            yield b"".join(group)
        else:
            yield from group


def _make_folder(path: str) -> None:
    """Durably create a folder and its missing parents. The folder may exist already."""
    parent = os.path.dirname(path)
    if not os.path.isdir(parent):
        _make_folder(parent)
    try:
        os.mkdir(path)
    except FileExistsError:
        # Another host made the folder. A listing makes this host forget that it was missing.
        posix_reading.listing(parent)
    sync_folder(parent)


def _sync(descriptor: int) -> None:
    """Wait until an open file or folder is on the disk."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        # On macOS, `fsync` stops at the drive's cache. Some file systems refuse this stronger call.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_file(descriptor: int) -> None:
    """Wait until a file that is changed in place, and not through a backend, is on the disk."""
    _sync(descriptor)


def sync_tree(path: str) -> None:
    """Wait until a folder and everything under it are on the disk."""
    for folder, _, file_names in os.walk(path):
        for name in file_names:
            descriptor = retry_on_shortage(os.open, os.path.join(folder, name), os.O_RDONLY)
            try:
                _sync(descriptor)
            finally:
                os.close(descriptor)
        sync_folder(folder)


def sync_folder(path: str) -> None:
    """Wait until a folder's list of names is on the disk."""
    descriptor = retry_on_shortage(os.open, path, os.O_RDONLY)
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
