"""A set of ids that is stored compactly, as ranges."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property
from diskreplay.kernels import spread
from diskreplay.storage import fields


@dataclass(frozen=True)
class IdRanges:
    """A set of ids, as the rising bounds `start, stop, start, stop, ...` of half-open ranges.

    (2, 5, 9, 10) is {2, 3, 4, 9}. So an id is in the set if an odd number of bounds are <= it.
    """

    bounds: tuple[int, ...] = ()

    @classmethod
    def from_pairs(cls, pairs: Iterable[Sequence[object]]) -> "IdRanges":
        """Parse `[start, stop]` pairs from a store's JSON. Raises one of `fields.MALFORMED`."""
        bounds = tuple(fields.count(bound) for start, stop in pairs for bound in (start, stop))
        if any(low >= high for low, high in itertools.pairwise(bounds)):
            raise ValueError("its ranges of ids are out of order")
        return cls(bounds)

    @classmethod
    def covering(cls, ids: Array, most_ranges: int) -> "IdRanges":
        """Return a superset of `ids`: the smallest gaps are filled to stay within `most_ranges`."""
        ids = np.unique(ids)
        gaps = np.diff(ids)
        (open_gaps,) = (gaps > 1).nonzero()
        open_gaps = np.sort(open_gaps[np.argsort(-gaps[open_gaps])[: most_ranges - 1]])
        starts = ids[np.append(0, open_gaps + 1)]
        stops = ids[np.append(open_gaps, -1)] + 1
        return cls(tuple(np.stack([starts, stops], axis=1).ravel().tolist()))

    def pairs(self) -> list[tuple[int, int]]:
        """Return the start and the stop of each range."""
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    @property
    def range_count(self) -> int:
        """The number of ranges."""
        return len(self.bounds) // 2

    @property
    def id_count(self) -> int:
        """The number of ids."""
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    @cached_property
    def _array(self) -> Array:
        return np.array(self.bounds, np.int64)

    def ids(self) -> Array:
        """Return all ids, in rising order."""
        starts, stops = self._array[::2], self._array[1::2]
        return spread(starts, stops - starts)

    def contains(self, ids: Array) -> Array:
        """Return for each id whether it is in the set."""
        inside: Array = self._array.searchsorted(ids, "right") % 2 == 1
        return inside

    def covers(self, other: "IdRanges") -> bool:
        """Return whether every id of `other` is in the set."""
        return self.with_ranges(other) == self

    def widened(self, most_ranges: int) -> "IdRanges":
        """Return a superset in which the smallest gaps are filled to stay within `most_ranges`."""
        gaps = self._array[1:-1].reshape(-1, 2)
        open_gaps = np.sort(np.argsort(gaps[:, 0] - gaps[:, 1])[: most_ranges - 1])
        return IdRanges((*self.bounds[:1], *gaps[open_gaps].ravel().tolist(), *self.bounds[-1:]))

    def last(self, count: int) -> "IdRanges":
        """Return the highest `count` ranges. `count` must be at least 1."""
        return IdRanges(self.bounds[-2 * count :])

    def overlapping(self, other: "IdRanges") -> "IdRanges":
        """Return each whole range of this set that shares an id with `other`."""
        pairs = self._array.reshape(-1, 2)
        other_bounds = np.array(other.bounds, np.int64)
        bounds_up_to_start = other_bounds.searchsorted(pairs[:, 0], "right")
        starts_inside_other = bounds_up_to_start % 2 == 1
        contains_a_bound = other_bounds.searchsorted(pairs[:, 1]) > bounds_up_to_start
        overlaps = starts_inside_other | contains_a_bound
        return IdRanges(tuple(pairs[overlaps].ravel().tolist()))

    def with_ranges(self, *others: "IdRanges") -> "IdRanges":
        """Return the union of this set and the others."""
        bounds: list[int] = []
        for start, stop in sorted(pair for ids in (self, *others) for pair in ids.pairs()):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], stop)
            else:
                bounds += start, stop
        return IdRanges(tuple(bounds))

    def with_ids(self, ids: Array) -> "IdRanges":
        """Return this set with `ids` added."""
        new_ids = np.unique(ids[~self.contains(ids)])
        # Each new id is a range of its own. Where two ranges touch, their shared bound is dropped.
        bounds, uses = np.unique(
            np.concatenate([self._array, new_ids, new_ids + 1]), return_counts=True
        )
        return IdRanges(tuple(bounds[uses == 1].tolist()))
