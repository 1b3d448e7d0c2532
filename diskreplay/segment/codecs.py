"""How a column's chunks become bytes, and back. The bytes of one chunk are its *frame*."""

import functools
import itertools
import secrets
from abc import ABC, abstractmethod
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenBytes, VLenUTF8, zstd
from zstandard import ZstdCompressor

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.plain import RAW_FRAME_SIZES
from diskreplay.segment.layout import Layout
from diskreplay.storage import fields
from diskreplay.storage.backend import Bytes

LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CRC32C = {"name": "crc32c"}

_LEVEL = 1
# A chunk at a negative level decodes several times faster, so a small saving is not worth having.
_FAST_LEVEL = -100
_WORTHWHILE_SAVING = 0.15
_TRIAL_CHUNKS = 4
_LARGE_CHUNK = 16 << 10
_TASK_BYTES = 1 << 20

_ZSTD = {"name": "zstd", "configuration": {"level": _LEVEL, "checksum": True}}
_CANARY = secrets.token_bytes(8)
_UTF8, _BYTES = VLenUTF8(), VLenBytes()


class Codec(ABC):
    """Encodes and decodes the chunks of one layout. Safe for threads."""

    # What fills up the last chunk.
    padding: object = 0

    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @property
    def data_type(self) -> str:
        """The name of the rows' type in Zarr v3."""
        return self.layout.dtype.name

    @abstractmethod
    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        """The joined frames of contiguous rows that fill whole chunks, and each frame's size."""

    @abstractmethod
    def decode(self, frames: Bytes, sizes: Array, out: Array) -> None:
        """Decode joined frames into `out`, which has a chunk each. Raises ValueError on damage."""

    @abstractmethod
    def zarr_codecs(self) -> list[Any]:
        """The Zarr v3 codecs with which other programs decode a frame."""


class NumberCodec(Codec):
    """Little-endian numbers, compressed by zstd."""

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        chunk_bytes = self.layout.chunk_rows * self.layout.row_bytes
        chunks = rows.reshape(-1).view(np.uint8).reshape(-1, chunk_bytes)
        level = _choose_level(chunks)
        if level == _FAST_LEVEL and chunk_bytes in RAW_FRAME_SIZES and chunk_bytes < _LARGE_CHUNK:
            # The compressor would take four times as long to save nothing.
            frames = kernels.raw_frames(chunks)
            return frames.reshape(-1).data, [frames.shape[1]] * len(frames)
        return _compress(chunks, level)

    def decode(self, frames: Bytes, sizes: Array, out: Array) -> None:
        content = out.reshape(-1).view(np.uint8)
        if _decodes_joined_frames():
            _decompress(frames, content)
            return
        for frame, chunk in zip(split(frames, sizes), content.reshape(len(sizes), -1), strict=True):
            _decompress(frame, chunk)

    def zarr_codecs(self) -> list[Any]:
        return [LITTLE_ENDIAN, _ZSTD]


class TextCodec(Codec):
    """A count of strings, then each one's length and UTF-8, compressed by zstd."""

    padding, data_type = "", "string"

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        chunks = list(map(_UTF8.encode, rows.reshape(-1, self.layout.chunk_rows)))
        return _compress(chunks, _choose_level(chunks))

    def decode(self, frames: Bytes, sizes: Array, out: Array) -> None:
        count = self.layout.chunk_rows
        largest = (count + 1) * (fields.LARGEST_TEXT + 4)
        for chunk, frame in zip(out.reshape(len(sizes), -1), split(frames, sizes), strict=True):
            content = np.empty(fields.count(content_size(frame), largest), np.uint8)
            _decompress(frame, content)
            if int.from_bytes(content[:4].tobytes(), "little") != count:
                raise ValueError(f"a chunk does not hold {count} texts")
            chunk[:] = _UTF8.decode(content)

    def zarr_codecs(self) -> list[Any]:
        return [{"name": "vlen-utf8", "configuration": {}}, _ZSTD]


class BytesCodec(Codec):
    """A count of values, then each one's length and bytes, and a checksum. No compression."""

    padding, data_type = b"", "bytes"

    def encode(self, rows: Array) -> tuple[Bytes, list[int]]:
        chunks = [bytes(_BYTES.encode(each)) for each in rows.reshape(-1, self.layout.chunk_rows)]
        frames = b"".join(part for chunk in chunks for part in (chunk, crc32c(chunk)))
        return frames, [len(chunk) + 4 for chunk in chunks]

    def decode(self, frames: Bytes, sizes: Array, out: Array) -> None:
        count = self.layout.chunk_rows
        for chunk, frame in zip(out.reshape(len(sizes), -1), split(frames, sizes), strict=True):
            if crc32c(content := bytes(frame[:-4])) != frame[-4:]:
                raise ValueError("a chunk fails its checksum")
            if int.from_bytes(content[:4], "little") != count:
                raise ValueError(f"a chunk does not hold {count} values")
            chunk[:] = _BYTES.decode(content)

    def zarr_codecs(self) -> list[Any]:
        return [{"name": "vlen-bytes", "configuration": {}}, CRC32C]


def crc32c(data: bytes) -> bytes:
    """The checksum that Zarr's codec of that name appends."""
    return int(google_crc32c.value(data)).to_bytes(4, "little")


def split(frames: Bytes, sizes: Array) -> list[Bytes]:
    """Joined frames, one by one."""
    return [frames[start:stop] for start, stop in itertools.pairwise([0, *sizes.cumsum().tolist()])]


def content_size(frame: Bytes) -> int:
    """The size that a zstd frame's header declares (RFC 8878, section 3.1.1.1)."""
    flags = int.from_bytes(frame[4:5], "little")
    is_single = flags >> 5 & 1
    start, width = 6 - is_single + (0, 1, 2, 4)[flags & 3], (is_single, 2, 4, 8)[flags >> 6]
    return int.from_bytes(frame[start : start + width], "little") + 256 * (width == 2)


def _choose_level(chunks: Any) -> int:
    if len(chunks) == 1:
        return _LEVEL
    trial = chunks[:: len(chunks) // _TRIAL_CHUNKS + 1]
    compressed = sum(map(len, map(ZstdCompressor(_LEVEL).compress, trial)))
    saving = 1 - compressed / sum(map(len, trial))
    return _LEVEL if saving >= _WORTHWHILE_SAVING else _FAST_LEVEL


def _compress(chunks: Any, level: int) -> tuple[Bytes, list[int]]:
    def encode(task: Any) -> list[bytes]:
        # Not by numcodecs, which sets up a new context for each chunk: that takes 8 to 20 us.
        return list(map(ZstdCompressor(level, write_checksum=True).compress, task))

    # Small chunks get no threads, since most of their time goes where the GIL is held.
    size = len(chunks) if len(chunks[0]) < _LARGE_CHUNK else max(_TASK_BYTES // len(chunks[0]), 1)
    tasks = [chunks[start : start + size] for start in range(0, len(chunks), size)]
    results = parallel.mapped(encode, tasks)
    frames = [frame for result in results for frame in result]
    return b"".join(frames), list(map(len, frames))


@functools.cache
def _decodes_joined_frames() -> bool:
    """Installing Zarr 2 puts an older numcodecs in place of ours, which takes one frame a call."""
    try:
        return len(zstd.decompress(2 * ZstdCompressor().compress(b"1"))) == 2
    except RuntimeError:
        return False


def _decompress(frames: Bytes, out: Array) -> None:
    # zstd refuses content that is too long for `out`. The canary catches content that is too short.
    end = out[-len(_CANARY) :].data
    end[:] = _CANARY[: len(end)]
    try:
        zstd.decompress(frames, out)
    except RuntimeError as error:
        raise ValueError(f"a chunk does not decode ({error})") from error
    if end == _CANARY:
        raise ValueError("a chunk holds fewer rows than it should")
