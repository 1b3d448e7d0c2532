"""Maps permanent ids, which have gaps, to a handle's own numbers, which count from 0."""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.read.lane_positions import LanePositions

_LOWEST = np.iinfo(np.int64).min
_NO_RANGES = np.zeros((0, 3), np.int64)


class IdMap:
    """Maps step ids to positions, or episode ids to episode rows. Both are called *numbers* here.

    It stores ranges of consecutive ids that have consecutive numbers, so the steps of a single
    stream take one entry. The range `(first 70, stop 73, shift -66)` maps the ids 70, 71 and 72 to
    the numbers 4, 5 and 6.

    Attributes:
        lane_positions: Maps the steps of a stage with several lanes, if there is such a stage.
            They form no long ranges, because the lanes take turns. They have the highest numbers.
    """

    def __init__(self, ranges: Array = _NO_RANGES, is_kept: Array = NO_INDEXES) -> None:
        """A map of those rows of another map's `ranges` that `is_kept` marks."""
        self.lane_positions: LanePositions | None = None
        # The first `_count` rows are (first id, stop id, number - id), sorted by id. Row 0 is an
        # empty range below all ids, so that a search always lands on a row.
        (rows,) = is_kept.nonzero()
        self._count = len(rows) + 1
        # The spare rows save a copy of all when the next few ranges are added.
        self._ranges: Array = np.empty((self._count + len(rows) // 8, 3), np.int64)
        self._ranges[0] = _LOWEST, _LOWEST, 0
        ranges.take(rows, axis=0, out=self._ranges[1 : self._count], mode="clip")

    def ranges_between(self, start: int, stop: int) -> tuple[Array, Array]:
        """The ids with the numbers from `start` up to `stop`, in that order: first ids and lengths.

        The steps of `lane_positions` come last, each as a range of length 1.
        """
        ranges = self._ranges[1 : self._count]
        is_inside = (ranges[:, 1] + ranges[:, 2] > start) & (ranges[:, 0] + ranges[:, 2] < stop)
        first_ids, stop_ids, shifts = ranges.compress(is_inside & (start < stop), axis=0).T
        first_ids = np.maximum(first_ids, start - shifts)
        order = (first_ids + shifts).argsort(kind="stable")
        first_ids, lengths = (
            first_ids[order],
            (np.minimum(stop_ids, stop - shifts) - first_ids)[order],
        )
        lanes = self.lane_positions
        if lanes is None or stop <= lanes.first_position:
            return first_ids, lengths
        start = max(start, lanes.first_position)
        staged_ids = lanes.ids_from(start - lanes.first_position)[: stop - start]
        return np.append(first_ids, staged_ids), np.append(lengths, np.ones_like(staged_ids))

    @property
    def lowest_id(self) -> int:
        """The lowest id, or 0 if the map is empty."""
        lowest: list[int] = self._ranges[1 : self._count][:1, 0].tolist()
        if self.lane_positions is not None:
            lowest.append(self.lane_positions.first_id)
        return min(lowest, default=0)

    @property
    def id_limit(self) -> int:
        """One more than the highest id, or 0 if the map is empty."""
        staged_limit = 0 if self.lane_positions is None else self.lane_positions.id_limit
        return max(int(self._ranges[self._count - 1, 1]), staged_limit)

    def below(self, number: int) -> "IdMap":
        """A new map of the ids whose numbers are below `number`, without `lane_positions`."""
        ranges = self._ranges[: self._count]
        stop_ids = np.minimum(ranges[:, 1], number - ranges[:, 2])
        is_kept = ranges[:, 0] < stop_ids
        kept = IdMap(ranges, is_kept)
        kept._ranges[1 : kept._count, 1] = stop_ids[is_kept]
        return kept

    def without_first(self, count: int, slice_count: int = 0) -> "IdMap":
        """A new map without the numbers below `count`, in which all others are that much lower.

        `lane_positions` must begin at `count` or later. Its slice rows fall by `slice_count`.
        """
        ranges, lanes = self._ranges[: self._count].copy(), self.lane_positions
        ranges[1:, 2] -= count
        np.maximum(ranges[1:, 0], -ranges[1:, 2], out=ranges[1:, 0])
        kept = IdMap(ranges, ranges[:, 0] < ranges[:, 1])
        kept.lane_positions = lanes and lanes.moved_down(count, slice_count)
        return kept

    def add(self, first_ids: Array, lengths: Array, first_number: int) -> bool:
        """Give these ranges of ids the numbers from `first_number` on, in the order given.

        Returns False, and changes nothing, if an id would be in the map twice.
        """
        stop_ids = first_ids + lengths
        shifts = first_number + lengths.cumsum() - stop_ids
        # Join each given range to the one before it, if its ids continue there.
        begins = np.append(True, first_ids[1:] != stop_ids[:-1])
        ends = np.append(begins[1:], True)
        new = np.stack([first_ids[begins], stop_ids[ends], shifts[begins]], 1)

        # Sort them in. Only the old ranges from the lowest new id on, usually one, take part.
        untouched = int(self._ranges[: self._count, 0].searchsorted(new[:, 0].min(), "right")) - 1
        tail = np.concatenate([self._ranges[untouched : self._count], new])
        tail = tail[tail[:, 0].argsort(kind="stable")]
        if (tail[1:, 0] < tail[:-1, 1]).any():
            return False

        # Join neighbours whose ids and numbers both continue.
        begins = np.append(True, (tail[1:, 0] != tail[:-1, 1]) | (tail[1:, 2] != tail[:-1, 2]))
        joined = tail[begins]
        joined[:, 1] = tail[np.append(begins[1:], True), 1]
        count = untouched + len(joined)
        ranges = grown(self._ranges, count)
        # Atomic (see _runtime/atomic.py), so that an interrupt cannot leave the map half changed.
        # Samplers still use it afterwards, to find the steps that their priorities belong to.
        ranges[untouched:count], self._ranges, self._count = joined, ranges, count
        return True

    def add_one(self, first_id: int, length: int, first_number: int) -> bool:
        """Like `add` for a single range. It is quick if the range continues the highest one."""
        _, stop_id, shift = self._ranges[self._count - 1].tolist()
        if stop_id != first_id or shift != first_number - first_id:
            return self.add(np.array([first_id]), np.array([length]), first_number)
        self._ranges[self._count - 1, 1] = stop_id + length
        return True

    def find(self, ids: Array) -> Array:
        """The number of each id, or -1 for an id that is not in the map."""
        numbers = kernels.map_runs(self._ranges[: self._count], ids)
        if (lanes := self.lane_positions) is not None:
            numbers = np.maximum(numbers, lanes.find(ids))
        return numbers
