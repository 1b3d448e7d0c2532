"""Checks one segment, down to its chunks."""

import tempfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array
from diskreplay.errors import CorruptionError
from diskreplay.read.rows import Reader
from diskreplay.segment import encoding as segments
from diskreplay.segment.column import Column, rows_differ
from diskreplay.storage import segment
from diskreplay.storage.backend import Backend
from diskreplay.storage.index import Segment

_BLOCK_BYTES = 8 << 20
_TEXT_ROW_BYTES = 1 << 13


class Checked(NamedTuple):
    """A segment's records, if its header can be read, and what is wrong with it, if anything."""

    entry: Segment
    records: Array | None
    problem: str = ""
    # The addresses of the steps and of the timeslices' rows that cannot be read.
    bad: Array = NO_INDEXES


def check_header(reader: Reader, entry: Segment) -> Checked:
    """Read only what opening does."""
    try:
        return Checked(entry, reader.attach([entry])[0])
    except CorruptionError as error:
        return Checked(entry, None, error.problem)


def check_fully(backend: Backend, reader: Reader, entry: Segment, *, deep: bool) -> Checked:
    """Decode every chunk, and compare the file with its checksum; with `deep`, with zarr too."""
    checked = check_header(reader, entry)
    if checked.records is None:
        return checked
    problems, bad = [], [NO_INDEXES]
    for number, _, column, addresses in _blocks(reader, entry):
        for problem, unreadable in _unreadable(reader, number, column, addresses):
            problems.append(problem)
            bad.append(unreadable)
    try:
        crc = 0
        for piece in segment.whole_file(backend, entry.file):
            crc = zlib.crc32(piece, crc)
        if crc != entry.file.crc:
            problems.append("it fails its checksum, outside its chunks")
        if deep and not problems:
            problems += _zarr_differences(backend, reader, entry)
    except CorruptionError as error:
        problems.append(error.problem)
    return Checked(entry, checked.records, next(iter(problems), ""), np.unique(np.concatenate(bad)))


def _blocks(reader: Reader, entry: Segment) -> Iterator[tuple[int, str, Column, Array]]:
    """Each array's column number, path and column, with the addresses of whole chunks."""
    schema, placed = reader.schema, reader.segments[entry.file.name]
    arrays = [
        (n, segments.steps_path(c), c, placed.start, entry.steps)
        for n, c in enumerate(schema.columns)
    ]
    for number, column in segments.slot_columns(schema).items():
        arrays.append((number, segments.slots_path(column), column, placed.slots, entry.slices))
    for number, path, column, first, rows in arrays:
        layout = column.layout
        row_bytes = _TEXT_ROW_BYTES if layout.is_text else max(layout.row_bytes, 32)
        size = max(_BLOCK_BYTES // row_bytes // layout.chunk_rows, 1) * layout.chunk_rows
        for start in range(0, rows, size):
            yield number, path, column, first + np.arange(start, min(start + size, rows))


def _unreadable(
    reader: Reader, number: int, column: Column, addresses: Array
) -> Iterator[tuple[str, Array]]:
    try:
        reader.read([number], addresses)
    except CorruptionError as error:
        half = column.layout.chunks_for(len(addresses)) // 2 * column.layout.chunk_rows
        if not half:
            yield error.problem, addresses
            return
        yield from _unreadable(reader, number, column, addresses[:half])
        yield from _unreadable(reader, number, column, addresses[half:])


def _zarr_differences(backend: Backend, reader: Reader, entry: Segment) -> list[str]:
    import zarr

    placed = reader.segments[entry.file.name]
    with tempfile.NamedTemporaryFile(prefix="diskreplay-") as copy:
        copy.writelines(segment.whole_file(backend, entry.file))
        copy.flush()
        for number, path, column, addresses in _blocks(reader, entry):
            (ours,) = reader.read_stored([number], addresses)
            start = int(addresses[0]) - (
                placed.start if path.startswith("steps/") else placed.slots
            )
            try:
                with zarr.storage.ZipStore(copy.name, mode="r") as archive:
                    array = zarr.open_array(archive, path=path, mode="r")
                    expected = (array.shape[1:], array.chunks[0]) == (
                        ours.shape[1:],
                        column.layout.chunk_rows,
                    )
                    theirs: Any = array[start : start + len(ours)] if expected else ours[:0]
            except Exception as error:  # On a malformed file, zarr can raise anything.
                return [f"stock zarr cannot read {path} ({error!r:.200})"]
            if len(theirs) != len(ours) or rows_differ(theirs.astype(ours.dtype), ours).any():
                return [f"stock zarr reads other values from {path}"]
    return []
