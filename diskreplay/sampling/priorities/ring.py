"""Lays a moving range of positions onto arrays of a fixed size, so that no value has to move.

A full table gains steps at one end, and loses them at the other. A new step takes the *slot* of an
evicted one. This ring of 6 slots has room for the positions from 10 up to 16:

    slot         0   1   2   3   4   5
    position    14  15  10  11  12  13          `first` is 10, and `first_slot` is 2
"""

import math

import numpy as np

from diskreplay import kernels
from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.read.live_steps import EVICTED_KEPT_DIVISOR
from diskreplay.storage.index import TableState

# Freeing slots has a fixed cost, and one for each slot, which the read that does it has to bear.
FEWEST_FREED, _MOST_FREED = 1 << 13, 1 << 16
# A ring for up to this many steps is copied too quickly to delay a read much.
_LARGEST_COPIED = 1 << 17
# A priority, a leaf, its share of the tree's nodes and a flag; and the same for the spare slots.
_BYTES_PER_STEP = 22
# `kernels.map_runs` needs a first row that starts below every number. This one holds no number.
_NO_RUN = [np.iinfo(np.int64).min] * 2 + [0]


class Ring:
    """An immutable map from the positions from `first` up to `stop` to `size` slots."""

    def __init__(self, size: int, first: int, first_slot: int = 0) -> None:
        self.size, self.first, self.first_slot = size, first, first_slot
        self.stop = first + size
        # The position at which the slots begin again at 0.
        self._wrap = wrap = self.stop - first_slot
        shift = first_slot - first
        self._slot_runs = np.array([_NO_RUN, [first, wrap, shift], [wrap, self.stop, -wrap]])
        self._position_runs = np.array([_NO_RUN, [0, first_slot, wrap], [first_slot, size, -shift]])

    def advanced(self, first: int) -> "Ring":
        """Return a ring that begins at the later position `first`. Steps keep their slots."""
        return Ring(self.size, first, (self.first_slot + first - self.first) % self.size)

    def slots(self, positions: Array) -> Array:
        """Return the slot of each position, or -1 for a position outside the ring."""
        return kernels.map_runs(self._slot_runs, positions)

    def positions(self, slots: Array) -> Array:
        """Return the position in each slot."""
        return kernels.map_runs(self._position_runs, slots)

    def slices(self, start: int, stop: int) -> tuple[slice, slice]:
        """Return the slots of the positions from `start` up to `stop`, in order, as two slices."""
        wrap, size = self._wrap, self.size
        if stop <= wrap:
            return slice(start - wrap + size, stop - wrap + size), slice(0, 0)
        return slice(min(start - wrap, 0) + size, size), slice(max(start - wrap, 0), stop - wrap)

    def unroll(self, by_slot: Array, stop: int, out: Array) -> None:
        """Copy the entries of the positions up to `stop`, in order, to the start of `out`."""
        parts = [by_slot[part] for part in self.slices(self.first, stop)]
        np.concatenate(parts, out=out[: stop - self.first])


def free_slots_for(span: int) -> int:
    """Return how many slots a full ring frees at once, if `span` positions are not evicted."""
    return min(max(span // 8, FEWEST_FREED), _MOST_FREED)


def evicted_kept_for(span: int) -> int:
    """Return how many evicted steps a ring should keep. See `EVICTED_KEPT_DIVISOR`."""
    return max(span // EVICTED_KEPT_DIVISOR, FEWEST_FREED)


def ring_size_for(span: int, state: TableState, outgrown: int = 0) -> int:
    """Choose the size of a ring for `span` positions, in place of one of the size `outgrown`.

    Growing copies a ring, and a slot takes no memory until it is used. So a large table gets room
    for its whole capacity at once, and one without a capacity doubles its ring.
    """
    capacity = None if state.holds_items else state.capacity
    if capacity is not None and _LARGEST_COPIED < span <= capacity:
        room = min(memory.memory_limit(), memory.address_space_left() or math.inf)
        if capacity * _BYTES_PER_STEP < room:
            return capacity + evicted_kept_for(capacity) + free_slots_for(capacity)
    size = span + 2 * evicted_kept_for(span)
    return max(size, 2 * outgrown if state.capacity is None else outgrown)
