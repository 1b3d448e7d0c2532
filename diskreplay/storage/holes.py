"""Measures and frees the disk that a range of a sparse file takes. Only whole pages count."""

import errno
import mmap
import os


def allocated_bytes(descriptor: int, start: int, stop: int) -> int:
    """Return how many bytes from `start` up to `stop` are not holes."""
    (position, stop), total = _whole_pages(start, stop), 0
    while position < stop:
        try:
            first = os.lseek(descriptor, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # The rest of the file is a hole.
                break
            raise
        if first >= stop:
            break
        position = os.lseek(descriptor, first, os.SEEK_HOLE)
        total += min(position, stop) - first
    return total


def punch(descriptor: int, start: int, stop: int) -> int:
    """Turn a range of the file into a hole, and return the bytes that this has freed.

    It does nothing where that cannot be done, as outside Linux and on NFS before version 4.2.
    """
    size = allocated_bytes(descriptor, start, stop)
    if not size or not hasattr(mmap, "MADV_REMOVE"):
        return 0
    start, stop = _whole_pages(start, stop)
    try:
        # Python has no `fallocate`, and this advice calls it. No page is touched.
        with mmap.mmap(descriptor, stop - start, offset=start) as mapping:
            mapping.madvise(mmap.MADV_REMOVE)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.ENODEV, errno.ENOSYS):
            return 0
        raise
    return size


def _whole_pages(start: int, stop: int) -> tuple[int, int]:
    return start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
