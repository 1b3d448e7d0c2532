"""The addresses that a handle gives to the rows of a table's segments."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, objects
from diskreplay.segment.archive import SegmentHeader
from diskreplay.segment.encoding import StoredArray
from diskreplay.segment.patches import PatchedSegment
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.index import Segment


class PlacedSegment(NamedTuple):
    """A segment with addresses: its steps from `start`, then its timeslices' rows, up to `stop`."""

    entry: Segment
    header: SegmentHeader
    # By path: the patch that holds a column.
    patches: Mapping[str, str]
    start: int
    slices_start: int
    stop: int

    def file_of(self, path: str | None) -> str:
        """The file that holds a column."""
        return self.patches.get(path or "", self.entry.file.name)

    def first_address(self, array: StoredArray) -> int:
        """The address of the first row of one of its arrays."""
        return self.start if array.is_per_step else self.slices_start


class Placement:
    """Gives each segment a range of addresses that begins a chunk in every column.

    So an address finds its chunk by a shift. Address 0 belongs to no segment, and reads as blank.
    Ranges are used again, which keeps the tables that have an entry a chunk from growing forever.
    With an alignment of 4, a segment of 6 steps in 2 timeslices has its steps at 4 to 9, and its
    timeslices' rows at 12 and 13. The next segment begins at 16.
    """

    def __init__(self, alignment: int) -> None:
        self.segments: dict[str, PlacedSegment] = {}
        self.end = alignment
        self._alignment = alignment
        self._starts = NO_INDEXES
        self._names = objects([], 0)
        # By the path of a column that patches may hold: `_names` for it, once they are needed.
        self._names_by_path: dict[str, Array] = {}
        # The start and the stop of each free range below `end`.
        self._gaps: list[tuple[int, int]] = []

    def add(
        self, entries: Sequence[Segment], layers: Sequence[PatchedSegment]
    ) -> list[PlacedSegment]:
        """Place segments, at addresses that rise in the order given."""
        sizes = [(self._aligned(entry.steps), self._aligned(entry.slices)) for entry in entries]
        start = self._take(sum(map(sum, sizes)))
        place, placed = int(self._starts.searchsorted(start)), {}
        for entry, own, (steps, slices) in zip(entries, layers, sizes, strict=True):
            placed[entry.file.name] = PlacedSegment(
                entry, *own, start, start + steps, start + steps + slices
            )
            start += steps + slices
        self.segments |= placed
        self._names_by_path = {}
        self._starts = np.insert(self._starts, place, [each.start for each in placed.values()])
        self._names = np.insert(self._names, place, objects(placed, len(placed)))
        return list(placed.values())

    def remove(self, names: Iterable[str]) -> None:
        """Free the addresses of these segments."""
        freed = [(each.start, each.stop) for each in map(self.segments.pop, names)]
        places = self._starts.searchsorted([start for start, _ in freed])
        self._starts, self._names = np.delete(self._starts, places), np.delete(self._names, places)
        self._names_by_path, gaps = {}, list[tuple[int, int]]()
        for start, stop in sorted(self._gaps + freed):
            gaps.append((gaps.pop()[0] if gaps and gaps[-1][1] == start else start, stop))
        if gaps and gaps[-1][1] == self.end:
            self.end = gaps.pop()[0]
        self._gaps = gaps

    def names_at(self, addresses: Array) -> list[str]:
        """The name of the segment that holds each address."""
        found: list[str] = self._names[self._places_of(addresses)].tolist()
        return found

    def placed_at(self, addresses: Array) -> list[PlacedSegment]:
        """The segment that holds each address."""
        return [self.segments[name] for name in self.names_at(addresses)]

    def ranges_at(self, addresses: Array, extents: Array, path: str | None) -> FileRanges:
        """For each address, a range of the file that holds it: a row of an offset and a size.

        Without a column's `path`, that is the segment's own file.
        """
        if path is not None and path not in self._names_by_path:
            files = (self.segments[name].file_of(path) for name in self._names)
            self._names_by_path[path] = objects(files, len(self._names))
        names = self._names if path is None else self._names_by_path[path]
        return FileRanges.among(names, self._places_of(addresses), *extents.T.copy())

    def _places_of(self, addresses: Array) -> Array:
        return self._starts.searchsorted(addresses, "right") - 1

    def _take(self, size: int) -> int:
        for place, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[place : place + 1] = (
                    [(start + size, stop)] if stop - start > size else []
                )
                return start
        self.end += size
        return self.end - size

    def _aligned(self, rows: int) -> int:
        return -(-rows // self._alignment) * self._alignment
