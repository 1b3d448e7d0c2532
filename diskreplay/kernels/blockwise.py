"""Produces long ranges of numbers a block at a time, in bounded memory."""

from collections.abc import Iterator

import numpy as np

from diskreplay._util.arrays import Array, greatest
from diskreplay.kernels import spread


def spread_in_blocks(starts: Array, counts: Array, step: int, size: int) -> Iterator[Array]:
    """Yield the numbers of `kernels.spread(starts, counts, step)`, at most `size` at a time."""
    if not len(counts) or not (longest := greatest(counts)):
        return
    if longest * len(counts) <= size:
        yield spread(starts, counts, step)
    else:
        ends = counts.cumsum()
        for block_start in range(0, ends[-1], size):
            ranges = slice(
                ends.searchsorted(block_start), ends.searchsorted(block_start + size) + 1
            )
            already_yielded = block_start - (ends[ranges] - counts[ranges])
            first, stop = (
                np.clip(edge, 0, counts[ranges])
                for edge in (already_yielded, already_yielded + size)
            )
            yield spread(starts[ranges] + first * step, stop - first, step)
