"""Reads many byte ranges of open local files with `pread`, in several threads."""

import os
import resource
from collections.abc import Sequence

import numpy as np

from diskreplay import kernels
from diskreplay._runtime import parallel
from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.storage.file_ranges import FileRanges

# At most this many ranges are probed to guess whether all ranges are in the page cache.
_PAGE_CACHE_PROBES = 3
# Reading this many ranges takes several times as long as waking a thread.
_RANGES_PER_TASK = 128


def pread_all(file_descriptors: Sequence[int], ranges: FileRanges) -> Array:
    """Fill `ranges.data`, and return how many bytes were read for each range.

    `file_descriptors` has an open descriptor for each of `ranges.names`.
    """
    descriptors = np.array(file_descriptors, np.int64).take(ranges.files)
    _, _, offsets, sizes, starts, data = ranges
    _prefetch_if_cold(descriptors, offsets, sizes)

    def read_from(first_range: int) -> Array:
        task = slice(first_range, first_range + _RANGES_PER_TASK)
        return kernels.read_ranges(
            descriptors[task], offsets[task], sizes[task], data, starts[task]
        )

    # There is always one task, because `concatenate` needs at least one array.
    return np.concatenate(parallel.mapped(read_from, range(0, len(sizes) or 1, _RANGES_PER_TASK)))


def _prefetch_if_cold(descriptors: Array, offsets: Array, sizes: Array) -> None:
    """Ask the OS to prefetch all ranges, unless a few probes find them in the page cache."""
    if len(descriptors) <= _PAGE_CACHE_PROBES or not hasattr(os, "posix_fadvise"):
        return
    stride = len(descriptors) // _PAGE_CACHE_PROBES + 1
    if not all(map(_is_in_page_cache, descriptors[::stride].tolist(), offsets[::stride].tolist())):
        advice = [os.POSIX_FADV_WILLNEED] * len(descriptors)
        # `map` makes the calls without a Python loop over the ranges.
        list(map(os.posix_fadvise, descriptors.tolist(), offsets.tolist(), sizes.tolist(), advice))


def _is_in_page_cache(descriptor: int, offset: int) -> bool:
    """Whether the byte at `offset` can be read without waiting for the disk."""
    with ignoring_os_errors():
        if hasattr(os, "RWF_NOWAIT"):
            os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT)
            return True
        # conda-forge's Python lacks that flag. There, see whether reading a byte uses the disk.
        blocks_before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
        os.pread(descriptor, 1, offset)
        return resource.getrusage(resource.RUSAGE_SELF).ru_inblock == blocks_before
    # The byte is not cached, or the file system cannot tell. The real read reports real faults.
    return False
