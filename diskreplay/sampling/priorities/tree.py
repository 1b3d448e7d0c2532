"""A segment tree of float64 masses, which finds leaves in proportion to them."""

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import Array
from diskreplay.kernels.tree import FAN_OUT

_CACHE_LINE = 64
_LEAVES_AT_ONCE = 1 << 17


class SumTree:
    """A tree of sums and a tree of minima over the same leaves. With a fan-out of 2, not 8:

        sums     1 0 2 1 0 0 3 1   the leaves       minima
                  1   3   0   4                      1   1   0   1   the least mass above 0, if any
                    4       4                          1       1
                        8                                  1

    Parents are computed anew from their children, never adjusted, so no error builds up. A new tree
    is all zeros, which take no memory until they are written.
    """

    def __init__(self, size: int) -> None:
        level_sizes = [max(size, FAN_OUT)]
        while level_sizes[-1] > 1:
            level_sizes.append(-(-level_sizes[-1] // FAN_OUT))
        # The levels, from the leaves up to the root. The minima start one level above the leaves.
        self._sums = tuple(map(_zeroed_level, level_sizes))
        self._minima = tuple(map(_zeroed_level, level_sizes[1:]))
        self.leaves = self._sums[0]

    @property
    def least(self) -> float:
        """The least mass above 0; or 0 if no leaf has mass."""
        least: float = self._minima[-1].item(0)
        return least

    def sum_up(self, count: int) -> None:
        """Compute the nodes above the first `count` leaves, after writing to `leaves` directly."""
        for start in range(0, count, _LEAVES_AT_ONCE):
            first_siblings = np.arange(start, min(start + _LEAVES_AT_ONCE, count), FAN_OUT)
            self.set(first_siblings, self.leaves.take(first_siblings))

    def set(self, leaves: Array, masses: Array) -> None:
        """Give leaves finite masses of 0 or more. A repeated leaf gets its last mass."""
        kernels.set_leaves(self._sums, self._minima, leaves, masses)

    def toggle(self, is_on: Array, leaves: Array, masses: Array) -> None:
        """Invert `is_on` at distinct leaves. Those that are on then get `masses`, the others 0."""
        kernels.toggle_leaves(self._sums, self._minima, is_on, leaves, masses)

    def draw(self, shares: Array, first_leaf: int) -> Array:
        """Return the leaf at each share of the total mass, which must be above 0.

        The masses are counted from `first_leaf` to the last leaf, and then on from leaf 0.
        """
        return kernels.descend(self._sums, shares, first_leaf)


def _zeroed_level(count: int) -> Array:
    """Return a level of at least `count` nodes, aligned so that siblings share a cache line."""
    size = -(-count // FAN_OUT) * FAN_OUT
    memory = np.zeros(size + FAN_OUT)
    start = -memory.ctypes.data % _CACHE_LINE // memory.itemsize
    return memory[start : start + size]
