"""Memory for a slab, which grows and shrinks without ever being held twice."""

import mmap

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.segment.layout import Layout

_HUGE_PAGE = 2 << 20
_MOVED_AT_ONCE = 8 << 20


class Arena:
    """An anonymous memory map that holds one array. Its pages take memory only once written.

    Growing a NumPy array would need the old and the new one at once, which a cache near its budget
    cannot afford. An arena grows in place, or else frees each part of the old map as it is copied.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pages: mmap.mmap | None = None
        # The bytes that the previous array took.
        self._size = 0

    def resized(self, rows: int, spare_bytes: int) -> Array:
        """Return an array of `rows` rows that begins with the rows of the previous array.

        The first call returns all zeros. Rows that a later call adds may hold anything, and the
        previous array must not be used any more. If the map is too small or far too large, this
        makes a new one, with `spare_bytes` of virtual memory to grow into. Raises OSError if that
        is refused.
        """
        size, pages = rows * self._layout.row_bytes, self._pages
        if pages is None or not size <= len(pages) <= 2 * (size + spare_bytes):
            old_pages, pages = pages, mmap.mmap(-1, size + spare_bytes, flags=mmap.MAP_PRIVATE)
            if size >= _HUGE_PAGE:
                _advise(pages, getattr(mmap, "MADV_HUGEPAGE", None), 0, len(pages))
            kept_bytes = min(self._size, size)
            for start in range(0, kept_bytes, _MOVED_AT_ONCE):
                part = slice(start, min(start + _MOVED_AT_ONCE, kept_bytes))
                pages[part] = memoryview(old_pages or b"")[part]
                self._release(part.start, part.stop)
            self._pages = pages
        else:
            self._release(size, self._size)
        self._size = size
        return np.ndarray((rows, *self._layout.shape), self._layout.dtype, pages)

    def _release(self, start: int, stop: int) -> None:
        """Give the memory of these bytes back to the system. The map keeps its size."""
        start += -start % mmap.PAGESIZE
        if self._pages is not None and start < stop:
            _advise(self._pages, getattr(mmap, "MADV_DONTNEED", None), start, stop - start)


def _advise(pages: mmap.mmap, advice: int | None, start: int, length: int) -> None:
    """Call `madvise` where it exists. Doing without it only takes more time or memory."""
    if advice is not None and hasattr(pages, "madvise"):
        with ignoring_os_errors():
            pages.madvise(advice, start, length)
