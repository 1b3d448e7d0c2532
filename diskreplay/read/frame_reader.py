"""Reads the frames of lossy columns. `packets.py` explains packets and groups of pictures (GOPs).

Such a column has two slabs in the cache: its `ColumnReader`'s holds packets, and its
`FrameReader`'s holds decoded frames.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.rows import Region
from diskreplay.read import packets
from diskreplay.read.cache.chunk_cache import ChunkCache
from diskreplay.read.cache.slab import Slab
from diskreplay.read.column_reader import ColumnReader
from diskreplay.read.packets import Gather, GopPackets, PacketSearch
from diskreplay.read.placement import PlacedSegment
from diskreplay.segment.column import Column
from diskreplay.segment.frames.codec import FrameCodec


class FrameReader:
    """The decoded frames of one lossy column.

    Attributes:
        codec: Decodes packets to frames.
        stored: Reads the column's packets.
        slab: The cached frames. Each chunk is a single frame, so its number is its address.
    """

    def __init__(self, column: Column, codec: FrameCodec, stored: ColumnReader) -> None:
        self.codec = codec
        self.stored = stored
        self.slab = Slab(column)

    def attach(self, placed: Sequence[PlacedSegment]) -> None:
        """Count these segments towards the column's share of the cache."""
        shards_by_segment = [self.stored.row_ranges(segment) for segment in placed]
        self.slab.chunk_count += sum(len(rows) for shards in shards_by_segment for rows in shards)
        self.slab.attach(shards_by_segment)

    def detach(self, placed: Sequence[PlacedSegment]) -> None:
        """Forget the frames of these segments."""
        for segment in placed:
            self.slab.chunk_count -= sum(map(len, self.stored.row_ranges(segment)))
            self.slab.forget(segment.start, segment.stop)

    def map_file(self, shard: range) -> None:
        """See `MappableColumn`. No file holds decoded frames."""

    def identity(self, shard: range) -> str:
        """See `MappableColumn`. Another environment's decoder may round differently."""
        return repr((self.stored.identity_at(shard.start), self.slab.layout, sys.prefix))

    def search_for(self, addresses: Array) -> PacketSearch:
        """Begin a search for the packets of the frames at these sorted, committed addresses."""
        return PacketSearch(self.stored, self.codec, addresses)


class _MissingFrames(NamedTuple):
    """The frames of one column that a read found neither in the cache nor among unflushed rows.

    `addresses` are distinct and sorted. The frame at `addresses[i]` goes to the rows
    `places[edges[i] : edges[i + 1]]` of `out`, the array that the read returns.
    """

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
    """Read each path at its `wanted` addresses, where some of the paths are lossy columns.

    The paths in `readers` give decoded frames, and the others what `gather` gives. However often a
    frame is wanted, it is decoded once, and so is each earlier frame of its GOP.
    """
    slabs = {path: readers[path].slab for path in wanted if path in readers}
    misses, now = {}, cache.tick()
    arrays, missing = kernels.gather(slabs, {path: wanted[path] for path in slabs}, now, regions)
    for path, indexes in missing.items():
        out = arrays[path].reshape(-1, *slabs[path].layout.shape)
        missing_addresses, edges, places, _ = kernels.group(wanted[path], indexes, 0)
        misses[path] = _MissingFrames(readers[path], missing_addresses, edges, places, out)
    searches = {path: miss.reader.search_for(miss.addresses) for path, miss in misses.items()}
    others = {path: addresses for path, addresses in wanted.items() if path not in readers}
    arrays |= packets.read_packets(searches, gather, others)
    gops = [(misses[path], gop) for path, search in searches.items() for gop in search.gops()]
    parallel.mapped(lambda pair: _decode_gop(*pair), gops, parallel.all_cores())
    cache.decoded_chunks += sum(len(gop.packets) for _, gop in gops)
    if misses and cache.is_admitting:
        cache.provide_for([miss.reader.slab for miss in misses.values()])
        for miss in misses.values():
            _cache_frames(miss, now)
        cache.count_misses((miss.reader, miss.addresses) for miss in misses.values())
    return arrays


def _decode_gop(miss: _MissingFrames, gop: GopPackets) -> None:
    """Decode one GOP, and copy its wanted frames to their rows of `miss.out`."""
    offsets, frame_index = miss.addresses[gop.wanted] - gop.start, gop.wanted.start
    try:
        for frame in miss.reader.codec.decode_gop(gop.packets, offsets.tolist()):
            for row in miss.places[miss.edges[frame_index] : miss.edges[frame_index + 1]].tolist():
                miss.out[row] = frame
            frame_index += 1
    except ValueError as error:
        raise miss.reader.stored.damaged(gop.start, error) from error


def _cache_frames(miss: _MissingFrames, now: int) -> None:
    """Offer the frames that were just decoded to the slab, and copy in those that it takes."""
    slab = miss.reader.slab
    slab.cover(miss.addresses.item(-1))  # Grow its table of chunks up to the highest address.
    rows = miss.places.take(miss.edges[:-1])
    if slab.mapped:
        slab.mapped.put(miss.addresses, miss.out, rows)
    chosen, slots = slab.make_room(miss.addresses, now)
    slab.fill(slots, miss.out, rows.take(chosen))
    slab.admit(miss.addresses.take(chosen), slots)
