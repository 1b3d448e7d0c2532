"""The base class of the lossy codecs. The package's docstring defines packets and GOPs."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np

from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array, objects
from diskreplay.segment.frames.options import Lossy

LONGEST_SIDE = 8192


def is_frame_shape(shape: Sequence[int]) -> bool:
    """Whether a step of this shape is one grey or RGB frame, with its channels last."""
    has_sides = len(shape) >= 2 and 0 < min(shape[:2]) <= max(shape[:2]) <= LONGEST_SIDE
    return has_sides and tuple(shape[2:]) in ((), (1,), (3,))


class FrameCodec(ABC):
    """Encodes and decodes uint8 frames of one shape. Several threads may share it.

    A keyframe's packet depends on nothing but its frame. So the `next_obs` that ends a timeslice
    decodes to exactly the `obs` that begins the next one, though they are encoded apart.

    Attributes:
        name: The codec's name in a schema's JSON, and among the index's features.
        options: The user's choice of codec and quality.
        shape: The shape of one frame.
        gop_size: The most frames in a GOP.
        is_grey: Whether the frames have one channel.
        chunk_rows: The number of packets in a chunk of a segment.
    """

    name: ClassVar[str]

    def __init__(self, options: Lossy, shape: tuple[int, ...], gop_size: int) -> None:
        self.options = options
        self.shape = shape
        self.gop_size = gop_size
        self.is_grey = shape[2:] != (3,)
        # The next power of two, so that a GOP lies in at most two chunks.
        self.chunk_rows = 1 << (gop_size - 1).bit_length()

    def has_same_format(self, other: "FrameCodec | None") -> bool:
        """Whether `other` has the same options and shape, so that its packets can be taken over."""
        return other is not None and (other.options, other.shape) == (self.options, self.shape)

    def encode_ranges(self, frames: Array, lengths: Array) -> Array:
        """Return an object array with a packet for each frame. GOPs are encoded in parallel.

        `lengths` divides the frames into consecutive ranges, such as timeslices. Each range begins
        with a keyframe.
        """
        stops = lengths.cumsum().tolist()
        gops = [
            frames[start : min(start + self.gop_size, stop)]
            for stop, length in zip(stops, lengths.tolist(), strict=True)
            for start in range(stop - length, stop, self.gop_size)
        ]
        packets_by_gop = parallel.mapped(self.encode_gop, gops, parallel.all_cores())
        return objects(
            (packet for gop_packets in packets_by_gop for packet in gop_packets), int(lengths.sum())
        )

    def try_encoding(self) -> None:
        """Encode a blank frame, which raises if this machine cannot. Later calls import nothing."""
        self.encode_gop(np.zeros((1, *self.shape), np.uint8))

    @abstractmethod
    def encode_gop(self, frames: Array) -> list[bytes]:
        """Return a packet for each of at most `gop_size` frames. The first is a keyframe."""

    @abstractmethod
    def begins_gop(self, packet: bytes) -> bool:
        """Whether the packet can be decoded without the packets before it."""

    @abstractmethod
    def decode_gop(self, packets: Sequence[bytes], wanted: Sequence[int]) -> Iterator[Array]:
        """Yield the frames of one GOP's packets at the rising indexes `wanted`.

        The first packet may be several that were joined, from the keyframe on, because a merge
        dropped the GOP's first steps. It counts as one packet, and gives the last of its frames.
        Raises ValueError on damage.
        """
