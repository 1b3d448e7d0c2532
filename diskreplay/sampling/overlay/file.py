"""`OverlayFile`: an overlay's rows by step id, in one sparse file that is changed in place.

The file begins with its *root*, which says where the current header is. A new header goes to free
space, and is on the disk before the root points to it. The root lies within one sector, so neither
a kill nor a power loss leaves the file without a sound header.

One process writes, and holds a lock on the file while it does. Other processes read without the
lock. They take it only to read again what they could not make sense of at first.
"""

import fcntl
import math
import os
import struct
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import google_crc32c
import numpy as np

from diskreplay._runtime.locks import SignalSafeLock
from diskreplay._util.arrays import Array
from diskreplay.errors import CorruptionError, NewerFormatError
from diskreplay.sampling.overlay import records
from diskreplay.sampling.overlay.header import ALIGNMENT, Header, aligned
from diskreplay.sampling.priorities.range_map import RangeMap
from diskreplay.storage import fields, holes

T = TypeVar("T")

_MAGIC = b"diskreplay overlay\n\0"
_FORMAT = 1
# The magic, the format, and the fields of `_Root`. Their CRC-32C follows.
_ROOT = struct.Struct("<20sI4Q")
_ROOT_BYTES = _ROOT.size + 4

# By device and inode. The system's lock belongs to a whole process, so threads need this one too.
_thread_locks: weakref.WeakValueDictionary[tuple[int, int], SignalSafeLock] = (
    weakref.WeakValueDictionary()
)


class _Root(NamedTuple):
    """Where the header is, how many came before it, and `OverlayFile.freed_at_version`."""

    header_offset: int
    header_size: int
    header_number: int
    freed_at_version: int

    def encode(self) -> bytes:
        data = _ROOT.pack(_MAGIC, _FORMAT, *self)
        return data + struct.pack("<I", google_crc32c.value(data))

    @property
    def header_range(self) -> tuple[int, int]:
        return self.header_offset, self.header_offset + aligned(self.header_size)


def new_file_bytes(header: Header) -> bytes:
    """Return the content of a file with this header, which must have no extents."""
    data = header.encode()
    root = _Root(ALIGNMENT, len(data), 0, 0)
    return root.encode().ljust(ALIGNMENT, b"\0") + data.ljust(aligned(len(data)), b"\0")


class OverlayFile:
    """An open overlay file. Failures raise OSError, and damage raises `CorruptionError`.

    Methods that change the file must be called through `locked`.

    Args:
        descriptor: The open file, which this object takes over.
        label: What errors call the file.
        header_descriptor: The same file, for writing headers and the root, and also taken over. It
            has `O_DSYNC` if the values must outlast a power loss: an `fsync` would wait for all
            rows too. None if the file is only read.

    Attributes:
        header: The header as of the last `refresh`.
        is_writing: Whether this object is the one that may change the file.
    """

    header: Header
    _root: _Root

    def __init__(self, descriptor: int, label: str, header_descriptor: int | None = None) -> None:
        self.descriptor = descriptor
        self.label = label
        self.is_writing = header_descriptor is not None
        self._header_descriptor = descriptor if header_descriptor is None else header_descriptor
        self._close = weakref.finalize(self, _close_all, {descriptor, self._header_descriptor})
        self._close.atexit = False  # Handles close their overlays at exit, which may come later.
        status = os.fstat(descriptor)
        self._lock = _thread_locks.setdefault((status.st_dev, status.st_ino), SignalSafeLock())
        self._root_bytes = b""
        # The file is at least this long.
        self._end = 0
        self.locked(self._load)

    @property
    def is_closed(self) -> bool:
        """Whether `close` was called."""
        return not self._close.alive

    @property
    def disk_bytes(self) -> int:
        """The disk that the file takes, which leaves out its holes."""
        return os.fstat(self.descriptor).st_blocks * 512

    @property
    def freed_at_version(self) -> int:
        """The store's version when rows were last freed. Older versions may have their steps."""
        return self._root.freed_at_version

    def close(self) -> None:
        """Close the file. That would release this process's lock, so it waits for other threads."""
        self._lock.run(self._close)

    def locked(self, action: Callable[..., T], *arguments: Any) -> T:
        """Return `action(*arguments)`. Nobody else changes the file meanwhile. Calls may nest."""

        def with_system_lock() -> T:
            try:
                fcntl.lockf(self.descriptor, fcntl.LOCK_EX if self.is_writing else fcntl.LOCK_SH)
                return action(*arguments)
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)

        return action(*arguments) if self._lock.is_held_here() else self._lock.run(with_system_lock)

    def refresh(self) -> Header:
        """Return the current header. Raises if the file was cut short."""
        is_whole = os.fstat(self.descriptor).st_size >= self._end
        if not is_whole or os.pread(self.descriptor, _ROOT_BYTES, 0) != self._root_bytes:
            self.locked(self._load)
        return self.header

    def read(self, path: str, ids: Array) -> tuple[Array, Array]:
        """Return a column's row for each id, and whether it has one. The other rows are zeros."""
        placed = self.refresh().columns[path]
        layout = placed.column.layout
        rows = np.empty((len(ids), layout.row_bytes), np.uint8)
        is_found = records.read(self.descriptor, placed, ids, rows)
        (missing,) = (~is_found & (ids >= 0)).nonzero()

        def read_again() -> None:
            placed = self.refresh().columns[path]
            if not self.is_writing:  # The writer may have been in the middle of these records.
                again = np.empty((len(missing), layout.row_bytes), np.uint8)
                is_found[missing] = records.read(self.descriptor, placed, ids[missing], again)
                rows[missing] = again

        if len(missing):
            self.locked(read_again)
        rows[~is_found] = 0
        return rows.view(layout.dtype).reshape(len(ids), *layout.shape), is_found

    def write(self, header: Header, ids: Array, arrays: Mapping[str, Array]) -> None:
        """Write rows by path, and skip those whose id is -1.

        `header` is the result of `refresh`, or a changed copy that has all these columns.
        """
        free_space = None
        for path in arrays:
            placed = header.columns[path]
            if blocks := placed.missing_blocks(ids[ids >= 0]):
                free_space = free_space or self._free_space()
                new = {block: _take(free_space, placed.extent_bytes) for block in sorted(blocks)}
                placed = replace(placed, extents={**placed.extents, **new})
                header = replace(header, columns={**header.columns, path: placed})
        if header is not self.header:
            self._save(header, free_space or self._free_space())
        for path, array in arrays.items():
            placed, data = header.columns[path], np.ascontiguousarray(array).reshape(-1)
            rows = data.view(np.uint8).reshape(-1, placed.column.layout.row_bytes)
            records.write(self.descriptor, placed, ids, rows)

    def freeable_bytes(self, kept: RangeMap) -> int:
        """Return the disk that `keep_only` would free."""
        return sum(holes.allocated_bytes(self.descriptor, *part) for part in self._without(kept))

    def keep_only(self, kept: RangeMap, version: int) -> int:
        """Free the rows of all other ids, which are dead at `version`. Returns the freed bytes."""
        if self.freeable_bytes(kept):
            self.set_freed_at_version(version)
        freed = sum(holes.punch(self.descriptor, *part) for part in self._without(kept))
        columns = {path: placed.only_for(kept) for path, placed in self.header.columns.items()}
        if columns != self.header.columns:
            self.set_freed_at_version(version)
            self._save(replace(self.header, columns=columns), self._free_space())
        return freed

    def set_freed_at_version(self, version: int) -> None:
        """Change `freed_at_version`."""
        if version != self.freed_at_version:
            self._write_root(self._root._replace(freed_at_version=version))

    def _without(self, kept: RangeMap) -> list[tuple[int, int]]:
        """Return the ranges of the extents that hold no `kept` id."""
        columns = self.refresh().columns.values()
        return [part for placed in columns for part in placed.byte_ranges_without(kept)]

    def _free_space(self) -> list[list[float]]:
        """Return the start and the stop of each unused range, in order. The last is endless."""
        starts, stops = zip(*sorted([self._root.header_range, *self.header.extents()]), strict=True)
        gaps = zip([ALIGNMENT, *stops], [*starts, math.inf], strict=True)
        return [[start, stop] for start, stop in gaps if start < stop]

    def _save(self, header: Header, free_space: list[list[float]]) -> None:
        """Make `header` the file's header, and give the file the length that this needs."""
        data, old_root = header.encode(), self._root
        offset = _take(free_space, aligned(len(data)))
        root = _Root(offset, len(data), old_root.header_number + 1, old_root.freed_at_version)
        end = _end_of(root, header)
        os.ftruncate(self.descriptor, max(end, self._end))
        records.write_at(self._header_descriptor, data, offset)
        self._write_root(root)
        holes.punch(self.descriptor, *old_root.header_range)
        os.ftruncate(self.descriptor, end)

    def _write_root(self, root: _Root) -> None:
        records.write_at(self._header_descriptor, root.encode(), 0)
        self._load()

    def _load(self) -> None:
        """Read the root and the header. The caller holds the lock."""
        root_bytes = os.pread(self.descriptor, _ROOT_BYTES, 0)
        try:
            root = self._decode_root(root_bytes)
            size = fields.count(root.header_size, fields.LARGEST_JSON)
            length = os.fstat(self.descriptor).st_size
            _require_length(length, root.header_range[1])
            header = Header.decode(os.pread(self.descriptor, size, root.header_offset))
            _require_length(length, end := _end_of(root, header))
        except fields.MALFORMED as error:
            raise CorruptionError(
                f"{self.label} is damaged: {error!s:.200}. Restore it from a copy, or delete it to "
                "begin again without its values.",
                problem=f"{error!s:.200}",
            ) from error
        # Atomic (see _runtime/atomic.py), so that an interrupt leaves these in agreement.
        self._root_bytes, self._root, self.header, self._end = root_bytes, root, header, end

    def _decode_root(self, data: bytes) -> _Root:
        _require_length(len(data), _ROOT_BYTES)
        magic, file_format, *numbers = _ROOT.unpack_from(data)
        if magic == _MAGIC and file_format > _FORMAT:
            raise NewerFormatError(f"{self.label} has format {file_format}. Upgrade diskreplay.")
        if (root := _Root(*numbers)).encode() != data:
            raise ValueError("its first bytes do not match their checksum")
        return root


def _take(free_space: list[list[float]], size: int) -> int:
    """Remove `size` bytes from the first range that has room, and return their offset."""
    gap = next(gap for gap in free_space if gap[1] - gap[0] >= size)
    gap[0] += size
    return int(gap[0]) - size


def _end_of(root: _Root, header: Header) -> int:
    return max(stop for _, stop in [root.header_range, *header.extents()])


def _require_length(length: int, needed: int) -> None:
    if length < needed:
        raise ValueError(f"it was cut short, to {length:,} of at least {needed:,} bytes")


def _close_all(descriptors: set[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
