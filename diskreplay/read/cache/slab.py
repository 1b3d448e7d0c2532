"""The cached chunks of one column, and which of them give way to others."""

import numpy as np

from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.kernels.plain import ABSENT
from diskreplay.read.cache.arena import Arena
from diskreplay.segment.column import Column
from diskreplay.segment.layout import raw_size

# A missing chunk replaces one that has been idle this many times as long as it was itself. So a
# scan replaces nothing, uniform draws replace little, and a new working set soon takes over.
IDLE_RATIO = 8

# What Python takes for a string, besides its characters.
STR_OVERHEAD = 60

_SLOT, _LAST_USE = 0, 1
_NEVER = 1 << 40


class Slab:
    """Decoded `rows`, in slots of one chunk. Slot 0 holds blanks, and is chunk 0 for good.

    `chunks` has a row for each chunk of the table: its slot or `ABSENT`, and the time of its last
    use or 0. With 4 rows a chunk, and chunk 5 in slot 2, address 21 is row 9. Times are those of
    the cache's clock, which counts reads.
    """

    def __init__(self, column: Column) -> None:
        self.layout = column.layout
        self.shift = column.layout.chunk_rows.bit_length() - 1
        self._blanks = np.zeros((self.layout.chunk_rows, *self.layout.shape), self.layout.dtype)
        if self.layout.is_variable:
            self._blanks[:] = column.blank
        # What the table's segments would take in all; the reader keeps both up to date.
        self.chunks_needed = 0
        self.mean_chunk_bytes = column.layout.row_bytes * column.layout.chunk_rows
        # The bytes of the chunks that came back and found no slot, and how long the last were away.
        self.refused_bytes, self.refused_after = 0, NO_INDEXES
        self.clear()

    @property
    def slots(self) -> int:
        """How many chunks fit."""
        return len(self._chunk_in_slot) - 1

    @property
    def chunk_bytes(self) -> int:
        """What a slot counts as. That is more than the mean if the texts in the slab are longer."""
        return max(self.mean_chunk_bytes, -(-self._text_total // max(self.slots, 1)))

    @property
    def used_bytes(self) -> int:
        """The size of the chunks that are cached."""
        return max((self.slots - len(self._free)) * self.mean_chunk_bytes, self._text_total)

    def clear(self) -> None:
        """Hold nothing."""
        self.chunks, self.is_half_changed = np.zeros((1, 2), np.uint32), True
        self.rows: Array = self._blanks
        self._chunk_in_slot: Array = np.zeros(1, np.int64)
        self._free: Array = NO_INDEXES
        # For text: the size of what each slot holds, or last held, and their sum.
        self._text_sizes, self._text_total = NO_INDEXES, 0
        self._hand = 0
        self._arena = Arena(self.layout)
        self.is_half_changed = False

    def cover(self, addresses: int) -> None:
        """Make room to look up every address below `addresses`."""
        self.chunks = grown(self.chunks, (addresses >> self.shift) + 1, (ABSENT, 0))

    def recently_used(self, now: int, reads: int, *, cached: bool) -> int:
        """How many of the cached chunks, or of the others, were used in the last so many reads."""
        slots, times = self.chunks[1:].T
        is_recent = (np.uint32(now) - times <= min(reads, ABSENT)) & (times > 0)
        return int(np.count_nonzero(is_recent & ((slots != ABSENT) == cached)))

    def make_room(self, chunks: Array, now: int) -> tuple[Array, Array]:
        """Note a use of missing chunks. Returns the places of those to keep, and their free slots.

        If no slot is free, it evicts the chunks that should give way to them.
        """
        away = _ages(now, self.chunks[chunks, _LAST_USE])
        self.chunks[chunks, _LAST_USE] = now
        places = np.arange(min(len(chunks), len(self._free)))
        if not len(places):
            (returned,) = (away < _NEVER).nonzero()
            places = returned[self._evict_for(away.take(returned), now)]
        return places, self._free[: len(places)]

    def admit(self, chunks: Array, slots: Array) -> None:
        """Serve chunks whose rows were copied to `slots`, which are the first free ones."""
        self._free = self._free[len(slots) :]
        self._chunk_in_slot[slots] = chunks
        self.chunks[chunks, _SLOT] = slots
        if self.layout.is_variable:
            texts = self.rows.reshape(-1, self.layout.chunk_rows)[slots]
            self._text_sizes[slots] = [raw_size(each) + STR_OVERHEAD * len(each) for each in texts]
            self._count_text(self._text_sizes)

    def forget(self, start: int, stop: int) -> None:
        """Free the chunks of the addresses from `start` to `stop`."""
        entries = self.chunks[start >> self.shift : stop >> self.shift]
        slots = entries[entries[:, _SLOT] != ABSENT, _SLOT]
        entries[:] = ABSENT, 0
        self._chunk_in_slot[slots] = 0
        self._free = np.concatenate([slots, self._free])

    def resize(self, slots: int, spare_bytes: int) -> None:
        """Hold `slots` chunks from now on, never with two copies of the slab in memory."""
        old = self.slots
        self._drop(np.arange(slots + 1, old + 1))
        # Rows that are half moved would read as zeros. So until the end, every chunk is missing.
        chunks, self.chunks, self.is_half_changed = self.chunks, self.chunks[:1], True
        free = np.concatenate([self._free[self._free <= slots], np.arange(old + 1, slots + 1)])
        kept = self._chunk_in_slot[: slots + 1]
        chunk_in_slot = np.concatenate([kept, np.zeros(slots + 1 - len(kept), np.int64)])
        rows = (slots + 1) << self.shift
        if self.layout.is_variable:
            self.rows = np.concatenate(
                [self.rows[:rows], self.layout.empty(max(rows - len(self.rows), 0))]
            )
            self._count_text(grown(self._text_sizes, slots + 1)[: slots + 1])
        else:
            self.rows = self._arena.resized(rows, spare_bytes)
        self._chunk_in_slot, self._free, self.chunks = chunk_in_slot, free, chunks
        self.is_half_changed = False

    def _evict_for(self, away: Array, now: int) -> Array:
        """Match chunks that were away this long with the next slots in turn. Says which won."""
        slots = (self._hand + np.arange(min(len(away), self.slots))) % max(self.slots, 1) + 1
        self._hand += len(slots)
        held = self._chunk_in_slot.take(slots)
        # A slot without a chunk was lost to an interrupt.
        idle = _ages(now, self.chunks[held, _LAST_USE] * (held > 0))
        (winners,) = (idle > IDLE_RATIO * away[: len(slots)]).nonzero()
        if len(winners) < len(away):
            self.refused_bytes += (len(away) - len(winners)) * self.chunk_bytes
            self.refused_after = away
        self._drop(slots := slots.take(winners))
        self._free = slots
        return winners

    def _count_text(self, sizes: Array) -> None:
        self._text_sizes, self._text_total = sizes, int(sizes.sum())

    def _drop(self, slots: Array) -> None:
        held = self._chunk_in_slot.take(slots)
        self.chunks[held[held > 0], _SLOT] = ABSENT
        self._chunk_in_slot[slots] = 0


def _ages(now: int, times: Array) -> Array:
    """How many reads ago each time was. The clock wraps around, and skips 0."""
    return np.where(times, (np.uint32(now) - times).astype(np.int64), _NEVER)
