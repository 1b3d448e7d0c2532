"""One column's chunks: where they are in the segments, and how missing ones are decoded."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.errors import CorruptionError, corruption
from diskreplay.kernels.maps import CHECKSUM_BYTES, Mapping
from diskreplay.read.cache.chunk_cache import SCRATCH_BYTES, ChunkCache
from diskreplay.read.cache.flag_slab import FlagSlab, holds_flags
from diskreplay.read.cache.slab import STR_OVERHEAD, Slab
from diskreplay.read.placement import PlacedSegment, Placement
from diskreplay.segment import codecs, shard
from diskreplay.segment.archive import ShardLocation
from diskreplay.segment.column import from_json
from diskreplay.segment.encoding import StoredArray
from diskreplay.storage import segment_file
from diskreplay.storage.readable_backend import Bytes, RangeReader


class DecodeTask(NamedTuple):
    """Missing chunks of one column that one thread decodes together, into its scratch memory.

    Attributes:
        column: The column's reader.
        chunks: The chunks' numbers, sorted.
        extents: A row for each chunk: its offset in its file, and its size there.
        rows, places, out: Of the chunks' decoded rows, laid end to end, `rows[i]` is copied to
            `out[places[i]]`. `out` is the array that the read returns.
        kept, slots: The chunk `chunks[kept[i]]` is cached, in the slot `slots[i]`.
    """

    column: "ColumnReader"
    chunks: Array
    extents: Array
    rows: Array
    places: Array
    out: Array
    kept: Array
    slots: Array


class ColumnReader:
    """Reads the chunks of one column, in all attached segments.

    Attributes:
        arrays: The arrays that hold the column in a segment. A column of `obs` can have two: one
            with a row for each step, and one with the last next observation of each timeslice.
        patch_path: The column's path if it was added or replaced after the table's first add, so
            that patches may hold it. Otherwise None.
        slab: The column's cached chunks.
    """

    def __init__(
        self,
        location: str,
        arrays: Sequence[StoredArray],
        placement: Placement,
        files: RangeReader,
        cache: ChunkCache,
    ) -> None:
        self.arrays = arrays
        self._location = location
        self._column = arrays[0].column
        self.patch_path = arrays[0].path if self._column.revision else None
        self._placement = placement
        self._files = files
        self._cache = cache
        self.slab = (FlagSlab if holds_flags(self._column.layout) else Slab)(self._column)
        # The size before compression of the column in all attached segments.
        self._raw_size = 0
        # By chunk: its offset in its file, and its size. The size is 0 until the table of chunks at
        # the end of its shard has been read.
        self._extents: Array = np.zeros((0, 2), np.int64)

    def attach(self, placed: Sequence[PlacedSegment]) -> None:
        """Count these segments towards the column's share of the cache."""
        self._update_totals(placed, 1)
        shift = self.slab.shift
        self.slab.attach(
            [range(rows.start >> shift, (rows.stop - 1 >> shift) + 1) for rows in ranges]
            for ranges in map(self.row_ranges, placed)
        )

    def detach(self, placed: Sequence[PlacedSegment]) -> None:
        """Forget all about these segments, whose addresses will be used again."""
        self._update_totals(placed, -1)
        shift = self.slab.shift
        for segment in placed:
            self.slab.forget(segment.start, segment.stop)
            self._extents[segment.start >> shift : segment.stop >> shift] = 0

    def row_ranges(self, placed: PlacedSegment) -> list[range]:
        """The addresses of each of the column's shards in a segment."""
        return [range(address, address + rows) for address, rows, _ in self._shards(placed)]

    def map_file(self, shard: range) -> tuple[Mapping, Array] | None:
        """See `MappableColumn`."""
        offsets, sizes = self._extents_of(np.arange(shard.start, shard.stop)).T
        content_starts = offsets + sizes - CHECKSUM_BYTES - self.slab.chunk_bytes
        is_raw = codecs.are_raw_headers(content_starts - offsets)
        if 2 * np.count_nonzero(is_raw) < len(shard):
            return None
        (placed,) = self._placement.placed_at(np.array([shard.start << self.slab.shift]))
        start, stop = int(offsets.min()), int((offsets + sizes).max())
        mapping = self._files.map(placed.file_of(self.patch_path), start, stop - start)
        if mapping is None:
            return None
        return mapping, np.where(is_raw, content_starts - start, -1)

    def identity(self, shard: range) -> str:
        """See `MappableColumn`."""
        return self.identity_at(shard.start << self.slab.shift)

    def identity_at(self, address: int) -> str:
        """A text that names the stored shard at this address, and the rows that it holds."""
        (placed,) = self._placement.placed_at(np.array([address]))
        name = placed.file_of(self.patch_path)
        file = next(file for file in placed.entry.files if file.name == name)
        location = next(where for start, _, where in self._shards(placed) if start == address)
        return repr((self._location, file, location, self._column.layout))

    def lowest_addresses(self, addresses: Array) -> Array:
        """For each address of a frame, the lowest address that its keyframe can have.

        For a step that is the start of its segment. A frame in a timeslice's own row is a keyframe.
        """
        placed = self._placement.placed_at(addresses)
        is_step = addresses < [segment.slices_start for segment in placed]
        return np.where(
            is_step, np.array([segment.start for segment in placed], np.int64), addresses
        )

    def damaged(self, address: int, problem: object) -> CorruptionError:
        """The error that names the file and the column of a `problem` at this address."""
        name = self._placement.placed_at(np.array([address]))[0].file_of(self.patch_path)
        return corruption(self._location, name, f"in column {self._column.label}, {problem}")

    def parse(self, documents: Array, addresses: Array) -> Array:
        """Parse the JSON `documents` that were read at these addresses."""
        try:
            return from_json(documents)
        except ValueError:
            pass  # Parse them one by one below, to name the file that is damaged.
        for document, address in zip(documents.reshape(-1, 1), addresses.flat, strict=True):
            try:
                from_json(document)
            except ValueError as error:
                raise self.damaged(address, error) from error
        raise self.damaged(addresses.max(), "its rows are not JSON")

    def plan(
        self, out: Array, addresses: Array, missing: Array, now: int | None
    ) -> list[DecodeTask]:
        """Divide the chunks that a read has missed into tasks, and make room for them in the slab.

        `missing` are the flat indexes of the `addresses` whose rows in `out` are still to be
        filled. `now` is the read's `ChunkCache.tick`, or None if nothing is to be cached.
        """
        slab = self.slab
        # Chunk i is needed for `places[edges[i] : edges[i + 1]]`.
        chunks, edges, places, rows = kernels.group(addresses, missing, slab.shift)
        extents = self._extents_of(chunks)
        out = out.reshape(-1, *slab.layout.shape)
        kept, slots = (NO_INDEXES, NO_INDEXES) if now is None else slab.make_room(chunks, now)
        chunks_per_task = max(SCRATCH_BYTES // slab.chunk_bytes, 1)
        tasks = []
        for first in range(0, len(chunks), chunks_per_task):
            stop = min(first + chunks_per_task, len(chunks))
            wanted = slice(edges.item(first), edges.item(stop))
            # A task counts its rows and its kept chunks from its own first chunk.
            task_rows = rows[wanted] - (first << slab.shift)
            task_kept, task_slots = kept, slots
            if len(kept):
                in_task = slice(*kept.searchsorted((first, stop)))
                task_kept, task_slots = kept[in_task] - first, slots[in_task]
            tasks.append(
                DecodeTask(
                    self,
                    chunks[first:stop],
                    extents[first:stop],
                    task_rows,
                    places[wanted],
                    out,
                    task_kept,
                    task_slots,
                )
            )
        return tasks

    def decode(self, task: DecodeTask, encoded: Bytes) -> None:
        """Decode a task's `encoded` chunks, and copy their rows to its `out` and the cache.

        Several threads may do this at once. The caller admits the chunks to the slab afterwards.
        """
        layout, sizes = self._column.layout, task.extents[:, 1]
        with self._cache.scratch(layout, len(sizes) * layout.chunk_rows) as decoded:
            try:
                self._column.codec.decode(encoded, sizes, decoded)
            except ValueError as error:
                raise self._find_damage(task.chunks, codecs.split(encoded, sizes), error) from error
            kernels.copy_rows(decoded, task.rows, task.out, task.places)
            by_chunk = decoded.reshape(-1, layout.chunk_rows, *layout.shape)
            if self.slab.mapped:
                self.slab.mapped.put(task.chunks, by_chunk, np.arange(len(sizes)))
            if len(task.slots):
                self.slab.fill(task.slots, by_chunk, task.kept)

    def _extents_of(self, chunks: Array) -> Array:
        """Each chunk's offset and size in its file. They are read when they are first needed."""
        self._extents = grown(self._extents, (self._placement.end >> self.slab.shift) + 1)
        extents = self._extents.take(chunks, axis=0)
        if np.count_nonzero(extents[:, 1]) < len(chunks):
            unknown = chunks[extents[:, 1] == 0] << self.slab.shift
            self._load_chunk_tables(set(self._placement.names_at(unknown)))
            extents = self._extents.take(chunks, axis=0)
        return extents

    def _load_chunk_tables(self, segment_names: Collection[str]) -> None:
        """Fill `_extents` for these segments, from the table at the end of each of their shards."""
        layout = self._column.layout
        shards = [
            (
                placed.file_of(self.patch_path),
                address,
                location,
                shard.table_size(layout.chunks_for(rows)),
            )
            for placed in map(self._placement.segments.__getitem__, segment_names)
            for address, rows, location in self._shards(placed)
        ]
        tables = segment_file.read_ranges(
            self._files,
            self._location,
            [name for name, *_ in shards],
            [location.offset + location.size - table_size for *_, location, table_size in shards],
            [table_size for *_, table_size in shards],
        )
        self._cache.bytes_read += sum(map(len, tables))
        for (_, address, location, _), table in zip(shards, tables, strict=True):
            first = address >> self.slab.shift
            try:
                offsets, sizes = shard.parse_table(table, location.size)
            except ValueError as error:
                raise self.damaged(address, error) from error
            self._extents[first : first + len(sizes)] = np.stack(
                [offsets + location.offset, sizes], 1
            )

    def _shards(self, placed: PlacedSegment) -> list[tuple[int, int, ShardLocation]]:
        """The first address, the row count and the location of the column's shards in a segment."""
        return [
            (placed.first_address(array), rows, placed.header.shards[array.name])
            for array in self.arrays
            if (rows := array.rows_in(placed.entry))
        ]

    def _update_totals(self, placed: Sequence[PlacedSegment], sign: int) -> None:
        """Add these segments to the column's size if `sign` is 1, or subtract them if it is -1."""
        slab, layout = self.slab, self._column.layout
        for segment in placed:
            for _, rows, location in self._shards(segment):
                slab.chunk_count += sign * layout.chunks_for(rows)
                slab.stored_bytes += sign * location.size
                file = segment.file_of(self.patch_path)
                slab.shards_hash += sign * hash((self._location, file, location))
                self._raw_size += sign * location.raw_size
        if layout.is_variable:
            mean = self._raw_size // max(slab.chunk_count, 1)
            slab.mean_chunk_bytes = mean + STR_OVERHEAD * layout.chunk_rows

    def _find_damage(
        self, chunks: Array, encoded_chunks: list[Bytes], error: ValueError
    ) -> CorruptionError:
        """After chunks failed to decode together, try each alone, to name the damaged file."""
        layout = self._column.layout
        for chunk, encoded in zip(chunks, encoded_chunks, strict=True):
            try:
                self._column.codec.decode(
                    encoded, np.array([len(encoded)]), layout.empty(layout.chunk_rows)
                )
            except ValueError as chunk_error:
                return self.damaged(chunk << self.slab.shift, chunk_error)
        return self.damaged(chunks[0] << self.slab.shift, error)
