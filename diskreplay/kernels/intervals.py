"""Kernels for the intervals of drawable steps (`read/drawable.py`).

The intervals are the arrays `first` and `stop`. They count in strides: u stands for the timestep
`u * stride`.
"""

from collections.abc import Sequence

import numpy as np

from diskreplay._util.arrays import Array
from diskreplay.kernels.indexing import checked_take


def set_intervals(
    intervals: Sequence[Array],
    ranges: Sequence[Array],
    rows: Array,
    low: Array,
    high: Array,
    stride: int,
) -> tuple[Array, Array]:
    """Set the intervals of distinct `rows` to the part of each range from `low` up to `high`.

    `ranges` are the arrays `first`, `stop`, and the `position` of each first. Returns two ranges of
    positions for each row, as starts and counts of strides: all that its interval has lost or
    gained.
    """
    lowest, limit, position = (checked_take(array, rows) for array in ranges)
    old_first, old_stop = (array.take(rows) for array in intervals)
    first = np.minimum(np.maximum(low, lowest), limit)
    stop = np.maximum(np.minimum(high, limit), first)
    intervals[0][rows], intervals[1][rows] = first, stop = -(-first // stride), -(-stop // stride)
    # Of the four ends in rising order, the first two enclose one range, and the last two the other.
    later_first, earlier_stop = np.maximum(old_first, first), np.minimum(old_stop, stop)
    starts = np.array([np.minimum(old_first, first), np.maximum(later_first, earlier_stop)])
    counts = np.array([np.minimum(later_first, earlier_stop), np.maximum(old_stop, stop)]) - starts
    return (starts * stride + position - lowest).T.ravel(), counts.T.ravel()


def renew_prefix_sums(
    sums: Array, intervals: Sequence[Array], front: int, count: int, changed: Array
) -> int:
    """Update `sums` after the intervals at the sorted rows `changed`, and return the new `front`.

    Afterwards `sums[i + 1] - sums[i]` is the size of interval i, from `front` up to `count`. The
    intervals before `front` are empty. The sums of the longest stretch without a change stay as
    they are, and the others are counted outwards from it, so changes at the two ends are cheap.
    """
    first, stop = intervals
    checked_take(sums, np.append(changed, count))
    early_count = changed.searchsorted(front)
    early, edges = (
        changed[:early_count],
        np.concatenate([[front - 1], changed[early_count:], [count]]),
    )
    gap = (edges[1:] - edges[:-1]).argmax()
    head, tail = int(edges[gap]) + 1, int(edges[gap + 1])
    # A change before the front matters only if its interval is no longer empty.
    front = int(early[stop.take(early) > first.take(early)].min(initial=front))
    sums[front:head] = sums[head] - (stop[front:head] - first[front:head])[::-1].cumsum()[::-1]
    sums[tail + 1 : count + 1] = sums[tail] + (stop[tail:count] - first[tail:count]).cumsum()
    return front + int(sums[front + 1 : count].searchsorted(sums[front], "right"))
