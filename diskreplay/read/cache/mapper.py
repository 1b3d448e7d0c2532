"""Moves much-read shards out of a process's own slabs, into memory that a host holds only once.

A *shard* is one column's chunks in one segment. Its chunks begin in the column's slab, like any
other. Once it has missed often enough (`countdowns.py`), it is mapped in one of two ways:

- If it is a local file whose chunks are not compressed, the file itself is mapped. That takes no
  room in the cache's budget, since the system may take those pages back.
- Otherwise it gets a segment of shared memory (`shared_memory.py`), into which whichever process
  first misses a chunk decodes it.

Shared memory is set aside for a whole shard, while a slab holds only the chunks that are read. So a
*sparse* shard, most of whose chunks are idle, is shared only while room is not short.

A shard that cannot be mapped simply stays with the slab.
"""

import math
import resource
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol, TypeVar

import numpy as np
import psutil

from diskreplay import kernels
from diskreplay._util import memory
from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.kernels.maps import CHECKSUM_BYTES, MappedChunks, Mapping
from diskreplay.read.cache import shared_memory
from diskreplay.read.cache.slab import IDLE_RATIO, Slab

T = TypeVar("T")

# One read maps no further shard after the greater of these sizes, so that no draw waits long.
_BYTES_PER_READ = 16 << 20
_BYTES_PER_MISSED_BYTE = 2
# Faults on small pages take as long as decoding the chunks does. But huge pages are cleared all at
# once, which would stall a draw if the shard were larger than this.
_MOST_BYTES_IN_HUGE_PAGES = 64 << 20
# Files are mapped only if they fit this share of the memory. A page that is not in memory stalls a
# mapped read, while the ordinary way asks the disk for all chunks of a batch at once.
_FILE_SHARE_OF_MEMORY = 0.75
# A read that waits for the disk more often than both of these say is slower than the ordinary way.
_MOST_MAJOR_FAULTS = 16
_ROWS_PER_MAJOR_FAULT = 64
_RECENT_SECONDS = 300.0
# A quarter of the mappings that Linux allows a process by default.
_MOST_MAPPINGS = 16_384
# Shared memory may take this much of the budget. The rest is left for the slabs.
_SHARED_SHARE_OF_BUDGET = 7 / 8
# A shard is sparse if less than this share of its chunks is in use.
_LEAST_USED_SHARE = 1 / 2
_THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)

# The slabs of all mappers of this process, by their ids. Unlike a `WeakSet`, this can be copied
# while another thread adds to it.
_all_slabs: weakref.WeakValueDictionary[int, Slab] = weakref.WeakValueDictionary()


class MappableColumn(Protocol):
    """What the mapper needs of a column's reader. A shard is a `range` of chunk numbers."""

    slab: Slab

    def map_file(self, shard: range) -> tuple[Mapping, Array] | None:
        """Map a shard's file, and return each chunk's offset in the mapping: -1 if compressed.

        Returns None unless the file is local and most of the chunks are not compressed.
        """

    def identity(self, shard: range) -> str:
        """A text that is the same in all processes for which the shard decodes to the same rows."""


class Mapper:
    """Maps the shards of all tables of one opened store.

    Attributes:
        budget: The most bytes of decoded chunks that the store's handles may use, if all that can
            be shared is shared. 0 where no memory can be shared.
    """

    def __init__(self, budget: int) -> None:
        self.budget = (
            budget if shared_memory.is_available() and not _is_address_space_limited() else 0
        )
        # The slabs that have missed.
        self._slabs: weakref.WeakSet[Slab] = weakref.WeakSet()
        # When files were last let go, in seconds.
        self._let_go_at = -math.inf
        # The read since which the uses of shared chunks are known. See `ChunkCache.tick`.
        self._watched_since = 0

    @property
    def shared_bytes(self) -> int:
        """The size of the shared memory that the store's handles have attached."""
        return sum(mapped.shared_bytes for mapped in self._all_mapped())

    def count_misses(
        self, misses: Iterable[tuple[MappableColumn, Array]], now: int
    ) -> Iterator[Slab]:
        """Count the chunks that one read has missed in each column, and map the shards now due.

        Yields a shard's slab as soon as the shard is mapped. A shard that has to wait is mapped
        only if it misses again. Narrow columns are the first to stop missing, so they come first.
        """
        misses = sorted(misses, key=lambda miss: miss[0].slab.layout.row_bytes)
        missed_bytes = sum(len(chunks) * column.slab.chunk_bytes for column, chunks in misses)
        bytes_left = max(_BYTES_PER_READ, _BYTES_PER_MISSED_BYTE * missed_bytes)
        for column, chunks in misses:
            slab, mapped = column.slab, column.slab.mapped
            if mapped is None:
                continue
            if slab not in self._slabs:
                _all_slabs[id(slab)] = slab
                self._slabs.add(slab)
            for shard in slab.countdowns.count(chunks):
                if bytes_left <= 0:
                    break
                slab.countdowns.restart(shard)
                if shard.start not in mapped and self._map(column, mapped, shard, now):
                    slab.hand_over(mapped, shard)
                    bytes_left -= len(shard) * slab.chunk_bytes
                    yield slab

    def watch(self, read: Callable[[], T], row_count: int) -> T:
        """Return `read()`, and let go of all files if many of its rows had to wait for the disk.

        The pages may have gone during a pause, so the files are soon mapped again. But if that
        was tried only recently, the memory is short, and the next attempt waits longer.
        """
        faults_before = resource.getrusage(_THIS_THREAD).ru_majflt
        result = read()
        faults = resource.getrusage(_THIS_THREAD).ru_majflt - faults_before
        if faults > max(_MOST_MAJOR_FAULTS, row_count / _ROWS_PER_MAJOR_FAULT):
            is_short_of_memory = time.monotonic() < self._let_go_at + _RECENT_SECONDS
            self._let_go_at = time.monotonic()
            for slab in self._slabs:
                if slab.mapped and slab.mapped.file_bytes:
                    slab.mapped.remove_files()
                    slab.countdowns.restart_all(soon=not is_short_of_memory)
        return result

    def _map(self, column: MappableColumn, mapped: MappedChunks, shard: range, now: int) -> bool:
        """Try to map a shard, and return whether that worked."""
        if _is_address_space_limited():
            return False
        slabs = _slabs_of_this_process()
        if sum(len(slab.mapped or ()) for slab in slabs) >= _MOST_MAPPINGS:
            return False
        # The place of the last chunk stays when a file is let go.
        mapped.remove(shard.start, shard.stop)
        # Reading the limits of memory takes longer than a look at the shard, so it comes second.
        file = column.map_file(shard)
        if file is None and len(shard) == 1 and mapped.file_bytes:
            # The final observations of a mapped column, which are too few to fill one chunk.
            return _place_last_chunk(column.slab, mapped, shard)
        if file is None or not _fits_in_memory(column.slab, slabs):
            return self._share(column, mapped, shard, now)
        mapping, offsets = file
        if not mapping.load():  # The ordinary way of reading will tell what is wrong with the file.
            return False
        mapped.add(shard.start, mapping, offsets)
        if offsets[-1] < 0:
            _place_last_chunk(column.slab, mapped, shard)
        return True

    def _share(self, column: MappableColumn, mapped: MappedChunks, shard: range, now: int) -> bool:
        """Try to give a shard a place in shared memory, and return whether that worked."""
        slab = column.slab
        stride = slab.chunk_bytes + CHECKSUM_BYTES
        size = len(shard) * stride
        if not self._deserves_room(slab, shard, size, now):
            self._let_go_of_sparse_shards(now, IDLE_RATIO * slab.reuse_gap)
            if not self._deserves_room(slab, shard, size, now):
                return False
        host_limit = max(self.budget, memory.default_shared_cache())
        mapping = shared_memory.find_or_create(column.identity(shard), size, host_limit)
        if mapping is None:
            return False
        if size <= _MOST_BYTES_IN_HUGE_PAGES:
            mapping.use_huge_pages()
        mapped.add(shard.start, mapping, shared_memory.CONTENT_START + np.arange(0, size, stride))
        return True

    def _deserves_room(self, slab: Slab, shard: range, size: int, now: int) -> bool:
        """Whether a shard's `size` fits the budget, and the slabs have no better use for it."""
        shared_bytes = self.shared_bytes
        if shared_bytes + size > self.budget * _SHARED_SHARE_OF_BUDGET:
            return False
        column_fits = shared_bytes + slab.chunks_needed * slab.chunk_bytes <= self.budget
        return column_fits or slab.used_share(shard, now) >= _LEAST_USED_SHARE

    def _let_go_of_sparse_shards(self, now: int, reads_until_idle: int) -> None:
        """Free the room of the sparse shared shards, for a slab that has had to refuse chunks.

        Their uses must have been watched for long enough to tell. They are then watched afresh.
        """
        if not 0 < reads_until_idle <= (now - self._watched_since) % 2**32:
            return
        self._watched_since = now
        for mapped in self._all_mapped():
            for first, used_share in mapped.used_shares().items():
                if used_share < _LEAST_USED_SHARE:
                    mapped.remove(first, first + 1)
            mapped.forget_uses()

    def _all_mapped(self) -> list[MappedChunks]:
        return [slab.mapped for slab in self._slabs if slab.mapped is not None]


def resident_bytes() -> int:
    """How much of this process's resident memory is mapped segment files and shared memory.

    It is 0 where the system does not tell, as on macOS.
    """
    process = psutil.Process()
    if not (hasattr(process, "memory_maps") and any(s.mapped for s in _slabs_of_this_process())):
        return 0
    areas = process.memory_maps(grouped=False)
    return sum(area.rss for area in areas if ".zarr.zip" in area.path or "/SYSV" in area.path)


def _place_last_chunk(slab: Slab, mapped: MappedChunks, shard: range) -> bool:
    """Try to give a shard's last chunk private memory, and return whether that worked.

    A writer compresses that chunk's padding, even in a column that does not compress. Without a
    place, that one chunk would slow many batches of a handle that has no cache.
    """
    with ignoring_os_errors():
        mapping = kernels.Mapping.private(slab.chunk_bytes + CHECKSUM_BYTES)
        mapped.add(shard[-1], mapping, np.zeros(1, np.int64))
    return shard[-1] in mapped


def _slabs_of_this_process() -> list[Slab]:
    return [slab for reference in _all_slabs.valuerefs() if (slab := reference())]


def _is_address_space_limited() -> bool:
    """Whether `ulimit -v` or `-d` is set. Then nothing is mapped: the slabs need the room."""
    return memory.address_space_left() is not None


def _fits_in_memory(slab: Slab, all_slabs: Iterable[Slab]) -> bool:
    """Whether a column's files fit in memory, beside those of all narrower columns that are read.

    The narrower columns' pages serve more steps each, so the system keeps those first. Handles that
    read the same shards share their pages, so those count once.
    """
    stored_bytes = {
        other.shards_hash: other.stored_bytes
        for other in all_slabs
        if other.layout.row_bytes <= slab.layout.row_bytes
    }
    return sum(stored_bytes.values()) <= _FILE_SHARE_OF_MEMORY * memory.memory_limit()
