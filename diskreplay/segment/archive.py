"""The container of a segment: a Zarr v3 group in one uncompressed ZIP file.

Each array is one shard (see `shard.py`). The file is laid out as follows:

    the groups' zarr.json files
    the large arrays, each with its zarr.json
    the small arrays that are read on opening    <- header_start
    the root zarr.json                           <- root_start, up to header_end
    the ZIP's directory

The range from `header_start` to `header_end` is the segment's *header*. The index holds those
offsets, and the root `zarr.json` says where every shard lies. So a reader opens a segment with one
read, and never parses the ZIP's directory. This module knows nothing of tables; see `encoding.py`
for what the arrays are.
"""

import io
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import corruption
from diskreplay.segment import shard
from diskreplay.segment.codecs import Codec, NumberCodec
from diskreplay.segment.layout import Layout
from diskreplay.storage import fields
from diskreplay.storage.readable_backend import Bytes, RangeReader
from diskreplay.storage.segment_file import SegmentFile, read_ranges

# The size of a ZIP entry's local header, without the entry's name.
_ZIP_ENTRY_HEADER = 30
# The most headers that are fetched in one read.
_HEADERS_AT_ONCE = 128
# Distinct ids cannot be compressed further than this. A header that claims more rows for its size
# is damaged, and must not make us allocate them.
_MOST_ROWS_PER_BYTE = 16
_GROUP = {"zarr_format": 3, "node_type": "group"}
_GROUP_JSON = json.dumps(_GROUP)


class ArrayToWrite(NamedTuple):
    """An array for `encode`, whose rows need not all be in memory at once.

    Attributes:
        codec: Encodes the chunks, and has their layout.
        rows: The number of rows.
        blocks: The rows in order. Every block but the last fills whole chunks.
    """

    codec: Codec
    rows: int
    blocks: Iterable[Array]


class ShardLocation(NamedTuple):
    """Where an array's shard lies in the file, and the array's size before compression."""

    offset: int
    size: int
    raw_size: int


@dataclass(frozen=True)
class SegmentHeader:
    """The parsed header of a segment or a patch.

    Attributes:
        file: The file's name, size, checksums and header offsets, as the index holds them.
        attributes: The JSON under `attributes.diskreplay` in the root `zarr.json`.
        shards: Where each array lies, by the array's name, such as "steps/obs".
    """

    file: SegmentFile
    attributes: Mapping[str, Any]
    shards: Mapping[str, ShardLocation]


class _ZeroCopyFile:
    """A file for `zipfile` to write to, which keeps the written pieces instead of copying them.

    Copying a segment into one buffer would cost many page faults.
    """

    def __init__(self) -> None:
        self.pieces_by_offset: dict[int, Bytes] = {}
        self._offset = 0

    def write(self, piece: Bytes) -> int:
        # `zipfile` goes back only to replace an entry's header with another of the same size.
        if len(self.pieces_by_offset.get(self._offset, piece)) != len(piece):
            raise NotImplementedError("only whole pieces can be replaced")
        if len(piece):
            self.pieces_by_offset[self._offset] = piece
        self._offset += len(piece)
        return len(piece)

    def seek(self, offset: int) -> None:
        self._offset = offset

    def tell(self) -> int:
        return self._offset

    def flush(self) -> None:
        pass


def encode(
    arrays: Mapping[str, ArrayToWrite],
    header_arrays: Mapping[str, Array],
    attributes: Mapping[str, object],
) -> tuple[list[Bytes], SegmentHeader]:
    """Build a segment's file. Returns its bytes, in pieces, and its header, without a file name.

    The `header_arrays` go into the header, as one chunk each. They must have one axis, and at least
    one row. The `attributes` go into the root `zarr.json`.
    """
    output: Any = _ZeroCopyFile()
    shards: dict[str, ShardLocation] = {}
    with zipfile.ZipFile(output, "w") as archive:
        for group in _parent_groups([*arrays, *header_arrays]):
            archive.writestr(_zip_entry(f"{group}/zarr.json"), _GROUP_JSON)
        for path, to_write in arrays.items():
            shards[path] = _write_array(archive, output, path, to_write)
        header_start = output.tell()
        for path, array in header_arrays.items():
            to_write = ArrayToWrite(
                NumberCodec(Layout(array.dtype, (), len(array))), len(array), [array]
            )
            shards[path] = _write_array(archive, output, path, to_write)
        all_attributes = {**attributes, "header_start": header_start, "shards": shards}
        root = json.dumps({**_GROUP, "attributes": {"diskreplay": all_attributes}}).encode()
        archive.writestr(_zip_entry("zarr.json"), root)
        header_end = output.tell()
    crc = header_crc = 0
    for start, piece in output.pieces_by_offset.items():
        crc = zlib.crc32(piece, crc)
        if header_start <= start < header_end:
            header_crc = zlib.crc32(piece, header_crc)
    file = SegmentFile(
        "", output.tell(), crc, header_start, header_end - len(root), header_end, header_crc
    )
    return list(output.pieces_by_offset.values()), SegmentHeader(file, all_attributes, shards)


def describe(name: str, data: bytes) -> SegmentFile:
    """Return the index's entry for a file from the file's bytes, when no index has the entry.

    Raises one of `fields.MALFORMED` if the file is not a segment.
    """
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entry = archive.getinfo("zarr.json")
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"it is no sound ZIP file ({error})") from error
    start = entry.header_offset + _ZIP_ENTRY_HEADER + len(entry.filename)
    root = data[start : start + fields.count(entry.compress_size, fields.LARGEST_JSON)]
    if zlib.crc32(root) != entry.CRC:
        raise ValueError("its zarr.json fails its checksum")
    header_start = fields.count(json.loads(root)["attributes"]["diskreplay"]["header_start"], start)
    end = start + len(root)
    header_crc = zlib.crc32(data[header_start:end])
    return SegmentFile(name, len(data), zlib.crc32(data), header_start, start, end, header_crc)


def read_headers(
    reader: RangeReader, location: str, files: Sequence[SegmentFile]
) -> Iterator[tuple[SegmentHeader, bytes]]:
    """Yield each file's header, with the header's bytes, which `header_array` needs.

    Many headers are fetched in one read, within limits on their number and their total size.
    """
    waiting: list[SegmentFile] = []
    sizes: list[int] = []
    for number, file in enumerate(files, 1):
        waiting.append(file)
        sizes.append(file.header_end - file.header_start)
        if (
            sizes[-1] > fields.LARGEST_HEADER
            or file.header_end - file.root_start > fields.LARGEST_JSON
        ):
            raise corruption(location, file.name, f"its header claims {sizes[-1]:,} bytes")
        if (
            number == len(files)
            or len(waiting) == _HEADERS_AT_ONCE
            or sum(sizes) > fields.LARGEST_JSON
        ):
            starts = [waiting_file.header_start for waiting_file in waiting]
            header_bytes = read_ranges(
                reader, location, [waiting_file.name for waiting_file in waiting], starts, sizes
            )
            for waiting_file, data in zip(waiting, header_bytes, strict=True):
                yield parse_header(location, waiting_file, data), data
            waiting, sizes = [], []


def header_array(
    header: SegmentHeader, data: bytes, path: str, dtype: np.dtype[Any], rows: int
) -> Array:
    """Decode the array named `path` from `data`, the bytes of the header.

    Raises ValueError if the array is missing or damaged, or does not have this dtype's size and
    this many rows.
    """
    shard_location = header.shards.get(path)
    if (
        shard_location is None
        or shard_location.raw_size != rows * dtype.itemsize
        or not 0 < rows <= _MOST_ROWS_PER_BYTE * len(data)
    ):
        raise ValueError(f"{path} is missing or does not have {rows} rows")
    start = shard_location.offset - header.file.header_start
    array = np.zeros(rows, dtype)
    encoded_chunk = data[start : start + shard_location.size - shard.table_size(1)]
    NumberCodec(Layout(dtype, (), rows)).decode(
        encoded_chunk, np.array([len(encoded_chunk)]), array
    )
    return array


def parse_header(location: str, file: SegmentFile, data: bytes) -> SegmentHeader:
    """Parse `data`, the bytes of the header of `file`. Raises CorruptionError if it is damaged."""
    if zlib.crc32(data) != file.header_crc:
        raise corruption(location, file.name, "its header fails the checksum in the index")
    try:
        root = json.loads(data[file.root_start - file.header_start :])
        attributes = root["attributes"]["diskreplay"]
        shards = {
            path: ShardLocation(*map(fields.count, shard_location))
            for path, shard_location in attributes["shards"].items()
        }
    except fields.MALFORMED as error:
        raise corruption(location, file.name, f"its header is malformed ({error!r})") from error
    if any(
        shard_location.offset + shard_location.size > file.root_start
        for shard_location in shards.values()
    ):
        raise corruption(location, file.name, "a shard lies outside the file")
    return SegmentHeader(file, attributes, shards)


def _write_array(
    archive: zipfile.ZipFile, output: _ZeroCopyFile, path: str, to_write: ArrayToWrite
) -> ShardLocation:
    """Write an array's shard and its `zarr.json`. An array without rows gets no shard."""
    shard_location = ShardLocation(0, 0, 0)
    if to_write.rows:
        # Zarr's key for an array's only shard has a 0 for each axis, as in "steps/obs/c/0/0".
        key = f"{path}/c" + "/0" * (1 + len(to_write.codec.layout.shape))
        with archive.open(_zip_entry(key), "w", force_zip64=True) as entry:
            start = output.tell()
            raw_size = shard.write_shard(to_write.codec, to_write.blocks, entry.write)
            shard_location = ShardLocation(start, output.tell() - start, raw_size)
    metadata = shard.array_metadata(to_write.codec, to_write.rows)
    archive.writestr(_zip_entry(f"{path}/zarr.json"), json.dumps(metadata, separators=(",", ":")))
    return shard_location


def _zip_entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16  # The permissions of the file, if it is unzipped.
    return entry


def _parent_groups(paths: Iterable[str]) -> list[str]:
    """Return the Zarr groups of these arrays: "steps" and "steps/obs" for "steps/obs/x"."""
    split_paths = [path.split("/") for path in paths]
    return sorted({"/".join(path[:depth]) for path in split_paths for depth in range(1, len(path))})
