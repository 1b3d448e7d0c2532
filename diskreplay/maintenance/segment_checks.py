"""Checks the files of one segment, down to their chunks."""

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

# A segment's arrays are read in blocks of about this size, to bound memory.
_BLOCK_BYTES = 8 << 20
# The size for lossy columns. It holds several groups of pictures, which are decoded in parallel.
_FRAME_BLOCK_BYTES = 32 << 20
# The size that is assumed for a row of text or bytes.
_VARIABLE_ROW_BYTES = 1 << 13


class CheckedSegment(NamedTuple):
    """The result of checking a segment.

    Attributes:
        entry: The segment as an index lists it.
        records: All its records, or None if a header cannot be read.
        problems: What is wrong with each of its damaged files, by name.
        bad_addresses: The rising addresses of the steps and of the timeslices' rows that cannot be
            read.
    """

    entry: Segment
    records: Array | None
    problems: Mapping[str, str] = {}
    bad_addresses: Array = NO_INDEXES


def check_header(reader: RowReader, entry: Segment) -> CheckedSegment:
    """Check only what opening a store reads: the headers and the records."""
    try:
        return CheckedSegment(entry, reader.attach([entry])[0])
    except CorruptionError as error:
        return CheckedSegment(entry, None, {error.file: error.problem})


def check_fully(
    backend: ReadableBackend, reader: RowReader, entry: Segment, *, deep: bool
) -> CheckedSegment:
    """Decode every chunk, and compare each file with its checksum.

    With `deep`, also compare our values with those that the zarr library reads.
    """
    checked = check_header(reader, entry)
    if checked.records is None:
        return checked
    problems: dict[str, str] = {}
    bad_addresses = [NO_INDEXES]
    for array, addresses, chunk_rows in _blocks_to_decode(reader, entry, checked.records):
        for error, unreadable in _unreadable_chunks(reader, array.path, addresses, chunk_rows):
            problems.setdefault(error.file, error.problem)
            bad_addresses.append(unreadable)
    for file in entry.files:
        if file.name in problems:
            continue
        try:
            if _checksum(backend, file) != file.crc:
                problems[file.name] = "it fails its checksum, outside its chunks"
            elif deep and (difference := _zarr_difference(backend, reader, entry, file)):
                problems[file.name] = difference
        except CorruptionError as error:
            problems[file.name] = error.problem
    return CheckedSegment(
        entry, checked.records, problems, np.unique(np.concatenate(bad_addresses))
    )


def _checksum(backend: ReadableBackend, file: SegmentFile) -> int:
    crc = 0
    for piece in segment_file.whole_file(backend, file):
        crc = zlib.crc32(piece, crc)
    return crc


def _stored_blocks(reader: RowReader, entry: Segment) -> Iterator[tuple[StoredArray, int, Array]]:
    """Yield each array in blocks of whole chunks: the array, the first row, and the addresses."""
    placed = reader.segments[entry.file.name]
    for array in stored_arrays(reader.schema):
        layout, row_count = array.column.layout, array.rows_in(entry)
        first_address = placed.first_address(array)
        row_bytes = _VARIABLE_ROW_BYTES if layout.is_variable else max(layout.row_bytes, 32)
        block_rows = max(_BLOCK_BYTES // row_bytes // layout.chunk_rows, 1) * layout.chunk_rows
        for start in range(0, row_count, block_rows):
            yield array, start, first_address + np.arange(start, min(start + block_rows, row_count))


def _blocks_to_decode(
    reader: RowReader, entry: Segment, records: Array
) -> Iterator[tuple[StoredArray, Array, int]]:
    """Yield, in blocks, all rows that a read may ask for.

    Each block is an array, some addresses in it, and how many rows fail together: those of a chunk,
    or a single frame of a lossy column.
    """
    for array, _, addresses in _stored_blocks(reader, entry):
        if array.column.lossy is None:
            yield array, addresses, array.column.layout.chunk_rows
            continue
        if not array.is_per_step:
            # A timeslice without a next observation has no frame to decode. The file's checksum
            # covers its empty row.
            addresses = np.intersect1d(addresses, records["slice_address"][records["has_next_obs"]])
        block_rows = max(_FRAME_BLOCK_BYTES // reader.schema.row_bytes([array.path]), 1)
        for start in range(0, len(addresses), block_rows):
            yield array, addresses[start : start + block_rows], 1


def _unreadable_chunks(
    reader: RowReader, path: str, addresses: Array, chunk_rows: int
) -> Iterator[tuple[CorruptionError, Array]]:
    """Yield the error and the addresses of each chunk that cannot be read, found by bisection."""
    try:
        reader.gather([path], addresses)
    except CorruptionError as error:
        chunk_count = -(-len(addresses) // chunk_rows)
        if chunk_count <= 1:
            yield error, addresses
            return
        middle = chunk_count // 2 * chunk_rows
        yield from _unreadable_chunks(reader, path, addresses[:middle], chunk_rows)
        yield from _unreadable_chunks(reader, path, addresses[middle:], chunk_rows)


def _zarr_difference(
    backend: ReadableBackend, reader: RowReader, entry: Segment, file: SegmentFile
) -> str:
    """Read a local copy of the file with the zarr library. Return how that differs, or ""."""
    import zarr

    with tempfile.NamedTemporaryFile(prefix="diskreplay-") as copy:
        copy.writelines(segment_file.whole_file(backend, file))
        copy.flush()
        for (name, path, column, _), start, addresses in _stored_blocks(reader, entry):
            if reader.segments[entry.file.name].file_of(path) != file.name:
                continue  # The column is read from another of the segment's files.
            ours = reader.gather_stored({path: addresses})[path]
            try:
                with zarr.storage.ZipStore(copy.name, mode="r") as archive:
                    array = zarr.open_array(archive, path=name, mode="r")
                    has_our_layout = (
                        array.shape[1:] == ours.shape[1:]
                        and array.chunks[0] == column.layout.chunk_rows
                    )
                    theirs: Any = array[start : start + len(ours)] if has_our_layout else ours[:0]
            except Exception as error:  # On a malformed file, zarr can raise anything.
                return f"stock zarr cannot read {name} ({error!r:.200})"
            theirs = theirs.astype(ours.dtype)
            rows = np.arange(len(ours))
            if len(theirs) != len(ours) or rows_differ(theirs, rows, ours, rows).any():
                return f"stock zarr reads other values from {name}"
    return ""
