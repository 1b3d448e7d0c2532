"""Finds the step at an address, for values that are kept by step id."""

from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.memtable.buffer import BUFFERED_STEPS
from diskreplay.read.catalog import Catalog
from diskreplay.read.row_reader import RowReader


class _AddressRanges(NamedTuple):
    """Sorted ranges of addresses, and what to add to an address in each to get its step's id."""

    starts: Array
    stops: Array
    shifts: Array

    def ids_at(self, addresses: Array) -> Array:
        if not len(self.starts):
            return np.full(len(addresses), -1)
        rows = np.maximum(self.starts.searchsorted(addresses, "right") - 1, 0)
        is_inside = (self.starts[rows] <= addresses) & (addresses < self.stops[rows])
        return np.where(is_inside, addresses + self.shifts[rows], -1)


class AddressIds:
    """The inverse of `LiveSteps.addresses`. It takes no memory until it is first used.

    Committed steps come or move only together with a change in the attached segments, so their
    ranges are kept until then. The few ranges of unflushed steps are sorted for each call.
    """

    def __init__(self, catalog: Catalog, row_reader: RowReader) -> None:
        self._catalog = catalog
        self._row_reader = row_reader
        # The attached segments, the number of committed timeslices, and their ranges.
        self._committed: tuple[list[str], int, _AddressRanges] | None = None

    def ids_at(self, addresses: Array) -> Array:
        """Return the id of the live step at each address; -1 for a blank or a final observation."""
        slices, segments = self._catalog.slices, list(self._row_reader.segments)
        if self._committed is None or self._committed[0] != segments:
            ends = slices.address0[: slices.count] + slices.stop[: slices.count]
            count = int(np.count_nonzero(ends < BUFFERED_STEPS))  # These come first.
            self._committed = segments, count, self._ranges_of(0, count)
        _, count, committed = self._committed
        ids = committed.ids_at(addresses)
        if (addresses >= BUFFERED_STEPS).any():
            ids = np.maximum(ids, self._ranges_of(count, slices.count).ids_at(addresses))
        return ids

    def _ranges_of(self, first_row: int, stop_row: int) -> _AddressRanges:
        """Return the addresses of the live steps in these timeslices."""
        slices, rows = self._catalog.slices, np.arange(first_row, stop_row)
        first, counts = self._catalog.live_ranges(rows)
        starts, shifts = slices.address0[rows] + first, slices.id0[rows] - slices.address0[rows]
        (live,) = counts.nonzero()
        order = live[starts[live].argsort(kind="stable")]
        return _AddressRanges(starts[order], (starts + counts)[order], shifts[order])
