"""From permanent ids to a handle's own dense numbers."""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array, grown
from diskreplay.read.lane_positions import LanePositions

_LOWEST = np.iinfo(np.int64).min
_NO_RUNS = np.zeros((0, 3), np.int64)


class IdMap:
    """Runs of consecutive ids that map to consecutive numbers. One stream makes one long run.

    The run `(first 70, stop 73, shift -66)` maps the ids 70, 71 and 72 to 4, 5 and 6. The steps of
    an `lane_positions` form no such runs, and have the highest numbers.
    """

    def __init__(self, runs: Array = _NO_RUNS) -> None:
        self.lane_positions: LanePositions | None = None
        # Rows of first id, stop id and (number - id), sorted. The first row catches lower ids.
        self._runs: Array = np.concatenate([[[_LOWEST, _LOWEST, 0]], runs])
        self._count = len(self._runs)

    @property
    def ranges(self) -> tuple[Array, Array, Array]:
        """Each run's first id, length and first number."""
        firsts, stops, shifts = self._runs[1 : self._count].T.copy()
        runs = firsts, stops - firsts, firsts + shifts
        if (staged := self.lane_positions) is None:
            return runs
        ids = staged.ids_from(0)
        singles = ids, np.ones_like(ids), staged.first_position + np.arange(len(ids))
        first_ids, lengths, numbers = map(np.concatenate, zip(runs, singles, strict=True))
        return first_ids, lengths, numbers

    @property
    def id_limit(self) -> int:
        """One more than the highest id."""
        staged_limit = 0 if self.lane_positions is None else self.lane_positions.id_limit
        return max(int(self._runs[self._count - 1, 1]), staged_limit)

    def below(self, number: int) -> "IdMap":
        """A new map of the ids whose numbers are below this one."""
        runs = self._runs[1 : self._count].copy()
        runs[:, 1] = np.minimum(runs[:, 1], number - runs[:, 2])
        return IdMap(runs[runs[:, 0] < runs[:, 1]])

    def add(self, first_ids: Array, lengths: Array, first_number: int) -> bool:
        """Number these runs from `first_number` on. False, and no change, if an id repeats."""
        stops = first_ids + lengths
        shifts = first_number + lengths.cumsum() - stops
        begins = np.append(True, first_ids[1:] != stops[:-1])
        new = np.stack([first_ids[begins], stops[np.append(begins[1:], True)], shifts[begins]], 1)
        keep = int(self._runs[: self._count, 0].searchsorted(new[:, 0].min(), "right")) - 1
        tail = np.concatenate([self._runs[keep : self._count], new])
        tail = tail[tail[:, 0].argsort(kind="stable")]
        if (tail[1:, 0] < tail[:-1, 1]).any():
            return False
        begins = np.append(True, (tail[1:, 0] != tail[:-1, 1]) | (tail[1:, 2] != tail[:-1, 2]))
        joined = tail[begins]
        joined[:, 1] = tail[np.append(begins[1:], True), 1]
        count = keep + len(joined)
        runs = grown(self._runs, count)
        # Atomic (see _runtime/atomic.py): after an interrupt, priorities still find their steps.
        runs[keep:count], self._runs, self._count = joined, runs, count
        return True

    def add_one(self, first_id: int, length: int, first_number: int) -> bool:
        """`add` for one run, which is quick if that continues the highest."""
        _, stop, shift = self._runs[self._count - 1].tolist()
        if stop != first_id or shift != first_number - first_id:
            return self.add(np.array([first_id]), np.array([length]), first_number)
        self._runs[self._count - 1, 1] = stop + length
        return True

    def find(self, ids: Array) -> Array:
        """The number of each id, or -1."""
        numbers = kernels.map_runs(self._runs[: self._count], ids)
        if (staged := self.lane_positions) is not None:
            numbers = np.maximum(numbers, staged.find(ids))
        return numbers
