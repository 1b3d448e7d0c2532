"""A segment in memory: rows that wait for their commit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment import timeslices
from diskreplay.segment.column import Column
from diskreplay.segment.layout import Layout
from diskreplay.segment.schema import Schema
from diskreplay.storage.id_ranges import IdRanges

# The address space:
#   0               blank
#   below 4 << 58   segments, where a reader's `Placement` puts them
#   4 << 58 on      buffered steps           5 << 58 on   buffered timeslices
#   6 << 58 on      staged steps, by cell    7 << 58 on   staged timeslices, by their last row
BUFFERED_STEPS, BUFFERED_SLICES, STAGED_STEPS, STAGED_SLICES = (n << 58 for n in (4, 5, 6, 7))
# No column's path begins with a slash.
RECORDS = "/records"

# The most bytes that are allocated ahead for rows. They take no memory until they are written.
LARGEST_RESERVE = 64 << 20
# Every timeslice begins with a keyframe, so video needs more frames in a commit than would fit.
_FRAME_DISCOUNT = 4


def counted_bytes(columns: Iterable[Column]) -> int:
    """What a row of these columns counts towards the limits on buffers."""
    return sum(-(-c.layout.row_bytes // (_FRAME_DISCOUNT if c.frame_codec else 1)) for c in columns)


@dataclass(slots=True)
class RowArrays:
    """The first `count` rows of some named arrays. Those rows never change.

    A longer `RowArrays` shares the arrays while they have room, so filling its new rows leaves this one
    as it was.
    """

    arrays: Mapping[str, Array]
    count: int
    allocated: int

    @classmethod
    def empty(cls, layouts: Mapping[str, Layout], allocated: int = 0) -> "RowArrays":
        """No rows yet."""
        return cls(
            {name: layout.empty(allocated) for name, layout in layouts.items()}, 0, allocated
        )

    def extended(self, more: int) -> "RowArrays":
        """With `more` rows, which the caller fills."""
        count = self.count + more
        roomy = self if count <= self.allocated else self.copy(max(count, 2 * self.allocated))
        return RowArrays(roomy.arrays, count, roomy.allocated)

    def copy(self, allocated: int = 0) -> "RowArrays":
        """The same rows in arrays of their own."""
        allocated, arrays = max(allocated, self.count), {}
        for name, old in self.arrays.items():
            arrays[name] = np.empty((allocated, *old.shape[1:]), old.dtype)
            arrays[name][: self.count] = old[: self.count]
        return RowArrays(arrays, self.count, allocated)


@dataclass(slots=True)
class Buffer:
    """Timeslices, laid out as in a segment. Adding makes another, which begins with the same rows.

    `steps` has an array for each column, and `slices` one for each of `Schema.slice_columns` and
    for the records. Row i has the address `first_address + i`, or `first_slice_address + i`.
    """

    schema: Schema
    steps: RowArrays
    slices: RowArrays
    first_address: int = BUFFERED_STEPS
    first_slice_address: int = BUFFERED_SLICES
    # What it counts against the capacity: its steps, or the costs of its items.
    cost: int = 0
    # From the last `kept_steps`: the deleted episodes, the records seen, and their dead steps.
    _dead: tuple[IdRanges, int, int] = (IdRanges(), 0, 0)

    @classmethod
    def empty(cls, schema: Schema, allocated: int = 0) -> "Buffer":
        """A table's first buffer."""
        steps = {path: column.layout for path, column in schema.columns.items()}
        slices = {path: column.layout for path, column in schema.slice_columns.items()}
        slices[RECORDS] = Layout(timeslices.RECORD, (), 1)
        return cls(schema, RowArrays.empty(steps, allocated), RowArrays.empty(slices))

    def successor(self, schema: Schema) -> "Buffer":
        """The empty buffer whose addresses come after this one's."""
        most = LARGEST_RESERVE // counted_bytes(schema.columns.values())
        allocated = min(2 * self.steps.count, most)
        return replace(
            Buffer.empty(schema, allocated),
            # The gap keeps timeslices of two buffers from looking like neighbours.
            first_address=self.first_address + self.steps.count + 1,
            first_slice_address=self.first_slice_address + self.slices.count,
        )

    def with_records(self, records: Array) -> "Buffer":
        """The same steps under other records. It cannot grow."""
        slices = RowArrays({**self.slices.arrays, RECORDS: records}, len(records), len(records))
        return replace(self, slices=slices, _dead=(IdRanges(), 0, 0))

    def with_rows(self, steps: RowArrays, slices: RowArrays, more_cost: int = 0) -> "Buffer":
        """This buffer with rows that begin like its own."""
        addresses = self.first_address, self.first_slice_address
        return Buffer(self.schema, steps, slices, *addresses, self.cost + more_cost, self._dead)

    @property
    def records(self) -> Array:
        """A record for each timeslice, in the order of adding."""
        return self.slices.arrays[RECORDS][: self.slices.count]

    def kept_steps(self, deleted: IdRanges) -> int:
        """Its cost, less the steps in deleted episodes."""
        last_deleted, seen, dead = self._dead
        if deleted is not last_deleted:
            seen = dead = 0
        if deleted and seen < self.slices.count:
            dead += timeslices.dead_steps(self.records[seen:], deleted)
            self._dead = deleted, self.slices.count, dead
        return self.cost - dead
