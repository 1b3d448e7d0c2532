"""A segment tree of float64 masses, which finds leaves in proportion to them."""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.kernels.tree import FAN_OUT

_CACHE_LINE = 64


class SumTree:
    """A tree of sums and a tree of minima over the same leaves. With a fan-out of 2, not 8:

        sums     1 0 2 1 0 0 3 1   the leaves       minima
                  1   3   0   4                      1   1  inf  1   the least mass above 0
                    4       4                          1       1
                        8                                  1

    Parents are computed anew from their children, never adjusted, so no error builds up.
    """

    def __init__(self) -> None:
        # The levels, from the leaves up to the root. The minima start one level above the leaves.
        self._sums: tuple[Array, ...] = (np.zeros(0),)
        self._minima: tuple[Array, ...] = ()
        self.make_room(1)

    @property
    def total(self) -> float:
        """The sum of all masses."""
        return float(self._sums[-1].item(0))

    @property
    def least(self) -> float:
        """The least mass above 0; infinite if there is none."""
        return float(self._minima[-1].item(0))

    def make_room(self, size: int) -> None:
        """Grow the tree to at least `size` leaves. New leaves have no mass."""
        old_sums, old_minima = self._sums, self._minima
        if size <= len(old_sums[0]):
            return
        level_sizes = [max(size, len(old_sums[0]) * 5 // 4, FAN_OUT)]
        while level_sizes[-1] > 1:
            level_sizes.append(-(-level_sizes[-1] // FAN_OUT))
        sums = tuple(map(_zeroed_level, level_sizes))
        minima = tuple(map(_zeroed_level, level_sizes[1:]))
        for level in minima:
            level[:] = np.inf
        for old, new in (
            *zip(old_sums, sums, strict=False),
            *zip(old_minima, minima, strict=False),
        ):
            new[: len(old)] = old
        # Any new levels have mass only on the path from leaf 0 to the root. Setting that leaf to
        # the mass that it has already computes that path.
        kernels.set_leaves(sums, minima, np.zeros(1, np.int64), sums[0][:1].copy())
        self._sums, self._minima = sums, minima

    def masses(self, leaves: Array) -> Array:
        """Return the mass of each of `leaves`."""
        return self._sums[0].take(leaves)

    def set(self, leaves: Array, masses: Array) -> None:
        """Give leaves finite masses of 0 or more. A repeated leaf gets its last mass."""
        kernels.set_leaves(self._sums, self._minima, leaves, masses)

    def draw(self, count: int, generator: np.random.Generator) -> Array:
        """Draw `count` leaves in proportion to their masses. The total must be above 0."""
        return kernels.descend(self._sums, generator.random(count))


def _zeroed_level(count: int) -> Array:
    """Return a level of at least `count` nodes, aligned so that siblings share a cache line."""
    size = -(-count // FAN_OUT) * FAN_OUT
    memory = np.zeros(size + FAN_OUT)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + size]
