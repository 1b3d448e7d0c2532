"""Reads the rows at given addresses: from the cache, from a segment, or from unflushed arrays.

An *address* is an int64 that says where a row is, and it is the same in every column of a table.
If a segment's addresses begin at 1024, its sixth step has the address 1029.

    0                       a blank row of zeros or empty text
    below BUFFERED_STEPS    the attached segments, where `placement.py` puts them
    higher                  the handle's buffers and its stage (`memtable/buffer.py` has the ranges)

Besides its steps, each timeslice has a row of its own, with the meta and a last next observation.
A flush or a merge gives steps new addresses, so an address is valid for one read only.
"""

import contextlib
import functools
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.kernels.rows import AddressRanges, Region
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

_TASKS_PER_FETCH = 32
# After a read that took this long, the next one is watched for pages that have left the memory.
_SLOW_SECONDS = 0.001
# Less than this is decoded before another thread could begin to help. From this size on, decoding
# takes the default number of threads, which `thread_count=0` asks for.
_LEAST_PARALLEL_BYTES = 1 << 20


class RowReader:
    """Reads the columns of one table, under one schema.

    A segment must be *attached* first, which gives it addresses.

    Attributes:
        location: The store's location, for error messages.
        schema: The table's columns.
        regions: The unflushed rows, in the writer's own arrays. The `CatalogUpdater` sets them.
    """

    def __init__(
        self, location: str, schema: Schema, files: RangeReader, cache: ChunkCache
    ) -> None:
        self.location = location
        self.schema = schema
        self.regions: Sequence[Region] = ()
        self._files = files
        self._cache = cache
        self._was_slow = False
        arrays: dict[str, list[StoredArray]] = {}
        for array in encoding.stored_arrays(schema):
            arrays.setdefault(array.path, []).append(array)
        layouts = {path: column_arrays[0].column.layout for path, column_arrays in arrays.items()}
        # Text is stored as JSON strings, so it is parsed too.
        self._json_paths = {
            path
            for path, column_arrays in arrays.items()
            if column_arrays[0].column.encoding in ("text", "json")
        }
        self._placement = Placement(max(layout.chunk_rows for layout in layouts.values()))
        self._columns = {
            path: ColumnReader(location, column_arrays, self._placement, files, cache)
            for path, column_arrays in arrays.items()
        }
        self._slabs = {path: column.slab for path, column in self._columns.items()}
        self._frame_readers = {
            path: FrameReader(column, codec, self._columns[path])
            for path, column in schema.columns.items()
            if (codec := column.frame_codec) is not None
        }
        self._number_paths = {
            path for path, layout in layouts.items() if not layout.is_variable
        } - self._frame_readers.keys()
        self._readers: list[ColumnReader | FrameReader] = [*self._columns.values()]
        self._readers += self._frame_readers.values()

    @property
    def segments(self) -> dict[str, PlacedSegment]:
        """The attached segments, by name."""
        return self._placement.segments

    def reads(self, file: str) -> bool:
        """Whether `file` is an attached segment, or a patch of one."""
        return any(
            listed.name == file
            for segment in self.segments.values()
            for listed in segment.entry.files
        )

    def files_at(self, addresses: Array) -> list[str]:
        """The name of the segment that holds each of these committed addresses."""
        return self._placement.names_at(addresses)

    def attach(self, entries: Sequence[Segment]) -> list[Array]:
        """Give new segments their addresses. Returns each entry's records, with addresses.

        All files are read and checked first, so a damaged one leaves this reader unchanged.
        """
        headers_and_records = encoding.read_records(self._files, self.location, entries)
        new_segments = {
            entry.file.name: (
                entry,
                encoding.checked_patched_segment(self.location, entry, file_headers, self.schema),
            )
            for entry, (file_headers, _) in zip(entries, headers_and_records, strict=True)
            if entry.file.name not in self.segments
        }
        if new_segments:
            placed = self._placement.add(*zip(*new_segments.values(), strict=True))
            for reader in self._readers:
                reader.attach(placed)
        for entry, (_, records) in zip(entries, headers_and_records, strict=True):
            records["address"] += self.segments[entry.file.name].start
            records["slice_address"] += self.segments[entry.file.name].slices_start
        return [records for _, records in headers_and_records]

    def detach(self, names: Collection[str]) -> None:
        """Free these segments' addresses, cached chunks and open files."""
        if not names:
            return
        placed = [self.segments[name] for name in names]
        for reader in self._readers:
            reader.detach(placed)
        self._placement.remove(names)
        self._files.forget([file.name for segment in placed for file in segment.entry.files])

    def close_files(self) -> None:
        """Close the files of all attached segments. Reading opens them again."""
        for reader in self._readers:
            if reader.slab.mapped:
                reader.slab.mapped.remove(0, self._placement.end)
        self._files.forget(
            [file.name for segment in self.segments.values() for file in segment.entry.files]
        )

    def unmap_apart_from(self, addresses: Array) -> None:
        """Let go of the mapped segments below and above these committed addresses.

        A pass over the table then keeps no more resident than the segments that it is in.
        """
        lowest, highest = self._placement.placed_at(np.array([addresses.min(), addresses.max()]))
        for slab in (column.slab for column in self._columns.values()):
            if slab.mapped:
                slab.mapped.remove(0, lowest.start >> slab.shift)
                slab.mapped.remove(
                    highest.stop >> slab.shift, (self._placement.end >> slab.shift) + 1
                )

    def stored_sizes(self, path: str) -> tuple[int, int]:
        """The raw bytes of a column's steps, and its bytes on disk, in the attached segments."""
        shards = [
            (array.is_per_step, placed.header.shards[array.name])
            for placed in self.segments.values()
            for array in self._columns[path].arrays
        ]
        raw_bytes = sum(shard.raw_size for is_per_step, shard in shards if is_per_step)
        if path in self._frame_readers:
            steps = sum(placed.entry.steps for placed in self.segments.values())
            raw_bytes = steps * self.schema.row_bytes([path])
        return raw_bytes, sum(shard.size for _, shard in shards)

    def gather(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """Read these columns. Each result is a new array, with a row for each address."""
        arrays = self.gather_each(dict.fromkeys(paths, addresses))
        return [arrays[path] for path in paths]

    def scan(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """Like `gather`, but caches nothing new. It is for a pass over the table."""
        with self._cache.not_admitting():
            return self.gather(paths, addresses)

    def gather_each(self, wanted: Mapping[str, Array]) -> dict[str, Array]:
        """Like `gather`, but `wanted` gives each path its own addresses. Returns arrays by path."""
        if self._frame_readers and not self._frame_readers.keys().isdisjoint(wanted):
            arguments = self.regions, self.gather_stored, self._cache
            arrays = gather_frames(self._frame_readers, wanted, *arguments)
        else:
            arrays = self.gather_stored(wanted)
        if not self._json_paths.isdisjoint(arrays):
            for path in self._json_paths.intersection(arrays):
                arrays[path] = self._columns[path].parse(arrays[path], wanted[path])
        return arrays

    def gather_ranges(self, wanted: Mapping[str, AddressRanges]) -> dict[str, Array]:
        """Like `gather_each` with each `to_array()`, but cached numbers are copied in blocks."""
        now, arrays = self._cache.tick(), {}
        # By path: the addresses that are left for `gather_each`, and their flat places.
        addresses: dict[str, Array] = {}
        places: dict[str, Array] = {}
        for path, ranges in wanted.items():
            if path not in self._number_paths:
                addresses[path] = ranges.to_array()
                continue
            arrays[path], missed = kernels.gather_ranges(
                self._slabs[path], ranges, now, self.regions, path
            )
            if len(missed):
                counts = ranges.counts.take(missed)
                addresses[path] = kernels.spread(ranges.starts.take(missed), counts)
                places[path] = kernels.spread(ranges.places.take(missed), counts)
        for path, rows in self.gather_each(addresses).items() if addresses else ():
            if path in places:
                out = arrays[path].reshape(-1, *rows.shape[1:])
                kernels.copy_rows(rows, np.arange(len(rows)), out, places[path])
            else:
                arrays[path] = rows
        return arrays

    def gather_to_copy(self, path: str, addresses: Array) -> Array:
        """Read a column's stored rows, so that they can be written to a new segment in this order.

        In a lossy column, a packet needs the packets before it. So wherever the addresses skip, the
        next packet is joined with those before it, back to its keyframe.
        """
        rows = self.gather_stored({path: addresses})[path]
        if (frame_reader := self._frame_readers.get(path)) is not None:
            (range_starts,) = (np.diff(addresses, prepend=-1) != 1).nonzero()
            distinct, inverse = np.unique(addresses[range_starts], return_inverse=True)
            search = frame_reader.search_for(distinct)
            packets.read_packets({path: search}, self.gather_stored, {})
            rows[range_starts] = search.joined_packets()[inverse]
        return rows

    def gather_stored(self, wanted: Mapping[str, Array]) -> dict[str, Array]:
        """Like `gather_each`, but text is not parsed, and committed frames stay packets."""
        cache = self._cache
        now, started = cache.tick(), time.perf_counter()
        if self._was_slow and cache.mapper:
            read = functools.partial(kernels.gather, self._slabs, wanted, now, self.regions)
            row_count = sum(addresses.size for addresses in wanted.values())
            arrays, missing = cache.mapper.watch(read, row_count)
        else:
            arrays, missing = kernels.gather(self._slabs, wanted, now, self.regions)
        self._was_slow = time.perf_counter() - started > _SLOW_SECONDS
        if missing:
            columns = self._columns
            misses = {
                columns[path]: (arrays[path], wanted[path], missing[path]) for path in missing
            }
            self._fill_misses(misses, now)
        return arrays

    def _fill_misses(
        self, misses: Mapping[ColumnReader, tuple[Array, Array, Array]], now: int
    ) -> None:
        """Fill in the rows that were not cached, and offer their chunks to the cache.

        `misses` has, for each column, the arguments of `ColumnReader.plan`. The chunks of all
        columns are fetched together, since a disk serves many requests at once.
        """
        cache = self._cache
        if admits := cache.is_admitting:
            cache.provide_for([column.slab for column in misses])  # This may give them more slots.
        # One fetch reads one file of each segment, so each patched column is fetched apart.
        tasks_by_patch: dict[str | None, list[DecodeTask]] = {}
        for column, miss in misses.items():
            keeps_chunks = admits or column.slab.is_packed
            if keeps_chunks:
                column.slab.cover(self._placement.end)
            tasks_by_patch.setdefault(column.patch_path, []).extend(
                column.plan(*miss, now if keeps_chunks else None)
            )
        for tasks in tasks_by_patch.values():
            for start in range(0, len(tasks), _TASKS_PER_FETCH):
                self._fetch_and_decode(tasks[start : start + _TASKS_PER_FETCH])
        if admits:
            text_slabs = [column.slab for column in misses if column.slab.layout.is_variable]
            if text_slabs:
                cache.provide_for(text_slabs)  # Only now are the cached texts' sizes known.
        cache.count_misses(
            (task.column, task.chunks) for tasks in tasks_by_patch.values() for task in tasks
        )

    def _fetch_and_decode(self, tasks: Sequence[DecodeTask]) -> None:
        """Read the tasks' chunks in one fetch, decode them, and admit those that have a slot."""
        addresses = np.concatenate([task.chunks << task.column.slab.shift for task in tasks])
        extents = np.concatenate([task.extents for task in tasks])
        ranges = self._placement.ranges_at(addresses, extents, tasks[0].column.patch_path)
        segment_file.fill(self._files, self.location, ranges)
        self._cache.decoded_chunks += len(addresses)
        self._cache.bytes_read += len(ranges.data)
        # The chunks' bytes lie end to end in `ranges.data`. Cut them apart by task.
        stops = itertools.accumulate(len(task.chunks) for task in tasks[:-1])
        edges = [0, *map(ranges.starts.item, stops), len(ranges.data)]
        encoded_by_task = [
            ranges.data.data[start:stop] for start, stop in itertools.pairwise(edges)
        ]
        decoded_bytes = sum(len(task.chunks) * task.column.slab.chunk_bytes for task in tasks)
        parallel.mapped(
            lambda number: tasks[number].column.decode(tasks[number], encoded_by_task[number]),
            range(len(tasks)),
            thread_count=0 if decoded_bytes >= _LEAST_PARALLEL_BYTES else 1,
        )
        for task in tasks:
            if len(task.slots):
                task.column.slab.admit(task.chunks.take(task.kept), task.slots)


@contextlib.contextmanager
def uncached_reader(backend: ReadableBackend, schema: Schema) -> Iterator[RowReader]:
    """Open a row reader that caches nothing and has its own files, for merges and checks."""
    with contextlib.closing(backend.range_reader()) as files:
        yield RowReader(backend.location, schema, files, ChunkCache(0))
