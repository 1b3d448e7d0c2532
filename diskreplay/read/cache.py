"""Decoded chunks, in one slab a column, within one budget."""

import contextlib
import weakref
from collections.abc import Iterator

import numpy as np

from diskreplay import _memory
from diskreplay._arrays import NO_INDEXES, Array, grown
from diskreplay.errors import is_alarm
from diskreplay.read.arena import Arena
from diskreplay.segment.column import Column
from diskreplay.segment.layout import Layout

# So far past any slab's end that `take` refuses the row.
ABSENT = 1 << 61
# Chunks decoded this much at a time are still in the processor's cache when rows are picked out.
SCRATCH_BYTES = 1 << 20
# The addresses that a slab reserves to grow into, as a share of its size: so it is seldom moved.
_SPARE = 3.0
_SPARE_UNDER_ULIMIT = 0.25
# glibc maps 72 MB for each thread that allocates, which counts against `ulimit -v`.
_ADDRESS_SPACE_FOR_THREADS = 512 << 20

_caches: weakref.WeakSet["Cache"] = weakref.WeakSet()


def cached_bytes() -> int:
    """The size of the decoded chunks in all caches of this process."""
    return sum(cache.used_bytes for cache in list(_caches))


class Slab:
    """The cached chunks of one column. Slot 0 holds blanks, and is chunk 0 for good.

    Row `address` is at `rows[address + offsets[address >> shift]]`. What is cached stays until its
    segment goes: under uniform draws that hits as often as LRU, and costs no bookkeeping.
    """

    def __init__(self, column: Column) -> None:
        self.layout = column.layout
        self.shift = column.layout.chunk_rows.bit_length() - 1
        self._blanks = np.zeros((self.layout.chunk_rows, *self.layout.shape), self.layout.dtype)
        if self.layout.is_text:
            self._blanks[:] = column.blank
        # What the table's segments would take in all; the reader keeps both up to date.
        self.chunks_needed = 0
        self.chunk_bytes = column.layout.row_bytes * column.layout.chunk_rows
        self.clear()

    @property
    def slots(self) -> int:
        """How many chunks fit."""
        return len(self._chunk_in_slot) - 1

    @property
    def used_bytes(self) -> int:
        """The size of the chunks that are cached."""
        return (self.slots - len(self._free)) * self.chunk_bytes

    def clear(self) -> None:
        """Hold nothing."""
        self.offsets: Array = NO_INDEXES
        self.rows: Array = self._blanks
        self._chunk_in_slot: Array = np.zeros(1, np.int64)
        self._free: Array = NO_INDEXES
        self._arena = Arena(self.layout)
        self.offsets = np.zeros(1, np.int64)

    def cover(self, addresses: int) -> None:
        """Make room to look up every address below `addresses`."""
        if not len(self.offsets):
            self.clear()
        self.offsets = grown(self.offsets, (addresses >> self.shift) + 1, ABSENT)

    def admit(self, chunks: Array, decoded: Array) -> None:
        """Keep as many of `chunks`, whose rows are `decoded`, as there are free slots."""
        count = len(chunks)
        # Several threads decode at once, and none can split a statement that has no call.
        slots, self._free = self._free[:count], self._free[count:]
        if not (count := len(slots)):
            return
        chunks = chunks[:count]
        by_chunk = (-1, self.layout.chunk_rows, *self.layout.shape)
        self.rows.reshape(by_chunk)[slots] = decoded.reshape(by_chunk)[:count]
        self._chunk_in_slot[slots] = chunks
        self.offsets[chunks] = (slots - chunks) << self.shift

    def forget(self, start: int, stop: int) -> None:
        """Free the chunks of the addresses from `start` to `stop`."""
        offsets = self.offsets[start >> self.shift : stop >> self.shift]
        cached = np.flatnonzero(offsets != ABSENT)
        slots = (offsets[cached] >> self.shift) + cached + (start >> self.shift)
        offsets[:] = ABSENT
        self._chunk_in_slot[slots] = 0
        self._free = np.concatenate([slots, self._free])

    def resize(self, slots: int, spare_bytes: int) -> None:
        """Hold `slots` chunks from now on, never with two copies of the slab in memory."""
        if not len(self.offsets):
            self.clear()
        # Rows that are half moved would read as zeros. Without offsets every read is a miss, so if
        # this is cut short, the next use clears the slab.
        offsets, self.offsets = self.offsets, NO_INDEXES
        old = self.slots
        dropped = self._chunk_in_slot[slots + 1 :]
        offsets[dropped[dropped > 0]] = ABSENT
        free = np.concatenate([self._free[self._free <= slots], np.arange(old + 1, slots + 1)])
        kept = self._chunk_in_slot[: slots + 1]
        chunk_in_slot = np.concatenate([kept, np.zeros(slots + 1 - len(kept), np.int64)])
        rows = (slots + 1) << self.shift
        if self.layout.is_text:
            self.rows = np.concatenate(
                [self.rows[:rows], self.layout.empty(max(rows - len(self.rows), 0))]
            )
        else:
            self.rows = self._arena.resized(rows, spare_bytes)
        self._chunk_in_slot, self._free, self.offsets = chunk_in_slot, free, offsets


class Cache:
    """Divides the budget among the slabs that are read, narrow columns first.

    A chunk of a narrow column serves more steps for each byte that it takes. The budget is lowered
    where the process cannot have that much.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.decoded_chunks = 0
        self.bytes_read = 0
        self.has_room_for_threads = True
        self._slabs: weakref.WeakKeyDictionary[Slab, int] = weakref.WeakKeyDictionary()
        self._scratch: list[Array] = []
        self._may_grow = True
        _caches.add(self)

    @property
    def used_bytes(self) -> int:
        """The size of all cached chunks."""
        return sum(slab.used_bytes for slab in self._slabs)

    @contextlib.contextmanager
    def scratch(self, layout: Layout, rows: int) -> Iterator[Array]:
        """Room to decode into. It is used again, because fresh pages cost as much as decoding."""
        if layout.is_text or rows * layout.row_bytes > SCRATCH_BYTES:
            yield layout.empty(rows)
            return
        try:
            room = self._scratch.pop()
        except IndexError:
            room = np.empty(SCRATCH_BYTES, np.uint8)
        yield np.ndarray((rows, *layout.shape), layout.dtype, room.data)
        self._scratch.append(room)

    @contextlib.contextmanager
    def not_growing(self) -> Iterator[None]:
        """For a pass over a table, which would fill the cache with what is not read again."""
        before = self._may_grow
        try:
            self._may_grow = False
            yield
        finally:
            self._may_grow = before

    def set_budget(self, budget: int) -> None:
        """Divide another budget, at the next miss."""
        self.budget = budget
        self._slabs.update(dict.fromkeys(self._slabs, -1))

    def provide_for(self, slab: Slab) -> None:
        """Give `slab` its share, if it is new or its table has changed."""
        needed = slab.chunks_needed * slab.chunk_bytes
        if self._slabs.get(slab) == needed or not self._may_grow:
            return
        self._slabs[slab] = -1
        if (left := _memory.address_space_left()) is not None:
            # Half stays free for batches, buffers and the rest of the program.
            held = sum(each.slots * each.chunk_bytes for each in self._slabs)
            self.budget = min(self.budget, (held + left) // 2)
            self.has_room_for_threads = left >= _ADDRESS_SPACE_FOR_THREADS
        while not self._resized(shares := self._shares(), is_limited=left is not None):
            self.budget = sum(slots * each.chunk_bytes for each, slots in shares.items()) // 2
        self._slabs[slab] = needed

    def _shares(self) -> dict[Slab, int]:
        """The slots for each slab."""
        slabs = sorted(self._slabs, key=lambda each: each.chunk_bytes / each.layout.chunk_rows)
        left, shares = self.budget, {}
        for each in slabs:
            shares[each] = min(each.chunks_needed, left // each.chunk_bytes)
            left -= shares[each] * each.chunk_bytes
        # Shrinking drops chunks that may be in use, so spare slots stay while the budget allows.
        for each in slabs:
            spare = min(max(each.slots - shares[each], 0), left // each.chunk_bytes)
            shares[each] += spare
            left -= spare * each.chunk_bytes
        return shares

    def _resized(self, shares: dict[Slab, int], *, is_limited: bool) -> bool:
        """Shrink slabs, then grow others. False if one was refused the memory, and is now empty."""
        for slab in sorted(shares, key=lambda each: shares[each] > each.slots):
            if shares[slab] != slab.slots:
                size = shares[slab] * slab.chunk_bytes
                spare = int(size * (_SPARE_UNDER_ULIMIT if is_limited else _SPARE))
                try:
                    slab.resize(shares[slab], min(spare, self.budget - size))
                except (OSError, MemoryError) as error:
                    if is_alarm(error):
                        raise
                    slab.clear()
                    return False
        return True
