"""Reads rows that are not committed yet, from the arrays in which the writer has them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from diskreplay._arrays import Array
from diskreplay.segment.buffer import Buffer


class Region(NamedTuple):
    """Arrays by path, whose rows have the addresses from `start` up to `stop`."""

    start: int
    stop: int
    arrays: Mapping[str, Array]
    # The row for each address less `start`, plus one. None if the rows are in that order.
    row_numbers: Array | None = None

    def rows_at(self, addresses: Array) -> Array:
        """The rows of the arrays that have these addresses."""
        offsets = addresses - self.start
        return offsets if self.row_numbers is None else self.row_numbers.take(offsets) - 1


def regions_of(buffer: Buffer) -> list[Region]:
    """A buffer's steps and its timeslices' rows."""
    steps, slices = buffer.first_address, buffer.first_slice_address
    return [
        Region(steps, steps + buffer.steps.count, buffer.steps.arrays),
        Region(slices, slices + buffer.slices.count, buffer.slices.arrays),
    ]


def locate(
    regions: Sequence[Region], addresses: Array, places: Array
) -> list[tuple[Region, Array, Array]]:
    """Each region that holds some of the `addresses`, with their `places` and their rows in it."""
    lowest, highest = addresses.item(addresses.argmin()), addresses.item(addresses.argmax())
    found = []
    for region in regions:
        if region.start <= lowest and highest < region.stop:
            return [(region, places, region.rows_at(addresses))]
        if region.start <= highest and lowest < region.stop:
            (inside,) = ((addresses >= region.start) & (addresses < region.stop)).nonzero()
            if len(inside):
                found.append((region, places.take(inside), region.rows_at(addresses.take(inside))))
    return found
