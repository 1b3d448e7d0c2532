"""The lossless codecs, which turn chunks of rows into bytes and back.

Each codec works on many chunks in one call. Their encoded bytes are joined into one buffer, which
goes along with the size of each encoded chunk. The formats are standard Zarr v3 codecs.
A column's `Encoding`, in `column.py`, chooses its codec.
"""

import functools
import itertools
import operator
from abc import ABC, abstractmethod
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenBytes, VLenUTF8, zstd
from zstandard import ZstdCompressor, ZstdError, frame_content_size

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.files import RAW_FRAME_SIZES
from diskreplay.segment.layout import Layout
from diskreplay.storage import fields
from diskreplay.storage.readable_backend import Bytes

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C = {"name": "crc32c"}

# Our usual zstd level, and the level for data that hardly compresses. A chunk at a negative level
# decodes several times faster, so the usual level must save a worthwhile share of the bytes.
_LEVEL = 1
_FAST_LEVEL = -100
_WORTHWHILE_SAVING = 0.15
# At most this many chunks are compressed on trial to choose the level.
_TRIAL_CHUNKS = 4
# Chunks of this size or more are compressed in threads, in tasks of about `_TASK_BYTES`.
_LARGE_CHUNK = 16 << 10
_TASK_BYTES = 1 << 20

# The magic number, a frame header of 2 to 6 bytes, and the header of one block (RFC 8878).
_RAW_HEADER_SIZES = range(9, 14)

_ZSTD = {"name": "zstd", "configuration": {"level": _LEVEL, "checksum": True}}
# See `_decompress`. As the highest byte of a float or an integer, it is rare.
_CANARY = b"\xa7"
_UTF8, _BYTES = VLenUTF8(), VLenBytes()


class Codec(ABC):
    """Encodes and decodes the chunks of arrays with one layout. Several threads may share it."""

    # The value of the rows that fill up an array's last chunk.
    padding: object = 0

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @property
    def data_type(self) -> str:
        """The name of the rows' type in Zarr v3."""
        return self.layout.dtype.name

    @abstractmethod
    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        """Return the joined encoded chunks of `rows`, and the size of each.

        `rows` must be contiguous, and fill whole chunks.
        """

    @abstractmethod
    def decode(self, encoded: Bytes, sizes: Array, out: Array) -> None:
        """Decode joined chunks, which have these `sizes`, into `out`.

        `out` must be contiguous, and have room for exactly those chunks. Raises ValueError on
        damage.
        """

    @abstractmethod
    def zarr_codecs(self) -> list[Any]:
        """Return the Zarr v3 codecs with which other programs decode a chunk."""


class NumberCodec(Codec):
    """Stores a chunk as little-endian numbers, compressed by zstd."""

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        chunk_bytes = self.layout.chunk_rows * self.layout.row_bytes
        chunks = rows.reshape(-1).view(np.uint8).reshape(-1, chunk_bytes)
        level = _choose_level(chunks)
        if level == _FAST_LEVEL and chunk_bytes in RAW_FRAME_SIZES and chunk_bytes < _LARGE_CHUNK:
            # Wrap the chunks in zstd's format without compressing them. The compressor would
            # take four times as long, and save nothing.
            encoded = kernels.raw_frames(chunks)
            return encoded.reshape(-1).data, [encoded.shape[1]] * len(encoded)
        return _compress(chunks, level)

    def decode(self, encoded: Bytes, sizes: Array, out: Array) -> None:
        content = out.reshape(-1).view(np.uint8)
        if _can_decode_joined_chunks():
            _decompress(encoded, content)
            return
        for encoded_chunk, chunk in zip(
            split(encoded, sizes), content.reshape(len(sizes), -1), strict=True
        ):
            _decompress(encoded_chunk, chunk)

    def zarr_codecs(self) -> list[Any]:
        return [LITTLE_ENDIAN, _ZSTD]


class TextCodec(Codec):
    """Stores a chunk as its count of strings, then each string's length and UTF-8, all in zstd."""

    padding, data_type = "", "string"

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        # Empty infos and metas make long runs of equal chunks, and each run is encoded once.
        texts = rows.reshape(-1, self.layout.chunk_rows)
        begins_run = [True, *itertools.starmap(operator.ne, itertools.pairwise(texts.tolist()))]
        run_numbers = (np.cumsum(begins_run) - 1).tolist()
        chunks = list(map(_UTF8.encode, itertools.compress(texts, begins_run)))
        encoded, sizes = _compress(chunks, _choose_level([chunks[run] for run in run_numbers]))
        encoded_by_run = split(encoded, np.array(sizes))
        encoded_chunks = [encoded_by_run[run] for run in run_numbers]
        return b"".join(encoded_chunks), list(map(len, encoded_chunks))

    def decode(self, encoded: Bytes, sizes: Array, out: Array) -> None:
        count = self.layout.chunk_rows
        largest = (count + 1) * (fields.LARGEST_TEXT + 4)
        for chunk, encoded_chunk in zip(
            out.reshape(len(sizes), -1), split(encoded, sizes), strict=True
        ):
            content = np.empty(fields.count(content_size(encoded_chunk), largest), np.uint8)
            _decompress(encoded_chunk, content)
            if int.from_bytes(content[:4].tobytes(), "little") != count:
                raise ValueError(f"a chunk does not hold {count} texts")
            chunk[:] = _UTF8.decode(content)

    def zarr_codecs(self) -> list[Any]:
        return [{"name": "vlen-utf8", "configuration": {}}, _ZSTD]


class BytesCodec(Codec):
    """Stores a chunk as its count of values, each value's length and bytes, and a checksum.

    Nothing is compressed.
    """

    padding, data_type = b"", "bytes"

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        chunks = [
            bytes(_BYTES.encode(values)) for values in rows.reshape(-1, self.layout.chunk_rows)
        ]
        encoded = b"".join(part for chunk in chunks for part in (chunk, crc32c(chunk)))
        return encoded, [len(chunk) + 4 for chunk in chunks]

    def decode(self, encoded: Bytes, sizes: Array, out: Array) -> None:
        count = self.layout.chunk_rows
        for chunk, encoded_chunk in zip(
            out.reshape(len(sizes), -1), split(encoded, sizes), strict=True
        ):
            content, checksum = bytes(encoded_chunk[:-4]), encoded_chunk[-4:]
            if crc32c(content) != checksum:
                raise ValueError("a chunk fails its checksum")
            if int.from_bytes(content[:4], "little") != count:
                raise ValueError(f"a chunk does not hold {count} values")
            chunk[:] = _BYTES.decode(content)

    def zarr_codecs(self) -> list[Any]:
        return [{"name": "vlen-bytes", "configuration": {}}, CRC32C]


def crc32c(data: bytes) -> bytes:
    """Return the four bytes of checksum that Zarr's codec "crc32c" appends to `data`."""
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def split(encoded: Bytes, sizes: Array) -> list[Bytes]:
    """Split joined encoded chunks, which have these `sizes`, into a list."""
    return [
        encoded[start:stop] for start, stop in itertools.pairwise([0, *sizes.cumsum().tolist()])
    ]


def are_raw_headers(sizes: Array) -> Array:
    """For each size, whether the headers of a zstd frame with one uncompressed block can have it.

    A chunk of numbers that is longer than its rows and their checksum by such a size holds those
    rows as they are, unless it is damaged or an odd case. Only its checksum can tell that.
    """
    return np.asarray((sizes >= _RAW_HEADER_SIZES.start) & (sizes < _RAW_HEADER_SIZES.stop))


def content_size(encoded: Bytes) -> int:
    """Return the decoded size that a zstd header declares, so that it can be checked first.

    Returns 0 if the header declares no size or is invalid. The decoder then reports the damage.
    """
    try:
        return max(frame_content_size(encoded), 0)
    except ZstdError:
        return 0


def _choose_level(chunks: Any) -> int:
    """Choose zstd's level for these chunks of bytes, by compressing a few of them."""
    if len(chunks) == 1:
        return _LEVEL
    trial_chunks = chunks[:: len(chunks) // _TRIAL_CHUNKS + 1]
    compressed_size = sum(map(len, map(ZstdCompressor(_LEVEL).compress, trial_chunks)))
    saving = 1 - compressed_size / sum(map(len, trial_chunks))
    return _LEVEL if saving >= _WORTHWHILE_SAVING else _FAST_LEVEL


def _compress(chunks: Any, level: int) -> tuple[Bytes, list[int]]:
    """Compress each chunk of bytes by itself. Returns the joined results and their sizes."""

    def encode(task: Any) -> list[bytes]:
        # numcodecs is not used here: it sets up a context for each chunk, which takes 8 to 20 us.
        return list(map(ZstdCompressor(level, write_checksum=True).compress, task))

    # Small chunks make a single task. Threads would not help, as most of their time holds the GIL.
    chunks_per_task = (
        len(chunks) if len(chunks[0]) < _LARGE_CHUNK else max(_TASK_BYTES // len(chunks[0]), 1)
    )
    tasks = [
        chunks[start : start + chunks_per_task] for start in range(0, len(chunks), chunks_per_task)
    ]
    encoded_by_task = parallel.mapped(encode, tasks)
    encoded = [encoded_chunk for task_result in encoded_by_task for encoded_chunk in task_result]
    return b"".join(encoded), list(map(len, encoded))


@functools.cache
def _can_decode_joined_chunks() -> bool:
    """Whether numcodecs decodes several joined zstd chunks in one call.

    Installing Zarr 2 replaces our numcodecs with an older version, which needs a call for each
    chunk.
    """
    try:
        return len(zstd.decompress(2 * ZstdCompressor().compress(b"1"))) == 2
    except RuntimeError:
        return False


def _decompress(encoded: Bytes, out: Array) -> None:
    """Decompress into the byte array `out`. Raises ValueError on damage.

    zstd itself refuses data that fails its checksum, or is too long for `out`. To notice data that
    is too short, a canary is written to the last byte of `out` first. Sound data seldom ends in
    that byte, and only then is it decoded again to measure it.
    """
    end = out[-1:].data
    end[:] = _CANARY[: len(end)]
    try:
        zstd.decompress(encoded, out)
    except RuntimeError as error:
        raise ValueError(f"a chunk does not decode ({error})") from error
    if end == _CANARY and len(zstd.decompress(encoded)) != len(out):
        raise ValueError("a chunk holds fewer rows than it should")
