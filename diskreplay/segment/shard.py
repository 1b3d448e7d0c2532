"""A Zarr shard, which holds one array: its encoded chunks, and then a table that locates them.

The table has an offset and a size for each chunk, as two 64-bit integers, and ends with a CRC32C.
"""

from collections.abc import Callable, Iterable

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment.codecs import CRC32C, LITTLE_ENDIAN, Codec, crc32c
from diskreplay.segment.layout import raw_size
from diskreplay.storage.readable_backend import Bytes


def write_shard(codec: Codec, blocks: Iterable[Array], write: Callable[[Bytes], object]) -> int:
    """Encode an array as a shard, and pass the shard's bytes to `write`, piece by piece.

    `blocks` are the array's rows in order. Every block but the last must fill whole chunks. Returns
    the size of the rows before compression.
    """
    sizes: list[int] = []
    raw_bytes = 0
    for block in blocks:
        raw_bytes += raw_size(block)
        for rows in _in_whole_chunks(codec, block):
            encoded, chunk_sizes = codec.encode(rows)
            sizes += chunk_sizes
            write(encoded)
    table = np.empty((len(sizes), 2), "<u8")
    table[:, 1] = sizes
    table[:, 0] = table[:, 1].cumsum() - table[:, 1]
    write(table.tobytes() + crc32c(table.tobytes()))
    return raw_bytes


def measure(codec: Codec, rows: Array) -> tuple[int, int]:
    """Return the size of `rows` before compression, and the size of a shard that holds them."""
    written: list[Bytes] = []
    return write_shard(codec, [rows], written.append), sum(map(len, written))


def table_size(chunks: int) -> int:
    """Return the size of the table at the end of a shard with this many chunks."""
    return 16 * chunks + 4


def parse_table(data: bytes, shard_size: int) -> tuple[Array, Array]:
    """Return each chunk's offset in the shard, and its size, from the bytes of the table.

    Raises ValueError if the table is damaged.
    """
    if crc32c(data[:-4]) != data[-4:]:
        raise ValueError("a shard's table of chunks fails its checksum")
    offsets, sizes = np.frombuffer(data[:-4], "<i8").reshape(-1, 2).T
    bytes_before_table = shard_size - len(data)
    if (
        (offsets < 0).any()
        or (sizes <= 0).any()
        or (sizes > bytes_before_table - offsets).any()
        or sizes.sum() > bytes_before_table
    ):
        raise ValueError("a chunk lies outside its shard")
    return offsets, sizes


def array_metadata(codec: Codec, rows: int) -> dict[str, object]:
    """Return the Zarr v3 description of an array of `rows` rows that is stored as one shard."""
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
    """Return the block as up to two contiguous arrays that each fill whole chunks.

    Rows that do not fill a last chunk are padded, because Zarr stores every chunk at full size.
    """
    layout = codec.layout
    whole_rows = len(block) // layout.chunk_rows * layout.chunk_rows
    arrays = [np.ascontiguousarray(block[:whole_rows])] if whole_rows else []
    if whole_rows < len(block):
        last_chunk = layout.empty(layout.chunk_rows)
        last_chunk[: len(block) - whole_rows] = block[whole_rows:]
        last_chunk[len(block) - whole_rows :] = codec.padding
        arrays.append(last_chunk)
    return arrays
