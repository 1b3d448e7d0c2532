"""A set of ids, kept as ranges."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from diskreplay._arrays import Array


@dataclass(frozen=True)
class IdRanges:
    """Rising bounds `start, stop, start, stop, ...`; a range holds its start but not its stop."""

    bounds: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.bounds)

    @cached_property
    def _array(self) -> Array:
        return np.array(self.bounds, np.int64)

    def contains(self, ids: Array) -> Array:
        """For each id, whether it is in the set."""
        inside: Array = self._array.searchsorted(ids, "right") % 2 == 1
        return inside

    def with_ids(self, ids: Array) -> "IdRanges":
        """The set with `ids` added."""
        new = np.unique(ids[~self.contains(ids)])
        # A bound that two ranges share is where they join.
        bounds, uses = np.unique(np.concatenate([self._array, new, new + 1]), return_counts=True)
        return IdRanges(tuple(bounds[uses == 1].tolist()))
