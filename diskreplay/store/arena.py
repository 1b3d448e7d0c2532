"""Memory for a slab, which grows and shrinks without ever being held twice."""

import contextlib
import mmap

import numpy as np

from diskreplay._arrays import Array
from diskreplay.storage.shard import Layout

_ROOM_TO_GROW = 4
_HUGE_PAGE = 2 << 20
_MOVED_AT_ONCE = 8 << 20


class Arena:
    """Anonymous pages, which take memory only once they are written."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._pages: mmap.mmap | None = None
        self._size = 0

    def resized(self, rows: int, most_bytes: int) -> Array:
        """An array of `rows` rows, which begins as the last one did. New rows are zeros."""
        size, old = rows * self._layout.row_bytes, self._pages
        if old is None or size > len(old):
            room = max(min(_ROOM_TO_GROW * size, most_bytes), size)
            pages = mmap.mmap(-1, room, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
                with contextlib.suppress(OSError):  # A kernel without them is only slower.
                    pages.madvise(mmap.MADV_HUGEPAGE)
            for start in range(0, self._size, _MOVED_AT_ONCE) if old else ():
                part = slice(start, min(start + _MOVED_AT_ONCE, self._size))
                pages[part] = memoryview(old or b"")[part]
                self._release(part.start, part.stop)
            self._pages = old = pages
        else:
            self._release(size, self._size)
        self._size = size
        return np.ndarray((rows, *self._layout.shape), self._layout.dtype, old)

    def _release(self, start: int, stop: int) -> None:
        start += -start % mmap.PAGESIZE
        if self._pages is not None and start < stop:
            self._pages.madvise(mmap.MADV_DONTNEED, start, stop - start)
