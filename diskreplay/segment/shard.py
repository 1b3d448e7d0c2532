"""One Zarr shard: small zstd chunks, cut along the first axis, and the table that locates them."""

import math
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, Zstd

from diskreplay import _parallel
from diskreplay._arrays import Array
from diskreplay._cached import cached_property
from diskreplay.segment import plain_frames
from diskreplay.storage import fields
from diskreplay.storage.backend import Bytes

_LEVEL = 1
# A chunk at a negative level decodes several times faster, so a small saving is not worth having.
_LEVEL_WHERE_LITTLE_IS_SAVED = -100
_WORTHWHILE_SAVING = 0.15
_TRIAL_CHUNKS = 4
_LARGE_CHUNK = 16 << 10
_TASK_BYTES = 512 << 10

_CANARY = secrets.token_bytes(8)
_DECODER = Zstd()
_TEXT = VLenUTF8()
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}


@dataclass(frozen=True)
class Layout:
    """How an array's rows are stored. The dtype `object` means one `str` a row."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunk_rows: int

    @cached_property
    def is_text(self) -> bool:
        """Whether rows are strings, whose size varies."""
        return self.dtype.kind == "O"

    @cached_property
    def row_bytes(self) -> int:
        """The size of a row in an array; for text, that of its pointer."""
        return self.dtype.itemsize * math.prod(self.shape)

    def chunks_for(self, rows: int) -> int:
        """How many chunks hold `rows` rows."""
        return -(-rows // self.chunk_rows)

    def empty(self, rows: int) -> Array:
        """An array for `rows` rows, not yet filled."""
        return np.empty((rows, *self.shape), self.dtype)


def raw_size(rows: Array) -> int:
    """The bytes of `rows` before compression."""
    return sum(map(len, rows)) if rows.dtype.kind == "O" else rows.nbytes


def write_shard(
    layout: Layout, blocks: Iterable[Array], write: Callable[[Bytes], object]
) -> tuple[int, int]:
    """Write the shard for `blocks`, all but the last of which are whole chunks.

    Returns the highest zstd level that was used, and the raw size of the rows.
    """
    sizes: list[int] = []
    levels, raw = [], 0
    for block in blocks:
        raw += raw_size(block)
        for chunks in _cut(layout, block):
            levels.append(_choose_level(chunks))
            if (
                levels[-1] < 0
                and isinstance(chunks, np.ndarray)
                and plain_frames.are_quicker(chunks)
            ):
                plain = plain_frames.encode(chunks)
                sizes += [plain.shape[1]] * len(plain)
                write(plain.reshape(-1).data)
            else:
                frames = _compressed(chunks, levels[-1])
                sizes += map(len, frames)
                write(b"".join(frames))
    table = np.empty((len(sizes), 2), "<u8")
    table[:, 1] = sizes
    table[:, 0] = table[:, 1].cumsum() - table[:, 1]
    write(table.tobytes() + _checksum(table.tobytes()))
    return max(levels, default=_LEVEL), raw


def table_size(chunks: int) -> int:
    """The bytes at the end of a shard that locate its chunks."""
    return 16 * chunks + 4


def parse_table(data: bytes, shard_size: int) -> tuple[Array, Array]:
    """The offset in the shard and the size of each chunk. Raises ValueError on damage."""
    if _checksum(data[:-4]) != data[-4:]:
        raise ValueError("a shard's table of chunks fails its checksum")
    offsets, sizes = np.frombuffer(data[:-4], "<i8").reshape(-1, 2).T
    room = shard_size - len(data)
    if (
        (offsets < 0).any()
        or (sizes <= 0).any()
        or (sizes > room - offsets).any()
        or sizes.sum() > room
    ):
        raise ValueError("a chunk lies outside its shard")
    return offsets, sizes


def decode_chunks(layout: Layout, frames: Sequence[bytes], out: Array) -> None:
    """Decode one frame a chunk into `out`. Raises ValueError on damage."""
    try:
        if layout.is_text:
            for chunk, frame in zip(out.reshape(len(frames), -1), frames, strict=True):
                chunk[:] = _decode_text(frame, layout.chunk_rows)
        else:
            _decode_whole(b"".join(frames), out.reshape(-1).view(np.uint8))
    except RuntimeError as error:
        raise ValueError(f"a chunk does not decode ({error})") from error


def _decode_whole(frames: bytes, out: Array) -> None:
    """zstd refuses content that is too long for `out`, but not content that is too short."""
    end = out[-len(_CANARY) :].data
    end[:] = _CANARY[: len(end)]
    _DECODER.decode(frames, out)
    if end == _CANARY:
        raise ValueError("a chunk holds fewer rows than it should")


def _decode_text(frame: bytes, rows: int) -> Array:
    out = np.empty(
        fields.count(content_size(frame), (rows + 1) * (fields.LARGEST_TEXT + 4)), np.uint8
    )
    _decode_whole(frame, out)
    if int.from_bytes(out[:4].tobytes(), "little") != rows:
        raise ValueError(f"a chunk does not hold {rows} texts")
    texts: Array = _TEXT.decode(out)
    return texts


def content_size(frame: bytes) -> int:
    """The size that a zstd frame's header declares (RFC 8878, section 3.1.1.1)."""
    flags = int.from_bytes(frame[4:5], "little")
    is_single = flags >> 5 & 1
    start, width = 6 - is_single + (0, 1, 2, 4)[flags & 3], (is_single, 2, 4, 8)[flags >> 6]
    return int.from_bytes(frame[start : start + width], "little") + 256 * (width == 2)


def array_metadata(layout: Layout, rows: int, level: int) -> dict[str, object]:
    """The Zarr v3 description of an array that is stored as one shard."""
    serializer = {"name": "vlen-utf8", "configuration": {}} if layout.is_text else _BYTES_CODEC
    sharding = {
        "chunk_shape": [layout.chunk_rows, *layout.shape],
        "codecs": [
            serializer,
            {"name": "zstd", "configuration": {"level": level, "checksum": True}},
        ],
        "index_codecs": [_BYTES_CODEC, {"name": "crc32c"}],
        "index_location": "end",
    }
    shard_shape = [max(layout.chunks_for(rows), 1) * layout.chunk_rows, *layout.shape]
    fill_values = {"O": "", "b": False, "f": 0.0, "c": [0.0, 0.0]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *layout.shape],
        "data_type": "string" if layout.is_text else layout.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill_values.get(layout.dtype.kind, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def _compressed(chunks: Any, level: int) -> list[bytes]:
    encode = Zstd(level, checksum=True).encode
    # With small chunks, most of the time goes where the GIL is held.
    size = len(chunks) if len(chunks[0]) < _LARGE_CHUNK else max(_TASK_BYTES // len(chunks[0]), 1)
    parts = [chunks[start : start + size] for start in range(0, len(chunks), size)]
    return [
        f for part in _parallel.mapped(lambda part: list(map(encode, part)), parts) for f in part
    ]


def _cut(layout: Layout, block: Array) -> list[Any]:
    """The bytes of the whole chunks, and of the last, which Zarr stores padded to full size."""
    whole_rows = len(block) // layout.chunk_rows * layout.chunk_rows
    parts = [np.ascontiguousarray(block[:whole_rows])] if whole_rows else []
    if whole_rows < len(block):
        last = layout.empty(layout.chunk_rows)
        last[: len(block) - whole_rows] = block[whole_rows:]
        last[len(block) - whole_rows :] = "" if layout.is_text else 0
        parts.append(last)
    if layout.is_text:
        return [list(map(_TEXT.encode, part.reshape(-1, layout.chunk_rows))) for part in parts]
    size = layout.chunk_rows * layout.row_bytes
    return [part.reshape(-1).view(np.uint8).reshape(-1, size) for part in parts]


def _choose_level(chunks: Any) -> int:
    if len(chunks) == 1:
        return _LEVEL
    trial = chunks[:: len(chunks) // _TRIAL_CHUNKS + 1]
    compressed = sum(map(len, map(Zstd(_LEVEL).encode, trial)))
    saving = 1 - compressed / sum(map(len, trial))
    return _LEVEL if saving >= _WORTHWHILE_SAVING else _LEVEL_WHERE_LITTLE_IS_SAVED


def _checksum(data: bytes) -> bytes:
    return int(google_crc32c.value(data)).to_bytes(4, "little")
