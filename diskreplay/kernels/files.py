"""Kernels that read ranges of files, and that frame chunks for them."""

import os

import numpy as np
from zstandard import ZstdCompressor

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import refuse_negative

# The chunk sizes that `raw_frames` takes: those that a zstd header can state in two bytes.
RAW_FRAME_SIZES = range(256, 256 + 2**16)


def read_ranges(
    descriptors: Array, offsets: Array, sizes: Array, out: Array, starts: Array
) -> Array:
    """Read `sizes[i]` bytes at `offsets[i]` of the file `descriptors[i]` into `out[starts[i]:]`.

    Returns the number of bytes read for each range, which is lower where its file ends. Raises
    OSError.
    """
    refuse_negative(np.concatenate([offsets, sizes, starts, len(out) - starts - sizes]))
    counts, target = [], out.data
    for descriptor, offset, size, start in np.array(
        [descriptors, offsets, sizes, starts]
    ).T.tolist():
        done = 0
        while done < size and (
            piece := os.pread(descriptor, min(size - done, 1 << 30), offset + done)
        ):
            target[start + done : start + done + len(piece)] = piece
            done += len(piece)
        counts.append(done)
    return np.array(counts, np.int64)


def raw_frames(chunks: Array) -> Array:
    """Encode each row of bytes as an uncompressed zstd frame with a checksum (RFC 8878)."""
    count, size = chunks.shape
    # The magic number; flags for a size of 2 bytes, a single segment and a checksum; the size;
    # and the header of a block that is raw and the last.
    header = bytes.fromhex("28b52ffd64") + (size - 256).to_bytes(2, "little")
    header += (size << 3 | 1).to_bytes(3, "little")
    encode = ZstdCompressor(-100, write_checksum=True).compress
    joined = b"".join(header + chunk.tobytes() + encode(chunk.data)[-4:] for chunk in chunks)
    return np.frombuffer(joined, np.uint8).reshape(count, len(header) + size + 4)
