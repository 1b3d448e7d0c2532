"""Decoded chunks, in one slab a column, within one budget."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.errors import is_alarm
from diskreplay.read.cache.slab import IDLE_RATIO, Slab
from diskreplay.segment.layout import Layout

# Chunks decoded this much at a time are still in the processor's cache when rows are picked out.
SCRATCH_BYTES = 1 << 20
# The addresses that a slab reserves to grow into, as a share of its size: so it is seldom moved.
_SPARE = 7.0
_SPARE_UNDER_ULIMIT = 0.25
# Counting working sets looks at every chunk. It waits until decoding has cost far more.
_REFUSED_BYTES_PER_CHUNK = 256
_UNKNOWN = -1
_LAST_TIME = 2**32 - 1

_caches: weakref.WeakSet["ChunkCache"] = weakref.WeakSet()


def cached_bytes() -> int:
    """The size of the decoded chunks in all caches of this process."""
    return sum(cache.used_bytes for cache in list(_caches))


class ChunkCache:
    """Divides the budget among the slabs that are read.

    A slab gets room for its whole column while there is any. After that, one whose chunks keep
    coming back takes the room that others leave idle. The budget is lowered where the process
    cannot have that much.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.decoded_chunks = 0
        self.bytes_read = 0
        self._admits = True
        self._now = 0
        # With each slab, the bytes of its column when it last got its share, or `_UNKNOWN`.
        self._slabs: weakref.WeakKeyDictionary[Slab, int] = weakref.WeakKeyDictionary()
        self._scratch: list[Array] = []
        _caches.add(self)

    @property
    def used_bytes(self) -> int:
        """The size of all cached chunks."""
        return sum(slab.used_bytes for slab in self._slabs)

    @property
    def is_admitting(self) -> bool:
        """Whether a miss should be offered to its slab, or must make that give memory back."""
        return self._admits and bool(self.budget or self.used_bytes)

    def tick(self) -> int:
        """The time of a new read, from 1 to 2**32 - 1."""
        self._now = now = self._now % _LAST_TIME + 1
        return now

    @contextlib.contextmanager
    def scratch(self, layout: Layout, rows: int) -> Iterator[Array]:
        """Memory to decode into. It is used again, because fresh pages cost as much as decoding."""
        if layout.is_variable or rows * layout.row_bytes > SCRATCH_BYTES:
            yield layout.empty(rows)
            return
        try:
            scratch = self._scratch.pop()
        except IndexError:
            scratch = np.empty(SCRATCH_BYTES, np.uint8)
        yield np.ndarray((rows, *layout.shape), layout.dtype, scratch.data)
        self._scratch.append(scratch)

    @contextlib.contextmanager
    def not_admitting(self) -> Iterator[None]:
        """For a pass over a table, which would fill the cache with what is not read again."""
        before = self._admits
        try:
            self._admits = False
            yield
        finally:
            self._admits = before

    def set_budget(self, budget: int) -> None:
        """Divide another budget, at the next miss."""
        self.budget = budget
        self._slabs.update(dict.fromkeys(self._slabs, _UNKNOWN))

    def provide_for(self, slabs: Sequence[Slab]) -> None:
        """Give more slots to those of these slabs, which have missed, that are due them."""
        for slab in (*self._slabs, *slabs):
            if slab.is_half_changed:
                self._slabs[slab] = _UNKNOWN
                slab.clear()
        # A chunk of a narrow column serves more steps for each byte that it takes.
        for slab in sorted(slabs, key=_row_bytes):
            if self._slabs.get(slab) != (needed := slab.chunks_needed * slab.chunk_bytes):
                self._slabs[slab] = _UNKNOWN
                self._claim(slab, slab.chunks_needed - slab.slots, lambda each: each.chunks_needed)
                self._slabs[slab] = needed
            if slab.refused_bytes:
                self._claim_idle_slots(slab)
        while self.used_bytes > self.budget:  # The texts that a slab has kept are its longest.
            self._claim(slabs[0], 0, lambda each: each.slots)

    def _claim_idle_slots(self, slab: Slab) -> None:
        """For the chunks that come back soonest, by the rule by which chunks replace each other."""
        chunk_count = sum(len(each.chunks) for each in self._slabs)
        if slab.refused_bytes < _REFUSED_BYTES_PER_CHUNK * chunk_count:
            return
        slab.refused_bytes, away = 0, int(np.median(slab.refused_after))

        def busy(each: Slab) -> int:
            # A wider column gives way sooner, since its chunks serve fewer steps.
            reads = IDLE_RATIO * away * min(_row_bytes(slab) / _row_bytes(each), 1)
            return each.recently_used(self._now, max(int(reads), away), cached=True)

        # About half of those chunks were used within `away`. The rest is a margin.
        wanted = busy(slab) + 3 * slab.recently_used(self._now, away, cached=False)
        self._claim(slab, min(wanted, slab.chunks_needed) - slab.slots, busy)

    def _claim(self, claimant: Slab, more: int, keeps: Callable[[Slab], int]) -> None:
        """Give a slab up to `more` slots: free ones, and those beyond what each other `keeps`."""
        if (left := memory.address_space_left()) is not None:
            # Half stays free for batches, buffers and the rest of the program.
            held = sum(each.slots * each.chunk_bytes for each in self._slabs)
            self.budget = min(self.budget, (held + left) // 2)
        while not self._resized(shares := self._shares(claimant, more, keeps), left is not None):
            self.budget = sum(slots * each.chunk_bytes for each, slots in shares.items()) // 2

    def _shares(self, claimant: Slab, more: int, keeps: Callable[[Slab], int]) -> dict[Slab, int]:
        """The slots for each slab."""
        shares = {each: each.slots for each in sorted(self._slabs, key=_row_bytes, reverse=True)}
        wanted = max(more, 0) * claimant.chunk_bytes
        left = self.budget - sum(slots * each.chunk_bytes for each, slots in shares.items())
        for each in shares:
            if left < wanted and each is not claimant:
                left += _shrink(shares, each, keeps(each), wanted - left)
        for each in shares:
            if left < 0:  # The budget was lowered, or texts have turned out longer.
                left += _shrink(shares, each, 0, -left)
        shares[claimant] += min(wanted, left) // claimant.chunk_bytes
        return shares

    def _resized(self, shares: dict[Slab, int], is_limited: bool) -> bool:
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


def _shrink(shares: dict[Slab, int], slab: Slab, least: int, lacking: int) -> int:
    """Lower a slab's share by the `lacking` bytes, but not below `least`. Returns those freed."""
    taken = min(max(shares[slab] - least, 0), -(-lacking // slab.chunk_bytes))
    shares[slab] -= taken
    return taken * slab.chunk_bytes


def _row_bytes(slab: Slab) -> float:
    return slab.chunk_bytes / slab.layout.chunk_rows
