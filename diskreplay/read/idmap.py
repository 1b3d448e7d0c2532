"""From permanent ids to a handle's own dense numbers."""

import numpy as np

from diskreplay._arrays import Array, grown


class IdMap:
    """Runs of consecutive ids that map to consecutive numbers. One writer makes one long run."""

    def __init__(self) -> None:
        # Rows of first id, stop id and (number - id), sorted. The first row catches lower ids.
        self._runs: Array = np.array([[np.iinfo(np.int64).min, np.iinfo(np.int64).min, 0]])
        self._count = 1
        self._columns: tuple[Array, ...] | None = None

    @property
    def runs(self) -> tuple[Array, Array, Array]:
        """Each run's first id, length and first number, in the order of the ids."""
        firsts, stops, shifts = self._runs[1 : self._count].T
        return firsts.copy(), stops - firsts, firsts + shifts

    @property
    def id_limit(self) -> int:
        """One more than the highest id."""
        return max(int(self._runs[self._count - 1, 1]), 0)

    def below(self, number: int) -> "IdMap":
        """A new map of the ids whose numbers are below this one."""
        runs = self._runs[1 : self._count].copy()
        runs[:, 1] = np.minimum(runs[:, 1], number - runs[:, 2])
        part = IdMap()
        part._runs = np.concatenate([part._runs, runs[runs[:, 0] < runs[:, 1]]])
        part._count = len(part._runs)
        return part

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
        # In one statement: after an interrupt, priorities still find their steps through this.
        runs[keep:count], self._runs, self._count, self._columns = joined, runs, count, None
        return True

    def extend_last(self, first_id: int, length: int, first_number: int) -> bool:
        """Add one run, if it simply goes on from the highest one. Says whether it did."""
        _, stop, shift = self._runs[self._count - 1].tolist()
        if stop != first_id or shift != first_number - first_id:
            return False
        self._runs[self._count - 1, 1] += length
        if self._columns is not None:
            self._columns[1][-1] += length
        return True

    def find(self, ids: Array) -> Array:
        """The number of each id, or -1."""
        if self._columns is None:
            self._columns = tuple(self._runs[: self._count].T.copy())
        firsts, stops, shifts = self._columns
        if self._count == 2 and len(ids):
            numbers: Array = ids - firsts[1]
            # As unsigned numbers, those below the run are above it too.
            if numbers.view(np.uint64).max() < int(stops[1] - firsts[1]):
                return numbers + (firsts[1] + shifts[1]) if firsts[1] + shifts[1] else numbers
        run = firsts[1:].searchsorted(ids, "right")
        return np.where(ids < stops.take(run), ids + shifts.take(run), -1)
