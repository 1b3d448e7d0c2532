"""Finds the packets that are needed to decode some frames of a lossy column.

A segment stores one *packet* of bytes for each frame. A *group of pictures* (GOP) is a keyframe's
packet and the packets that depend on it. So a frame needs all packets from its GOP's keyframe up to
its own. Nothing records where keyframes are: a search has to read packets and look at them.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array, distinct, objects
from diskreplay.kernels import spread
from diskreplay.read.column_reader import ColumnReader
from diskreplay.segment.frames.codec import FrameCodec

# `RowReader.gather_stored`: from addresses by path to stored rows by path.
Gather = Callable[[Mapping[str, Array]], dict[str, Array]]


class GopPackets(NamedTuple):
    """The packets of one GOP, as far as they are needed.

    Attributes:
        start: The keyframe's address.
        packets: The packets from the keyframe up to the last wanted frame.
        wanted: The part of the search's addresses that lies in this GOP.
    """

    start: int
    packets: list[bytes]
    wanted: slice


class PacketSearch:
    """Collects the packets for the frames at some sorted, committed addresses of one column.

    It looks in each frame's own chunk first, and in the chunk before only if that had no keyframe.
    So damage to one episode's chunks does not spread to the next. `read_packets` drives it.
    """

    def __init__(self, column: ColumnReader, codec: FrameCodec, addresses: Array) -> None:
        self.column = column
        self._codec = codec
        self._addresses = addresses
        # For each frame: the lowest address that its keyframe can have, and the lowest such address
        # in the frame's own chunk.
        self._lowest_keyframes = np.maximum(
            addresses - codec.gop_size + 1, column.lowest_addresses(addresses)
        )
        self._first_in_chunk = np.maximum(
            addresses - addresses % codec.chunk_rows, self._lowest_keyframes
        )
        # What was read so far: the packets by address, and the sorted addresses of keyframes, after
        # a 0 that stands for none.
        self._packets: dict[int, bytes] = {}
        self._keyframes = np.zeros(1, np.int64)

    def addresses_in_own_chunks(self) -> Array:
        """The addresses to read first: where each frame's keyframe may be in its own chunk."""
        return distinct(spread(self._first_in_chunk, self._addresses + 1 - self._first_in_chunk))

    def earlier_addresses(self) -> Array:
        """The addresses to read second, for the frames whose keyframes are still not found."""
        is_lacking = self._keyframes_before() < self._first_in_chunk
        return distinct(
            spread(
                self._lowest_keyframes, (self._first_in_chunk - self._lowest_keyframes) * is_lacking
            )
        )

    def add(self, addresses: Array, packets: Array) -> None:
        """Enter the packets that were read at these addresses."""
        self._packets.update(zip(addresses.tolist(), packets, strict=True))
        are_keyframes = np.fromiter(map(self._codec.begins_gop, packets), bool, len(packets))
        self._keyframes = np.sort(np.append(self._keyframes, addresses[are_keyframes]))

    def gops(self) -> Iterator[GopPackets]:
        """Yield the GOPs, once both reads are done. Raises if a frame has no keyframe."""
        starts = self._keyframes_before()
        if len(lost := self._addresses[starts < self._lowest_keyframes]):
            raise self.column.damaged(lost[0], "a frame has no keyframe")
        edges = [*np.flatnonzero(np.diff(starts, prepend=0)).tolist(), len(starts)]
        for first, stop in itertools.pairwise(edges):
            addresses = range(starts.item(first), self._addresses.item(stop - 1) + 1)
            packets = [self._packets[address] for address in addresses]
            yield GopPackets(addresses.start, packets, slice(first, stop))

    def joined_packets(self) -> Array:
        """For each address, its packet joined with those before it, back to the keyframe."""
        joined = (
            b"".join(gop.packets[: address - gop.start + 1])
            for gop in self.gops()
            for address in self._addresses[gop.wanted].tolist()
        )
        return objects(joined, len(self._addresses))

    def _keyframes_before(self) -> Array:
        """The last keyframe that is known at or before each address; 0 if there is none."""
        return self._keyframes.take(self._keyframes.searchsorted(self._addresses, "right") - 1)


def read_packets(
    searches: Mapping[str, PacketSearch], gather: Gather, others: Mapping[str, Array]
) -> dict[str, Array]:
    """Do both reads of all `searches`, which are given by path, with one fetch for each read.

    The first fetch also reads the ordinary columns at the addresses `others`. Returns their rows.
    """
    rows: dict[str, Array] = {}
    for addresses_of in (PacketSearch.addresses_in_own_chunks, PacketSearch.earlier_addresses):
        wanted = {path: addresses_of(search) for path, search in searches.items()}
        rows |= gather({**others, **wanted})
        for path, search in searches.items():
            search.add(wanted[path], rows.pop(path))
        others = {}
    return rows
