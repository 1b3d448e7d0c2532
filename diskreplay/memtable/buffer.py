"""A buffer: unflushed timeslices that are laid out as in a segment, and wait for their commit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.segment import timeslices
from diskreplay.segment.column import Column
from diskreplay.segment.layout import Layout
from diskreplay.segment.schema import Schema
from diskreplay.storage.id_ranges import IdRanges

# An *address* names a row wherever it lies, so that one gather can read committed and unflushed
# rows alike. The addresses are divided as follows:
#
#   0              reads as blank
#   below 4 << 58  rows of segments, where a reader's `Placement` puts them
#   from 4 << 58   steps in buffers
#   from 5 << 58   timeslices in buffers
#   from 6 << 58   steps in the stage, each at its cell (see `stage.py`)
#   from 7 << 58   timeslices in the stage, each at the stage row of its last step
BUFFERED_STEPS, BUFFERED_SLICES, STAGED_STEPS, STAGED_SLICES = (n << 58 for n in (4, 5, 6, 7))
# The key of the records in `Buffer.slices`. No column's path begins with a slash.
RECORDS = "/records"

# The most bytes that are allocated in advance for rows. They take no memory until they are written.
LARGEST_RESERVE = 64 << 20
# A lossy frame counts as a quarter of its size, so that a commit holds more frames. Each
# timeslice begins with a keyframe, and the short timeslices of frequent commits compress badly.
_FRAME_DISCOUNT = 4


def counted_bytes(columns: Iterable[Column]) -> int:
    """Return the bytes that one row of these columns counts towards the size limits on buffers."""
    return sum(
        -(-column.layout.row_bytes // (_FRAME_DISCOUNT if column.frame_codec else 1))
        for column in columns
    )


@dataclass(slots=True)
class RowArrays:
    """An append-only table in memory: the first `count` rows of some named arrays.

    Those rows never change. `extended` returns a longer table that shares the arrays while they
    have room, so filling its new rows leaves the shorter table as it was.

    Attributes:
        arrays: The arrays by name. Their rows from `count` on are not part of this table.
        count: The number of rows in use.
        allocated: The number of rows that each array has room for.
    """

    arrays: Mapping[str, Array]
    count: int
    allocated: int

    @classmethod
    def empty(cls, layouts: Mapping[str, Layout], allocated: int = 0) -> "RowArrays":
        """Return a table without rows, with room for `allocated` rows of each layout."""
        return cls(
            {name: layout.empty(allocated) for name, layout in layouts.items()}, 0, allocated
        )

    def extended(self, more: int) -> "RowArrays":
        """Return a table with `more` rows at the end, which the caller must fill."""
        count = self.count + more
        large_enough = (
            self if count <= self.allocated else self.copy(max(count, 2 * self.allocated))
        )
        return RowArrays(large_enough.arrays, count, large_enough.allocated)

    def copy(self, allocated: int = 0) -> "RowArrays":
        """Return the same rows in new arrays, with room for at least `allocated` rows."""
        allocated = max(allocated, self.count)
        arrays = {}
        for name, old in self.arrays.items():
            arrays[name] = np.empty((allocated, *old.shape[1:]), old.dtype)
            arrays[name][: self.count] = old[: self.count]
        return RowArrays(arrays, self.count, allocated)


@dataclass(slots=True)
class Buffer:
    """Unflushed timeslices of one table. An add makes a new `Buffer`, which shares the old rows.

    Attributes:
        schema: The table's columns when the rows were added.
        steps: One row for each step, in an array for each column. The steps of a timeslice lie
            together. Lossy columns still hold frames here.
        slices: One row for each timeslice, in an array for each of `Schema.slice_columns` and one
            for the records.
        first_address: Row i of `steps` has the address `first_address + i`.
        first_slice_address: Row i of `slices` has the address `first_slice_address + i`.
        cost: What the buffer counts against the capacity: its steps, or the costs of its items.
    """

    schema: Schema
    steps: RowArrays
    slices: RowArrays
    first_address: int = BUFFERED_STEPS
    first_slice_address: int = BUFFERED_SLICES
    cost: int = 0
    # The cache of `kept_steps`: the deleted episodes that it was last given, how many records it
    # has looked at, and the dead steps in those records.
    _dead_steps_cache: tuple[IdRanges, int, int] = (IdRanges(), 0, 0)

    @classmethod
    def empty(cls, schema: Schema, allocated: int = 0) -> "Buffer":
        """Return a table's first buffer, with room for `allocated` steps."""
        steps = {path: column.layout for path, column in schema.columns.items()}
        slices = {path: column.layout for path, column in schema.slice_columns.items()}
        slices[RECORDS] = Layout(timeslices.RECORD, (), 1)
        return cls(schema, RowArrays.empty(steps, allocated), RowArrays.empty(slices))

    def successor(self, schema: Schema) -> "Buffer":
        """Return the empty buffer that takes the rows after this buffer's.

        Its addresses come after this buffer's, and it has room for twice as many steps, up to
        `LARGEST_RESERVE`.
        """
        most_rows = LARGEST_RESERVE // counted_bytes(schema.columns.values())
        allocated = min(2 * self.steps.count, most_rows)
        return replace(
            Buffer.empty(schema, allocated),
            # One address stays unused, so that `timeslices.merged` never joins timeslices of two
            # buffers, whose steps lie in different arrays.
            first_address=self.first_address + self.steps.count + 1,
            first_slice_address=self.first_slice_address + self.slices.count,
        )

    def with_records(self, records: Array) -> "Buffer":
        """Return a buffer of the same steps under the records that a rebase has renumbered.

        Nothing may be added to the result.
        """
        slices = RowArrays({**self.slices.arrays, RECORDS: records}, len(records), len(records))
        return replace(self, slices=slices, _dead_steps_cache=(IdRanges(), 0, 0))

    def with_rows(self, steps: RowArrays, slices: RowArrays, more_cost: int = 0) -> "Buffer":
        """Return a buffer of these rows, which must begin with this buffer's rows."""
        addresses = self.first_address, self.first_slice_address
        return Buffer(
            self.schema, steps, slices, *addresses, self.cost + more_cost, self._dead_steps_cache
        )

    @property
    def records(self) -> Array:
        """The record of each timeslice, in the order of adding."""
        return self.slices.arrays[RECORDS][: self.slices.count]

    def kept_steps(self, deleted: IdRanges) -> int:
        """Return the buffer's cost, less its steps in deleted episodes.

        Reads call this often, so only the records that are new since the last call are examined,
        unless `deleted` is another object.
        """
        cached_deleted, records_seen, dead_steps = self._dead_steps_cache
        if deleted is not cached_deleted:
            records_seen = dead_steps = 0
        if deleted and records_seen < self.slices.count:
            dead_steps += timeslices.dead_steps(self.records[records_seen:], deleted)
            self._dead_steps_cache = deleted, self.slices.count, dead_steps
        return self.cost - dead_steps
