"""Segments as plain files: what the index knows of one, and reading its bytes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diskreplay.errors import DiskReplayError, corruption, is_alarm, storage_error
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.readable_backend import RangeReader, ReadableBackend

_BLOCK_BYTES = 1 << 20


class SegmentFile(NamedTuple):
    """What the index knows of a file: enough to read and check its header in one request."""

    name: str
    size: int
    crc: int
    header_start: int
    root_start: int
    header_end: int
    header_crc: int


def read_ranges(
    reader: RangeReader,
    location: str,
    names: Sequence[str],
    offsets: Sequence[int],
    sizes: Sequence[int],
) -> list[bytes]:
    """The bytes of a few ranges of segments."""
    ranges = FileRanges.of(names, offsets, sizes)
    fill(reader, location, ranges)
    return ranges.pieces(ranges.sizes)


def fill(reader: RangeReader, location: str, ranges: FileRanges) -> None:
    """Read ranges of segments, each at its full length: zstd would accept a short one silently."""
    try:
        counts = reader.read(ranges)
    except DiskReplayError:
        raise
    except FileNotFoundError as error:
        raise corruption(location, error.filename, "the file is missing") from error
    except OSError as error:
        if is_alarm(error):
            raise
        raise storage_error(error, f"Reading from {location} failed", "Try again.") from error
    if len(are_short := (counts != ranges.sizes).nonzero()[0]):
        name = ranges.names[ranges.files[are_short[0]]]
        if not reader.distrust(name):
            raise corruption(location, name, "the file is cut short")
        fill(reader, location, ranges)


def whole_file(backend: ReadableBackend, file: SegmentFile) -> Iterator[bytes]:
    """A segment as the storage itself has it, a block at a time."""
    with contextlib.closing(backend.range_reader()) as reader:
        for start in range(0, file.size, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, file.size - start)
            yield from read_ranges(reader, backend.location, [file.name], [start], [size])
