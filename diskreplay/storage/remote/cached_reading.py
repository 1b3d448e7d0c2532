"""Reading ranges through the cache on the local disk."""

import os
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util.arrays import Array
from diskreplay.storage.descriptors import Descriptors, in_halves, pread_all
from diskreplay.storage.file_ranges import FileRanges
from diskreplay.storage.readable_backend import RangeReader
from diskreplay.storage.remote import disk_cache
from diskreplay.storage.remote.disk_cache import BLOCK_BYTES, BLOCK_SHIFT, DATA_START, DiskCache

# A miss fetches aligned groups of this many blocks. A file's first miss, for its header, does not.
_READ_AHEAD_BLOCKS = 8
_BLOCKS_AT_ONCE = 1024

# A file's name and the number of a block in it.
_Block = tuple[str, int]


class CachedRangeReader:
    """A `RangeReader` that reads from the disk cache, and from `remote` what does not fit there.

    Nothing in the cache is synced or trusted: chunks, tables and headers have checksums, and a
    caller who finds a wrong one calls `distrust`.
    """

    def __init__(self, remote: RangeReader, cache: DiskCache, location: str) -> None:
        self._remote = remote
        self._cache = cache
        self._location = location
        self._open = Descriptors()
        # For each open copy, a byte per block: 1 if the block is there.
        self._marks: dict[str, bytes] = {}
        self._fully_cached: set[str] = set()
        self._distrusted: set[str] = set()
        self._is_disabled = False

    def read(self, ranges: FileRanges) -> Array:
        if self._is_disabled:
            return self._remote.read(ranges)
        if self._fully_cached.issuperset(ranges.names):
            return self._read_copies(ranges)
        names = list(map(ranges.names.__getitem__, ranges.files.tolist()))
        firsts = (ranges.offsets >> BLOCK_SHIFT).tolist()
        stops = ((ranges.offsets + ranges.sizes + BLOCK_BYTES - 1) >> BLOCK_SHIFT).tolist()
        if sum(self._count_cached(names, firsts, stops)) == sum(stops) - sum(firsts):
            return self._read_copies(ranges)
        if len(ranges.names) > self._open.limit:
            return in_halves(self.read, ranges)
        self._fill(names, firsts, stops)
        present = np.fromiter(self._count_cached(names, firsts, stops), np.int64)
        is_cached = (present > 0) & (present == np.subtract(stops, firsts))
        counts = np.zeros_like(ranges.sizes)
        counts[is_cached] = self._read_copies(ranges.where(is_cached))
        counts[~is_cached] = self._remote.read(ranges.where(~is_cached))
        return counts

    def distrust(self, name: str) -> bool:
        if name in self._distrusted or self._is_disabled:
            return False
        self._release([name])
        try:
            self._cache.remove(self._url(name))
        except OSError as error:
            self._disable(error)
        self._distrusted.add(name)  # Last, so that after an interrupt the copy is still suspect.
        return True

    def forget(self, names: Iterable[str]) -> None:
        self._release(names := list(names))
        self._distrusted.difference_update(names)

    def close(self) -> None:
        self._release(list(self._open.by_name))

    def _count_cached(
        self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]
    ) -> Iterable[int]:
        marks = map(self._marks.get, names, repeat(b""))
        return map(bytes.count, marks, repeat(1), firsts, stops)

    def _read_copies(self, ranges: FileRanges) -> Array:
        try:
            opened = list(map(self._open.by_name.__getitem__, ranges.names))
            return pread_all(opened, ranges._replace(offsets=DATA_START + ranges.offsets))
        except KeyError:  # Only an empty range needs no copy.
            pass
        except OSError as error:
            self._disable(error)
        return self._remote.read(ranges)

    def _fill(self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]) -> None:
        """See what other processes have cached, and fetch the rest while there is room."""
        wanted = set(names) - self._distrusted
        self._release(self._open.surplus(wanted))
        self._load_marks(wanted, create=False)
        missing: set[_Block] = set()
        for name, first, stop in set(zip(names, firsts, stops, strict=True)):
            marks = self._marks.get(name, b"")
            if name in wanted and marks.count(1, first, stop) < stop - first <= _BLOCKS_AT_ONCE:
                if marks:
                    first -= first % _READ_AHEAD_BLOCKS
                    stop += -stop % _READ_AHEAD_BLOCKS
                else:
                    stop += 1  # The file ends soon after its header, and that tells where.
                numbers = range(first, min(stop, DATA_START))
                missing.update((name, n) for n in numbers if marks[n : n + 1] != b"\1")
        blocks = sorted(missing)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            if not self._admit(blocks[start : start + _BLOCKS_AT_ONCE]):
                break

    def _admit(self, blocks: Sequence[_Block]) -> bool:
        """Fetch and store the blocks, or as many of the first as fit. True if all did."""
        count = len(blocks)
        try:
            while count and not self._is_disabled and not self._cache.has_room(2 * count):
                count //= 2
        except BlockingIOError:  # Another process is stuck with the lock.
            return False
        except OSError as error:
            self._disable(error)
        if not count or self._is_disabled:
            return False
        names, numbers = zip(*blocks[:count], strict=True)
        ranges = FileRanges.of(names, [n << BLOCK_SHIFT for n in numbers], [BLOCK_BYTES] * count)
        data = ranges.pieces(self._remote.read(ranges))
        self._load_marks(set(names), create=True)
        descriptors = self._open.by_name
        try:
            self._cache.store(
                [
                    (descriptors[name], number, block)
                    for name, number, block in zip(names, numbers, data, strict=True)
                    if block and name in descriptors
                ]
            )
        except BlockingIOError:
            return False
        except OSError as error:
            self._disable(error)
        self._load_marks(set(names), create=False)
        return count == len(blocks)

    def _load_marks(self, names: Iterable[str], *, create: bool) -> None:
        if self._is_disabled:
            return
        descriptors = self._open.by_name
        try:
            for name in names:
                # What is written to a copy that was deleted would count against no limit.
                if name in descriptors and not os.fstat(descriptors[name]).st_nlink:
                    self._release([name])
                if name not in descriptors:
                    if (opened := self._cache.open(self._url(name), create=create)) is None:
                        continue
                    descriptors[name] = opened
                self._marks[name], is_whole = disk_cache.marks_of(descriptors[name])
                if is_whole:
                    self._fully_cached.add(name)
        except OSError as error:
            self._disable(error)

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            self._marks.pop(name, None)
            self._fully_cached.discard(name)
            self._open.close([name])

    def _disable(self, error: OSError) -> None:
        log.warning(
            "The cache in %s cannot be used (%s), so %s is read without it. Set "
            "DISKREPLAY_CACHE_DIR to a folder of your own on a local disk.",
            self._cache.folder,
            error.strerror or error,
            self._location,
        )
        self._is_disabled = True
        self.close()

    def _url(self, name: str) -> str:
        return f"{self._location}/{name}"
