"""Sets of step ids as sorted runs, with one value for each run."""

from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array


class RangeMap(NamedTuple):
    """A map from ids to values, as sorted half-open runs that do not overlap.

    `starts` [2, 9], `stops` [4, 10] and `values` [0.5, 3.0] are {2: 0.5, 3: 0.5, 9: 3.0}.
    """

    starts: Array
    stops: Array
    values: Array

    @staticmethod
    def of(first_ids: Array, lengths: Array, values: Array | float = np.nan) -> "RangeMap":
        """From disjoint runs in any order. Adjacent runs with equal values are joined."""
        if not len(first_ids):
            return NO_RANGES
        order = first_ids.argsort(kind="stable")
        starts, stops = first_ids[order], (first_ids + lengths)[order]
        ordered = np.broadcast_to(np.asarray(values, np.float64), order.shape)[order]
        bits = ordered.view(np.int64)  # So that NaN equals NaN.
        is_break = (starts[1:] != stops[:-1]) | (bits[1:] != bits[:-1])
        is_first, is_last = np.append(True, is_break), np.append(is_break, True)
        return RangeMap(starts[is_first], stops[is_last], ordered[is_first])

    @property
    def lengths(self) -> Array:
        """How many ids each run has."""
        return self.stops - self.starts

    def find(self, ids: Array) -> Array:
        """The run that holds each id, or -1."""
        if not len(self.starts):
            return np.full(len(ids), -1)
        rows = self.starts.searchsorted(ids, "right") - 1
        return np.where(ids < self.stops[rows], rows, -1)

    def without(self, other: "RangeMap") -> "RangeMap":
        """These runs, less the ids of `other`."""
        if not len(self.starts) or not len(other.starts):
            return self
        edges = np.concatenate([self.starts, self.stops, other.starts, other.stops])
        edges.sort(kind="stable")
        starts, lengths = edges[:-1], np.diff(edges)
        rows = self.find(starts)
        is_kept = (lengths > 0) & (rows >= 0) & (other.find(starts) < 0)
        return RangeMap.of(starts[is_kept], lengths[is_kept], self.values[rows[is_kept]])

    def union(self, other: "RangeMap") -> "RangeMap":
        """The ids of both. An id that both have keeps its value from `self`."""
        if not len(other.starts):
            return self
        both = RangeMap(*map(np.concatenate, zip(self, other.without(self), strict=True)))
        return RangeMap.of(both.starts, both.lengths, both.values)


NO_RANGES = RangeMap(NO_INDEXES, NO_INDEXES, np.zeros(0))
