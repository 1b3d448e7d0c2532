"""Reads and writes *records*: a step's row, followed by a trailer that vouches for it.

A record counts only if its trailer has the step's id and the right checksum. So a hole, a record
that a kill or a power loss has torn, and a record that an earlier step left in the same place all
read as "never updated". A row and its trailer go through one system call, so Ctrl-C tears none.

The file is not mapped, because a mapped page that the disk lacks would raise SIGBUS.
"""

import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
import numpy as np

from diskreplay._util.arrays import Array

# `stamp` is the step's id plus 1, so that a hole has no step's stamp.
TRAILER = np.dtype([("stamp", "<i8"), ("checksum", "<u4")])

# A call takes at most 1,024 buffers, and a record is two.
_MOST_RECORDS_PER_CALL = 512
# The rows of one call are still in the processor's cache when they are used for the second time.
_MOST_BYTES_PER_CALL = 1 << 19
_WIDEST_PACKED_ROW = 1024


class Records:
    """The records of one column of an open file. Failures raise OSError.

    Args:
        descriptor: The file.
        path: The column's path, which goes into each checksum.
        block_length: The records of consecutive ids are adjacent within blocks of this many ids.
        offset_of: Gives the offset of a step's record, or None if it has no place.
    """

    def __init__(
        self, descriptor: int, path: str, block_length: int, offset_of: Callable[[int], int | None]
    ) -> None:
        self._descriptor = descriptor
        self._path_checksum = google_crc32c.value(path.encode())
        self._block_length = block_length
        self._offset_of = offset_of

    def read(self, ids: Array, rows: Array) -> Array:
        """Fill each of `rows` from the record of its id, and return whether that record counts.

        `rows` is a matrix of bytes. An id of -1 is skipped. A row that does not count is garbage.
        """
        buffers, checksums = _buffers_for(rows), np.zeros(len(ids), np.uint32)
        for start, stop, offset in self._calls(ids, rows.shape[1]):
            os.preadv(self._descriptor, buffers.between(start, stop), offset)
            checksums[start:stop] = buffers.checksums(start, stop)
        if buffers.rows is not rows:
            rows[:] = buffers.rows
        is_sound: Array = buffers.trailers["checksum"] == checksums ^ self._salts(ids)
        is_sound &= (buffers.trailers["stamp"] == ids + 1) & (ids >= 0)
        return is_sound

    def write(self, ids: Array, rows: Array) -> None:
        """Write each of `rows` to the record of its id, in order. An id of -1 is skipped."""
        buffers, salts = _buffers_for(rows), self._salts(ids)
        if buffers.rows is not rows:
            buffers.rows[:] = rows
        buffers.trailers["stamp"] = ids + 1
        checksums = buffers.trailers["checksum"]
        for start, stop, offset in self._calls(ids, rows.shape[1]):
            checksums[start:stop] = buffers.checksums(start, stop) ^ salts[start:stop]
            pieces = buffers.between(start, stop)
            written = os.pwritev(self._descriptor, pieces, offset)
            if written < (stop - start) * (rows.shape[1] + TRAILER.itemsize):
                # Only the next call tells why, such as that the disk is full.
                write_at(self._descriptor, b"".join(pieces)[written:], offset + written)

    def _salts(self, ids: Array) -> Array:
        """Return what each row's CRC is XORed with, so that it fits no other step or column."""
        salts: Array = (ids ^ ids >> 32 ^ self._path_checksum).astype(np.uint32)
        return salts

    def _calls(self, ids: Array, row_bytes: int) -> Iterator[tuple[int, int, int]]:
        """Yield the start and the stop in `ids` of adjacent records, and the first one's offset."""
        most = min(max(_MOST_BYTES_PER_CALL // row_bytes, 1), _MOST_RECORDS_PER_CALL)
        (breaks,) = ((np.diff(ids, prepend=-3) != 1) | (ids % self._block_length == 0)).nonzero()
        for first, end in itertools.pairwise([*breaks.tolist(), len(ids)]):
            for start in range(first, end, most):
                if (offset := self._offset_of(ids.item(start))) is not None:
                    yield start, min(start + most, end), offset


def write_at(descriptor: int, data: bytes, offset: int) -> None:
    """Write all of `data`, of which one `os.pwrite` may take only a part."""
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, memoryview(data)[done:], offset + done)


class _PackedBuffers:
    """Whole records in one array. Narrow rows are quicker to copy than to pass one by one."""

    def __init__(self, rows: Array) -> None:
        count, row_bytes = rows.shape
        self._records = np.zeros((count, row_bytes + TRAILER.itemsize), np.uint8)
        self.rows = self._records[:, :row_bytes]
        self.trailers = self._records[:, row_bytes:].view(TRAILER)[:, 0]
        self._row_items = self.rows.view(f"V{row_bytes}")[:, 0]

    def between(self, start: int, stop: int) -> list[Any]:
        return [self._records[start:stop]]

    def checksums(self, start: int, stop: int) -> Array:
        return _checksums_of(self._row_items[start:stop].tolist())


class _ScatteredBuffers:
    """The caller's own rows, each followed by its trailer, so that wide rows are not copied."""

    def __init__(self, rows: Array) -> None:
        self.rows, self.trailers = rows, np.zeros(len(rows), TRAILER)
        trailer_bytes = self.trailers.view(np.uint8).reshape(-1, TRAILER.itemsize)
        self._pieces = list(itertools.chain.from_iterable(zip(rows, trailer_bytes, strict=True)))

    def between(self, start: int, stop: int) -> list[Any]:
        return self._pieces[2 * start : 2 * stop]

    def checksums(self, start: int, stop: int) -> Array:
        return _checksums_of(self._pieces[2 * start : 2 * stop : 2])


def _buffers_for(rows: Array) -> _PackedBuffers | _ScatteredBuffers:
    """Return the memory that a system call fills, or takes, for the records of these rows."""
    return _PackedBuffers(rows) if rows.shape[1] <= _WIDEST_PACKED_ROW else _ScatteredBuffers(rows)


def _checksums_of(rows: list[Any]) -> Array:
    return np.fromiter(map(google_crc32c.value, rows), np.uint32, len(rows))
