"""A set of integers in a sorted array, which is cheap to change near either end."""

import numpy as np

from diskreplay._util.arrays import Array


class SortedSet:
    """A change moves only the numbers between itself and the nearer end, as in a queue.

    Attributes:
        numbers: The members in rising order. It is a view, which the next change makes invalid.
    """

    def __init__(self) -> None:
        self.numbers: Array = np.zeros(0, np.int64)
        # `numbers` lie in this array from `_start` on, with room on both sides.
        self._buffer = self.numbers
        self._start = 0

    def replace(self, removed: Array, added: Array) -> None:
        """Remove members, and then add distinct numbers that are no members."""
        numbers, count = self.numbers, len(self.numbers)
        middle = count // 2
        removed_places, added_places = numbers.searchsorted(removed), numbers.searchsorted(added)
        # The members from `low` up to `high`, around the middle, stay where they are.
        places = np.concatenate([removed_places, added_places, [-1, count]])
        places.sort()
        split = places.searchsorted(middle)
        low, high = places.item(split - 1) + 1, places.item(split)

        # Only the two ends take part, so places in the upper one fall by the gap between them.
        ends = np.concatenate([numbers[:low], numbers[high:], added])
        is_kept = np.ones(len(ends), bool)
        is_kept[removed_places - (high - low) * (removed_places >= high)] = False
        ends = ends[is_kept]
        ends.sort(kind="stable")  # This merges the sorted runs.
        lower_count = int(ends.searchsorted(numbers[low])) if low < high else 0

        start = self._start + low - lower_count
        stop = start + len(ends) + high - low
        if start < 0 or stop > len(self._buffer):
            count = stop - start
            start, stop = count // 2, count // 2 + count
            self._buffer = np.zeros(2 * count, np.int64)
            self._buffer[start + lower_count : start + lower_count + high - low] = numbers[low:high]
        self.numbers, self._start = self._buffer[start:stop], start
        self.numbers[:lower_count] = ends[:lower_count]
        self.numbers[lower_count + high - low :] = ends[lower_count:]
