"""A bounded set of open files, and reading many ranges of them."""

import contextlib
import os
import resource
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence

# Linux returns at most this much from one read.
_LARGEST_READ = 0x7FFFF000
_COLD_PROBES = 3

Read = Callable[[Sequence[str], Sequence[int], Sequence[int]], list[bytes]]


class Descriptors:
    """Its owner keeps `by_name` within `most`. They are closed when this object goes."""

    def __init__(self) -> None:
        self.by_name: dict[str, int] = {}
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self.most = 256 if allowed < 0 else max(4, min(allowed // 8, 1024))
        weakref.finalize(self, _close_all, self.by_name).atexit = False

    def surplus(self, wanted: Collection[str]) -> list[str]:
        """The files to close, so that all of `wanted` can be open."""
        excess = len(self.by_name) + sum(name not in self.by_name for name in wanted) - self.most
        return [name for name in self.by_name if name not in wanted][:excess] if excess > 0 else []

    def close(self, names: Iterable[str]) -> None:
        """Close those of these files that are open."""
        for name in names:
            if name in self.by_name:
                close(self.by_name.pop(name))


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
    with contextlib.suppress(OSError):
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
    try:
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            return True
        # conda-forge's Python lacks that flag. There, see if reading a byte takes the disk.
        blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(descriptor, 1, offset)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks
    except OSError:  # Not in memory, or the file system cannot tell. The read reports real faults.
        return False


def _pread_long(descriptor: int, size: int, offset: int) -> bytes:
    starts = range(0, size, _LARGEST_READ)
    return b"".join(
        os.pread(descriptor, min(_LARGEST_READ, size - start), offset + start) for start in starts
    )


def _close_all(descriptors: dict[str, int]) -> None:
    while descriptors:
        close(descriptors.popitem()[1])
