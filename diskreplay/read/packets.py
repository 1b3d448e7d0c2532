"""Finds the packets that some frames of a lossy column need: each one's, back to its keyframe."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array, distinct, objects
from diskreplay.kernels import spread
from diskreplay.read.column_reader import ColumnReader
from diskreplay.segment.frames.codec import FrameCodec

Gather = Callable[[Mapping[str, Array]], dict[str, Array]]


class GopPackets(NamedTuple):
    """The `packets` from the keyframe at `start` on, and which of the addresses are `wanted`."""

    start: int
    packets: list[bytes]
    wanted: slice


class PacketSearch:
    """For the rising, committed `addresses` of one column.

    It looks in each frame's own chunk first, and in the one before only if that has no keyframe.
    So damage to one episode's chunks does not spread to the next.
    """

    def __init__(self, column: ColumnReader, codec: FrameCodec, addresses: Array) -> None:
        self.column = column
        self._codec = codec
        self._addresses = addresses
        self._lowest = np.maximum(addresses - codec.gop_size + 1, column.floors(addresses))
        self._in_chunk = np.maximum(addresses - addresses % codec.chunk_rows, self._lowest)
        self._packets: dict[int, bytes] = {}
        self._keyframes = np.zeros(1, np.int64)

    def nearest(self) -> Array:
        """The addresses to read first."""
        return distinct(spread(self._in_chunk, self._addresses + 1 - self._in_chunk))

    def earlier(self) -> Array:
        """The addresses to read after those."""
        is_lacking = self._starts() < self._in_chunk
        return distinct(spread(self._lowest, (self._in_chunk - self._lowest) * is_lacking))

    def add(self, addresses: Array, packets: Array) -> None:
        """Take what was read."""
        self._packets.update(zip(addresses.tolist(), packets, strict=True))
        are_keyframes = np.fromiter(map(self._codec.begins_gop, packets), bool, len(packets))
        self._keyframes = np.sort(np.append(self._keyframes, addresses[are_keyframes]))

    def groups(self) -> Iterator[GopPackets]:
        """Once all is read. Raises if a frame has no keyframe."""
        starts = self._starts()
        if len(lost := self._addresses[starts < self._lowest]):
            raise self.column.damaged(lost[0], "a frame has no keyframe")
        edges = [*np.flatnonzero(np.diff(starts, prepend=0)).tolist(), len(starts)]
        for first, stop in itertools.pairwise(edges):
            addresses = range(starts.item(first), self._addresses.item(stop - 1) + 1)
            packets = [self._packets[address] for address in addresses]
            yield GopPackets(addresses.start, packets, slice(first, stop))

    def joined_packets(self) -> Array:
        """For each address, one packet that needs no other."""
        joined = (
            b"".join(group.packets[: address - group.start + 1])
            for group in self.groups()
            for address in self._addresses[group.wanted].tolist()
        )
        return objects(joined, len(self._addresses))

    def _starts(self) -> Array:
        """The last keyframe that is known at or before each address; 0 if there is none."""
        return self._keyframes.take(self._keyframes.searchsorted(self._addresses, "right") - 1)


def search(
    searches: Mapping[str, PacketSearch], gather: Gather, others: Mapping[str, Array]
) -> dict[str, Array]:
    """Read the packets of all columns together, and in the same fetch the rows of `others`."""
    found: dict[str, Array] = {}
    for addresses_of in (PacketSearch.nearest, PacketSearch.earlier):
        wanted = {path: addresses_of(each) for path, each in searches.items()}
        found |= gather({**others, **wanted})
        for path, each in searches.items():
            each.add(wanted[path], found.pop(path))
        others = {}
    return found
