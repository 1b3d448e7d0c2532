"""Reads ranges of remote files through the cache on the local disk.

The cache holds a partial *copy* of each remote file, which is filled in blocks of 32 KiB. A copy's
*marks* are one byte for each block, which is 1 if the copy has that block. See disk_cache.py.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from diskreplay._runtime.lifecycle import log
from diskreplay._util.arrays import Array
from diskreplay.storage.descriptors import OpenFiles
from diskreplay.storage.file_ranges import FileRanges, read_in_halves
from diskreplay.storage.pread import pread_all
from diskreplay.storage.readable_backend import RangeReader
from diskreplay.storage.remote import disk_cache
from diskreplay.storage.remote.disk_cache import (
    BLOCK_BYTES,
    BLOCK_SHIFT,
    DATA_START,
    MOST_BLOCKS,
    DiskCache,
)

# A cache miss is widened to multiples of this many blocks. A file's first miss is not widened,
# because it asks only for the header.
_READ_AHEAD_BLOCKS = 8
# The most blocks that are fetched into memory at once. A longer range bypasses the cache.
_BLOCKS_AT_ONCE = 1024

# A file's name, and the number of a block in that file.
_BlockId = tuple[str, int]


def with_disk_cache(
    remote: RangeReader, location: str, folder: str | None, budget: int | None
) -> RangeReader:
    """Put the disk cache in front of `remote`, which reads the store at the URL `location`.

    A `folder` or a `budget` of None is taken from the environment. A budget of 0 bytes turns the
    cache off.
    """
    if budget is None:
        budget = disk_cache.default_budget()
    if not budget:
        return remote
    cache = DiskCache(folder or disk_cache.default_folder(), budget)
    return CachedRangeReader(remote, cache, location)


class CachedRangeReader:
    """A `RangeReader` that reads from the disk cache, and from `remote` what does not fit there.

    Nothing in the cache is synced or trusted. Everything in a segment has a checksum, and a caller
    who finds a wrong checksum calls `distrust`. If the cache folder cannot be used, the reader logs
    one warning and from then on reads only from `remote`.
    """

    def __init__(self, remote: RangeReader, cache: DiskCache, location: str) -> None:
        self._remote = remote
        self._cache = cache
        self._location = location
        # The open copies, by the name of the remote file. An open copy cannot be evicted.
        self._open_files = OpenFiles()
        # The marks of each open copy, as last read. Other processes may have added blocks since.
        self._marks: dict[str, bytes] = {}
        # The open copies that hold their whole file.
        self._fully_cached: set[str] = set()
        # The files that seemed damaged. They are read from `remote`, and not cached again.
        self._distrusted: set[str] = set()
        self._is_disabled = False

    def read(self, ranges: FileRanges) -> Array:
        if self._is_disabled:
            return self._remote.read(ranges)
        if self._fully_cached.issuperset(ranges.names):
            return self._read_copies(ranges)
        # Range i needs the blocks from `firsts[i]` up to `stops[i]` of the file `names[i]`.
        names = list(map(ranges.names.__getitem__, ranges.files.tolist()))
        firsts = (ranges.offsets >> BLOCK_SHIFT).tolist()
        stops = ((ranges.offsets + ranges.sizes + BLOCK_BYTES - 1) >> BLOCK_SHIFT).tolist()
        if sum(self._count_cached_blocks(names, firsts, stops)) == sum(stops) - sum(firsts):
            return self._read_copies(ranges)
        if len(ranges.names) > self._open_files.limit:
            return read_in_halves(self.read, ranges)
        self._cache_missing_blocks(names, firsts, stops)
        cached_blocks = np.fromiter(self._count_cached_blocks(names, firsts, stops), np.int64)
        is_cached = (cached_blocks > 0) & (cached_blocks == np.subtract(stops, firsts))
        counts = np.zeros_like(ranges.sizes)
        counts[is_cached] = self._read_copies(ranges.where(is_cached))
        counts[~is_cached] = self._remote.read(ranges.where(~is_cached))
        return counts

    def map(self, name: str, offset: int, size: int) -> None:
        """A copy may have holes, so it is not mapped."""

    def distrust(self, name: str) -> bool:
        if name in self._distrusted or self._is_disabled:
            return False
        self._close_copies([name])
        try:
            self._cache.remove(self._url(name))
        except OSError as error:
            self._disable(error)
        # This comes last, so that after an interrupt the next call still removes the copy.
        self._distrusted.add(name)
        return True

    def forget(self, names: Iterable[str]) -> None:
        names = list(names)
        self._close_copies(names)
        self._distrusted.difference_update(names)

    def close(self) -> None:
        self._close_copies(list(self._open_files.by_name))

    def _count_cached_blocks(
        self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]
    ) -> Iterable[int]:
        """Return for each range how many of its blocks are marked as cached."""
        # This is `marks.count(1, first, stop)` for each range, without a Python loop.
        marks = map(self._marks.get, names, repeat(b""))
        return map(bytes.count, marks, repeat(1), firsts, stops)

    def _read_copies(self, ranges: FileRanges) -> Array:
        """Read ranges whose blocks are all cached. If that fails, read them from `remote`."""
        try:
            descriptors = list(map(self._open_files.by_name.__getitem__, ranges.names))
            return pread_all(descriptors, ranges._replace(offsets=DATA_START + ranges.offsets))
        except KeyError:  # An empty range needs no block, so its file may have no copy.
            pass
        except OSError as error:
            self._disable(error)
        return self._remote.read(ranges)

    def _cache_missing_blocks(
        self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]
    ) -> None:
        """See which blocks other processes have cached, and fetch the rest while there is room."""
        cacheable = set(names) - self._distrusted
        self._close_copies(self._open_files.surplus(cacheable))
        self._open_copies(cacheable, create=False)
        missing: set[_BlockId] = set()
        for name, first, stop in set(zip(names, firsts, stops, strict=True)):
            if name not in cacheable or stop - first > _BLOCKS_AT_ONCE:
                continue
            marks = self._marks.get(name, b"")
            if marks.count(1, first, stop) == stop - first:
                continue
            if marks:
                first -= first % _READ_AHEAD_BLOCKS
                stop += -stop % _READ_AHEAD_BLOCKS
            else:
                # A segment ends soon after its header. Caching its short last block records where.
                stop += 1
            for number in range(first, min(stop, MOST_BLOCKS)):
                if marks[number : number + 1] != b"\1":
                    missing.add((name, number))
        blocks = sorted(missing)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            if not self._fetch_and_store(blocks[start : start + _BLOCKS_AT_ONCE]):
                break

    def _fetch_and_store(self, blocks: Sequence[_BlockId]) -> bool:
        """Fetch and cache the blocks, or only the first ones that fit. Return whether all fit."""
        count = len(blocks)
        try:
            # Twice the count, because `store` also reserves a block for the marks of each copy.
            while count and not self._is_disabled and not self._cache.has_room(2 * count):
                count //= 2
        except BlockingIOError:  # Another process is stuck while it holds the cache's lock.
            return False
        except OSError as error:
            self._disable(error)
        if not count or self._is_disabled:
            return False
        names, numbers = zip(*blocks[:count], strict=True)
        offsets = [number << BLOCK_SHIFT for number in numbers]
        ranges = FileRanges.of(names, offsets, [BLOCK_BYTES] * count)
        fetched = ranges.pieces(self._remote.read(ranges))
        self._open_copies(set(names), create=True)
        descriptors = self._open_files.by_name
        try:
            self._cache.store(
                [
                    (descriptors[name], number, data)
                    for name, number, data in zip(names, numbers, fetched, strict=True)
                    if data and name in descriptors
                ]
            )
        except BlockingIOError:
            return False
        except OSError as error:
            self._disable(error)
        self._open_copies(set(names), create=False)  # Reload their marks.
        return count == len(blocks)

    def _open_copies(self, names: Iterable[str], *, create: bool) -> None:
        """Open the copies of these files and reload their marks. `create` makes missing copies."""
        if self._is_disabled:
            return
        descriptors = self._open_files.by_name
        try:
            for name in names:
                # Blocks that are written to a deleted copy would count against no budget.
                if name in descriptors and not os.fstat(descriptors[name]).st_nlink:
                    self._close_copies([name])
                if name not in descriptors:
                    descriptor = self._cache.open(self._url(name), create=create)
                    if descriptor is None:
                        continue
                    descriptors[name] = descriptor
                self._marks[name], is_whole = disk_cache.read_marks(descriptors[name])
                if is_whole:
                    self._fully_cached.add(name)
        except OSError as error:
            self._disable(error)

    def _close_copies(self, names: Iterable[str]) -> None:
        """Close the copies of these files, which lets the cache evict them."""
        for name in names:
            self._marks.pop(name, None)
            self._fully_cached.discard(name)
            self._open_files.close([name])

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
