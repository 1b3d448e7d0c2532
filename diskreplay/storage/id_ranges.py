"""A set of ids, kept as ranges."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay._util.cached_property import cached_property
from diskreplay.storage import fields


@dataclass(frozen=True)
class IdRanges:
    """A set of ids, as the rising bounds `start, stop, start, stop, ...` of half-open ranges.

    (2, 5, 9, 10) is {2, 3, 4, 9}. So an id is in the set if an odd number of bounds are <= it.
    """

    bounds: tuple[int, ...] = ()

    @classmethod
    def from_pairs(cls, pairs: Iterable[Sequence[object]]) -> "IdRanges":
        """From a store's JSON. Raises one of `fields.MALFORMED` if it is not sound."""
        bounds = tuple(fields.count(bound) for start, stop in pairs for bound in (start, stop))
        if any(low >= high for low, high in itertools.pairwise(bounds)):
            raise ValueError("its ranges of ids are out of order")
        return cls(bounds)

    @classmethod
    def covering(cls, ids: Array, most_ranges: int) -> "IdRanges":
        """A set with all of `ids`. The smallest gaps are filled, to stay within `most_ranges`."""
        ids = np.unique(ids)
        gaps = np.diff(ids)
        (cuts,) = (gaps > 1).nonzero()
        cuts = np.sort(cuts[np.argsort(-gaps[cuts])[: most_ranges - 1]])
        starts, stops = ids[np.append(0, cuts + 1)], ids[np.append(cuts, -1)] + 1
        return cls(tuple(np.stack([starts, stops], axis=1).ravel().tolist()))

    def pairs(self) -> list[tuple[int, int]]:
        """Each range's start and stop."""
        return list(zip(self.bounds[::2], self.bounds[1::2], strict=True))

    def __bool__(self) -> bool:
        return bool(self.bounds)

    @property
    def range_count(self) -> int:
        """How many ranges it has."""
        return len(self.bounds) // 2

    @property
    def id_count(self) -> int:
        """How many ids it has."""
        return sum(self.bounds[1::2]) - sum(self.bounds[::2])

    @cached_property
    def _array(self) -> Array:
        return np.array(self.bounds, np.int64)

    def contains(self, ids: Array) -> Array:
        """For each id, whether it is in the set."""
        inside: Array = self._array.searchsorted(ids, "right") % 2 == 1
        return inside

    def widened(self, most_ranges: int) -> "IdRanges":
        """The set with its smallest gaps filled, to stay within `most_ranges`."""
        gaps = self._array[1:-1].reshape(-1, 2)
        kept = np.sort(np.argsort(gaps[:, 0] - gaps[:, 1])[: most_ranges - 1])
        return IdRanges((*self.bounds[:1], *gaps[kept].ravel().tolist(), *self.bounds[-1:]))

    def last(self, count: int) -> "IdRanges":
        """Its highest ranges, up to a `count` of at least 1."""
        return IdRanges(self.bounds[-2 * count :])

    def overlapping(self, other: "IdRanges") -> "IdRanges":
        """Those of its ranges that share an id with `other`, whole."""
        pairs, other_bounds = self._array.reshape(-1, 2), np.array(other.bounds, np.int64)
        before = other_bounds.searchsorted(pairs[:, 0], "right")
        # Either a range starts inside `other`, or a bound of `other` lies inside the range.
        overlaps = (before % 2 == 1) | (other_bounds.searchsorted(pairs[:, 1]) > before)
        return IdRanges(tuple(pairs[overlaps].ravel().tolist()))

    def with_ranges(self, *others: "IdRanges") -> "IdRanges":
        """The union of the sets."""
        bounds: list[int] = []
        for start, stop in sorted(pair for ids in (self, *others) for pair in ids.pairs()):
            if bounds and start <= bounds[-1]:
                bounds[-1] = max(bounds[-1], stop)
            else:
                bounds += start, stop
        return IdRanges(tuple(bounds))

    def with_ids(self, ids: Array) -> "IdRanges":
        """The set with `ids` added."""
        new = np.unique(ids[~self.contains(ids)])
        # A bound that two ranges share is where they join.
        bounds, uses = np.unique(np.concatenate([self._array, new, new + 1]), return_counts=True)
        return IdRanges(tuple(bounds[uses == 1].tolist()))
