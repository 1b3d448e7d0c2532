"""Rows in memory that wait for their commit."""

from collections.abc import Sequence

from diskreplay._arrays import Array
from diskreplay.storage.ranges import IdRanges
from diskreplay.storage.shard import Layout
from diskreplay.store import slices
from diskreplay.store.schema import Schema
from diskreplay.store.values import TEXT_LAYOUT

# Addresses from here on are in memory, and rise in the order of adding.
IN_MEMORY = 1 << 60
_SLOTS = IN_MEMORY + (1 << 59)


class Rows:
    """Growing arrays of one length.

    Rows are written past `count` first, and exist once it is raised. So a failure or a Ctrl-C in
    between leaves nothing half added.
    """

    def __init__(self, layouts: Sequence[Layout], expected: int = 0) -> None:
        self.arrays = [layout.empty(expected) for layout in layouts]
        self.count = 0
        self._layouts = layouts
        self._room = expected

    def make_room(self, more: int) -> None:
        """Make sure that `more` rows can be written."""
        if self.count + more <= self._room:
            return
        room = max(self.count + more, 2 * self._room)
        for number, layout in enumerate(self._layouts):
            larger = layout.empty(room)
            larger[: self.count] = self.arrays[number][: self.count]
            self.arrays[number] = larger
        self._room = room


class Buffer:
    """A segment in memory, which only grows.

    `steps` has an array a column. `slots` has a row a timeslice: the leaves of its next
    observation, then its meta, then its record.
    """

    def __init__(self, schema: Schema, previous: "Buffer | None" = None) -> None:
        self.schema = schema
        slot_layouts = [column.layout for column in schema.next_columns]
        self.steps: Rows = Rows(
            [column.layout for column in schema.columns],
            min(previous.steps.count, (64 << 20) // schema.step_bytes) if previous else 0,
        )
        self.slots: Rows = Rows([*slot_layouts, TEXT_LAYOUT, Layout(slices.RECORD, (), 1)])
        self.slot_bytes = sum(layout.row_bytes for layout in slot_layouts) + slices.RECORD.itemsize
        # The gap keeps timeslices of two buffers from looking like neighbours.
        self.first_address: int = (
            previous.first_address + previous.steps.count + 1 if previous else IN_MEMORY
        )
        self.first_slot: int = previous.first_slot + previous.slots.count if previous else _SLOTS
        # How much more than its steps its items cost.
        self.surplus_cost = 0
        self._dead = (IdRanges(), 0)

    @property
    def records(self) -> Array:
        """A record a timeslice, in the order of adding."""
        return self.slots.arrays[-1][: self.slots.count]

    def kept_steps(self, deleted: IdRanges) -> int:
        """How many steps are not in deleted episodes; for items, their costs."""
        # Rows are never added to an episode that is known to be deleted, so the count holds.
        if deleted is not self._dead[0]:
            self._dead = (deleted, slices.dead_steps(self.records, deleted))
        return self.steps.count + self.surplus_cost - self._dead[1]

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
