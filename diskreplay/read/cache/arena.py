"""Memory for a slab, which grows and shrinks without ever being held twice."""

import mmap

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.errors import ignoring_os_errors
from diskreplay.segment.layout import Layout

_HUGE_PAGE = 2 << 20
_MOVED_AT_ONCE = 8 << 20


class Arena:
    """Anonymous pages, which take memory only once they are written."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pages: mmap.mmap | None = None
        self._size = 0

    def resized(self, rows: int, spare_bytes: int) -> Array:
        """An array of `rows` rows, which begins as the last one did. The first one is zeros.

        When it has to move, it reserves `spare_bytes` more to grow into. Raises OSError if the
        system refuses the addresses.
        """
        size, pages = rows * self._layout.row_bytes, self._pages
        if pages is None or not size <= len(pages) <= 2 * (size + spare_bytes):
            old, pages = pages, mmap.mmap(-1, size + spare_bytes, flags=mmap.MAP_PRIVATE)
            if size >= _HUGE_PAGE:
                _advise(pages, getattr(mmap, "MADV_HUGEPAGE", None), 0, len(pages))
            kept = min(self._size, size)
            for start in range(0, kept, _MOVED_AT_ONCE):
                part = slice(start, min(start + _MOVED_AT_ONCE, kept))
                pages[part] = memoryview(old or b"")[part]
                self._release(part.start, part.stop)
            self._pages = pages
        else:
            self._release(size, self._size)
        self._size = size
        return np.ndarray((rows, *self._layout.shape), self._layout.dtype, pages)

    def _release(self, start: int, stop: int) -> None:
        start += -start % mmap.PAGESIZE
        if self._pages is not None and start < stop:
            _advise(self._pages, getattr(mmap, "MADV_DONTNEED", None), start, stop - start)


def _advise(pages: mmap.mmap, advice: int | None, start: int, length: int) -> None:
    """A Python or a kernel without this advice only takes more time or memory."""
    if advice is not None and hasattr(pages, "madvise"):
        with ignoring_os_errors():
            pages.madvise(advice, start, length)
