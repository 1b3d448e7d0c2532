"""From addresses to rows, wherever those are: in a segment, in the cache or not yet committed."""

import contextlib
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.plain import Region
from diskreplay.read import packets
from diskreplay.read.cache.chunk_cache import ChunkCache
from diskreplay.read.column_reader import ColumnReader, DecodeTask
from diskreplay.read.frame_reader import FrameReader, gather_frames
from diskreplay.read.placement import PlacedSegment, Placement
from diskreplay.segment import encoding
from diskreplay.segment.encoding import StoredArray
from diskreplay.segment.schema import Schema
from diskreplay.storage import segment_file
from diskreplay.storage.index import Segment
from diskreplay.storage.readable_backend import RangeReader, ReadableBackend

_PIECES_PER_FETCH = 32
# Less than this is decoded before another thread could begin to help.
_FEWEST_SHARED_BYTES = 1 << 20


class RowReader:
    """Reads the columns of one table by path: from the attached segments, and from `regions`."""

    def __init__(
        self, location: str, schema: Schema, files: RangeReader, cache: ChunkCache
    ) -> None:
        self.location = location
        self.schema = schema
        # The rows that are not committed yet, in the arrays in which the writer has them.
        self.regions: Sequence[Region] = ()
        self._files = files
        self._cache = cache
        arrays: dict[str, list[StoredArray]] = {}
        for array in encoding.stored_arrays(schema):
            arrays.setdefault(array.path, []).append(array)
        layouts = {path: each[0].column.layout for path, each in arrays.items()}
        self._text = {
            p for p, each in arrays.items() if each[0].column.encoding in ("text", "json")
        }
        self._placement = Placement(max(layout.chunk_rows for layout in layouts.values()))
        self._columns = {
            path: ColumnReader(location, each, self._placement, files, cache)
            for path, each in arrays.items()
        }
        self._frames = {
            path: FrameReader(column, codec, self._columns[path])
            for path, column in schema.columns.items()
            if (codec := column.frame_codec) is not None
        }
        self._readers: list[ColumnReader | FrameReader] = [*self._columns.values()]
        self._readers += self._frames.values()

    @property
    def segments(self) -> dict[str, PlacedSegment]:
        """The segments that can be read, by name."""
        return self._placement.segments

    def reads(self, file: str) -> bool:
        """Whether it is a file of one of those."""
        return any(own.name == file for each in self.segments.values() for own in each.entry.files)

    def files_at(self, addresses: Array) -> list[str]:
        """The segment that holds each of these committed addresses."""
        return self._placement.names_at(addresses)

    def attach(self, entries: Sequence[Segment]) -> list[Array]:
        """Make segments readable, and return each one's records with their addresses."""
        headers = encoding.read_records(self._files, self.location, entries)
        new = {
            entry.file.name: (
                entry,
                encoding.checked_patched_segment(self.location, entry, own, self.schema),
            )
            for entry, (own, _) in zip(entries, headers, strict=True)
            if entry.file.name not in self.segments
        }
        if new:
            placed = self._placement.add(*zip(*new.values(), strict=True))
            for column in self._readers:
                column.attach(placed)
        for entry, (_, records) in zip(entries, headers, strict=True):
            records["address"] += self.segments[entry.file.name].start
            records["slice_address"] += self.segments[entry.file.name].slices_start
        return [records for _, records in headers]

    def detach(self, names: Collection[str]) -> None:
        """Release segments that no live step is in any more."""
        if not names:
            return
        placed = [self.segments[name] for name in names]
        for column in self._readers:
            column.detach(placed)
        self._placement.remove(names)
        self._files.forget([file.name for each in placed for file in each.entry.files])

    def close_files(self) -> None:
        """Close the files of all attached segments. Reading opens them again."""
        self._files.forget([f.name for each in self.segments.values() for f in each.entry.files])

    def stored_sizes(self, path: str) -> tuple[int, int]:
        """The raw bytes of a column's steps, and its bytes on disk, in the attached segments."""
        shards = [
            (array.is_per_step, placed.header.shards[array.name])
            for placed in self.segments.values()
            for array in self._columns[path].arrays
        ]
        raw_bytes = sum(shard.raw_size for is_per_step, shard in shards if is_per_step)
        if path in self._frames:
            steps = sum(placed.entry.steps for placed in self.segments.values())
            raw_bytes = steps * self.schema.row_bytes([path])
        return raw_bytes, sum(shard.size for _, shard in shards)

    def gather(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """A fresh array for each column, with the rows at `addresses`, in their shape."""
        found = self.gather_each(dict.fromkeys(paths, addresses))
        return [found[path] for path in paths]

    def scan(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """`gather` for a pass over the table, which must not fill the cache."""
        with self._cache.not_admitting():
            return self.gather(paths, addresses)

    def gather_each(self, wanted: Mapping[str, Array]) -> dict[str, Array]:
        """`gather`, where each path has addresses of its own."""
        if self._frames and not self._frames.keys().isdisjoint(wanted):
            arguments = self.regions, self.gather_stored, self._cache
            found = gather_frames(self._frames, wanted, *arguments)
        else:
            found = self.gather_stored(wanted)
        if not self._text.isdisjoint(found):
            for path in self._text.intersection(found):
                found[path] = self._columns[path].parse(found[path], wanted[path])
        return found

    def gather_to_copy(self, path: str, addresses: Array) -> Array:
        """`gather_stored` for rows that another segment is to hold, in this order.

        A packet that would lose those before it is joined with them, back to its keyframe.
        """
        rows = self.gather_stored({path: addresses})[path]
        if (frames := self._frames.get(path)) is not None:
            (firsts,) = (np.diff(addresses, prepend=-1) != 1).nonzero()
            distinct, inverse = np.unique(addresses[firsts], return_inverse=True)
            search = frames.search_for(distinct)
            packets.search({path: search}, self.gather_stored, {})
            rows[firsts] = search.joined_packets()[inverse]
        return rows

    def gather_stored(self, wanted: Mapping[str, Array]) -> dict[str, Array]:
        """Like `gather_each`, but text stays JSON, and committed frames stay packets."""
        found, misses, regions, now = {}, {}, self.regions, self._cache.tick()
        for path, addresses in wanted.items():
            column = self._columns[path]
            slab = column.slab
            found[path], missing = kernels.gather(
                slab.rows, slab.chunks, slab.shift, now, regions, path, addresses
            )
            if missing is not None:
                misses[column] = found[path], addresses, missing
        if misses:
            self._fill(misses, now)
        return found

    def _fill(self, misses: Mapping[ColumnReader, tuple[Array, Array, Array]], now: int) -> None:
        """Fetch the missing chunks of all columns together, since a disk serves many at once."""
        cache = self._cache
        if admits := cache.is_admitting:
            cache.provide_for([column.slab for column in misses])
        pieces: dict[str | None, list[DecodeTask]] = {}  # Those that lie in the same files.
        for column, miss in misses.items():
            if admits:
                column.slab.cover(self._placement.end)
            pieces.setdefault(column.patched, []).extend(
                column.plan(*miss, now if admits else None)
            )
        for own in pieces.values():
            for start in range(0, len(own), _PIECES_PER_FETCH):
                self._decode(own[start : start + _PIECES_PER_FETCH])
        if admits and (texts := [each.slab for each in misses if each.slab.layout.is_variable]):
            cache.provide_for(texts)  # Only now are their sizes known.

    def _decode(self, pieces: Sequence[DecodeTask]) -> None:
        addresses = np.concatenate([each.chunks << each.column.slab.shift for each in pieces])
        extents = np.concatenate([each.extents for each in pieces])
        ranges = self._placement.ranges_at(addresses, extents, pieces[0].column.patched)
        segment_file.fill(self._files, self.location, ranges)
        self._cache.decoded_chunks += len(addresses)
        self._cache.bytes_read += len(ranges.data)
        stops = itertools.accumulate(len(each.chunks) for each in pieces[:-1])
        edges = [0, *map(ranges.starts.item, stops), len(ranges.data)]
        frames = [ranges.data.data[start:stop] for start, stop in itertools.pairwise(edges)]
        size = sum(len(each.chunks) * each.column.slab.chunk_bytes for each in pieces)
        parallel.mapped(
            lambda place: pieces[place].column.decode(pieces[place], frames[place]),
            range(len(pieces)),
            thread_count=0 if size >= _FEWEST_SHARED_BYTES else 1,
        )
        for each in pieces:
            if len(each.slots):
                each.column.slab.admit(each.chunks.take(each.kept), each.slots)


@contextlib.contextmanager
def uncached_reader(backend: ReadableBackend, schema: Schema) -> Iterator[RowReader]:
    """For merges and checks: a reader that shares nothing with a handle's."""
    with contextlib.closing(backend.range_reader()) as files:
        yield RowReader(backend.location, schema, files, ChunkCache(0))
