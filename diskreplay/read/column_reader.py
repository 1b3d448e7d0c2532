"""One column's chunks: where they are in the segments, and how missing ones are decoded."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.errors import CorruptionError, corruption
from diskreplay.read.cache.chunk_cache import SCRATCH_BYTES, ChunkCache
from diskreplay.read.cache.slab import STR_OVERHEAD, Slab
from diskreplay.read.placement import PlacedSegment, Placement
from diskreplay.segment import codecs, shard
from diskreplay.segment.archive import ShardLocation
from diskreplay.segment.column import from_json
from diskreplay.segment.encoding import StoredArray
from diskreplay.storage import segment_file
from diskreplay.storage.readable_backend import Bytes, RangeReader


class DecodeTask(NamedTuple):
    """Missing chunks that fit the scratch memory, and where their rows go once they are decoded."""

    column: "ColumnReader"
    chunks: Array
    # For each chunk: its offset in its file, and its size there.
    extents: Array
    # These of the decoded rows go to these places in `out`.
    rows: Array
    places: Array
    out: Array
    # These of the chunks go to these slots of the cache.
    kept: Array
    slots: Array


class ColumnReader:
    """One column over all segments. `arrays` are those that hold it in each of them."""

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
        # Its path, if patches may hold it.
        self.patched = arrays[0].path if self._column.revision else None
        self._placement = placement
        self._files = files
        self._cache = cache
        self.slab = Slab(self._column)
        self._raw_size = 0
        # A row a chunk: its offset in the file and its size, which is 0 until first use.
        self._extents: Array = np.zeros((0, 2), np.int64)

    def attach(self, placed: Sequence[PlacedSegment]) -> None:
        """Count these segments towards the column's share of the cache."""
        self._count(placed, 1)

    def detach(self, placed: Sequence[PlacedSegment]) -> None:
        """Forget all about these segments, whose addresses will be used again."""
        self._count(placed, -1)
        shift = self.slab.shift
        for each in placed:
            self.slab.forget(each.start, each.stop)
            self._extents[each.start >> shift : each.stop >> shift] = 0

    def rows_in(self, placed: PlacedSegment) -> int:
        """How many rows the column has in a segment."""
        return sum(array.rows_in(placed.entry) for array in self.arrays)

    def floors(self, addresses: Array) -> Array:
        """For each address, the lowest that it may follow on: a timeslice's row follows none."""
        placed = self._placement.placed_at(addresses)
        is_step = addresses < [each.slices_start for each in placed]
        return np.where(is_step, np.array([each.start for each in placed], np.int64), addresses)

    def damaged(self, address: int, problem: object) -> CorruptionError:
        """The error for what is wrong at this address."""
        name = self._placement.placed_at(np.array([address]))[0].file_of(self.patched)
        return corruption(self._location, name, f"in column {self._column.label}, {problem}")

    def parse(self, documents: Array, addresses: Array) -> Array:
        """The values of the JSON `documents` that were read at these addresses."""
        try:
            return from_json(documents)
        except ValueError:
            pass
        for document, address in zip(documents.reshape(-1, 1), addresses.flat, strict=True):
            try:
                from_json(document)
            except ValueError as error:
                raise self.damaged(address, error) from error
        raise self.damaged(addresses.max(), "its rows are not JSON")

    def plan(
        self, out: Array, addresses: Array, missing: Array, now: int | None
    ) -> list[DecodeTask]:
        """How to fill the `missing` places of `out`. With the time `now`, some are to be cached."""
        slab = self.slab
        chunks, edges, places, rows = kernels.group(addresses, missing, slab.shift)
        extents, out = self._extents_of(chunks), out.reshape(-1, *slab.layout.shape)
        kept, slots = (NO_INDEXES, NO_INDEXES) if now is None else slab.make_room(chunks, now)
        size, pieces = max(SCRATCH_BYTES // slab.chunk_bytes, 1), []
        for first in range(0, len(chunks), size):
            part = slice(first, min(first + size, len(chunks)))
            wanted = slice(edges.item(part.start), edges.item(part.stop))
            own_rows, admitted = rows[wanted] - (first << slab.shift), (kept, slots)
            if len(kept):
                own = slice(*kept.searchsorted((part.start, part.stop)))
                admitted = kept[own] - first, slots[own]
            pieces.append(
                DecodeTask(
                    self, chunks[part], extents[part], own_rows, places[wanted], out, *admitted
                )
            )
        return pieces

    def decode(self, piece: DecodeTask, frames: Bytes) -> None:
        """Fill a piece's places and slots. Several threads may do that at once."""
        layout, sizes = self._column.layout, piece.extents[:, 1]
        with self._cache.scratch(layout, len(sizes) * layout.chunk_rows) as decoded:
            try:
                self._column.codec.decode(frames, sizes, decoded)
            except ValueError as error:
                raise self._find_damage(piece.chunks, codecs.split(frames, sizes), error) from error
            kernels.copy_rows(decoded, piece.rows, piece.out, piece.places)
            if len(piece.slots):
                by_chunk = (-1, layout.chunk_rows, *layout.shape)
                slab_rows = self.slab.rows.reshape(by_chunk)
                kernels.copy_rows(decoded.reshape(by_chunk), piece.kept, slab_rows, piece.slots)

    def _extents_of(self, chunks: Array) -> Array:
        self._extents = grown(self._extents, (self._placement.end >> self.slab.shift) + 1)
        extents = self._extents.take(chunks, axis=0)
        if np.count_nonzero(extents[:, 1]) < len(chunks):
            unknown = chunks[extents[:, 1] == 0] << self.slab.shift
            self._load_tables(set(self._placement.names_at(unknown)))
            extents = self._extents.take(chunks, axis=0)
        return extents

    def _load_tables(self, names: Collection[str]) -> None:
        layout = self._column.layout
        shards = [
            (
                placed.file_of(self.patched),
                address,
                place,
                shard.table_size(layout.chunks_for(rows)),
            )
            for placed in map(self._placement.segments.__getitem__, names)
            for address, rows, place in self._shards(placed)
        ]
        tables = segment_file.read_ranges(
            self._files,
            self._location,
            [name for name, *_ in shards],
            [place.offset + place.size - size for *_, place, size in shards],
            [size for *_, size in shards],
        )
        self._cache.bytes_read += sum(map(len, tables))
        for (_, address, place, _), table in zip(shards, tables, strict=True):
            first = address >> self.slab.shift
            try:
                offsets, sizes = shard.parse_table(table, place.size)
            except ValueError as error:
                raise self.damaged(address, error) from error
            self._extents[first : first + len(sizes)] = np.stack([offsets + place.offset, sizes], 1)

    def _shards(self, placed: PlacedSegment) -> list[tuple[int, int, ShardLocation]]:
        """The first address, the rows and the place of each shard that holds this column."""
        return [
            (placed.first_address(array), rows, placed.header.shards[array.name])
            for array in self.arrays
            if (rows := array.rows_in(placed.entry))
        ]

    def _count(self, placed: Sequence[PlacedSegment], sign: int) -> None:
        slab, layout = self.slab, self._column.layout
        for each in placed:
            for _, rows, place in self._shards(each):
                slab.chunks_needed += sign * layout.chunks_for(rows)
                self._raw_size += sign * place.raw_size
        if layout.is_variable:
            mean = self._raw_size // max(slab.chunks_needed, 1)
            slab.mean_chunk_bytes = mean + STR_OVERHEAD * layout.chunk_rows

    def _find_damage(
        self, chunks: Array, frames: list[Bytes], error: ValueError
    ) -> CorruptionError:
        layout = self._column.layout
        for chunk, frame in zip(chunks, frames, strict=True):
            try:
                self._column.codec.decode(
                    frame, np.array([len(frame)]), layout.empty(layout.chunk_rows)
                )
            except ValueError as own_error:
                return self.damaged(chunk << self.slab.shift, own_error)
        return self.damaged(chunks[0] << self.slab.shift, error)
