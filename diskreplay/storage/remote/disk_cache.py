"""A local folder with partial copies of remote files, which the processes of one user share.

A *copy* is a sparse file that is named after the hash of the remote file's URL. Block n of the
remote file lies at `DATA_START + n * BLOCK_BYTES`. Byte n of the copy, the block's *mark*, is set
to 1 once that block is there. The *usage file* counts the bytes of all copies, and its lock is held
while blocks are added or copies are evicted.

A process that has a copy open holds a shared lock on it, and only unlocked copies are evicted. So a
full cache keeps what is in use and admits nothing more. Under uniform draws that is as good as LRU.
"""

import contextlib
import errno
import fcntl
import hashlib
import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from diskreplay._util import validation
from diskreplay.storage.flock import lock_exclusively

T = TypeVar("T")

BLOCK_SHIFT = 15
BLOCK_BYTES = 1 << BLOCK_SHIFT
# Where the blocks begin in a copy.
DATA_START = 1 << 20
# The most blocks of one file that can be cached: each needs a mark's byte before `DATA_START`.
MOST_BLOCKS = DATA_START

_DEFAULT_BUDGET = 20 * 10**9
_COPY_NAME = re.compile(r"[0-9a-f]{32}\.blocks")
_USAGE_FILE = "usage"
_LOCK_SECONDS = 2.0
# The pause before another eviction is tried, after one that could not free enough.
_SECONDS_BETWEEN_SCANS = 5.0
# Eviction frees this share of the budget more than is needed, so that it seldom scans the folder.
_EVICTION_SLACK = 0.05
# The cache stops growing when the disk has only this much left.
_LEAST_FREE_BYTES = 1 << 30


def default_folder() -> str:
    """Return DISKREPLAY_CACHE_DIR, or else a temporary folder: the home folder is often remote."""
    temporary = os.path.join(tempfile.gettempdir(), f"diskreplay-cache-{os.getuid()}")
    return os.path.expanduser(os.getenv("DISKREPLAY_CACHE_DIR") or temporary)


def default_budget() -> int:
    """Return DISKREPLAY_CACHE_SIZE in bytes, or else the built-in budget."""
    variable = "DISKREPLAY_CACHE_SIZE"
    return validation.byte_count(variable, os.getenv(variable) or _DEFAULT_BUDGET)


class DiskCache:
    """A folder of copies that together take at most `budget` bytes.

    The methods raise `OSError` if the folder cannot be used. `has_room` and `store` raise
    `BlockingIOError` if another process holds the usage file's lock for too long.
    """

    def __init__(self, folder: str, budget: int) -> None:
        self.folder = folder
        self._budget = budget
        self._next_scan_at = 0.0

    def open(self, url: str, *, create: bool) -> int | None:
        """Return a descriptor of the copy of `url`, or None if there is no copy.

        The copy is safe from eviction until the caller closes the descriptor.
        """
        flags = os.O_RDWR | os.O_CREAT if create else os.O_RDWR
        while True:
            try:
                descriptor = os.open(self._path(url), flags, 0o600)
            except FileNotFoundError:
                return None
            try:
                self._prepare_folder()
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                if os.fstat(descriptor).st_nlink:  # Otherwise it was evicted before we locked it.
                    os.utime(descriptor)  # Eviction goes by this time.
                    return os.dup(descriptor)
            finally:
                os.close(descriptor)

    def remove(self, url: str) -> None:
        """Delete the copy of `url`, which may be damaged."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._path(url))

    def has_room(self, block_count: int) -> bool:
        """Whether this many more blocks fit, after evicting unused copies if necessary."""
        return self._with_usage_file(lambda usage_file: self._make_room(usage_file, block_count))

    def store(self, blocks: Sequence[tuple[int, int, bytes]]) -> None:
        """Write each (copy's descriptor, block number, data), or nothing if not all of them fit."""
        copies = {descriptor for descriptor, _, _ in blocks}
        most_new_blocks = len(blocks) + len(copies)  # The marks of a copy take room too.

        def write(usage_file: int) -> None:
            if not self._make_room(usage_file, most_new_blocks):
                return
            used = _read_usage(usage_file)
            used_by_other_copies = used - _total_disk_bytes(copies)
            # Count first, so that a process that dies here leaves the count too high, not too low.
            _write_usage(usage_file, used + most_new_blocks * BLOCK_BYTES)
            for descriptor, number, data in blocks:
                if os.pwrite(descriptor, data, DATA_START + number * BLOCK_BYTES) < len(data):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                os.pwrite(descriptor, b"\1", number)
            _write_usage(usage_file, used_by_other_copies + _total_disk_bytes(copies))

        self._with_usage_file(write)

    def _make_room(self, usage_file: int, block_count: int) -> bool:
        """Evict copies if that is needed for this many more blocks. Return whether they fit."""
        used = _read_usage(usage_file)
        needed = block_count * BLOCK_BYTES
        limit = self._budget
        disk = shutil.disk_usage(self.folder)
        if disk.total or disk.free:  # Some FUSE mounts report no size.
            limit = min(limit, used + disk.free - _LEAST_FREE_BYTES)
        if used + needed > limit and needed <= limit and time.monotonic() >= self._next_scan_at:
            used = self._evict_down_to(int(limit * (1 - _EVICTION_SLACK)) - needed)
            _write_usage(usage_file, used)
            if used + needed > limit:
                self._next_scan_at = time.monotonic() + _SECONDS_BETWEEN_SCANS
        return used + needed <= limit

    def _evict_down_to(self, goal_bytes: int) -> int:
        """Delete copies that nobody has open, the longest unused first. Return the bytes left."""
        copies = []
        for name in filter(_COPY_NAME.fullmatch, os.listdir(self.folder)):
            path = os.path.join(self.folder, name)
            with contextlib.suppress(FileNotFoundError):
                status = os.lstat(path)
                copies.append((status.st_mtime, path, _disk_bytes(status)))
        used = sum(size for _, _, size in copies)
        for _, path, size in sorted(copies):
            if used <= goal_bytes:
                break
            with contextlib.suppress(BlockingIOError, FileNotFoundError), open(path, "rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.unlink(path)
                used -= size
        return used

    def _with_usage_file(self, action: Callable[[int], T]) -> T:
        """Lock the usage file, and return `action(its descriptor)`."""
        self._prepare_folder()
        path = os.path.join(self.folder, _USAGE_FILE)
        # A file object, because it gets closed, and so unlocked, wherever an interrupt comes.
        with open(path, "r+b", buffering=0, opener=_open_or_create) as file:
            usage_file = file.fileno()
            try:
                lock_exclusively(usage_file, _LOCK_SECONDS)
                if not os.fstat(usage_file).st_size:  # The file is new, so count the copies.
                    _write_usage(usage_file, self._evict_down_to(self._budget))
                return action(usage_file)
            finally:
                # Closing would not unlock if a child that was forked meanwhile has the file too.
                fcntl.flock(usage_file, fcntl.LOCK_UN)

    def _prepare_folder(self) -> None:
        """Create and check the folder. Each use does so, as a cleaner of /tmp may remove it."""
        os.makedirs(self.folder, 0o700, exist_ok=True)
        # Whoever can write to the folder can change the data that is trained on.
        status = os.stat(self.folder)
        owners = {status.st_uid, os.lstat(self.folder).st_uid}
        if owners != {os.getuid()} or status.st_mode & stat.S_IWOTH:
            raise PermissionError(errno.EACCES, "It is another user's, or open to all")

    def _path(self, url: str) -> str:
        digest = hashlib.sha256(url.encode("utf-8", "surrogatepass")).hexdigest()
        return os.path.join(self.folder, f"{digest[:32]}.blocks")


def read_marks(descriptor: int) -> tuple[bytes, bool]:
    """Return a copy's marks up to its last block, and whether the copy holds the whole file."""
    data_bytes = max(os.fstat(descriptor).st_size - DATA_START, 0)
    full_blocks, extra_bytes = divmod(data_bytes, BLOCK_BYTES)
    # Only the last block of a remote file can be short, so a short block shows where it ends.
    has_last_block = extra_bytes > 0
    block_count = full_blocks + 1 if has_last_block else full_blocks
    marks = os.pread(descriptor, min(block_count, MOST_BLOCKS), 0)
    return marks, has_last_block and marks.count(1) == block_count


def _open_or_create(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)


def _disk_bytes(status: os.stat_result) -> int:
    """Return the room that a sparse file really takes."""
    return status.st_blocks * 512


def _total_disk_bytes(descriptors: Iterable[int]) -> int:
    return sum(map(_disk_bytes, map(os.fstat, descriptors)))


def _read_usage(usage_file: int) -> int:
    return int.from_bytes(os.pread(usage_file, 8, 0), "little")


def _write_usage(usage_file: int, used_bytes: int) -> None:
    os.pwrite(usage_file, min(max(used_bytes, 0), 1 << 62).to_bytes(8, "little"), 0)
