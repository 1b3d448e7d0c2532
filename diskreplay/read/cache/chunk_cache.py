"""Divides one memory budget for decoded chunks among the columns of all tables of a store.

Each column has a *slab*: an array with *slots* for one chunk each. A slab decides by itself which
chunks it keeps (`slab.py`): when full, it either evicts a chunk for a missing one, or *refuses* the
missing one, which is then decoded but not kept. This file only decides how many slots each slab
has, and does so only after a cache miss, so a hit costs nothing here. There are two rules:

1. While the budget lasts, a slab that misses gets slots for its whole column. Narrow columns are
   served first, because their chunks hold more steps for each byte.
2. Once the budget is used up, a slab that keeps having to refuse chunks that are read again takes
   the slots that other slabs have left idle.

Much-read parts of a column move from its slab to mapped memory (`mapper.py`). The slabs' budget
shrinks by the share that such memory takes of the mapper's.

Time is counted in reads, by `tick`.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.errors import is_alarm
from diskreplay.read.cache.mapper import MappableColumn, Mapper
from diskreplay.read.cache.slab import IDLE_RATIO, Slab
from diskreplay.segment.layout import Layout

# Chunks are decoded this many bytes at a time, so that they are still in the processor's cache
# when the wanted rows are copied out.
SCRATCH_BYTES = 1 << 20
# A slab reserves this multiple of its size in virtual memory to grow into, so it is seldom moved.
_SPARE_FACTOR = 7.0
_SPARE_FACTOR_UNDER_ULIMIT = 0.25
# Rule 2 looks at every chunk of every slab. It runs only once a slab has refused this many bytes
# for each of those chunks, so that it costs far less than the decoding that it may save.
_REFUSED_BYTES_PER_CHUNK = 256
# In place of a column's size: rule 1 must be applied again at the slab's next miss.
_NOT_SERVED = -1
# Slabs store times as uint32.
_LAST_TIME = 2**32 - 1

_caches: weakref.WeakSet["ChunkCache"] = weakref.WeakSet()


def cached_bytes() -> int:
    """The size of the decoded chunks in all slabs of this process."""
    return sum(cache.slab_bytes for cache in list(_caches))


class ChunkCache:
    """The budget, the clock and the scratch memory that the slabs of one opened store share.

    Attributes:
        budget: The most bytes that all slabs may hold, while nothing is shared. It is lowered for
            good if the process cannot have that much.
        mapper: None if nothing is to be mapped, so that every read checks the files anew.
        decoded_chunks, bytes_read: Totals for `Store.stats`, which the readers count up.
    """

    def __init__(self, budget: int, mapper: Mapper | None = None) -> None:
        self.budget = budget
        self.mapper = mapper
        self.decoded_chunks = 0
        self.bytes_read = 0
        self._admits = True
        self._now = 0
        # The slabs that have missed. With each, the size of its whole column when rule 1 was last
        # applied to it, or `_NOT_SERVED`. A slab's slots are freed when its reader is dropped.
        self._slabs: weakref.WeakKeyDictionary[Slab, int] = weakref.WeakKeyDictionary()
        self._idle_scratch: list[Array] = []
        _caches.add(self)

    @property
    def slab_bytes(self) -> int:
        """The size of the chunks in the slabs."""
        return sum(slab.used_bytes for slab in self._slabs)

    @property
    def used_bytes(self) -> int:
        """The size of all decoded chunks, with the shared memory that is set aside for more."""
        return self.slab_bytes + (self.mapper.shared_bytes if self.mapper else 0)

    @property
    def total_budget(self) -> int:
        """The most that `used_bytes` can be, until more is shared."""
        return self._slab_budget + (self.mapper.shared_bytes if self.mapper else 0)

    @property
    def _slab_budget(self) -> int:
        if self.mapper is None or not self.mapper.budget:
            return self.budget
        unshared_bytes = max(self.mapper.budget - self.mapper.shared_bytes, 0)
        return self.budget * unshared_bytes // self.mapper.budget

    @property
    def is_admitting(self) -> bool:
        """Whether a miss should call `provide_for` and offer its chunks to the slab.

        With a budget of 0 this stays True until `provide_for` has emptied the slabs.
        """
        return self._admits and bool(self.budget or self.slab_bytes)

    def tick(self) -> int:
        """Return the time of a new read. It goes from 1 to 2**32 - 1, and then wraps around."""
        self._now = now = self._now % _LAST_TIME + 1
        return now

    @contextlib.contextmanager
    def scratch(self, layout: Layout, rows: int) -> Iterator[Array]:
        """Lend an array of `rows` rows to decode into. Several threads may call this at once.

        The memory is reused, because touching fresh pages costs as much as decoding does.
        """
        if layout.is_variable or rows * layout.row_bytes > SCRATCH_BYTES:
            yield layout.empty(rows)
            return
        try:
            scratch = self._idle_scratch.pop()
        except IndexError:
            scratch = np.empty(SCRATCH_BYTES, np.uint8)
        yield np.ndarray((rows, *layout.shape), layout.dtype, scratch.data)
        self._idle_scratch.append(scratch)

    @contextlib.contextmanager
    def not_admitting(self) -> Iterator[None]:
        """Cache no new chunks in this block. A pass over a table will not read them again."""
        admitted_before = self._admits
        try:
            self._admits = False
            yield
        finally:
            self._admits = admitted_before

    def set_budget(self, budget: int) -> None:
        """Change the budget. The slabs are resized at the next miss."""
        self.budget = budget
        self._slabs.update(dict.fromkeys(self._slabs, _NOT_SERVED))

    def provide_for(self, slabs: Sequence[Slab]) -> None:
        """Apply the two rules at the top of this file to `slabs`, which have just missed."""
        for slab in (*self._slabs, *slabs):
            if slab.is_half_changed:  # An interrupt came in the middle of a resize.
                self._slabs[slab] = _NOT_SERVED
                slab.clear()
        for slab in sorted(slabs, key=_row_bytes):
            column_bytes = slab.chunks_needed * slab.chunk_bytes  # Of the whole column.
            if self._slabs.get(slab) != column_bytes:
                # Enter the slab first, as not served: the claim needs it, and may be interrupted.
                self._slabs[slab] = _NOT_SERVED
                self._claim(
                    slab, slab.chunks_needed - slab.slots, lambda other: other.chunks_needed
                )
                self._slabs[slab] = column_bytes
            if slab.refused_bytes:
                self._claim_idle_slots(slab)
        # A slab of text can hold chunks that are longer than its column's mean, and so exceed the
        # budget. Its `chunk_bytes` has then risen, so a claim of no slots shrinks the slabs to fit.
        while self.slab_bytes > self._slab_budget:
            self._claim(slabs[0], 0, lambda other: other.slots)

    def count_misses(self, misses: Iterable[tuple[MappableColumn, Array]]) -> None:
        """Let the mapper count the chunks that a read has missed in each column, after the read."""
        if self.mapper is None or not self._admits:
            return
        for slab in self.mapper.count_misses(misses, self._now):
            if slab in self._slabs:
                self._claim(slab, 0, lambda other: other.slots)

    def _claim_idle_slots(self, slab: Slab) -> None:
        """Rule 2: give `slab` room for those of its refused chunks that are read again soonest.

        Another slab's chunk counts as idle by the test that evicts chunks within a slab: it has
        been unused for `IDLE_RATIO` times as long as the refused chunks had been.
        """
        chunk_count = sum(len(other.chunks) for other in self._slabs)
        if slab.refused_bytes < _REFUSED_BYTES_PER_CHUNK * chunk_count:
            return
        slab.refused_bytes = 0
        reuse_gap = slab.reuse_gap

        def busy_slots(other: Slab) -> int:
            # A wider column gives way sooner, since its chunks serve fewer steps for each byte.
            reads = IDLE_RATIO * reuse_gap * min(_row_bytes(slab) / _row_bytes(other), 1)
            return other.recently_used(self._now, max(int(reads), reuse_gap), cached=True)

        # Count the uncached chunks that were used within the median gap: about half of the refused
        # ones. So twice as many slots would fit them all, and three times leaves a margin.
        wanted_slots = busy_slots(slab) + 3 * slab.recently_used(self._now, reuse_gap, cached=False)
        self._claim(slab, min(wanted_slots, slab.chunks_needed) - slab.slots, busy_slots)

    def _claim(self, claimant: Slab, more_slots: int, protected: Callable[[Slab], int]) -> None:
        """Give `claimant` up to `more_slots` slots, and make all slabs fit the budget.

        The room comes from the unused budget first, and then from the other slabs, each of which
        keeps `protected(slab)` slots. If the system refuses the memory, the budget is lowered.
        """
        address_space_left = memory.address_space_left()
        has_ulimit = address_space_left is not None
        if address_space_left is not None:
            # Leave half for batches, buffers and the rest of the program.
            held_bytes = sum(slab.slots * slab.chunk_bytes for slab in self._slabs)
            self.budget = min(self.budget, (held_bytes + address_space_left) // 2)
        while True:
            slot_counts = self._plan_slots(claimant, more_slots, protected)
            if self._try_to_resize(slot_counts, has_ulimit):
                return
            self.budget = _total_bytes(slot_counts) // 2
            if self.mapper:
                self.mapper.budget = min(self.mapper.budget, self.budget + self.mapper.shared_bytes)

    def _plan_slots(
        self, claimant: Slab, more_slots: int, protected: Callable[[Slab], int]
    ) -> dict[Slab, int]:
        """Compute every slab's number of slots for `_claim`. The widest columns give way first."""
        widest_first = sorted(self._slabs, key=_row_bytes, reverse=True)
        # A slab gives its memory back once most of its column is mapped.
        slot_counts = {
            slab: slab.chunks_needed
            if slab.mapped and slab.slots > 2 * slab.chunks_needed
            else slab.slots
            for slab in widest_first
        }
        wanted_bytes = max(more_slots, 0) * claimant.chunk_bytes
        free_bytes = self._slab_budget - _total_bytes(slot_counts)
        for slab in widest_first:
            if free_bytes < wanted_bytes and slab is not claimant:
                free_bytes += _shrink(slot_counts, slab, protected(slab), wanted_bytes - free_bytes)
        for slab in widest_first:
            # The budget was lowered, or texts have turned out longer. Now no slot is protected.
            if free_bytes < 0:
                free_bytes += _shrink(slot_counts, slab, 0, -free_bytes)
        slot_counts[claimant] += min(wanted_bytes, free_bytes) // claimant.chunk_bytes
        return slot_counts

    def _try_to_resize(self, slot_counts: dict[Slab, int], has_ulimit: bool) -> bool:
        """Resize the slabs. Those that shrink come first, so that the budget holds throughout.

        Returns False if the system refused a slab its memory. That slab is then empty.
        """
        spare_factor = _SPARE_FACTOR_UNDER_ULIMIT if has_ulimit else _SPARE_FACTOR
        for slab in sorted(slot_counts, key=lambda slab: slot_counts[slab] > slab.slots):
            if slot_counts[slab] != slab.slots:
                size = slot_counts[slab] * slab.chunk_bytes
                spare_bytes = min(int(size * spare_factor), self.budget - size)
                if slot_counts[slab] < slab.slots and not has_ulimit:
                    spare_bytes = self.budget - size  # So that the slab shrinks where it is.
                try:
                    slab.resize(slot_counts[slab], spare_bytes)
                except (OSError, MemoryError) as error:
                    if is_alarm(error):  # A signal handler's timeout, not a lack of memory.
                        raise
                    slab.clear()
                    return False
        return True


def _shrink(slot_counts: dict[Slab, int], slab: Slab, least_slots: int, wanted_bytes: int) -> int:
    """Lower a slab's planned slots to free `wanted_bytes`, but not below `least_slots`.

    Returns the bytes that this frees.
    """
    wanted_slots = -(-wanted_bytes // slab.chunk_bytes)
    taken_slots = min(max(slot_counts[slab] - least_slots, 0), wanted_slots)
    slot_counts[slab] -= taken_slots
    return taken_slots * slab.chunk_bytes


def _total_bytes(slot_counts: dict[Slab, int]) -> int:
    """The memory that the slabs take with these numbers of slots."""
    return sum(slots * slab.chunk_bytes for slab, slots in slot_counts.items())


def _row_bytes(slab: Slab) -> float:
    """How wide a slab's column is: the bytes that one row takes in the cache."""
    return slab.chunk_bytes / slab.layout.chunk_rows
