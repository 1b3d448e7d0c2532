"""The priorities of *absent* steps: those that a sampler does not see now, but may see later.

A step is absent if the sampler's handle is at an older version than the one that added the step,
or if the step is gone but a tag still holds it, so that a restore can bring it back. So is a step
that only made way for unflushed ones, which a crash would bring back.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array, distinct
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot


class _Part(NamedTuple):
    """Steps that became absent together: their ids, and a priority for each, in rising order."""

    ranges: RangeMap
    values: Array

    def priorities_of(self, ids: Array) -> Array:
        # An id plus the shift of its range is its index in `values`.
        shifts = self.ranges.lengths.cumsum() - self.ranges.stops
        priorities: Array = self.values.take(ids + shifts[self.ranges.find(ids)])
        return priorities


class AbsentPriorities(NamedTuple):
    """An immutable map from the ids of absent steps to their priorities.

    A tag can hold a whole table, whose steps then become absent a few at a time. So a change copies
    no priorities: it only adds a part, or lets go of the parts that no range needs any more.

    Attributes:
        ranges: The ids of the steps. A range's value is the number of the part that has them.
        parts: The parts, by number.
    """

    ranges: RangeMap = NO_RANGES
    parts: Mapping[float, _Part] = {}

    def may_overlap(self, first_ids: Array | Sequence[int]) -> bool:
        """Return False if ranges that start at `first_ids` lie above all absent steps.

        This is a quick test for newly added steps. True does not mean that they do overlap.
        """
        return bool(self.parts and np.min(first_ids) < self.ranges.stops[-1])

    def look_up(self, ids: Array, out: Array) -> None:
        """Write the priority of each absent step among `ids` to `out`."""
        if not self.parts:
            return
        rows = self.ranges.find(ids)
        (indexes,) = (rows >= 0).nonzero()
        numbers = self.ranges.values[rows[indexes]]
        for number in distinct(numbers).tolist():
            in_part = indexes[numbers == number]
            out[in_part] = self.parts[number].priorities_of(ids[in_part])

    def without(self, ids: RangeMap) -> "AbsentPriorities":
        """Return this map without these steps."""
        ranges = self.ranges.without(ids)
        numbers = distinct(ranges.values).tolist()
        return AbsentPriorities(ranges, {number: self.parts[number] for number in numbers})

    def with_steps(self, ids: RangeMap, values: Array) -> "AbsentPriorities":
        """Return this map with more steps, which it lacks. `values` go by rising id."""
        if not len(values):
            return self
        number = max(self.parts, default=0.0) + 1
        ranges = self.ranges.union(RangeMap.of(ids.starts, ids.lengths, number))
        return AbsentPriorities(ranges, {**self.parts, number: _Part(ids, values)})

    def complete_delta_with(self, present: PrioritySnapshot) -> Delta:
        """Return a complete delta with the priorities of `present` and of the absent steps.

        If both have a step, `present` wins.
        """
        if not self.parts:
            return delta.from_snapshot(present)
        first_ids, lengths = self.ranges.starts, self.ranges.lengths
        values = np.empty(lengths.sum())
        for ids, out in delta.ids_with_values(first_ids, lengths, values):
            self.look_up(ids, out)
        absent = present._replace(first_ids=first_ids, lengths=lengths, values=values)
        on_top = delta.from_snapshot(present)._replace(is_complete=False)
        return delta.merged([delta.from_snapshot(absent), on_top])
