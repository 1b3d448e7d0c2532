"""The addresses that a handle gives to the rows of a table's segments."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._arrays import NO_INDEXES, Array, objects
from diskreplay.storage.index import Segment
from diskreplay.storage.segment import Header


class Placed(NamedTuple):
    """A segment with addresses: its steps from `start`, and its timeslices' rows from `slots`."""

    entry: Segment
    header: Header
    start: int
    slots: int
    stop: int


class Placement:
    """Gives each segment a range of addresses that begins a chunk in every column.

    So an address finds its chunk by a shift. Address 0 belongs to no segment, and reads as blank.
    Ranges are used again, which keeps the tables that have an entry a chunk from growing forever.
    """

    def __init__(self, alignment: int) -> None:
        self.segments: dict[str, Placed] = {}
        self.end = alignment
        self._alignment = alignment
        self._in_order: list[Placed] = []
        self._starts = NO_INDEXES
        self._names = objects([], 0)

    def add(self, entries: Sequence[Segment], headers: Sequence[Header]) -> list[Placed]:
        """Place segments, at addresses that rise in the order given."""
        sizes = [(self._aligned(entry.steps), self._aligned(entry.slices)) for entry in entries]
        start = self._gap(sum(map(sum, sizes)))
        placed = []
        for entry, header, (steps, slots) in zip(entries, headers, sizes, strict=True):
            placed.append(Placed(entry, header, start, start + steps, start + steps + slots))
            start = placed[-1].stop
        self.end = max(self.end, start)
        self._keep([*self._in_order, *placed])
        return placed

    def remove(self, names: Iterable[str]) -> None:
        """Free the addresses of these segments."""
        gone = set(names)
        self._keep([each for each in self._in_order if each.entry.file.name not in gone])

    def names_at(self, addresses: Array) -> list[str]:
        """The file that holds each address."""
        found: list[str] = self._names[self._starts.searchsorted(addresses, "right") - 1].tolist()
        return found

    def _keep(self, placed: list[Placed]) -> None:
        self._in_order = sorted(placed, key=lambda each: each.start)
        self.segments = {each.entry.file.name: each for each in self._in_order}
        self._starts = np.array([each.start for each in self._in_order], np.int64)
        self._names = objects(self.segments, len(self.segments))

    def _gap(self, size: int) -> int:
        start = self._alignment
        for each in self._in_order:
            if each.start - start >= size:
                break
            start = each.stop
        return start

    def _aligned(self, rows: int) -> int:
        return -(-rows // self._alignment) * self._alignment
