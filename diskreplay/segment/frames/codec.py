"""What all lossy codecs do. A *group* is a keyframe, and the frames that need it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array, objects
from diskreplay.segment.frames.options import Lossy

LONGEST_SIDE = 8192


def is_frame_shape(shape: Sequence[int]) -> bool:
    """Whether a step is one grey or RGB frame, with its channels last."""
    has_sides = len(shape) >= 2 and 0 < min(shape[:2]) <= max(shape[:2]) <= LONGEST_SIDE
    return has_sides and tuple(shape[2:]) in ((), (1,), (3,))


class FrameCodec(ABC):
    """Encodes and decodes uint8 frames of one `shape`. Safe for threads.

    A keyframe's packet depends on nothing but its frame. So the `next_obs` that ends a timeslice
    decodes to exactly the `obs` that begins the next one, though they are encoded apart.
    """

    # In a schema's JSON, and among the index's features.
    name: ClassVar[str]

    def __init__(self, options: Lossy, shape: tuple[int, ...], gop_size: int) -> None:
        self.options = options
        self.shape = shape
        self.gop_size = gop_size
        self.is_grey = shape[2:] != (3,)
        # Of the packets. A group then lies in at most two chunks.
        self.chunk_rows = 1 << (gop_size - 1).bit_length()

    def has_same_format(self, other: "FrameCodec | None") -> bool:
        """Whether the other's packets are as this one's would be."""
        return other is not None and (other.options, other.shape) == (self.options, self.shape)

    def encode_ranges(self, frames: Array, lengths: Array) -> Array:
        """A packet for each frame. They are runs of these lengths, and each begins a group."""
        stops = lengths.cumsum().tolist()
        groups = [
            frames[start : min(start + self.gop_size, stop)]
            for stop, length in zip(stops, lengths.tolist(), strict=True)
            for start in range(stop - length, stop, self.gop_size)
        ]
        encoded = parallel.mapped(self.encode_gop, groups, parallel.all_cores())
        return objects((packet for group in encoded for packet in group), int(lengths.sum()))

    def try_encoding(self) -> None:
        """Raise if this machine cannot encode. After it, encoding imports nothing."""
        self.encode_gop(np.zeros((1, *self.shape), np.uint8))

    @abstractmethod
    def encode_gop(self, frames: Array) -> list[bytes]:
        """A packet for each of at most `gop_size` frames."""

    @abstractmethod
    def begins_gop(self, packet: bytes) -> bool:
        """Whether it can be decoded without the packets before it."""

    @abstractmethod
    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        """The frames at the rising places `wanted`. Raises ValueError on damage.

        Packets that were joined, from a keyframe on, count as one, which gives the last frame.
        """
