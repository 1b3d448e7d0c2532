"""Open files within one bound for the whole process, and reading many ranges of them.

The system gives out the lowest free number, so a descriptor's number tells how many are in use. A
file stays open only if its number is in the lower half of those that `ulimit -n` allows. That
leaves the other half to the program however many readers there are, with no count and no lock.
"""

import contextlib
import errno
import math
import os
import resource
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import ParamSpec, TypeVar

from diskreplay.errors import ignoring_os_errors

P = ParamSpec("P")
T = TypeVar("T")

# Linux returns at most this much from one read.
_LARGEST_READ = 0x7FFFF000
_COLD_PROBES = 3
# A reader that has read nothing for this long gives up its files to one that has no room.
_IDLE_SECONDS = 2.0
# Once the process has run out of descriptors, no file stays open for this long.
_SHORTAGE_SECONDS = 30.0
_PAUSES_IN_SHORTAGE = (0, 0.001, 0.01, 0.05, 0.2, 0.5)

Read = Callable[[Sequence[str], Sequence[int], Sequence[int]], list[bytes]]

_tables: set["weakref.ref[Descriptors]"] = set()
_shortage_ends = -math.inf


class _NoRoom(Exception):  # noqa: N818
    """Ends a read that cannot have all its files open at once."""


class Descriptors:
    """One reader's open files, which are closed when this object goes.

    The reader keeps `by_name` within `most`, and uses descriptors only within `lend_to`. Another
    thread may take an entry away at any time, but never closes it before `lend_to` ends.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}
        self.most = max(4, min(_allowed() // 8, 1024))
        self._taken: list[int] = []
        self._is_lent = self._is_file_by_file = False
        # Infinite before the first read, so that nothing is taken from a table that is not in use.
        self._last_lent = math.inf
        weakref.finalize(self, _close_all, self.by_name, self._taken).atexit = False
        _tables.add(weakref.ref(self, _tables.discard))

    def lend_to(
        self, read: Read, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        """Call `read`. If the process has no room for all its files, call it for each in turn."""
        was_lent, self._last_lent = self._is_lent, time.monotonic()
        try:
            self._is_lent = True
            try:
                return read(names, offsets, sizes)
            except _NoRoom:
                _take_from_tables(unused_for=_IDLE_SECONDS)
            except OSError as error:
                if not is_shortage(error):
                    raise
                self.close(list(self.by_name))
                _give_all_back()
            return self._read_file_by_file(read, names, offsets, sizes)
        finally:
            self._is_lent = was_lent
            if self._taken:
                self._close_taken()

    def add(self, name: str, descriptor: int) -> int:
        """Within `lend_to`: take over a descriptor, and return it. Raises if there is no room."""
        if not (self._is_file_by_file or _may_stay_open(descriptor)):
            close(descriptor)
            raise _NoRoom
        if (kept := self.by_name.setdefault(name, descriptor)) != descriptor:
            close(descriptor)
        return kept

    def surplus(self, wanted: Collection[str]) -> list[str]:
        """The files to close, so that all of `wanted` can be open."""
        excess = len(self.by_name) + sum(name not in self.by_name for name in wanted) - self.most
        return [n for n in list(self.by_name) if n not in wanted][:excess] if excess > 0 else []

    def close(self, names: Iterable[str]) -> None:
        """For the reader: close those of these files that are open."""
        for name in names:
            if (descriptor := self.by_name.pop(name, None)) is not None:
                close(descriptor)

    def take_all(self, unused_for: float) -> None:
        """For any thread: close the files, unless they were used in the last seconds."""
        for name in list(self.by_name):
            if self._is_lent or time.monotonic() - self._last_lent < unused_for:
                return
            if (descriptor := self.by_name.pop(name, None)) is not None:
                self._taken.append(descriptor)
                self._close_taken()

    def _close_taken(self) -> None:
        # A read may have begun just before a descriptor left `by_name`. If none is running once
        # the descriptor is in hand here, no read has it, and none can get it.
        with contextlib.suppress(IndexError):
            while True:
                descriptor = self._taken.pop()
                if self._is_lent:
                    self._taken.append(descriptor)
                    return
                close(descriptor)

    def _read_file_by_file(
        self, read: Read, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
    ) -> list[bytes]:
        """The files that are open go first, and together. Each other one is open only briefly."""
        groups: dict[str, list[int]] = {"": []}
        for place, name in enumerate(names):
            groups.setdefault("" if name in self.by_name else name, []).append(place)

        def read_group(places: list[int]) -> list[bytes]:
            files = [names[place] for place in places]
            try:
                return read(files, [offsets[n] for n in places], [sizes[n] for n in places])
            except OSError as error:
                if is_shortage(error):
                    self.close(list(self.by_name))
                raise
            finally:
                self.close(n for n in set(files) if not _may_stay_open(self.by_name.get(n, 0)))

        pieces, was_file_by_file = [b""] * len(names), self._is_file_by_file
        try:
            self._is_file_by_file = True
            for places in filter(None, groups.values()):
                for place, piece in zip(places, with_descriptors(read_group, places), strict=True):
                    pieces[place] = piece
        finally:
            self._is_file_by_file = was_file_by_file
        return pieces


def with_descriptors(call: Callable[P, T], *arguments: P.args, **options: P.kwargs) -> T:
    """Call something that opens files. If the process has run out, close ours and try again."""
    for pause in _PAUSES_IN_SHORTAGE:
        try:
            return call(*arguments, **options)
        except OSError as error:
            if not is_shortage(error):
                raise
        time.sleep(pause)  # Other threads may be in the middle of a read.
        _give_all_back()
    return call(*arguments, **options)


def is_shortage(error: OSError) -> bool:
    """Whether the process, or the machine, has no descriptor left."""
    return error.errno in (errno.EMFILE, errno.ENFILE)


def in_halves(
    read: Read, names: Sequence[str], offsets: Sequence[int], sizes: Sequence[int]
) -> list[bytes]:
    """For ranges of more files than may be open at once."""
    half = len(names) // 2
    first = read(names[:half], offsets[:half], sizes[:half])
    return first + read(names[half:], offsets[half:], sizes[half:])


def pread_all(
    descriptors: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> list[bytes]:
    """With `pread`, never `mmap`: a mapped file that another host deletes is a SIGBUS."""
    _announce_if_cold(descriptors, offsets, sizes)
    read = _pread_long if max(sizes, default=0) > _LARGEST_READ else os.pread
    return list(map(read, descriptors, sizes, offsets))


def close(descriptor: int) -> None:
    """Nothing needs to be saved, and closing a file that another host deleted can fail."""
    with ignoring_os_errors():
        os.close(descriptor)


def _announce_if_cold(
    descriptors: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> None:
    """Give the disk all ranges as one queue, unless a few probes find them in memory."""
    if len(descriptors) <= _COLD_PROBES or not hasattr(os, "posix_fadvise"):
        return
    step = len(descriptors) // _COLD_PROBES + 1
    if not all(map(_is_in_memory, descriptors[::step], offsets[::step])):
        advice = [os.POSIX_FADV_WILLNEED] * len(descriptors)
        list(map(os.posix_fadvise, descriptors, offsets, sizes, advice))


def _is_in_memory(descriptor: int, offset: int) -> bool:
    with ignoring_os_errors():
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            return True
        # conda-forge's Python lacks that flag. There, see if reading a byte takes the disk.
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(descriptor, 1, offset)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks
    return False  # Not in memory, or the file system cannot tell. The read reports real faults.


def _pread_long(descriptor: int, size: int, offset: int) -> bytes:
    starts = range(0, size, _LARGEST_READ)
    return b"".join(
        os.pread(descriptor, min(_LARGEST_READ, size - start), offset + start) for start in starts
    )


def _allowed() -> int:
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2048 if allowed == resource.RLIM_INFINITY else allowed


def _may_stay_open(descriptor: int) -> bool:
    return descriptor < _allowed() // 2 and time.monotonic() >= _shortage_ends


def _give_all_back() -> None:
    global _shortage_ends
    _shortage_ends = time.monotonic() + _SHORTAGE_SECONDS
    _take_from_tables(unused_for=0)


def _take_from_tables(unused_for: float) -> None:
    for reference in list(_tables):
        if (table := reference()) is not None:
            table.take_all(unused_for)


def _close_all(by_name: dict[str, int], taken: list[int]) -> None:
    while by_name:
        close(by_name.popitem()[1])
    while taken:
        close(taken.pop())
