"""Reading ranges through the cache on the local disk."""

import itertools
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from diskreplay._lifecycle import log
from diskreplay.storage.backend import RangeReader
from diskreplay.storage.descriptors import Descriptors, Read, in_halves, pread_all
from diskreplay.storage.s3 import disk_cache
from diskreplay.storage.s3.disk_cache import BLOCK_BYTES, BLOCK_SHIFT, DATA_START, DiskCache

# A miss fetches this many blocks around it, unless it is a file's first, which is only its header.
_READ_AHEAD = 8
_BLOCKS_AT_ONCE = 1024

_Block = tuple[str, int]


class CachedRangeReader:
    """What the cache has or admits is read from it, and the rest from the server.

    Nothing in the cache is synced or trusted: chunks, tables and headers have checksums, and a
    caller who finds one wrong says `distrust`.
    """

    def __init__(self, remote: RangeReader, cache: DiskCache, location: str) -> None:
        self._remote = remote
        self._cache = cache
        self._location = location
        self._open = Descriptors()
        self._marks: dict[str, bytes] = {}
        self._whole: set[str] = set()
        self._distrusted: set[str] = set()
        self._is_broken = False

    def read(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        if self._is_broken:
            return self._remote.read(names, offsets, sizes)
        if self._whole.issuperset(names):
            return self._read_copies(names, offsets, sizes)
        firsts = [offset >> BLOCK_SHIFT for offset in offsets]
        stops = [
            (end + BLOCK_BYTES - 1) >> BLOCK_SHIFT for end in map(operator.add, offsets, sizes)
        ]
        if sum(self._blocks_present(names, firsts, stops)) == sum(stops) - sum(firsts):
            return self._read_copies(names, offsets, sizes)
        if len(set(names)) > self._open.most:
            return in_halves(self.read, names, offsets, sizes)
        self._fill(names, firsts, stops)
        present = self._blocks_present(names, firsts, stops)
        is_cached = [
            0 < n == stop - first for n, first, stop in zip(present, firsts, stops, strict=True)
        ]

        def part(read: Read, which: Sequence[bool]) -> Iterator[bytes]:
            of: Any = names, offsets, sizes
            return iter(read(*(list(itertools.compress(each, which)) for each in of)))

        cached = part(self._read_copies, is_cached)
        remote = part(self._remote.read, [not each for each in is_cached])
        return [next(cached if each else remote) for each in is_cached]

    def distrust(self, name: str) -> bool:
        if name in self._distrusted or self._is_broken:
            return False
        self._release([name])
        try:
            self._cache.remove(self._url(name))
        except OSError as error:
            self._give_up(error)
        self._distrusted.add(name)  # Last, so that after an interrupt the copy is still suspect.
        return True

    def forget(self, names: Iterable[str]) -> None:
        self._release(names := list(names))
        self._distrusted.difference_update(names)

    def close(self) -> None:
        self._release(list(self._open.by_name))

    def _blocks_present(
        self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]
    ) -> Iterable[int]:
        marks = map(self._marks.get, names, itertools.repeat(b""))
        return map(bytes.count, marks, itertools.repeat(1), firsts, stops)

    def _read_copies(
        self, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        try:
            descriptors = list(map(self._open.by_name.__getitem__, names))
            return pread_all(descriptors, [DATA_START + offset for offset in offsets], sizes)
        except KeyError:  # Only an empty range needs no copy.
            pass
        except OSError as error:
            self._give_up(error)
        return self._remote.read(names, offsets, sizes)

    def _fill(self, names: Sequence[str], firsts: Sequence[int], stops: Sequence[int]) -> None:
        """Take up what other processes have cached, and fetch the rest while there is room."""
        wanted = set(names) - self._distrusted
        self._release(self._open.surplus(wanted))
        self._look_at(wanted, create=False)
        missing: set[_Block] = set()
        for name, first, stop in set(zip(names, firsts, stops, strict=True)):
            marks = self._marks.get(name, b"")
            if name in wanted and marks.count(1, first, stop) < stop - first <= _BLOCKS_AT_ONCE:
                if marks:
                    first, stop = first - first % _READ_AHEAD, stop + -stop % _READ_AHEAD
                else:
                    stop += 1  # The file ends soon after its header, and that tells where.
                numbers = range(first, min(stop, DATA_START))
                missing.update((name, n) for n in numbers if marks[n : n + 1] != b"\1")
        blocks = sorted(missing)
        for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
            if not self._admit(blocks[start : start + _BLOCKS_AT_ONCE]):
                break

    def _admit(self, blocks: Sequence[_Block]) -> bool:
        """Fetch and keep them, or as many of the first as fit. Says whether all did."""
        count = len(blocks)
        try:
            while count and not self._is_broken and not self._cache.has_room(2 * count):
                count //= 2
        except BlockingIOError:  # Another process is stuck with the lock.
            return False
        except OSError as error:
            self._give_up(error)
        if not count or self._is_broken:
            return False
        names, numbers = zip(*blocks[:count], strict=True)
        data = self._remote.read(names, [n << BLOCK_SHIFT for n in numbers], [BLOCK_BYTES] * count)
        self._look_at(set(names), create=True)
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
            self._give_up(error)
        self._look_at(set(names), create=False)
        return count == len(blocks)

    def _look_at(self, names: Iterable[str], *, create: bool) -> None:
        descriptors = self._open.by_name
        try:
            for name in () if self._is_broken else names:
                # What is written to a copy that was deleted would count against no limit.
                if name in descriptors and not os.fstat(descriptors[name]).st_nlink:
                    self._release([name])
                if name not in descriptors:
                    if (opened := self._cache.open(self._url(name), create=create)) is None:
                        continue
                    descriptors[name] = opened
                self._marks[name], is_whole = disk_cache.marks_of(descriptors[name])
                self._whole.update([name] * is_whole)
        except OSError as error:
            self._give_up(error)

    def _release(self, names: Iterable[str]) -> None:
        for name in names:
            self._marks.pop(name, None)
            self._whole.discard(name)
            self._open.close([name])

    def _give_up(self, error: OSError) -> None:
        log.warning(
            "The cache in %s cannot be used (%s), so %s is read without it. Set "
            "DISKREPLAY_CACHE_DIR to a folder of your own on a local disk.",
            self._cache.folder,
            error.strerror or error,
            self._location,
        )
        self._is_broken = True
        self.close()

    def _url(self, name: str) -> str:
        return f"{self._location}/{name}"
