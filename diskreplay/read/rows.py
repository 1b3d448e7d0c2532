"""The one read path: from addresses to rows, through the cache."""

from collections.abc import Collection, Sequence

import numpy as np

from diskreplay import _parallel
from diskreplay._arrays import Array, distinct, grown
from diskreplay.errors import CorruptionError, corruption
from diskreplay.read.cache import ABSENT, SCRATCH_BYTES, Cache, Slab
from diskreplay.read.placement import Placed, Placement
from diskreplay.segment import column as values
from diskreplay.segment import encoding as segments
from diskreplay.segment import shard
from diskreplay.segment.archive import Shard
from diskreplay.segment.buffer import IN_MEMORY, Buffer
from diskreplay.segment.column import Column
from diskreplay.segment.schema import Schema
from diskreplay.storage import segment
from diskreplay.storage.backend import RangeReader
from diskreplay.storage.index import Segment

_GROUPS_A_FETCH = 32
_STR_OVERHEAD = 60


class Reader:
    """Reads the columns of one table. Column numbers are the schema's; `meta` follows them."""

    def __init__(self, location: str, schema: Schema, files: RangeReader, cache: Cache) -> None:
        self.schema = schema
        self.meta = len(schema.columns)
        self.buffers: Sequence[Buffer] = ()
        self._location = location
        self._files = files
        columns = [*schema.columns, segments.META]
        self._text = {number for number, column in enumerate(columns) if column.layout.is_text}
        self._placement = Placement(max(column.layout.chunk_rows for column in columns))
        steps_paths = dict(enumerate(map(segments.steps_path, schema.columns)))
        slots_paths = {n: segments.slots_path(c) for n, c in segments.slot_columns(schema).items()}
        self._columns = [
            _ColumnReader(
                location,
                column,
                self._placement,
                files,
                cache,
                paths=(steps_paths.get(number), slots_paths.get(number)),
            )
            for number, column in enumerate(columns)
        ]

    @property
    def segments(self) -> dict[str, Placed]:
        """The segments that can be read, by name."""
        return self._placement.segments

    def files_at(self, addresses: Array) -> list[str]:
        """The segment that holds each of these committed addresses."""
        return self._placement.names_at(addresses)

    def attach(self, entries: Sequence[Segment]) -> list[Array]:
        """Make segments readable, and return each one's records with their addresses."""
        catalogs = segments.read_catalogs(self._files, self._location, entries)
        new = {
            entry.file.name: (entry, header)
            for entry, (header, _) in zip(entries, catalogs, strict=True)
            if entry.file.name not in self.segments
        }
        for entry, header in new.values():
            segments.check_shards(self._location, entry, header, self.schema)
        if new:
            placed = self._placement.add(*zip(*new.values(), strict=True))
            for column in self._columns:
                column.attached(placed)
        for entry, (_, records) in zip(entries, catalogs, strict=True):
            records["address"] += self.segments[entry.file.name].start
            records["slot"] += self.segments[entry.file.name].slots
        return [records for _, records in catalogs]

    def detach(self, names: Collection[str]) -> None:
        """Release segments that no live step is in any more."""
        if not names:
            return
        placed = [self.segments[name] for name in names]
        for column in self._columns:
            column.detached(placed)
        self._placement.remove(names)
        self._files.forget(names)

    def read(self, numbers: Sequence[int], addresses: Array) -> list[Array]:
        """A fresh array for each column, with the rows at `addresses`, in their shape."""
        arrays = self.read_stored(numbers, addresses)
        for place, array in enumerate(arrays) if self._text.intersection(numbers) else ():
            if array.dtype.kind == "O":
                arrays[place] = self._columns[numbers[place]].parse(array, addresses)
        return arrays

    def read_stored(self, numbers: Sequence[int], addresses: Array) -> list[Array]:
        """Like `read`, but text stays JSON."""
        columns = self._columns
        if not self.buffers or not addresses.size or addresses.item(addresses.argmax()) < IN_MEMORY:
            return [columns[number].read(addresses) for number in numbers]
        flat = addresses.reshape(-1)
        (where,) = (flat >= IN_MEMORY).nonzero()
        in_memory = flat[where]
        last, on_disk = in_memory.item(in_memory.argmax()), flat.copy()
        on_disk[where] = 0
        arrays = []
        for number in numbers:
            array = columns[number].read(on_disk)
            parts = [
                part for each in self.buffers for part in each.parts(number) if part[0] <= last
            ]
            for first, rows in parts:
                if len(parts) == 1:
                    array[where] = rows.take(in_memory - first, axis=0)
                else:
                    inside = (in_memory >= first) & (in_memory < first + len(rows))
                    array[where[inside]] = rows.take(in_memory[inside] - first, axis=0)
            arrays.append(array.reshape(addresses.shape + array.shape[1:]))
        return arrays


class _ColumnReader:
    """One column over all segments: its slab, and where each of its chunks lies."""

    def __init__(
        self,
        location: str,
        column: Column,
        placement: Placement,
        files: RangeReader,
        cache: Cache,
        *,
        paths: tuple[str | None, str | None],
    ) -> None:
        self._location = location
        self._column = column
        self._placement = placement
        self._files = files
        self._cache = cache
        self._steps_path, self._slots_path = paths
        self._slab = Slab(column)
        self._raw_size = 0
        # A row a chunk: its offset in the file and its size, which is 0 until first use.
        self._extents: Array = np.zeros((0, 2), np.int64)

    def attached(self, placed: Sequence[Placed]) -> None:
        self._count(placed, 1)

    def detached(self, placed: Sequence[Placed]) -> None:
        self._count(placed, -1)
        shift = self._slab.shift
        for each in placed:
            self._slab.forget(each.start, each.stop)
            self._extents[each.start >> shift : each.stop >> shift] = 0

    def read(self, addresses: Array) -> Array:
        slab = self._slab
        try:
            rows = slab.offsets.take(addresses >> slab.shift)
            rows += addresses
            return slab.rows.take(rows, axis=0)
        except IndexError:  # The bounds check of `take` is the test for a miss, and it is free.
            pass
        found = self._read_with_misses(addresses.reshape(-1))
        return found.reshape(addresses.shape + found.shape[1:])

    def parse(self, documents: Array, addresses: Array) -> Array:
        try:
            return values.from_json(documents)
        except ValueError:
            pass
        for document, address in zip(documents.reshape(-1, 1), addresses.flat, strict=True):
            try:
                values.from_json(document)
            except ValueError as error:
                raise self._damaged(address >> self._slab.shift, error) from error
        raise self._damaged(addresses.max() >> self._slab.shift, "its rows are not JSON")

    def _read_with_misses(self, addresses: Array) -> Array:
        slab, layout = self._slab, self._column.layout
        self._cache.provide_for(slab)
        slab.cover(self._placement.end)
        chunks = addresses >> slab.shift
        offsets = slab.offsets.take(chunks)
        missing = offsets == ABSENT
        needed = distinct(chunks[missing])
        at_once = max(SCRATCH_BYTES // slab.chunk_bytes, 1)
        ranks = needed.searchsorted(chunks)
        decoded_rows = (ranks << slab.shift) + (addresses & (layout.chunk_rows - 1))
        if len(needed) <= at_once and missing.all():
            return self._decode(needed, self._frames(needed), decoded_rows)
        found = layout.empty(len(addresses))
        (cached,) = (~missing).nonzero()
        if len(cached) * 2 > len(addresses):
            slab.rows.take(
                np.where(missing, 0, offsets + addresses), axis=0, out=found, mode="clip"
            )
        else:
            found[cached] = slab.rows.take((offsets + addresses).take(cached), axis=0)
        (wanted,) = missing.nonzero()
        wanted = wanted[ranks[wanted].argsort()]
        bounds = ranks[wanted].searchsorted(np.arange(0, len(needed) + at_once, at_once)).tolist()

        def fill(group: tuple[int, list[bytes]]) -> None:
            first, frames = group
            where = wanted[bounds[first // at_once] : bounds[first // at_once + 1]]
            rows = decoded_rows[where] - (first << slab.shift)
            found[where] = self._decode(needed[first : first + at_once], frames, rows)

        for start in range(0, len(needed), at_once * _GROUPS_A_FETCH):
            frames = self._frames(needed[start : start + at_once * _GROUPS_A_FETCH])
            firsts = range(0, len(frames), at_once)
            groups = [(start + first, frames[first : first + at_once]) for first in firsts]
            _parallel.mapped(fill, groups, 0 if self._cache.has_room_for_threads else 1)
        return found

    def _frames(self, chunks: Array) -> list[bytes]:
        """Fetch rising `chunks`."""
        names = self._placement.names_at(chunks << self._slab.shift)
        self._extents = grown(self._extents, len(self._slab.offsets))
        extents = self._extents.take(chunks, axis=0)
        if not extents[:, 1].all():
            self._load_tables({names[place] for place in np.flatnonzero(extents[:, 1] == 0)})
            extents = self._extents.take(chunks, axis=0)
        self._cache.decoded_chunks += len(chunks)
        return self._fetch(names, *extents.T.tolist())

    def _decode(self, chunks: Array, frames: list[bytes], rows: Array) -> Array:
        """Some rows of `chunks`, all of which are offered to the cache."""
        layout = self._column.layout
        with self._cache.scratch(layout, len(chunks) * layout.chunk_rows) as decoded:
            try:
                self._column.codec.decode(frames, decoded)
            except ValueError as error:
                raise self._find_damage(chunks, frames, error) from error
            self._slab.admit(chunks, decoded)
            return decoded.take(rows, axis=0)

    def _load_tables(self, names: Collection[str]) -> None:
        layout = self._column.layout
        shards = [
            (name, address, place, shard.table_size(layout.chunks_for(rows)))
            for name in names
            for address, rows, place in self._shards(self._placement.segments[name])
        ]
        tables = self._fetch(
            [name for name, *_ in shards],
            [place.offset + place.size - size for *_, place, size in shards],
            [size for *_, size in shards],
        )
        for (_, address, place, _), table in zip(shards, tables, strict=True):
            first = address >> self._slab.shift
            try:
                offsets, sizes = shard.parse_table(table, place.size)
            except ValueError as error:
                raise self._damaged(first, error) from error
            self._extents[first : first + len(sizes)] = np.stack([offsets + place.offset, sizes], 1)

    def _fetch(self, names: list[str], offsets: list[int], sizes: list[int]) -> list[bytes]:
        self._cache.bytes_read += sum(sizes)
        return segment.read_ranges(self._files, self._location, names, offsets, sizes)

    def _shards(self, placed: Placed) -> list[tuple[int, int, Shard]]:
        """The first address, the rows and the place of each shard that holds this column."""
        found, shards = [], placed.header.shards
        if self._steps_path and placed.entry.steps:
            found.append((placed.start, placed.entry.steps, shards[self._steps_path]))
        if self._slots_path:
            found.append((placed.slots, placed.entry.slices, shards[self._slots_path]))
        return found

    def _count(self, placed: Sequence[Placed], sign: int) -> None:
        slab, layout = self._slab, self._column.layout
        for each in placed:
            for _, rows, place in self._shards(each):
                slab.chunks_needed += sign * layout.chunks_for(rows)
                self._raw_size += sign * place.raw_size
        if layout.is_text:
            mean = self._raw_size // max(slab.chunks_needed, 1)
            slab.chunk_bytes = mean + _STR_OVERHEAD * layout.chunk_rows

    def _find_damage(
        self, chunks: Array, frames: list[bytes], error: ValueError
    ) -> CorruptionError:
        layout = self._column.layout
        for chunk, frame in zip(chunks, frames, strict=True):
            try:
                self._column.codec.decode([frame], layout.empty(layout.chunk_rows))
            except ValueError as own_error:
                return self._damaged(chunk, own_error)
        return self._damaged(chunks[0], error)

    def _damaged(self, chunk: int, problem: object) -> CorruptionError:
        (name,) = self._placement.names_at(np.array([chunk << self._slab.shift]))
        return corruption(self._location, name, f"in column {self._column.label}, {problem}")
