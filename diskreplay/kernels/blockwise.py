"""Long runs of numbers, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from diskreplay._util.arrays import Array, greatest
from diskreplay.kernels import spread


def spread_in_blocks(starts: Array, counts: Array, step: int, size: int) -> Iterator[Array]:
    """What `kernels.spread` gives, at most `size` numbers at a time."""
    if not len(counts) or not (longest := greatest(counts)):
        return
    if longest * len(counts) <= size:
        yield spread(starts, counts, step)
    else:
        ends = counts.cumsum()
        for done in range(0, ends[-1], size):
            ranges = slice(ends.searchsorted(done), ends.searchsorted(done + size) + 1)
            before = done - (ends[ranges] - counts[ranges])
            first, stop = (np.clip(edge, 0, counts[ranges]) for edge in (before, before + size))
            yield spread(starts[ranges] + first * step, stop - first, step)
