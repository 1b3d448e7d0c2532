"""Reads one column's rows from segments, through its slab in the cache."""

from collections.abc import Collection, Sequence

import numpy as np

from diskreplay import _parallel
from diskreplay._arrays import Array, distinct, grown
from diskreplay.errors import CorruptionError, corruption
from diskreplay.read.cache import ABSENT, SCRATCH_BYTES, Cache, Slab
from diskreplay.read.placement import Placed, Placement
from diskreplay.segment import shard
from diskreplay.segment.archive import Shard
from diskreplay.segment.column import from_json
from diskreplay.segment.encoding import StoredArray
from diskreplay.storage import segment
from diskreplay.storage.backend import RangeReader

_GROUPS_PER_FETCH = 32
_STR_OVERHEAD = 60


class ColumnReader:
    """One column over all segments. `arrays` are those that hold it in each of them."""

    def __init__(
        self,
        location: str,
        arrays: Sequence[StoredArray],
        placement: Placement,
        files: RangeReader,
        cache: Cache,
    ) -> None:
        self.arrays = arrays
        self._location = location
        self._column = arrays[0].column
        self._placement = placement
        self._files = files
        self._cache = cache
        self._slab = Slab(self._column)
        self._raw_size = 0
        # A row a chunk: its offset in the file and its size, which is 0 until first use.
        self._extents: Array = np.zeros((0, 2), np.int64)

    def attach(self, placed: Sequence[Placed]) -> None:
        """Count these segments towards the column's share of the cache."""
        self._count(placed, 1)

    def detach(self, placed: Sequence[Placed]) -> None:
        """Forget all about these segments, whose addresses will be used again."""
        self._count(placed, -1)
        shift = self._slab.shift
        for each in placed:
            self._slab.forget(each.start, each.stop)
            self._extents[each.start >> shift : each.stop >> shift] = 0

    def read(self, addresses: Array) -> Array:
        """The rows at these addresses, in their shape."""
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
        """The values of the JSON `documents` that were read at these addresses."""
        try:
            return from_json(documents)
        except ValueError:
            pass
        for document, address in zip(documents.reshape(-1, 1), addresses.flat, strict=True):
            try:
                from_json(document)
            except ValueError as error:
                raise self._damaged(address >> self._slab.shift, error) from error
        raise self._damaged(addresses.max() >> self._slab.shift, "its rows are not JSON")

    def _read_with_misses(self, addresses: Array) -> Array:
        """The missing chunks are decoded in *groups*, each of which fits the scratch memory."""
        slab, layout = self._slab, self._column.layout
        self._cache.provide_for(slab)
        slab.cover(self._placement.end)
        chunks = addresses >> slab.shift
        offsets = slab.offsets.take(chunks)
        missing = offsets == ABSENT
        needed = distinct(chunks[missing])
        group_size = max(SCRATCH_BYTES // slab.chunk_bytes, 1)
        # For each missing address: its chunk in `needed`, and its row once those are decoded.
        chunk_indexes = needed.searchsorted(chunks)
        decoded_rows = (chunk_indexes << slab.shift) + (addresses & (layout.chunk_rows - 1))
        if len(needed) <= group_size and missing.all():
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
        wanted = wanted[chunk_indexes[wanted].argsort()]
        bounds = (
            chunk_indexes[wanted]
            .searchsorted(np.arange(0, len(needed) + group_size, group_size))
            .tolist()
        )

        def fill(group: tuple[int, list[bytes]]) -> None:
            first, frames = group
            where = wanted[bounds[first // group_size] : bounds[first // group_size + 1]]
            rows = decoded_rows[where] - (first << slab.shift)
            found[where] = self._decode(needed[first : first + group_size], frames, rows)

        for start in range(0, len(needed), group_size * _GROUPS_PER_FETCH):
            frames = self._frames(needed[start : start + group_size * _GROUPS_PER_FETCH])
            firsts = range(0, len(frames), group_size)
            groups = [(start + first, frames[first : first + group_size]) for first in firsts]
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
        return [
            (placed.first_address(array), rows, placed.header.shards[array.name])
            for array in self.arrays
            if (rows := array.rows_in(placed.entry))
        ]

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
