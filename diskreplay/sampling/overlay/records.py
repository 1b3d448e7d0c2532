"""Reads and writes *records*: a step's row, followed by a trailer that vouches for it.

A record counts only if its trailer has the step's id and the right checksum. So a hole, a record
that a kill or a power loss has torn, and a record that an earlier step left in the same place all
read as "never updated". A row and its trailer go through one system call, so Ctrl-C tears none.

Rows are matrices of bytes here, an id of -1 is skipped, and failures raise OSError. The file is not
mapped, because a mapped page that the disk lacks would raise SIGBUS.
"""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.overlay.header import TRAILER, PlacedColumn

# Up to this width, rows are quicker to copy into whole records than to pass one by one.
_WIDEST_PACKED_ROW = 1024
# The rows of one call are still in the processor's cache when they are used for the second time.
# It also keeps wider rows and their trailers within the 1,024 buffers that a call takes.
_MOST_BYTES_PER_CALL = 512 * _WIDEST_PACKED_ROW


def read(descriptor: int, placed: PlacedColumn, ids: Array, rows: Array) -> Array:
    """Fill each of `rows` from its id's record. Returns whether that counts, or gave garbage."""
    if rows.shape[1] <= _WIDEST_PACKED_ROW:
        records, packed_rows, trailers = _packed(rows)
        for start, stop, offset in _calls(placed, ids):
            os.preadv(descriptor, [records[start:stop].data], offset)
        rows[:] = packed_rows
        checksums = _checksums(_as_bytes(rows))
    else:
        pieces, trailers = _scattered(rows)
        checksums = np.zeros(len(ids), np.uint32)
        for start, stop, offset in _calls(placed, ids):
            os.preadv(descriptor, pieces[2 * start : 2 * stop], offset)
            checksums[start:stop] = _checksums(pieces[2 * start : 2 * stop : 2])
    is_sound: Array = trailers["checksum"] == checksums ^ _salts(placed, ids)
    is_sound &= (trailers["stamp"] == ids + 1) & (ids >= 0)
    return is_sound


def write(descriptor: int, placed: PlacedColumn, ids: Array, rows: Array) -> None:
    """Write each of `rows` to the record of its id, in order."""
    salts, record_bytes = _salts(placed, ids), placed.record_bytes
    if rows.shape[1] <= _WIDEST_PACKED_ROW:
        records, packed_rows, trailers = _packed(rows)
        packed_rows[:], trailers["stamp"] = rows, ids + 1
        trailers["checksum"] = _checksums(_as_bytes(rows)) ^ salts
        data = records.reshape(-1).data
        for start, stop, offset in _calls(placed, ids):
            write_at(descriptor, data[start * record_bytes : stop * record_bytes], offset)
        return
    pieces, trailers = _scattered(rows)
    trailers["stamp"], checksums = ids + 1, trailers["checksum"]
    for start, stop, offset in _calls(placed, ids):
        own_pieces = pieces[2 * start : 2 * stop]
        checksums[start:stop] = _checksums(own_pieces[::2]) ^ salts[start:stop]
        if (written := os.pwritev(descriptor, own_pieces, offset)) < (stop - start) * record_bytes:
            # Only the next call tells why, such as that the disk is full.
            write_at(descriptor, b"".join(own_pieces)[written:], offset + written)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data`, of which one `os.pwrite` may take only a part."""
    done = os.pwrite(descriptor, data, offset)
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


def _calls(placed: PlacedColumn, ids: Array) -> Iterator[tuple[int, int, int]]:
    """Yield the start and the stop in `ids` of adjacent records, and the first one's offset."""
    record_bytes, block_length = placed.record_bytes, placed.block_length
    most = max(_MOST_BYTES_PER_CALL // record_bytes, 1)
    is_first = np.ones(len(ids) + 1, bool)  # The last entry ends the last run.
    is_first[1:-1] = (ids[1:] != ids[:-1] + 1) | (ids[1:] % block_length == 0)
    for first, end in itertools.pairwise(is_first.nonzero()[0].tolist()):
        block, index = divmod(ids.item(first), block_length)
        if (extent := placed.extents.get(block)) is not None:
            for start in range(first, end, most):
                yield start, min(start + most, end), extent + (index + start - first) * record_bytes


def _packed(rows: Array) -> tuple[Array, Array, Array]:
    """Return an empty record for each row, and views of those records' rows and trailers."""
    count, row_bytes = rows.shape
    records = np.zeros((count, row_bytes + TRAILER.itemsize), np.uint8)
    return records, records[:, :row_bytes], records[:, row_bytes:].view(TRAILER)[:, 0]


def _scattered(rows: Array) -> tuple[list[Any], Array]:
    """Return the rows themselves, each followed by the bytes of an empty trailer; and those."""
    trailers = np.zeros(len(rows), TRAILER)
    trailer_bytes = trailers.view(np.uint8).reshape(-1, TRAILER.itemsize)
    return list(itertools.chain.from_iterable(zip(rows, trailer_bytes, strict=True))), trailers


def _as_bytes(rows: Array) -> list[Any]:
    listed: list[Any] = rows.view(f"V{rows.shape[1]}")[:, 0].tolist()
    return listed


def _checksums(rows: list[Any]) -> Array:
    return np.fromiter(map(google_crc32c.value, rows), np.uint32, len(rows))


def _salts(placed: PlacedColumn, ids: Array) -> Array:
    """Return what each row's CRC is XORed with, so that it fits no other step or column."""
    path_checksum = google_crc32c.value(placed.column.path.encode())
    salts: Array = (ids ^ ids >> 32 ^ path_checksum).astype(np.uint32)
    return salts
