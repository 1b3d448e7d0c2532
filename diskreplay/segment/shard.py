"""One Zarr shard: the frames of an array's chunks, then a table of their offsets and sizes."""

from collections.abc import Callable, Iterable

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment.codecs import CRC32C, LITTLE_ENDIAN, Codec, crc32c
from diskreplay.segment.layout import raw_size
from diskreplay.storage.backend import Bytes


def write_shard(codec: Codec, blocks: Iterable[Array], write: Callable[[Bytes], object]) -> int:
    """Write the shard for `blocks`, all but the last of which are whole chunks.

    Returns the size of the rows before compression.
    """
    sizes: list[int] = []
    raw_bytes = 0
    for block in blocks:
        raw_bytes += raw_size(block)
        for rows in _in_whole_chunks(codec, block):
            frames, frame_sizes = codec.encode(rows)
            sizes += frame_sizes
            write(frames)
    table = np.empty((len(sizes), 2), "<u8")
    table[:, 1] = sizes
    table[:, 0] = table[:, 1].cumsum() - table[:, 1]
    write(table.tobytes() + crc32c(table.tobytes()))
    return raw_bytes


def measure(codec: Codec, rows: Array) -> tuple[int, int]:
    """The size of `rows` before compression, and that of their shard."""
    pieces: list[Bytes] = []
    return write_shard(codec, [rows], pieces.append), sum(map(len, pieces))


def table_size(chunks: int) -> int:
    """The bytes at the end of a shard that locate its chunks."""
    return 16 * chunks + 4


def parse_table(data: bytes, shard_size: int) -> tuple[Array, Array]:
    """The offset in the shard and the size of each chunk. Raises ValueError on damage."""
    if crc32c(data[:-4]) != data[-4:]:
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


def array_metadata(codec: Codec, rows: int) -> dict[str, object]:
    """The Zarr v3 description of an array that is stored as one shard."""
    layout = codec.layout
    sharding = {
        "chunk_shape": [layout.chunk_rows, *layout.shape],
        "codecs": codec.zarr_codecs(),
        "index_codecs": [LITTLE_ENDIAN, CRC32C],
        "index_location": "end",
    }
    shard_shape = [max(layout.chunks_for(rows), 1) * layout.chunk_rows, *layout.shape]
    fill_values = {"O": "", "b": False, "f": 0.0, "c": [0.0, 0.0]}
    return {
        "zarr_format": 3,
        "node_type": "array",
        "shape": [rows, *layout.shape],
        "data_type": codec.data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard_shape}},
        "chunk_key_encoding": {"name": "default"},
        "fill_value": fill_values.get(layout.dtype.kind, 0),
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }


def _in_whole_chunks(codec: Codec, block: Array) -> list[Array]:
    """The whole chunks of a block, and the last, which Zarr stores padded to full size."""
    layout = codec.layout
    whole_rows = len(block) // layout.chunk_rows * layout.chunk_rows
    parts = [np.ascontiguousarray(block[:whole_rows])] if whole_rows else []
    if whole_rows < len(block):
        last = layout.empty(layout.chunk_rows)
        last[: len(block) - whole_rows] = block[whole_rows:]
        last[len(block) - whole_rows :] = codec.padding
        parts.append(last)
    return parts
