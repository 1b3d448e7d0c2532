"""The priorities of *absent* steps: those that a sampler does not see now, but may see later.

A step is absent if the sampler's handle is at an older version than the one that added the step,
or if the step is gone but a tag still holds it, so that a restore can bring it back.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot


class AbsentPriorities(NamedTuple):
    """An immutable map from the ids of absent steps to their priorities.

    Attributes:
        ranges: The ids of the steps. The ranges' own values are not used.
        values: One priority for each of those ids, in rising order of the ids.
    """

    ranges: RangeMap = NO_RANGES
    values: Array = np.zeros(0)

    def may_overlap(self, first_ids: Array | Sequence[int]) -> bool:
        """Return False if ranges that start at `first_ids` lie above all absent steps.

        This is a quick test for newly added steps. True does not mean that they do overlap.
        """
        return bool(len(self.values) and np.min(first_ids) < self.ranges.stops[-1])

    def look_up(self, ids: Array, out: Array) -> Array:
        """Write the priority of each absent step among `ids` to `out`, and return their mask."""
        if not len(self.values):
            return np.zeros(len(ids), bool)
        rows = self.ranges.find(ids)
        is_absent: Array = rows >= 0
        # An id plus the shift of its range is its index in `values`.
        shifts = self.ranges.lengths.cumsum() - self.ranges.stops
        out[is_absent] = self.values[ids[is_absent] + shifts[rows[is_absent]]]
        return is_absent

    def complete_delta_with(self, present: PrioritySnapshot) -> Delta:
        """Return a complete delta with the priorities of `present` and of the absent steps.

        If both have a step, `present` wins.
        """
        if not len(self.values):
            return delta.from_snapshot(present)
        absent = present._replace(
            first_ids=self.ranges.starts, lengths=self.ranges.lengths, values=self.values
        )
        on_top = delta.from_snapshot(present)._replace(is_complete=False)
        return delta.merged([delta.from_snapshot(absent), on_top])
