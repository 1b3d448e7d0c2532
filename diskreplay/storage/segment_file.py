"""Segments as plain files: what the index records about a file, and reading its bytes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from diskreplay.errors import DiskReplayError, corruption, is_alarm, storage_error
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.readable_backend import RangeReader, ReadableBackend

_BLOCK_BYTES = 1 << 20


class SegmentFile(NamedTuple):
    """What the index records about a file: enough to read and check its header in one request.

    Attributes:
        name: The file's name in the store.
        size: Its size in bytes.
        crc: The CRC-32 of the whole file.
        header_start: Where the header begins, which is the byte range that opening the file reads.
        root_start: Where the root `zarr.json` begins, within the header.
        header_end: Where the header ends.
        header_crc: The CRC-32 of the header.
    """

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
    """Return the bytes of a few ranges of segments. Raises what `fill` raises."""
    ranges = FileRanges.of(names, offsets, sizes)
    fill(reader, location, ranges)
    return ranges.pieces(ranges.sizes)


def fill(reader: RangeReader, location: str, ranges: FileRanges) -> None:
    """Read ranges of segments into `ranges.data`, each at its full length.

    A file that is missing or too short raises `CorruptionError`. The length is checked here because
    zstd would silently accept a short input. `location` is the store's, for messages.
    """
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
    (short_ranges,) = (counts != ranges.sizes).nonzero()
    if len(short_ranges):
        name = ranges.names[ranges.files[short_ranges[0]]]
        if not reader.distrust(name):
            raise corruption(location, name, "the file is cut short")
        fill(reader, location, ranges)  # A stale cache may have been to blame.


def whole_file(backend: ReadableBackend, file: SegmentFile) -> Iterator[bytes]:
    """Yield all bytes of a segment file, a block at a time, bypassing the disk cache."""
    with contextlib.closing(backend.range_reader()) as reader:
        for start in range(0, file.size, _BLOCK_BYTES):
            size = min(_BLOCK_BYTES, file.size - start)
            yield from read_ranges(reader, backend.location, [file.name], [start], [size])
