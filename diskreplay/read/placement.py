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
    """A segment with its addresses.

    Attributes:
        entry: What the index says of the segment.
        header: The segment's header, with its patches' arrays included.
        patches: By a column's path: the patch file that holds the column, if one does.
        start, slices_start, stop: The steps have the addresses from `start` on. The timeslices' own
            rows have those from `slices_start` on, and the segment's range ends at `stop`.
    """

    entry: Segment
    header: SegmentHeader
    patches: Mapping[str, str]
    start: int
    slices_start: int
    stop: int

    def file_of(self, path: str | None) -> str:
        """The file that holds the column at `path`: a patch, or else the segment's own file."""
        return self.patches.get(path or "", self.entry.file.name)

    def first_address(self, array: StoredArray) -> int:
        """The address of the first row of one of the segment's arrays."""
        return self.start if array.is_per_step else self.slices_start


class Placement:
    """Gives each segment a range of addresses that begins a chunk in every column.

    So an address finds its chunk by a shift. Address 0 belongs to no segment, and reads as blank.
    Freed ranges are reused, so that arrays with an entry for each chunk do not grow for ever.
    With an alignment of 4, a segment of 6 steps in 2 timeslices has its steps at 4 to 9, and its
    timeslices' rows at 12 and 13. The next segment begins at 16.
    """

    def __init__(self, alignment: int) -> None:
        self.segments: dict[str, PlacedSegment] = {}
        # All addresses in use are below this one.
        self.end = alignment
        self._alignment = alignment
        # The segments' first addresses, sorted, and their names in the same order.
        self._starts = NO_INDEXES
        self._names = objects([], 0)
        # By the path of a column that patches may hold: its file in each segment, as in `_names`.
        # Entries are made when they are first needed.
        self._names_by_path: dict[str, Array] = {}
        # The start and the stop of each free range below `end`.
        self._gaps: list[tuple[int, int]] = []

    def add(
        self, entries: Sequence[Segment], patched_segments: Sequence[PatchedSegment]
    ) -> list[PlacedSegment]:
        """Place segments, at addresses that rise in the order given."""
        sizes = [(self._aligned(entry.steps), self._aligned(entry.slices)) for entry in entries]
        start = self._allocate(sum(map(sum, sizes)))
        insert_at, placed = int(self._starts.searchsorted(start)), {}
        for entry, patched_segment, (steps, slices) in zip(
            entries, patched_segments, sizes, strict=True
        ):
            placed[entry.file.name] = PlacedSegment(
                entry, *patched_segment, start, start + steps, start + steps + slices
            )
            start += steps + slices
        self.segments |= placed
        self._names_by_path = {}
        self._starts = np.insert(
            self._starts, insert_at, [segment.start for segment in placed.values()]
        )
        self._names = np.insert(self._names, insert_at, objects(placed, len(placed)))
        return list(placed.values())

    def remove(self, names: Iterable[str]) -> None:
        """Free the addresses of these segments."""
        freed = [(segment.start, segment.stop) for segment in map(self.segments.pop, names)]
        indexes = self._starts.searchsorted([start for start, _ in freed])
        self._starts, self._names = (
            np.delete(self._starts, indexes),
            np.delete(self._names, indexes),
        )
        self._names_by_path = {}
        gaps: list[tuple[int, int]] = []
        for start, stop in sorted(self._gaps + freed):
            if gaps and gaps[-1][1] == start:  # Join neighbouring gaps.
                gaps[-1] = gaps[-1][0], stop
            else:
                gaps.append((start, stop))
        if gaps and gaps[-1][1] == self.end:
            self.end = gaps.pop()[0]
        self._gaps = gaps

    def names_at(self, addresses: Array) -> list[str]:
        """The name of the segment that holds each address."""
        names: list[str] = self._names[self._segment_indexes(addresses)].tolist()
        return names

    def placed_at(self, addresses: Array) -> list[PlacedSegment]:
        """The segment that holds each address."""
        return [self.segments[name] for name in self.names_at(addresses)]

    def ranges_at(self, addresses: Array, extents: Array, path: str | None) -> FileRanges:
        """Pair each row of `extents`, an offset and a size, with the file that holds its address.

        That is the file of the column at `path`, or the segment's own file if `path` is None.
        """
        if path is not None and path not in self._names_by_path:
            files = (self.segments[name].file_of(path) for name in self._names)
            self._names_by_path[path] = objects(files, len(self._names))
        names = self._names if path is None else self._names_by_path[path]
        return FileRanges.among(names, self._segment_indexes(addresses), *extents.T.copy())

    def _segment_indexes(self, addresses: Array) -> Array:
        """For each address, the index of its segment in `_starts` and `_names`."""
        return self._starts.searchsorted(addresses, "right") - 1

    def _allocate(self, size: int) -> int:
        """Take `size` addresses from a gap that fits, or else the end. Returns the first."""
        for gap, (start, stop) in enumerate(self._gaps):
            if stop - start >= size:
                self._gaps[gap : gap + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        self.end += size
        return self.end - size

    def _aligned(self, rows: int) -> int:
        """`rows`, rounded up to a multiple of the alignment."""
        return -(-rows // self._alignment) * self._alignment
