"""One value for each step id, in memory.

A step keeps its id for ever, while its position changes at commits and evictions. So values that
are kept by id never have to move. Ids come in ranges with gaps between them, so memory is given
out in *blocks* of consecutive ids, for the ids that have values and those just ahead of them.

All blocks lie in one array, so that a batch is read or written with a single NumPy call. An id's
*slot* is its index in that array. With blocks of 4 ids, after setting the ids 21 and then 2:

    slot    0   1   2   3  |  4   5   6   7  |  8
    id     20  21  22  23  |  0   1   2   3  |  all other ids, which read as the default

A block that is dropped leaves its slots to the next new block. The array is copied only when it
has to grow, and it never shrinks.
"""

import bisect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, distinct, least
from diskreplay.kernels.blockwise import spread_in_blocks

_IDS_AT_ONCE = 1 << 17
_MOST_BLOCKS_AHEAD = 64
# `kernels.map_runs` needs a first row that starts below every id. This one holds no id.
_LOWEST = np.iinfo(np.int64).min
_EMPTY_TABLE = np.array([[_LOWEST, _LOWEST, 0]])


class StepValues:
    """A map from step ids to values of one dtype. An id that was never set has the default.

    One thread may change the values while others call `get`. A value that is read while its block
    is dropped may be another id's; such a reader compares `drop_count` before and after.

    Attributes:
        array: The value in each slot. Its last row always holds the default.
        drop_count: How many calls of `keep_only` have dropped a block.
    """

    def __init__(self, dtype: DTypeLike, default: Any, block_size: int = 16) -> None:
        self._default = default
        self._block_size = block_size
        self.array: Array = np.zeros(1, dtype)
        self.array[-1] = default
        self.drop_count = 0
        # Sorted rows of (first id, stop id, slot - id). Blocks that are neighbours both in ids and
        # in slots share a row. The table is replaced and never changed, for other threads' sake.
        self._table: Array = _EMPTY_TABLE
        # The slots from `_slot_limit` on have never been used. `_free_blocks` has the first slot
        # of each dropped block, in rising order.
        self._slot_limit = 0
        self._free_blocks: Array = NO_INDEXES
        # The table's last row as Python integers, for the shortcut in `fill`.
        self._last_row: list[int] = _EMPTY_TABLE[0].tolist()

    def slots(self, ids: Array) -> Array:
        """Return the index in `array` of each id, or -1 if the id has no block.

        This is for a caller that has to assign to `array` in a statement of its own. The slots
        hold until the next `keep_only`.
        """
        return kernels.map_runs(self._table, ids)

    def get(self, ids: Array) -> Array:
        """Return a new array with the value of each id."""
        slots = kernels.map_runs(self._table, ids)
        return self.array.take(slots, axis=0)  # Slot -1 is the last row, which has the default.

    def set(self, ids: Array, values: Any) -> None:
        """Give each id its value, or all ids one value. A repeated id gets its last value."""
        if not len(ids):
            return
        slots = kernels.map_runs(self._table, ids)
        if least(slots) < 0:
            self._add_blocks(self._with_blocks_ahead(distinct(ids[slots < 0] // self._block_size)))
            slots = kernels.map_runs(self._table, ids)
        self.array[slots] = values

    def fill(
        self, first_ids: Array | Sequence[int], lengths: Array | Sequence[int], value: Any
    ) -> None:
        """Give one value to all ids of these ranges."""
        if len(first_ids) == 1:
            # A shortcut for the newest steps of a single stream, which come before every draw.
            first, stop, shift = self._last_row
            fill_from = first_ids[0]
            fill_to = fill_from + lengths[0]
            if first <= fill_from and fill_to <= stop:
                self.array[fill_from + shift : fill_to + shift] = value
                return
        for ids in spread_in_blocks(np.asarray(first_ids), np.asarray(lengths), 1, _IDS_AT_ONCE):
            self.set(ids, value)

    def reserve(self, first_ids: Array, lengths: Array) -> None:
        """Add the blocks of these ranges in one go, so that the array grows at most once."""
        blocks = self._blocks_of(first_ids, lengths)
        new_blocks = blocks[self.slots(blocks * self._block_size) < 0]
        if len(new_blocks):
            self._add_blocks(new_blocks)

    def keep_only(self, first_ids: Array, lengths: Array) -> None:
        """Drop every block that has no id in these ranges. Its ids then have the default.

        An id outside the ranges keeps its value if it shares a block with an id inside them.
        """
        firsts, stops, _ = self._table[1:].T
        blocks = self._blocks_of(firsts, stops - firsts)
        is_kept = np.isin(blocks, self._blocks_of(first_ids, lengths), assume_unique=True)
        if is_kept.all():
            return
        block_ids = blocks * self._block_size
        block_slots = self.slots(block_ids)
        kept_rows = self._rows_for(block_ids[is_kept], block_slots[is_kept])
        table = _joined(np.concatenate([_EMPTY_TABLE, kept_rows]))
        free_blocks = np.sort(np.concatenate([self._free_blocks, block_slots[~is_kept]]))
        last_row = table[-1].tolist()
        # Atomic (see _runtime/atomic.py), so that no block is ever both in use and free.
        self._table, self._last_row, self._free_blocks, self.drop_count = (
            table, last_row, free_blocks, self.drop_count + 1,
        )  # fmt: skip

    def _blocks_of(self, first_ids: Array, lengths: Array) -> Array:
        """Return the rising numbers of the blocks that these ranges of ids reach into."""
        first_ids, lengths = first_ids[lengths > 0], lengths[lengths > 0]
        first_blocks = first_ids // self._block_size
        last_blocks = (first_ids + lengths - 1) // self._block_size
        return distinct(kernels.spread(first_blocks, last_blocks - first_blocks + 1))

    def _with_blocks_ahead(self, blocks: Array) -> Array:
        """Return these new blocks, and those that their streams will probably need next.

        Blocks are small, so that short ranges of ids waste little. But adding blocks copies the
        table. So a range that keeps growing gets twice as many blocks each time, up to a limit.
        """
        size = self._block_size
        firsts, stops, _ = self._table[self._rows_before(blocks * size)].T
        counts = np.where(stops == blocks * size, 2 * (stops - firsts) // size, 1)
        wanted = distinct(kernels.spread(blocks, np.minimum(counts, _MOST_BLOCKS_AHEAD)))
        return np.asarray(wanted[self.slots(wanted * size) < 0])

    def _rows_before(self, ids: Array) -> Array:
        """Return the last row of the table that starts below each of these rising ids."""
        # New ids are mostly the highest, and NumPy would copy a whole column to search it.
        start = bisect.bisect_left(self._table[:, 0], ids[0]) - 1
        return np.asarray(start + self._table[start:, 0].searchsorted(ids) - 1)

    def _add_blocks(self, blocks: Array) -> None:
        """Give slots that hold the default to new blocks, whose numbers rise."""
        size = self._block_size
        reused, free_blocks = self._free_blocks[: len(blocks)], self._free_blocks[len(blocks) :]
        slot_limit = self._slot_limit + (len(blocks) - len(reused)) * size
        block_slots = np.concatenate([reused, np.arange(self._slot_limit, slot_limit, size)])
        self._grow_to(slot_limit)
        by_block = self.array[:slot_limit].reshape(-1, size, *self.array.shape[1:])
        by_block[block_slots // size] = self._default

        # New ids are mostly the highest, so only the end of the table has to be sorted again.
        new_rows = self._rows_for(blocks * size, block_slots)
        unchanged = self._rows_before(new_rows[:1, 0]).item()
        end = np.concatenate([self._table[unchanged:], new_rows])
        end = _joined(end[end[:, 0].argsort(kind="stable")])
        table = np.concatenate([self._table[:unchanged], end])
        last_row = table[-1].tolist()
        # Atomic (see _runtime/atomic.py), so that no block is ever both in use and free.
        self._table, self._last_row, self._free_blocks, self._slot_limit = (
            table, last_row, free_blocks, slot_limit,
        )  # fmt: skip

    def _grow_to(self, slot_count: int) -> None:
        """Let `array` have at least this many slots before its last row."""
        if slot_count < len(self.array):
            return
        rows = max(slot_count + 1, len(self.array) * 3 // 2)
        # Zeroed pages take no memory until they are written.
        larger = np.zeros((rows, *self.array.shape[1:]), self.array.dtype)
        larger[: self._slot_limit] = self.array[: self._slot_limit]
        larger[-1] = self._default
        self.array = larger

    def _rows_for(self, block_ids: Array, block_slots: Array) -> Array:
        """Return a row of the table for each block, from its first id and its first slot."""
        return np.stack([block_ids, block_ids + self._block_size, block_slots - block_ids], axis=1)


def _joined(rows: Array) -> Array:
    """Join the sorted rows of a table that continue each other in both ids and slots."""
    firsts, stops, shifts = rows.T
    is_break = (firsts[1:] != stops[:-1]) | (shifts[1:] != shifts[:-1])
    joined: Array = rows[np.append(True, is_break)]
    joined[:, 1] = stops[np.append(is_break, True)]
    return joined
