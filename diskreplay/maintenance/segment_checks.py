"""Checks one segment, down to its chunks."""

import tempfile
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError
from diskreplay.kernels.plain import rows_differ
from diskreplay.read.row_reader import RowReader
from diskreplay.segment.encoding import StoredArray, stored_arrays
from diskreplay.storage import segment_file
from diskreplay.storage.index import Segment
from diskreplay.storage.readable_backend import ReadableBackend
from diskreplay.storage.segment_file import SegmentFile

_BLOCK_BYTES = 8 << 20
# Enough for several groups, which are decoded side by side.
_FRAME_BLOCK_BYTES = 32 << 20
_TEXT_ROW_BYTES = 1 << 13


class Checked(NamedTuple):
    """A segment's records, if its headers can be read, and what is wrong with each of its files."""

    entry: Segment
    records: Array | None
    problems: Mapping[str, str] = {}
    # The addresses of the steps and of the timeslices' rows that cannot be read.
    bad: Array = NO_INDEXES


def check_header(reader: RowReader, entry: Segment) -> Checked:
    """Read only what opening does."""
    try:
        return Checked(entry, reader.attach([entry])[0])
    except CorruptionError as error:
        return Checked(entry, None, {error.file: error.problem})


def check_fully(
    backend: ReadableBackend, reader: RowReader, entry: Segment, *, deep: bool
) -> Checked:
    """Decode every chunk, and compare each file with its checksum; with `deep`, with zarr too."""
    checked = check_header(reader, entry)
    if checked.records is None:
        return checked
    problems, bad = dict[str, str](), [NO_INDEXES]
    for array, addresses, chunk_rows in _readable_blocks(reader, entry, checked.records):
        for error, unreadable in _unreadable(reader, array.path, addresses, chunk_rows):
            problems.setdefault(error.file, error.problem)
            bad.append(unreadable)
    for file in (file for file in entry.files if file.name not in problems):
        try:
            crc = 0
            for piece in segment_file.whole_file(backend, file):
                crc = zlib.crc32(piece, crc)
            if crc != file.crc:
                problems[file.name] = "it fails its checksum, outside its chunks"
            elif deep and (difference := _zarr_difference(backend, reader, entry, file)):
                problems[file.name] = difference
        except CorruptionError as error:
            problems[file.name] = error.problem
    return Checked(entry, checked.records, problems, np.unique(np.concatenate(bad)))


def _blocks(reader: RowReader, entry: Segment) -> Iterator[tuple[StoredArray, int, Array]]:
    """Each array in blocks of whole chunks: the array, the block's first row, and its addresses."""
    placed = reader.segments[entry.file.name]
    for array in stored_arrays(reader.schema):
        layout, rows, first = array.column.layout, array.rows_in(entry), placed.first_address(array)
        row_bytes = _TEXT_ROW_BYTES if layout.is_variable else max(layout.row_bytes, 32)
        size = max(_BLOCK_BYTES // row_bytes // layout.chunk_rows, 1) * layout.chunk_rows
        for start in range(0, rows, size):
            yield array, start, first + np.arange(start, min(start + size, rows))


def _readable_blocks(
    reader: RowReader, entry: Segment, records: Array
) -> Iterator[tuple[StoredArray, Array, int]]:
    """All that a read may ask for: an array, some addresses, and how many fail together."""
    for array, _, addresses in _blocks(reader, entry):
        if array.column.lossy is None:
            yield array, addresses, array.column.layout.chunk_rows
            continue
        if not array.is_per_step:  # The other rows are empty, and the file's checksum covers them.
            addresses = np.intersect1d(addresses, records["slice_address"][records["has_next_obs"]])
        size = max(_FRAME_BLOCK_BYTES // reader.schema.row_bytes([array.path]), 1)
        for start in range(0, len(addresses), size):
            yield array, addresses[start : start + size], 1


def _unreadable(
    reader: RowReader, path: str, addresses: Array, chunk_rows: int
) -> Iterator[tuple[CorruptionError, Array]]:
    """Each chunk that cannot be read, found by halving: its error and its addresses."""
    try:
        reader.gather([path], addresses)
    except CorruptionError as error:
        half = -(-len(addresses) // chunk_rows) // 2 * chunk_rows
        if not half:
            yield error, addresses
            return
        yield from _unreadable(reader, path, addresses[:half], chunk_rows)
        yield from _unreadable(reader, path, addresses[half:], chunk_rows)


def _zarr_difference(
    backend: ReadableBackend, reader: RowReader, entry: Segment, file: SegmentFile
) -> str:
    import zarr

    with tempfile.NamedTemporaryFile(prefix="diskreplay-") as copy:
        copy.writelines(segment_file.whole_file(backend, file))
        copy.flush()
        for (name, path, column, _), start, addresses in _blocks(reader, entry):
            if reader.segments[entry.file.name].file_of(path) != file.name:
                continue
            ours = reader.gather_stored({path: addresses})[path]
            try:
                with zarr.storage.ZipStore(copy.name, mode="r") as archive:
                    array = zarr.open_array(archive, path=name, mode="r")
                    expected = (array.shape[1:], array.chunks[0]) == (
                        ours.shape[1:],
                        column.layout.chunk_rows,
                    )
                    theirs: Any = array[start : start + len(ours)] if expected else ours[:0]
            except Exception as error:  # On a malformed file, zarr can raise anything.
                return f"stock zarr cannot read {name} ({error!r:.200})"
            each, theirs = np.arange(len(ours)), theirs.astype(ours.dtype)
            if len(theirs) != len(ours) or rows_differ(theirs, each, ours, each).any():
                return f"stock zarr reads other values from {name}"
    return ""
