"""The saved priorities of steps that a sampler's version lacks, but that can come back."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.sampling.priorities import delta
from diskreplay.sampling.priorities.delta import Delta
from diskreplay.sampling.priorities.range_map import NO_RANGES, RangeMap
from diskreplay.sampling.priorities.snapshot import PrioritySnapshot


class AbsentPriorities(NamedTuple):
    """`values` has a priority for each id of `runs`, in their order. It is never changed."""

    runs: RangeMap = NO_RANGES
    values: Array = np.zeros(0)

    def may_have(self, first_ids: Array | Sequence[int]) -> bool:
        """False if all runs that begin at these ids are later than its own. It is quick."""
        return bool(len(self.values) and np.min(first_ids) < self.runs.stops[-1])

    def look_up(self, ids: Array, found: Array) -> Array:
        """Put into `found` the priorities that it has for `ids`, and return where it had one."""
        if not len(self.values):
            return np.zeros(len(ids), bool)
        rows = self.runs.find(ids)
        has_priority: Array = rows >= 0
        shifts = self.runs.lengths.cumsum() - self.runs.stops
        found[has_priority] = self.values[ids[has_priority] + shifts[rows[has_priority]]]
        return has_priority

    def under(self, present: PrioritySnapshot) -> Delta:
        """The delta that replaces all priorities by `present`, and by these where it has none."""
        if not len(self.values):
            return delta.from_snapshot(present)
        own = present._replace(
            first_ids=self.runs.starts, lengths=self.runs.lengths, values=self.values
        )
        later = delta.from_snapshot(present)._replace(is_complete=False)
        return delta.merged([delta.from_snapshot(own), later])
