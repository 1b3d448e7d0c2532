"""The cached chunks of one column, and the rule by which they are evicted.

A missing chunk always gets a free slot, if there is one. In a full slab it is compared with the
chunk in one slot, and a clock hand takes the slots in turn. It replaces that chunk only if it was
read before, and its *reuse gap*, the number of reads since its last use, is much shorter than the
time for which the cached chunk has been idle. Otherwise it is *refused*: decoded, but not kept.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from diskreplay import kernels
from diskreplay._util.arrays import NO_INDEXES, Array, grown
from diskreplay.kernels.maps import SMALLEST_CHUNK, MappedChunks
from diskreplay.kernels.rows import ABSENT
from diskreplay.read.cache.arena import Arena
from diskreplay.read.cache.countdowns import Countdowns
from diskreplay.segment.column import Column
from diskreplay.segment.layout import raw_size

# A missing chunk replaces one that has been idle for over this many times its own reuse gap. So a
# scan replaces nothing, uniform draws replace little, and a new working set soon takes over.
IDLE_RATIO = 8

# What Python takes for a string, besides its characters.
STR_OVERHEAD = 60

# A column's shards in one segment are mapped only if they come to this size together, since a
# process and a host can have only so many mappings.
_LEAST_MAPPED_BYTES = 256 << 10

# The columns of `Slab.chunks`.
_SLOT, _LAST_USE = 0, 1
# Times are uint32, so no chunk that was used is older than this.
_MAX_AGE = 2**32 - 1
# The age of a chunk that was never used.
_NEVER = 1 << 40


class Slab:
    """The decoded chunks of one column, each in a slot of one array.

    The chunk of an address is `address >> shift`. With 4 rows in a chunk, and chunk 5 in slot 2,
    the address 21 is row 9 of `rows`. Slot 0 always holds chunk 0, whose rows are blank.

    Attributes:
        rows: The rows of all slots.
        chunks: A row for each chunk, cached or not: its slot or `ABSENT`, and the time of its last
            use or 0. Times are those of `ChunkCache.tick`, which counts reads. A chunk beyond the
            last row is a miss, and the reader calls `cover` before it offers such a chunk.
        chunk_count, mean_chunk_bytes, stored_bytes: The number and the mean size of the column's
            chunks in all attached segments, and their size in the files. The column's reader keeps
            these up to date.
        shards_hash: Equal for slabs that read the same shards of the same files. The column's
            reader keeps this up to date too.
        mapped: The chunks that lie in mapped memory, and so need no slot. See `mapper.py`. It is
            None for text, and without the compiled kernels.
        countdowns: Tells when a shard has missed often enough to be mapped.
        refused_bytes: The size of the chunks that were read again but found no slot, since the
            cache last looked for idle slots for this slab.
        refused_gaps: The reuse gaps of the missing chunks in the last read that had one refused.
        is_half_changed: Set while `clear` or `resize` runs. If an interrupt leaves it set, the
            cache clears the slab at the next miss.
    """

    # See `FlagSlab`.
    is_packed = False

    def __init__(self, column: Column) -> None:
        self.layout = column.layout
        self.shift = column.layout.chunk_rows.bit_length() - 1
        self._blanks = np.zeros((self.layout.chunk_rows, *self.layout.shape), self.layout.dtype)
        if self.layout.is_variable:
            self._blanks[:] = column.blank
        self.chunk_count = self.stored_bytes = self.shards_hash = 0
        self.mean_chunk_bytes = column.layout.row_bytes * column.layout.chunk_rows
        is_mappable = not self.layout.is_variable and self.mean_chunk_bytes >= SMALLEST_CHUNK
        self.mapped = (
            kernels.MappedChunks(self.mean_chunk_bytes) if kernels.CAN_MAP and is_mappable else None
        )
        self.countdowns = Countdowns()
        self.refused_bytes = 0
        self.refused_gaps = NO_INDEXES
        self.clear()

    @property
    def chunks_needed(self) -> int:
        """The number of slots that would hold the whole column."""
        return self.chunk_count - (0 if self.mapped is None else self.mapped.chunk_count)

    @property
    def slots(self) -> int:
        """The number of chunks that fit, not counting the blank one."""
        return len(self._chunk_in_slot) - 1

    @property
    def chunk_bytes(self) -> int:
        """What a slot costs of the budget: the mean chunk, or more if cached texts are longer."""
        return max(self.mean_chunk_bytes, -(-self._text_total // max(self.slots, 1)))

    @property
    def used_bytes(self) -> int:
        """The size of the chunks that are cached."""
        return max((self.slots - len(self._free_slots)) * self.mean_chunk_bytes, self._text_total)

    @property
    def reuse_gap(self) -> int:
        """The typical number of reads between two uses of a refused chunk; 0 before any refusal."""
        return int(np.median(self.refused_gaps)) if len(self.refused_gaps) else 0

    def clear(self) -> None:
        """Drop all chunks and all slots, and forget when chunks were used."""
        self.chunks, self.is_half_changed = np.zeros((1, 2), np.uint32), True
        self.rows: Array = self._blanks
        # By slot: the chunk that it holds, or 0.
        self._chunk_in_slot: Array = np.zeros(1, np.int64)
        self._free_slots: Array = NO_INDEXES
        # For text: the size of what each slot holds, or last held, and their sum.
        self._text_sizes, self._text_total = NO_INDEXES, 0
        self._clock_hand = 0
        self._arena = Arena(self.layout)
        self.is_half_changed = False

    def attach(self, shards_by_segment: Iterable[Sequence[range]]) -> None:
        """Take note of the column's shards in new segments, each given as its chunks' numbers.

        A small shard of final observations is mapped like the large one beside it. Otherwise it
        would slow many batches of a handle that has no cache.
        """
        if self.mapped is not None:
            least_chunks = _LEAST_MAPPED_BYTES / self.mean_chunk_bytes
            self.countdowns.add(
                shard
                for shards in shards_by_segment
                if sum(map(len, shards)) >= least_chunks
                for shard in shards
            )

    def cover(self, last_address: int) -> None:
        """Grow `chunks`, so that it has a row for the chunk of each address to `last_address`."""
        self.chunks = grown(self.chunks, (last_address >> self.shift) + 1, (ABSENT, 0))

    def recently_used(self, now: int, reads: int, *, cached: bool) -> int:
        """Count the cached chunks, or else the uncached ones, used in the last `reads` reads."""
        slots, times = self.chunks[1:].T
        is_recent = (np.uint32(now) - times <= min(reads, _MAX_AGE)) & (times > 0)
        return int(np.count_nonzero(is_recent & ((slots != ABSENT) == cached)))

    def used_share(self, shard: range, now: int) -> float:
        """The share of a shard's chunks that are not idle, as measured by the refused chunks."""
        ages = _ages(now, self.chunks[shard.start : shard.stop, _LAST_USE])
        return int(np.count_nonzero(ages < IDLE_RATIO * self.reuse_gap)) / len(shard)

    def make_room(self, chunks: Array, now: int) -> tuple[Array, Array]:
        """Note a use of these missing chunks, and choose those to cache. Evicts if no slot is free.

        Returns the indexes in `chunks` of the chosen ones, and a free slot for each. The caller
        calls `fill` for those slots, and then `admit`. A chunk that has a place in mapped memory
        is never chosen.
        """
        if self.mapped and len(unplaced := self.mapped.without_place(chunks)) < len(chunks):
            chosen, slots = self.make_room(chunks.take(unplaced), now)
            return unplaced.take(chosen), slots
        reuse_gaps = _ages(now, self.chunks[chunks, _LAST_USE])
        self.chunks[chunks, _LAST_USE] = now
        chosen = np.arange(min(len(chunks), len(self._free_slots)))
        if not len(self._free_slots):
            (used_before,) = (reuse_gaps < _NEVER).nonzero()
            chosen = used_before[self._evict_for(reuse_gaps.take(used_before), now)]
        return chosen, self._free_slots[: len(chosen)]

    def fill(self, slots: Array, decoded_chunks: Array, indexes: Array) -> None:
        """Copy `decoded_chunks[indexes[i]]` to `slots[i]`. Several threads may do so at once."""
        by_chunk = self.rows.reshape(-1, *decoded_chunks.shape[1:])
        kernels.copy_rows(decoded_chunks, indexes, by_chunk, slots)

    def admit(self, chunks: Array, slots: Array) -> None:
        """Mark these chunks as cached, once their rows are in the slots that `make_room` gave."""
        self._free_slots = self._free_slots[len(slots) :]
        self._chunk_in_slot[slots] = chunks
        self.chunks[chunks, _SLOT] = slots
        if self.layout.is_variable:
            texts = self.rows.reshape(-1, self.layout.chunk_rows)[slots]
            self._text_sizes[slots] = [
                raw_size(chunk) + STR_OVERHEAD * len(chunk) for chunk in texts
            ]
            self._set_text_sizes(self._text_sizes)

    def forget(self, start: int, stop: int) -> None:
        """Forget all about the addresses from `start` up to `stop`, which will be used again."""
        chunks = start >> self.shift, stop >> self.shift
        if self.mapped is not None:
            self.mapped.remove(*chunks)
            self.countdowns.remove(*chunks)
        self._forget_cached(*chunks)

    def hand_over(self, mapped: MappedChunks, shard: range) -> None:
        """Move the cached chunks of a shard that was just added to `mapped` out of their slots."""
        slots = self.chunks[shard.start : shard.stop, _SLOT]
        (cached,) = (slots != ABSENT).nonzero()
        if len(cached):
            by_chunk = self.rows.reshape(-1, self.layout.chunk_rows, *self.layout.shape)
            mapped.put(shard.start + cached, by_chunk, slots.take(cached).astype(np.int64))
        self._forget_cached(shard.start, shard.stop)

    def _forget_cached(self, first_chunk: int, stop_chunk: int) -> None:
        """Free the slots of these chunks, and forget their uses."""
        entries = self.chunks[first_chunk:stop_chunk]
        slots = entries[entries[:, _SLOT] != ABSENT, _SLOT]
        entries[:] = ABSENT, 0
        self._chunk_in_slot[slots] = 0
        self._free_slots = np.concatenate([slots, self._free_slots])

    def resize(self, slots: int, spare_bytes: int) -> None:
        """Change the number of slots, without ever holding two copies of the slab in memory.

        Shrinking evicts the chunks in the highest slots. `Arena.resized` explains `spare_bytes`.
        """
        old_slots = self.slots
        self._drop(np.arange(slots + 1, old_slots + 1))
        # Rows that are half moved would read as zeros. So the table of chunks is taken away until
        # the end, and after an interrupt every chunk is a miss.
        chunks, self.chunks, self.is_half_changed = self.chunks, self.chunks[:1], True
        free = np.concatenate(
            [self._free_slots[self._free_slots <= slots], np.arange(old_slots + 1, slots + 1)]
        )
        kept = self._chunk_in_slot[: slots + 1]
        chunk_in_slot = np.concatenate([kept, np.zeros(slots + 1 - len(kept), np.int64)])
        rows = (slots + 1) << self.shift
        if self.layout.is_variable:
            self.rows = np.concatenate(
                [self.rows[:rows], self.layout.empty(max(rows - len(self.rows), 0))]
            )
            self._set_text_sizes(grown(self._text_sizes, slots + 1)[: slots + 1])
        else:
            self.rows = self._arena.resized(rows, spare_bytes)
        self._chunk_in_slot, self._free_slots, self.chunks = chunk_in_slot, free, chunks
        self.is_half_changed = False

    def _evict_for(self, reuse_gaps: Array, now: int) -> Array:
        """Compare missing chunks that have these reuse gaps with the next slots, one slot each.

        Frees the slots of the cached chunks that lose, and returns the indexes of the winners.
        """
        count = min(len(reuse_gaps), self.slots)
        slots = 1 + (self._clock_hand + np.arange(count)) % max(self.slots, 1)  # Skips slot 0.
        self._clock_hand += len(slots)
        cached_chunks = self._chunk_in_slot.take(slots)
        # A slot that is neither free nor holds a chunk was lost to an interrupt. It gets the time
        # 0, so any chunk wins it.
        idle_times = _ages(now, self.chunks[cached_chunks, _LAST_USE] * (cached_chunks > 0))
        (winners,) = (idle_times > IDLE_RATIO * reuse_gaps[: len(slots)]).nonzero()
        if len(winners) < len(reuse_gaps):
            self.refused_bytes += (len(reuse_gaps) - len(winners)) * self.chunk_bytes
            self.refused_gaps = reuse_gaps
        freed_slots = slots.take(winners)
        self._drop(freed_slots)
        self._free_slots = freed_slots
        return winners

    def _set_text_sizes(self, sizes: Array) -> None:
        self._text_sizes, self._text_total = sizes, int(sizes.sum())

    def _drop(self, slots: Array) -> None:
        """Evict the chunks in these slots. The caller decides whether the slots become free."""
        chunks = self._chunk_in_slot.take(slots)
        self.chunks[chunks[chunks > 0], _SLOT] = ABSENT
        self._chunk_in_slot[slots] = 0


def _ages(now: int, times: Array) -> Array:
    """How many reads ago each time was, or `_NEVER` for 0. The clock wraps around, and skips 0."""
    return np.where(times, (np.uint32(now) - times).astype(np.int64), _NEVER)
