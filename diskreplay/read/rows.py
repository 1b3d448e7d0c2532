"""From addresses to rows, wherever those are: in a segment, in the cache or not yet committed."""

import contextlib
from collections.abc import Collection, Iterator, Sequence

from diskreplay._arrays import Array, greatest
from diskreplay.read import memory
from diskreplay.read.cache import Cache
from diskreplay.read.column_reader import ColumnReader
from diskreplay.read.memory import Region
from diskreplay.read.placement import Placed, Placement
from diskreplay.segment import encoding
from diskreplay.segment.buffer import BUFFERED_STEPS
from diskreplay.segment.encoding import StoredArray
from diskreplay.segment.schema import Schema
from diskreplay.storage.backend import Backend, RangeReader
from diskreplay.storage.index import Segment


class RowReader:
    """Reads the columns of one table by path: from the attached segments, and from `regions`."""

    def __init__(self, location: str, schema: Schema, files: RangeReader, cache: Cache) -> None:
        self.location = location
        self.schema = schema
        self.regions: Sequence[Region] = ()
        self._files = files
        self._cache = cache
        arrays: dict[str, list[StoredArray]] = {}
        for array in encoding.stored_arrays(schema):
            arrays.setdefault(array.path, []).append(array)
        layouts = {path: each[0].column.layout for path, each in arrays.items()}
        self._text = {path for path, layout in layouts.items() if layout.is_text}
        self._placement = Placement(max(layout.chunk_rows for layout in layouts.values()))
        self._columns = {
            path: ColumnReader(location, each, self._placement, files, cache)
            for path, each in arrays.items()
        }

    @property
    def segments(self) -> dict[str, Placed]:
        """The segments that can be read, by name."""
        return self._placement.segments

    def files_at(self, addresses: Array) -> list[str]:
        """The segment that holds each of these committed addresses."""
        return self._placement.names_at(addresses)

    def attach(self, entries: Sequence[Segment]) -> list[Array]:
        """Make segments readable, and return each one's records with their addresses."""
        headers = encoding.read_records(self._files, self.location, entries)
        new = {
            entry.file.name: (entry, header)
            for entry, (header, _) in zip(entries, headers, strict=True)
            if entry.file.name not in self.segments
        }
        for entry, header in new.values():
            encoding.check_shards(self.location, entry, header, self.schema)
        if new:
            placed = self._placement.add(*zip(*new.values(), strict=True))
            for column in self._columns.values():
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
        for column in self._columns.values():
            column.detach(placed)
        self._placement.remove(names)
        self._files.forget(names)

    def stored_sizes(self, path: str) -> tuple[int, int]:
        """The raw bytes of a column's steps, and its bytes on disk, in the attached segments."""
        shards = [
            (array.is_per_step, placed.header.shards[array.name])
            for placed in self.segments.values()
            for array in self._columns[path].arrays
        ]
        raw_bytes = sum(shard.raw_size for is_per_step, shard in shards if is_per_step)
        return raw_bytes, sum(shard.size for _, shard in shards)

    def gather(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """A fresh array for each column, with the rows at `addresses`, in their shape."""
        arrays = self.gather_stored(paths, addresses)
        if self._text.isdisjoint(paths):
            return arrays
        return [
            self._columns[path].parse(array, addresses) if path in self._text else array
            for path, array in zip(paths, arrays, strict=True)
        ]

    def scan(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """`gather` for a pass over the table, which must not fill the cache."""
        with self._cache.not_growing():
            return self.gather(paths, addresses)

    def gather_stored(self, paths: Sequence[str], addresses: Array) -> list[Array]:
        """Like `gather`, but text stays JSON."""
        columns = self._columns
        if not (self.regions and addresses.size and greatest(addresses) >= BUFFERED_STEPS):
            return [columns[path].read(addresses) for path in paths]
        on_disk = addresses.flatten()
        (places,) = (on_disk >= BUFFERED_STEPS).nonzero()
        in_memory = memory.locate(self.regions, on_disk.take(places), places)
        on_disk[places] = 0
        arrays = []
        for path in paths:
            array = columns[path].read(on_disk)
            for region, places, rows in in_memory:
                array[places] = region.arrays[path].take(rows, axis=0)
            arrays.append(array.reshape(addresses.shape + array.shape[1:]))
        return arrays


@contextlib.contextmanager
def uncached_reader(backend: Backend, schema: Schema) -> Iterator[RowReader]:
    """For merges and checks: a reader that shares nothing with a handle's."""
    with contextlib.closing(backend.range_reader()) as files:
        yield RowReader(backend.location, schema, files, Cache(0))
