"""zstd frames that hold their content as it is (RFC 8878), made for many chunks at once.

A call of the compressor costs 8 us even where it saves nothing, and float vectors need one for
every few dozen steps.
"""

import numpy as np

from diskreplay._arrays import Array

_PRIMES = np.array(
    [0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63], np.uint64
)
_STRIPE = 32
# The magic number, then the flags for a 2-byte size, a single segment and a checksum.
_START = bytes.fromhex("28b52ffd64")


def are_quicker(chunks: Array) -> bool:
    """Whether `encode` can take these rows of bytes, and will beat a call for each."""
    count, size = chunks.shape
    return bool(size % _STRIPE == 0 and 256 <= size <= 8192 and count >= size // _STRIPE)


def encode(chunks: Array) -> Array:
    """A frame for each row of bytes."""
    count, size = chunks.shape
    header = _START + (size - 256).to_bytes(2, "little") + (size << 3 | 1).to_bytes(3, "little")
    frames = np.empty((count, len(header) + size + 4), np.uint8)
    frames[:, : len(header)] = np.frombuffer(header, np.uint8)
    frames[:, len(header) : -4] = chunks
    frames[:, -4:] = _xxh64(chunks).astype("<u4").view(np.uint8).reshape(count, 4)
    return frames


def _xxh64(chunks: Array) -> Array:
    """The XXH64 hash, with seed 0, of rows that are whole stripes."""
    first, second, third, fourth = _PRIMES
    stripes = np.ascontiguousarray(chunks.view(f"V{_STRIPE}").T).view("<u8")
    seeds = np.array([int(first) + int(second), int(second), 0, -int(first)], object) % 2**64
    lanes = np.tile(seeds.astype(np.uint64), len(chunks))
    spare = np.empty_like(lanes)
    for stripe in stripes:
        lanes += np.multiply(stripe, second, out=spare)
        np.right_shift(lanes, 33, out=spare)
        lanes <<= 31
        lanes |= spare
        lanes *= first
    columns = lanes.reshape(-1, 4).T
    hashes: Array = np.add.reduce(list(map(_rotated, columns, (1, 7, 12, 18))))
    for lane in columns:
        hashes = (hashes ^ _rotated(lane * second, 31) * first) * first + fourth
    hashes += chunks.shape[1]
    hashes = (hashes ^ hashes >> 33) * second
    hashes = (hashes ^ hashes >> 29) * third
    mixed: Array = hashes ^ hashes >> 32
    return mixed


def _rotated(words: Array, bits: int) -> Array:
    return words << bits | words >> (64 - bits)
