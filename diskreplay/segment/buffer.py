"""Rows in memory that wait for their commit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from diskreplay._arrays import Array
from diskreplay.segment import timeslices as slices
from diskreplay.segment.column import TEXT_LAYOUT
from diskreplay.segment.layout import Layout
from diskreplay.segment.schema import Schema
from diskreplay.storage.ranges import IdRanges

# Addresses from here on are in memory, and rise in the order of adding.
IN_MEMORY = 1 << 60
_SLOTS = IN_MEMORY + (1 << 59)
_LARGEST_RESERVE = 64 << 20


@dataclass(slots=True)
class Rows:
    """The first `count` rows of some arrays, which never change.

    A longer `Rows` shares the arrays while they have room, so writing its new rows leaves this one
    as it was.
    """

    arrays: Sequence[Array]
    count: int = 0

    @classmethod
    def none(cls, layouts: Sequence[Layout], room: int = 0) -> "Rows":
        """No rows yet."""
        return cls([layout.empty(room) for layout in layouts])

    def extended(self, more: int) -> "Rows":
        """With `more` rows, which the caller fills."""
        count, room = self.count + more, len(self.arrays[0])
        return Rows(self.arrays if count <= room else self.copy(max(count, 2 * room)).arrays, count)

    def copy(self, room: int = 0) -> "Rows":
        """The same rows in arrays of their own."""
        arrays = [np.empty((max(room, self.count), *a.shape[1:]), a.dtype) for a in self.arrays]
        for new, old in zip(arrays, self.arrays, strict=True):
            new[: self.count] = old[: self.count]
        return Rows(arrays, self.count)


@dataclass(slots=True)
class Buffer:
    """A segment in memory. Adding to it makes another, which begins with the same rows.

    `steps` has an array a column. `slots` has a row a timeslice: the leaves of its next
    observation, then its meta, then its record.
    """

    schema: Schema
    steps: Rows
    slots: Rows
    first_address: int = IN_MEMORY
    first_slot: int = _SLOTS
    # How much more than its steps its items cost.
    surplus_cost: int = 0
    # The last answer of `kept_steps`: the deleted episodes, and its steps in them.
    _dead: tuple[IdRanges, int] = field(default=(IdRanges(), 0))

    @classmethod
    def empty(cls, schema: Schema, room: int = 0) -> "Buffer":
        """A table's first buffer."""
        next_obs = [column.layout for column in schema.next_columns]
        slots = Rows.none([*next_obs, TEXT_LAYOUT, Layout(slices.RECORD, (), 1)])
        return cls(schema, Rows.none([column.layout for column in schema.columns], room), slots)

    def successor(self) -> "Buffer":
        """The empty buffer whose addresses come after this one's."""
        room = min(self.steps.count, _LARGEST_RESERVE // self.schema.step_bytes)
        return replace(
            Buffer.empty(self.schema, room),
            # The gap keeps timeslices of two buffers from looking like neighbours.
            first_address=self.first_address + self.steps.count + 1,
            first_slot=self.first_slot + self.slots.count,
        )

    def with_rows(self, steps: Rows, slots: Rows, more_surplus: int = 0) -> "Buffer":
        """This buffer with rows that begin like its own."""
        surplus = self.surplus_cost + more_surplus
        return Buffer(
            self.schema, steps, slots, self.first_address, self.first_slot, surplus, self._dead
        )

    @property
    def records(self) -> Array:
        """A record a timeslice, in the order of adding."""
        return self.slots.arrays[-1][: self.slots.count]

    def kept_steps(self, deleted: IdRanges) -> int:
        """How many steps are not in deleted episodes; for items, their costs."""
        # Rows are never added to an episode that is known to be deleted, so the count holds.
        if deleted is not (dead := self._dead)[0]:
            self._dead = dead = (deleted, slices.dead_steps(self.records, deleted))
        return self.steps.count + self.surplus_cost - dead[1]

    def parts(self, number: int) -> list[tuple[int, Array]]:
        """The first address and the rows of each array that holds column `number`.

        The number after the last column's is the meta.
        """
        if number == len(self.schema.columns):
            return [(self.first_slot, self.slots.arrays[-2][: self.slots.count])]
        parts = [(self.first_address, self.steps.arrays[number][: self.steps.count])]
        if number in self.schema.obs:
            leaf = number - self.schema.obs[0]
            parts.append((self.first_slot, self.slots.arrays[leaf][: self.slots.count]))
        return parts
