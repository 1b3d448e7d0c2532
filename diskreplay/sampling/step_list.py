"""The steps that were drawable at one time, numbered from 0 whatever changes later."""

import hashlib
import weakref
from typing import Any, Self

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.read.drawable import DrawableSteps

# The first id of each range of steps, and how many steps it has. Its ids are a stride apart.
IdRanges = tuple[Array, Array]


class StepList:
    """A fixed list of steps, oldest first, which is held as ranges of ids.

    A step's *index* is its place in the list. Until the table changes, that is also the step's
    rank, which is much quicker to look up than its id.

    Attributes:
        id_ranges: The ids of the steps.
        stride: The view's stride, which is the distance between the ids of one range.
        starts: The index at which each range begins, and last the size.
        size: The number of steps.
    """

    def __init__(self, id_ranges: IdRanges, stride: int) -> None:
        self.id_ranges = id_ranges
        self.stride = stride
        self.starts: Array = np.append(0, id_ranges[1].cumsum())
        self.size = int(self.starts[-1])
        # The drawable steps that the list was last compared with, and their count of updates at
        # that time if the two were equal.
        self._compared: tuple[weakref.ref[DrawableSteps], int | None] | None = None

    @classmethod
    def of(cls, drawable: DrawableSteps) -> Self:
        """Return the list of the steps that are drawable now."""
        steps = cls(drawable.id_ranges(), drawable.stride)
        steps._compared = weakref.ref(drawable), drawable.updates
        return steps

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compared": None}

    def oldest(self, count: int) -> "StepList":
        """Return the list of the first `count` steps."""
        counts = np.diff(self.starts.clip(max=count))
        return StepList((self.id_ranges[0][counts > 0], counts[counts > 0]), self.stride)

    def fingerprint(self) -> str:
        """Return a text that is equal for lists in which each index means the same step."""
        first_ids, starts = self.id_ranges[0], self.starts
        # Merges join ranges, so only those that do not continue the one before tell steps apart.
        shifts = first_ids - starts[:-1] * self.stride
        (breaks,) = np.diff(shifts, prepend=shifts[:1] - 1).nonzero()
        ranges = np.concatenate([first_ids[breaks], starts[breaks], [self.size]])
        return hashlib.sha256(ranges.astype("<i8").tobytes()).hexdigest()

    def ids_at(self, indexes: Array) -> Array:
        """Return the ids of the steps at these indexes."""
        first_ids, _ = self.id_ranges
        ranges, ids = kernels.find_ranges(self.starts, first_ids, 0, len(first_ids), indexes)
        if self.stride > 1:
            ids += (indexes - self.starts.take(ranges)) * (self.stride - 1)
        return ids

    def locate(self, drawable: DrawableSteps, indexes: Array) -> tuple[Array, Array]:
        """Return the slice rows and timesteps of these steps, without those that are gone."""
        if self._equals(drawable):
            return drawable.at_ranks(indexes)
        slice_rows, timesteps, is_drawable = drawable.find(self.ids_at(indexes))
        return slice_rows[is_drawable], timesteps[is_drawable]

    def _equals(self, drawable: DrawableSteps) -> bool:
        """Whether the list is known to hold just the drawable steps, so that indexes are ranks.

        A comparison passes over all timeslices, so it is not repeated when the table changes.
        """
        if self._compared is None or self._compared[0]() is not drawable:
            is_equal = drawable.total == self.size and all(
                map(np.array_equal, drawable.id_ranges(), self.id_ranges)
            )
            self._compared = weakref.ref(drawable), drawable.updates if is_equal else None
        return self._compared[1] == drawable.updates
