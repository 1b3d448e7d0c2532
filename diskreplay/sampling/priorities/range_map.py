"""Sets of step ids as sorted ranges, with one value for each range."""

from typing import NamedTuple

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array


class RangeMap(NamedTuple):
    """A map from ids to floats, as sorted half-open ranges that do not overlap.

    `starts` [2, 9], `stops` [4, 10] and `values` [0.5, 3.0] are {2: 0.5, 3: 0.5, 9: 3.0}.
    It also serves as a plain set of ids, whose values are ignored.
    """

    starts: Array
    stops: Array
    values: Array

    @staticmethod
    def of(first_ids: Array, lengths: Array, values: Array | float = np.nan) -> "RangeMap":
        """Build a map from disjoint ranges in any order, joining neighbours of equal value."""
        if not len(first_ids):
            return NO_RANGES
        order = first_ids.argsort(kind="stable")
        starts, stops = first_ids[order], (first_ids + lengths)[order]
        sorted_values = np.broadcast_to(np.asarray(values, np.float64), order.shape)[order]
        bits = sorted_values.view(np.int64)  # Values are compared by bits, so that NaN equals NaN.
        is_break = (starts[1:] != stops[:-1]) | (bits[1:] != bits[:-1])
        is_first, is_last = np.append(True, is_break), np.append(is_break, True)
        return RangeMap(starts[is_first], stops[is_last], sorted_values[is_first])

    @property
    def lengths(self) -> Array:
        """How many ids each range has."""
        return self.stops - self.starts

    def find(self, ids: Array) -> Array:
        """Return the index of the range that holds each id, or -1."""
        if not len(self.starts):
            return np.full(len(ids), -1)
        rows = self.starts.searchsorted(ids, "right") - 1
        return np.where(ids < self.stops[rows], rows, -1)

    def without(self, other: "RangeMap") -> "RangeMap":
        """Return this map without the ids of `other`."""
        if not len(self.starts) or not len(other.starts):
            return self
        # Between two neighbouring edges, each map has either all ids or none.
        edges = np.concatenate([self.starts, self.stops, other.starts, other.stops])
        edges.sort(kind="stable")
        starts, lengths = edges[:-1], np.diff(edges)
        rows = self.find(starts)
        is_kept = (lengths > 0) & (rows >= 0) & (other.find(starts) < 0)
        return RangeMap.of(starts[is_kept], lengths[is_kept], self.values[rows[is_kept]])

    def below(self, limit: int) -> "RangeMap":
        """Return this map with only the ids below `limit`."""
        count = self.starts.searchsorted(limit)
        stops = np.minimum(self.stops[:count], limit)
        return RangeMap(self.starts[:count], stops, self.values[:count])

    def intersection(self, other: "RangeMap") -> "RangeMap":
        """Return this map with only the ids that `other` has too."""
        return self.without(self.without(other))

    def union(self, other: "RangeMap") -> "RangeMap":
        """Return the ids of both maps. An id that both have keeps its value from `self`."""
        if not len(other.starts):
            return self
        starts, stops, values = map(np.concatenate, zip(self, other.without(self), strict=True))
        return RangeMap.of(starts, stops - starts, values)


NO_RANGES = RangeMap(NO_INDEXES, NO_INDEXES, np.zeros(0))
