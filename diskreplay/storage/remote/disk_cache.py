"""Copies of parts of segments in a local folder, which the processes of one user share.

A copy is a sparse file. Byte n is 1 once block n is there, at `DATA_START + n * BLOCK_BYTES`.
Whoever has it open holds a shared lock, and only copies that nobody holds are evicted. So a full
cache keeps what is in use and admits nothing more, which under uniform draws is as good as LRU.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from diskreplay.storage.descriptors import lock

T = TypeVar("T")

BLOCK_SHIFT = 15
BLOCK_BYTES = 1 << BLOCK_SHIFT
# Where the blocks begin, and so also the most blocks that a copy can have.
DATA_START = 1 << 20

_COPY = re.compile(r"[0-9a-f]{32}\.blocks")
_USAGE = "usage"
_LOCK_SECONDS = 2.0
_SECONDS_BETWEEN_SCANS = 5.0
# Eviction frees this share more than is asked, so that the folder is seldom scanned.
_SLACK = 0.05
_LEAST_FREE_BYTES = 1 << 30


class DiskCache:
    """A folder of copies, within `budget` bytes. Methods raise `OSError` if it cannot be used."""

    def __init__(self, folder: str, budget: int) -> None:
        self.folder = folder
        self._budget = budget
        self._next_scan = 0.0

    def open(self, url: str, *, create: bool) -> int | None:
        """A descriptor that keeps this segment's copy from eviction; None if there is no copy."""
        flags = os.O_RDWR | os.O_CREAT if create else os.O_RDWR
        while True:
            try:
                descriptor = os.open(self._path(url), flags, 0o600)
            except FileNotFoundError:
                return None
            try:
                self._prepare()
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                if os.fstat(descriptor).st_nlink:  # Unless it was evicted meanwhile.
                    os.utime(descriptor)
                    return os.dup(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, url: str) -> None:
        """Drop a copy that may be damaged."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(url))

    def has_room(self, blocks: int) -> bool:
        """Whether `store` would now take this many blocks. Evicts other copies to make room."""
        return self._with_usage(lambda usage: self._make_room(usage, blocks))

    def store(self, blocks: Sequence[tuple[int, int, bytes]]) -> None:
        """Write each (descriptor, block number, data), if there is room for all."""
        descriptors = {descriptor for descriptor, _, _ in blocks}

        def write(usage: int) -> None:
            if not self._make_room(usage, len(blocks) + len(descriptors)):
                return
            others = _read_count(usage) - sum(map(_disk_bytes, map(os.fstat, descriptors)))
            # Counted first, so that a process that dies here leaves the count too high.
            _write_count(usage, _read_count(usage) + (len(blocks) + len(descriptors)) * BLOCK_BYTES)
            for descriptor, number, data in blocks:
                if os.pwrite(descriptor, data, DATA_START + number * BLOCK_BYTES) < len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.pwrite(descriptor, b"\1", number)
            _write_count(usage, others + sum(map(_disk_bytes, map(os.fstat, descriptors))))

        self._with_usage(write)

    def _make_room(self, usage: int, blocks: int) -> bool:
        used, wanted = _read_count(usage), blocks * BLOCK_BYTES
        limit, disk = self._budget, shutil.disk_usage(self.folder)
        if disk.total or disk.free:  # Some FUSE mounts report no size.
            limit = min(limit, used + disk.free - _LEAST_FREE_BYTES)
        if used + wanted > limit >= wanted and time.monotonic() >= self._next_scan:
            used = self._evict_to(int(limit * (1 - _SLACK)) - wanted)
            _write_count(usage, used)
            if used + wanted > limit:
                self._next_scan = time.monotonic() + _SECONDS_BETWEEN_SCANS
        return used + wanted <= limit

    def _evict_to(self, goal: int) -> int:
        """Remove copies that nobody holds, the longest unused first. Returns the bytes left."""
        copies = []
        for name in filter(_COPY.fullmatch, os.listdir(self.folder)):
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path := os.path.join(self.folder, name))
                copies.append((status.st_mtime, path, _disk_bytes(status)))
        used = sum(size for _, _, size in copies)
        for _, path, size in sorted(copies):
            if used <= goal:
                break
            with contextlib.suppress(BlockingIOError, FileNotFoundError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                used -= size
        return used

    def _with_usage(self, action: Callable[[int], T]) -> T:
        """Lock the file that counts the bytes of all copies, and call `action(descriptor)`."""
        self._prepare()
        # A file object, because it is closed and so unlocked wherever an interrupt comes.
        with open(os.path.join(self.folder, _USAGE), "r+b", 0, opener=_open_or_create) as file:
            usage = file.fileno()
            try:
                lock(usage, _LOCK_SECONDS)  # The process that holds it may be stopped.
                if not os.fstat(usage).st_size:
                    _write_count(usage, self._evict_to(self._budget))
                return action(usage)
            finally:
                fcntl.flock(usage, fcntl.LOCK_UN)  # A child that was forked meanwhile shares it.

    def _prepare(self) -> None:
        """Make and check the folder, before each use: a cleaner of /tmp may have removed it."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        # Whoever can write there can change what is trained on.
        status = os.stat(self.folder)
        owners = {status.st_uid, os.lstat(self.folder).st_uid}
        if owners != {os.getuid()} or status.st_mode & stat.S_IWOTH:
            raise PermissionError(errno.EACCES, "It is another user's, or open to all")

    def _path(self, url: str) -> str:
        digest = hashlib.sha256(url.encode("utf-8", "surrogatepass")).hexdigest()
        return os.path.join(self.folder, f"{digest[:32]}.blocks")


def marks_of(descriptor: int) -> tuple[bytes, bool]:
    """A copy's byte per block, up to its last block; and whether it holds the whole segment."""
    blocks, rest = divmod(max(os.fstat(descriptor).st_size - DATA_START, 0), BLOCK_BYTES)
    marks = os.pread(descriptor, min(blocks + bool(rest), DATA_START), 0)
    # Only a segment's last block is short.
    return marks, bool(rest) and marks.count(1) == blocks + 1


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _disk_bytes(status: os.stat_result) -> int:
    return status.st_blocks * 512


def _read_count(usage: int) -> int:
    return int.from_bytes(os.pread(usage, 8, 0), "little")


def _write_count(usage: int, count: int) -> None:
    os.pwrite(usage, min(max(count, 0), 1 << 62).to_bytes(8, "little"), 0)
