"""A segment file: a Zarr v3 group in one uncompressed ZIP.

Its *header* is one range of the file: the small arrays that are read on opening, then the root
`zarr.json`, which says where every shard lies. So a reader never parses the ZIP's directory.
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
from diskreplay.storage.backend import Bytes
from diskreplay.storage.readable_backend import RangeReader
from diskreplay.storage.segment_file import SegmentFile, read_ranges

_ZIP_ENTRY_HEADER = 30
_HEADERS_AT_ONCE = 128
# Distinct ids cannot compress below this, so more rows than that are made up.
_MOST_ROWS_PER_BYTE = 16
_GROUP = {"zarr_format": 3, "node_type": "group"}
_GROUP_JSON = json.dumps(_GROUP)


class ArrayToWrite(NamedTuple):
    """An array to write, as blocks of whole chunks (the last may be short)."""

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
    """A segment's header, checked."""

    file: SegmentFile
    attributes: Mapping[str, Any]
    shards: Mapping[str, ShardLocation]


class _Pieces:
    """A file for `zipfile` that keeps what it is given, because copying it costs page faults."""

    def __init__(self) -> None:
        self.by_start: dict[int, Bytes] = {}
        self._place = 0

    def write(self, piece: Bytes) -> int:
        # `zipfile` goes back only to replace an entry's header with another of the same size.
        if len(self.by_start.get(self._place, piece)) != len(piece):
            raise NotImplementedError("only whole pieces can be replaced")
        if len(piece):
            self.by_start[self._place] = piece
        self._place += len(piece)
        return len(piece)

    def seek(self, place: int) -> None:
        self._place = place

    def tell(self) -> int:
        return self._place

    def flush(self) -> None:
        pass


def encode(
    arrays: Mapping[str, ArrayToWrite],
    header_arrays: Mapping[str, Array],
    attributes: Mapping[str, object],
) -> tuple[list[Bytes], SegmentHeader]:
    """A segment's bytes and header, with no name yet. `header_arrays` are flat and not empty."""
    buffer: Any = _Pieces()
    shards: dict[str, ShardLocation] = {}
    with zipfile.ZipFile(buffer, "w") as archive:
        for group in _groups([*arrays, *header_arrays]):
            archive.writestr(_entry(f"{group}/zarr.json"), _GROUP_JSON)
        for path, source in arrays.items():
            shards[path] = _write_array(archive, buffer, path, source)
        header_start = buffer.tell()
        for path, array in header_arrays.items():
            source = ArrayToWrite(
                NumberCodec(Layout(array.dtype, (), len(array))), len(array), [array]
            )
            shards[path] = _write_array(archive, buffer, path, source)
        described = {**attributes, "header_start": header_start, "shards": shards}
        root = json.dumps({**_GROUP, "attributes": {"diskreplay": described}}).encode()
        archive.writestr(_entry("zarr.json"), root)
        header_end = buffer.tell()
    crc = header_crc = 0
    for start, piece in buffer.by_start.items():
        crc = zlib.crc32(piece, crc)
        if header_start <= start < header_end:
            header_crc = zlib.crc32(piece, header_crc)
    file = SegmentFile(
        "", buffer.tell(), crc, header_start, header_end - len(root), header_end, header_crc
    )
    return list(buffer.by_start.values()), SegmentHeader(file, described, shards)


def describe(name: str, data: bytes) -> SegmentFile:
    """What the index would say of a file. Raises one of `fields.MALFORMED` if it is no segment."""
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
    """Each file's header, with its bytes for `header_array`."""
    group: list[SegmentFile] = []
    sizes: list[int] = []
    for place, file in enumerate(files, 1):
        group.append(file)
        sizes.append(file.header_end - file.header_start)
        if (
            sizes[-1] > fields.LARGEST_HEADER
            or file.header_end - file.root_start > fields.LARGEST_JSON
        ):
            raise corruption(location, file.name, f"its header claims {sizes[-1]:,} bytes")
        if (
            place == len(files)
            or len(group) == _HEADERS_AT_ONCE
            or sum(sizes) > fields.LARGEST_JSON
        ):
            starts = [each.header_start for each in group]
            pieces = read_ranges(reader, location, [each.name for each in group], starts, sizes)
            for each, data in zip(group, pieces, strict=True):
                yield parse_header(location, each, data), data
            group, sizes = [], []


def header_array(
    header: SegmentHeader, data: bytes, path: str, dtype: np.dtype[Any], rows: int
) -> Array:
    """One of the arrays in the header. Raises ValueError if it is not as described."""
    place = header.shards.get(path)
    if (
        place is None
        or place.raw_size != rows * dtype.itemsize
        or not 0 < rows <= _MOST_ROWS_PER_BYTE * len(data)
    ):
        raise ValueError(f"{path} is missing or does not have {rows} rows")
    start = place.offset - header.file.header_start
    array = np.zeros(rows, dtype)
    frame = data[start : start + place.size - shard.table_size(1)]
    NumberCodec(Layout(dtype, (), rows)).decode(frame, np.array([len(frame)]), array)
    return array


def parse_header(location: str, file: SegmentFile, data: bytes) -> SegmentHeader:
    """The header that these bytes are."""
    if zlib.crc32(data) != file.header_crc:
        raise corruption(location, file.name, "its header fails the checksum in the index")
    try:
        root = json.loads(data[file.root_start - file.header_start :])
        attributes = root["attributes"]["diskreplay"]
        shards = {
            path: ShardLocation(*map(fields.count, place))
            for path, place in attributes["shards"].items()
        }
    except fields.MALFORMED as error:
        raise corruption(location, file.name, f"its header is malformed ({error!r})") from error
    if any(place.offset + place.size > file.root_start for place in shards.values()):
        raise corruption(location, file.name, "a shard lies outside the file")
    return SegmentHeader(file, attributes, shards)


def _write_array(
    archive: zipfile.ZipFile, buffer: _Pieces, path: str, source: ArrayToWrite
) -> ShardLocation:
    place = ShardLocation(0, 0, 0)
    if source.rows:
        key = "/".join([path, "c", *"0" * (1 + len(source.codec.layout.shape))])
        with archive.open(_entry(key), "w", force_zip64=True) as entry:
            start = buffer.tell()
            raw_size = shard.write_shard(source.codec, source.blocks, entry.write)
            place = ShardLocation(start, buffer.tell() - start, raw_size)
    metadata = shard.array_metadata(source.codec, source.rows)
    archive.writestr(_entry(f"{path}/zarr.json"), json.dumps(metadata, separators=(",", ":")))
    return place


def _entry(name: str) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = 0o644 << 16
    return entry


def _groups(paths: Iterable[str]) -> list[str]:
    parts = [path.split("/") for path in paths]
    return sorted({"/".join(path[:depth]) for path in parts for depth in range(1, len(path))})
