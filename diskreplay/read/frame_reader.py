"""Reads the frames of lossy columns. The cache holds both their packets and decoded frames."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.plain import Region
from diskreplay.read import packets
from diskreplay.read.cache.chunk_cache import ChunkCache
from diskreplay.read.cache.slab import Slab
from diskreplay.read.column_reader import ColumnReader
from diskreplay.read.packets import Gather, GopPackets, PacketSearch
from diskreplay.read.placement import PlacedSegment
from diskreplay.segment.column import Column
from diskreplay.segment.frames.codec import FrameCodec


class FrameReader:
    """One column's decoded frames. A chunk of its `slab` is one frame."""

    def __init__(self, column: Column, codec: FrameCodec, stored: ColumnReader) -> None:
        self.codec = codec
        self.stored = stored
        self.slab = Slab(column)

    def attach(self, placed: Sequence[PlacedSegment]) -> None:
        """Count these segments towards the column's share of the cache."""
        self.slab.chunks_needed += sum(map(self.stored.rows_in, placed))

    def detach(self, placed: Sequence[PlacedSegment]) -> None:
        """Forget the frames of these segments."""
        self.slab.chunks_needed -= sum(map(self.stored.rows_in, placed))
        for each in placed:
            self.slab.forget(each.start, each.stop)

    def search_for(self, addresses: Array) -> PacketSearch:
        """For the packets of frames at rising, committed addresses."""
        return PacketSearch(self.stored, self.codec, addresses)


class _Miss(NamedTuple):
    """The frame at `addresses[i]` goes to `out[places[edges[i] : edges[i + 1]]]`."""

    reader: FrameReader
    addresses: Array
    edges: Array
    places: Array
    out: Array


def gather_frames(
    readers: Mapping[str, FrameReader],
    wanted: Mapping[str, Array],
    regions: Sequence[Region],
    gather: Gather,
    cache: ChunkCache,
) -> dict[str, Array]:
    """The rows at each path's addresses: frames where it has a reader, or else as `gather` gives.

    However often a frame is wanted, it is decoded once, and so is each that leads up to it.
    """
    found, misses, now = {}, {}, cache.tick()
    for path in readers.keys() & wanted.keys():
        slab, addresses = readers[path].slab, wanted[path]
        found[path], missing = kernels.gather(
            slab.rows, slab.chunks, 0, now, regions, path, addresses
        )
        if missing is not None:
            out = found[path].reshape(-1, *slab.layout.shape)
            misses[path] = _Miss(readers[path], *kernels.group(addresses, missing, 0)[:3], out)
    searches = {path: miss.reader.search_for(miss.addresses) for path, miss in misses.items()}
    others = {path: addresses for path, addresses in wanted.items() if path not in readers}
    found |= packets.search(searches, gather, others)
    groups = [(misses[path], group) for path, each in searches.items() for group in each.groups()]
    parallel.mapped(lambda pair: _decode(*pair), groups, parallel.all_cores())
    cache.decoded_chunks += sum(len(group.packets) for _, group in groups)
    if misses and cache.is_admitting:
        cache.provide_for([miss.reader.slab for miss in misses.values()])
        for miss in misses.values():
            _admit(miss, now)
    return found


def _decode(miss: _Miss, group: GopPackets) -> None:
    wanted, place = miss.addresses[group.wanted] - group.start, group.wanted.start
    try:
        for frame in miss.reader.codec.decode_gop(group.packets, wanted.tolist()):
            for row in miss.places[miss.edges[place] : miss.edges[place + 1]].tolist():
                miss.out[row] = frame
            place += 1
    except ValueError as error:
        raise miss.reader.stored.damaged(group.start, error) from error


def _admit(miss: _Miss, now: int) -> None:
    slab = miss.reader.slab
    slab.cover(miss.addresses.item(-1))
    kept, slots = slab.make_room(miss.addresses, now)
    kernels.copy_rows(miss.out, miss.places.take(miss.edges.take(kept)), slab.rows, slots)
    slab.admit(miss.addresses.take(kept), slots)
